//! Calls that open, close or reconfigure a descriptor. They update its hints, on every thread.

use super::file::lock_record;
use crate::support::descriptor::{
    DUPLICATED, Descriptor, FdKind, HAS_LOW_WATERMARK, UNSHARED, get_mode_flag,
};
use crate::support::errno::preserve_errno;
use crate::support::thread_id::resolve_for_change;
use crate::support::timeout::{TimeValue, convert_timeval};
use crate::support::{glibc_fallback, real};
use libc::{c_int, c_uint, c_ulong, c_void, socklen_t, timeval};
use tambour_reactor::Interest::{Read, Write};
use tambour_reactor::run_blocking;

// The socket timeout options whose fields are 64-bit on every architecture.
const SO_RCVTIMEO_NEW: c_int = 66;
const SO_SNDTIMEO_NEW: c_int = 67;

const F_SETOWN_EX: c_int = 15;
const F_OWNER_TID: c_int = 0;

// The record lock commands of 32-bit programs with 64-bit offsets.
const F_SETLK64: c_int = 13;
const F_SETLKW64: c_int = 14;

/// Runs `record` unless `status` is -1. Returns `status`.
#[inline(always)]
fn record_on_success(status: c_int, record: impl FnOnce()) -> c_int {
    if status != -1 {
        preserve_errno(record);
    }
    status
}

fn update_hints(fd: c_int, update: impl FnOnce(Descriptor)) {
    let _ = Descriptor::new(fd).map(update);
}

