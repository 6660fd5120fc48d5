//! `connect` and `accept`, neither of which has a per-call non-blocking flag.
//!
//! `accept` polls first. `connect` sets `O_NONBLOCK` for one system call, which is allowed only
//! while no duplicate and no other process can observe the flag.

use super::dispatch::{dispatch_io, hand_off_io};
use crate::support::call::{Call, call_directly};
use crate::support::descriptor::{Descriptor, FdKind, UNSHARED, get_mode_flag};
use crate::support::errno::{Errno, Result, check_status, preserve_errno};
use crate::support::real;
use crate::support::retry::{ACCEPT, RetryLoop, resolve_wait};
use libc::{c_int, sockaddr, socklen_t};
use tambour_reactor::{Interest, hold_preemption, is_cancelled, is_io_abortable};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn connect(fd: c_int, peer: *const sockaddr, length: socklen_t) -> c_int {
    // SAFETY: forwards the caller's arguments.
    let original = || unsafe { real::connect()(fd, peer, length) };
    dispatch_io(Call::with_fd("connect", fd), original, |call| {
        // SAFETY: the caller passes `length` readable bytes at `peer`.
        #[cfg(feature = "faults")]
        unsafe { crate::fault::apply_connect_faults(call, peer, length) }?;
        connect_parking(call, original)
    })
}

fn connect_parking(call: Call, original: impl Fn() -> c_int + Copy) -> Result<c_int> {
    let socket = Descriptor::new(call.fd)?;
    // `SOCK_SEQPACKET` has the same kind as `SOCK_DGRAM`, but its `connect` can wait.
    let is_connectionless = || {
        socket.get_cached_kind() == Some(FdKind::Datagram)
            && socket.query_option(libc::SO_TYPE) == Ok(libc::SOCK_DGRAM)
    };
    if socket.is_known_nonblocking() || is_connectionless() {
        return call_directly(original);
    }
    let status_flags = socket.query_status_flags()?;
    if status_flags & libc::O_NONBLOCK != 0 {
        return call_directly(original);
    }
    if !socket.has_flag(UNSHARED) {
        return hand_off_connect(call, socket, original);
    }
    // SAFETY: `F_SETFL` takes an integer.
    let set_flags =
        |flags: c_int| check_status(unsafe { real::fcntl()(call.fd, libc::F_SETFL, flags) });
    let preemption_guard = hold_preemption();
    set_flags(status_flags | libc::O_NONBLOCK)?;
    let first_result = check_status(original());
    set_flags(status_flags)?;
    drop(preemption_guard);
    match first_result {
        Err(in_progress @ Errno(libc::EINPROGRESS | libc::EALREADY)) => {
            let mut retry = RetryLoop::with_descriptor(call, socket, Interest::Write);
            let result = retry.call_when_ready(|| complete_connect(socket, original));
            resolve_wait(result, Err(in_progress), || {
                hand_off_connect(call, socket, original)
            })
        }
        // A Unix listener's backlog is full, and no event reports when it has space.
        Err(Errno::AGAIN) => call.hand_off(original),
        result => result,
    }
}

fn hand_off_connect(call: Call, socket: Descriptor, original: impl Fn() -> c_int) -> Result<c_int> {
    // After a reset, `original` would begin a new handshake.
    if is_io_abortable() && is_cancelled() && socket.get_kind() == Ok(FdKind::Tcp) {
        socket.disconnect();
        return Err(Errno(libc::ECONNRESET));
    }
    hand_off_io(call, original)
}

/// Leaves `socket` as a blocking `connect` would: connected, or able to connect again.
fn complete_connect(socket: Descriptor, original: impl Fn() -> c_int) -> Result<c_int> {
    match socket.query_option(libc::SO_ERROR)? {
        0 => call_directly(original).or_else(|errno| match errno {
            Errno(libc::EISCONN) => Ok(0),
            _ => Err(errno),
        }),
        error_code => {
            socket.disconnect();
            Err(Errno(error_code))
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn accept(
    fd: c_int,
    peer: *mut sockaddr,
    length: *mut socklen_t,
) -> c_int {
    // SAFETY: `accept` is `accept4` without flags.
    unsafe { accept4(fd, peer, length, 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn accept4(
    fd: c_int,
    peer: *mut sockaddr,
    length: *mut socklen_t,
    flags: c_int,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    let original = || unsafe { real::accept4()(fd, peer, length, flags) };
    let parking = |call| accept_parking(call, original);
    let accepted_fd = dispatch_io(Call::with_fd(ACCEPT, fd), original, parking);
    if accepted_fd >= 0
        && let Ok(listener) = Descriptor::new(fd)
    {
        let mode = get_mode_flag(flags & libc::SOCK_NONBLOCK != 0);
        let kind = listener.get_cached_kind().filter(|kind| kind.is_socket());
        preserve_errno(|| listener.register_derived_fd(accepted_fd, kind, mode));
    }
    accepted_fd
}

fn accept_parking(call: Call, original: impl Fn() -> c_int + Copy) -> Result<c_int> {
    let listener = Descriptor::new(call.fd)?;
    if listener.is_nonblocking()? {
        return call_directly(original);
    }
    let mut retry = RetryLoop::with_descriptor(call, listener, Interest::Read);
    let result = retry.call_when_ready(|| call_directly(original));
    resolve_wait(result, Err(Errno::AGAIN), || hand_off_io(call, original))
}