fn register_socket(fd: c_int, domain: c_int, socket_type: c_int, protocol: c_int) {
    let kind = FdKind::from_socket(domain, socket_type, protocol);
    let mode = get_mode_flag(socket_type & libc::SOCK_NONBLOCK != 0);
    Descriptor::register_fd(fd, Some(kind), UNSHARED | mode);
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn socket(domain: c_int, socket_type: c_int, protocol: c_int) -> c_int {
    // SAFETY: forwards the caller's arguments.
    let fd = unsafe { real::socket()(domain, socket_type, protocol) };
    record_on_success(fd, || register_socket(fd, domain, socket_type, protocol))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn socketpair(
    domain: c_int,
    socket_type: c_int,
    protocol: c_int,
    fds: *mut c_int,
) -> c_int {
    // SAFETY: forwards the caller's arguments. On success the kernel has initialized `fds`.
    unsafe {
        let status = real::socketpair()(domain, socket_type, protocol, fds);
        record_on_success(status, || {
            for fd in fds.cast::<[c_int; 2]>().read() {
                register_socket(fd, domain, socket_type, protocol);
            }
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pipe(fds: *mut c_int) -> c_int {
    // SAFETY: `pipe` is `pipe2` without flags.
    unsafe { pipe2(fds, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pipe2(fds: *mut c_int, flags: c_int) -> c_int {
    let mode = get_mode_flag(flags & libc::O_NONBLOCK != 0);
    // SAFETY: forwards the caller's arguments. On success the kernel has initialized `fds`.
    unsafe {
        record_on_success(real::pipe2()(fds, flags), || {
            for fd in fds.cast::<[c_int; 2]>().read() {
                Descriptor::register_fd(fd, Some(FdKind::Pipe), mode);
            }
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn eventfd(count: c_uint, flags: c_int) -> c_int {
    let mode = get_mode_flag(flags & libc::EFD_NONBLOCK != 0);
    // SAFETY: forwards the caller's arguments.
    let fd = unsafe { real::eventfd()(count, flags) };
    record_on_success(fd, || {
        Descriptor::register_fd(fd, Some(FdKind::Device), mode);
    })
}

#[allow(
    invalid_runtime_symbol_definitions,
    reason = "`C-unwind` has the calling convention of `C`, which would abort on a C++ exception"
)]
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn close(fd: c_int) -> c_int {
    preserve_errno(|| Descriptor::unregister_fd(fd));
    // SAFETY: forwards the caller's argument.
    unsafe { real::close()(fd) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fclose(stream: *mut libc::FILE) -> c_int {
    // SAFETY: the caller passes an open `stream`.
    unsafe {
        preserve_errno(|| Descriptor::unregister_fd(libc::fileno(stream)));
        real::fclose()(stream)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pclose(stream: *mut libc::FILE) -> c_int {
    // SAFETY: the caller passes an open `stream`.
    unsafe {
        preserve_errno(|| Descriptor::unregister_fd(libc::fileno(stream)));
        run_blocking("pclose", || real::pclose()(stream))
    }
}

/// `fs::read` calls this for the file's size. Recording the kind here saves its `read` an `fstat`.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn statx(
    fd: c_int,
    path: *const libc::c_char,
    flags: c_int,
    mask: c_uint,
    metadata: *mut libc::statx,
) -> c_int {
    // SAFETY: forwards the caller's arguments. On success the kernel has read `path` and initialized
    // `metadata`.
    unsafe {
        let status = glibc_fallback::statx()(fd, path, flags, mask, metadata);
        record_on_success(status, || {
            let describes_fd = path.is_null() || *path == 0;
            if describes_fd && u32::from((*metadata).stx_mode) & libc::S_IFMT == libc::S_IFREG {
                update_hints(fd, |file| file.record_kind(FdKind::File));
            }
        })
    }
}

/// Records that `new_fd`, unless it is -1, shares the open file of `old_fd`. Returns `new_fd`.
fn register_duplicate(old_fd: c_int, new_fd: c_int) -> c_int {
    record_on_success(new_fd, || {
        update_hints(old_fd, |old| {
            old.update_flags(UNSHARED, DUPLICATED);
            old.register_derived_fd(new_fd, old.get_cached_kind(), DUPLICATED);
        });
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dup(fd: c_int) -> c_int {
    // SAFETY: forwards the caller's argument.
    register_duplicate(fd, unsafe { real::dup()(fd) })
}

fn duplicate_onto(old_fd: c_int, new_fd: c_int, original: impl FnOnce() -> c_int) -> c_int {
    if old_fd == new_fd {
        return original();
    }
    preserve_errno(|| Descriptor::unregister_fd(new_fd));
    register_duplicate(old_fd, original())
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dup2(old_fd: c_int, new_fd: c_int) -> c_int {
    // SAFETY: forwards the caller's arguments.
    duplicate_onto(old_fd, new_fd, || unsafe { real::dup2()(old_fd, new_fd) })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dup3(old_fd: c_int, new_fd: c_int, flags: c_int) -> c_int {
    // SAFETY: forwards the caller's arguments.
    duplicate_onto(old_fd, new_fd, || unsafe {
        real::dup3()(old_fd, new_fd, flags)
    })
}

pub unsafe extern "C-unwind" fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: the caller's `command`, or a lock command that takes the same `argument`.
    let call_with = move |command| unsafe { real::fcntl()(fd, command, argument) };
    run_fcntl(fd, command, argument, call_with)
}

pub unsafe extern "C-unwind" fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
    // SAFETY: as in `fcntl`.
    let call_with = move |command| unsafe { glibc_fallback::fcntl64()(fd, command, argument) };
    run_fcntl(fd, command, argument, call_with)
}

fn run_fcntl(
    fd: c_int,
    command: c_int,
    argument: usize,
    call_with: impl Fn(c_int) -> c_int + Copy,
) -> c_int {
    let original = move || call_with(command);
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => register_duplicate(fd, original()),
        libc::F_SETFL => record_on_success(original(), || {
            let is_nonblocking = argument as c_int & libc::O_NONBLOCK != 0;
            update_hints(fd, |descriptor| {
                descriptor.record_nonblocking(is_nonblocking)
            });
        }),
        F_SETOWN_EX if argument != 0 => {
            // SAFETY: the argument of this command is an owner type and an id.
            match unsafe { (argument as *const [c_int; 2]).read() } {
                [F_OWNER_TID, tid] if tid > 0 => {
                    let owner = [F_OWNER_TID, resolve_for_change(tid)];
                    // SAFETY: the kernel only reads `owner`.
                    unsafe { real::fcntl()(fd, command, &raw const owner) }
                }
                _ => original(),
            }
        }
        libc::F_SETLKW => lock_record(fd, || call_with(libc::F_SETLK), original),
        F_SETLKW64 => lock_record(fd, || call_with(F_SETLK64), original),
        libc::F_OFD_SETLKW => lock_record(fd, || call_with(libc::F_OFD_SETLK), original),
        _ => original(),
    }
}

pub unsafe extern "C-unwind" fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_int) -> c_int {
    // SAFETY: forwards the caller's arguments. If `FIONBIO` succeeds, `argument` is readable.
    unsafe {
        let status = real::ioctl()(fd, request, argument);
        if request as c_uint != libc::FIONBIO as c_uint {
            return status;
        }
        record_on_success(status, || {
            let is_nonblocking = argument.read_unaligned() != 0;
            update_hints(fd, |descriptor| {
                descriptor.record_nonblocking(is_nonblocking)
            });
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
) -> c_int {
    // SAFETY: forwards the caller's arguments. On success `value` is readable as the option's type.
    unsafe {
        let status = real::setsockopt()(fd, level, name, value, length);
        if level != libc::SOL_SOCKET {
            return status;
        }
        let record_option = |socket: Descriptor| {
            let read_timeval = || value.cast::<timeval>().read_unaligned().to_parts();
            let read_timeval64 = || value.cast::<[i64; 2]>().read_unaligned();
            let (interest, timeout) = match name {
                libc::SO_RCVTIMEO => (Read, read_timeval()),
                libc::SO_SNDTIMEO => (Write, read_timeval()),
                SO_RCVTIMEO_NEW => (Read, read_timeval64()),
                SO_SNDTIMEO_NEW => (Write, read_timeval64()),
                libc::SO_RCVLOWAT if value.cast::<c_int>().read_unaligned() > 1 => {
                    return socket.update_flags(0, HAS_LOW_WATERMARK);
                }
                _ => return,
            };
            socket.record_timeout(interest, convert_timeval(timeout).unwrap_or_default());
        };
        record_on_success(status, || update_hints(fd, record_option))
    }
}
