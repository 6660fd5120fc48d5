//! `read` and `write`, and their socket and vectored variants.
//!
//! Each hook gives [`Transfer`] two closures: `original`, and `call_with_flags`, the equivalent
//! socket call with the given `MSG_` flags.

use super::dispatch::{dispatch_io, hand_off_io};
use super::transfer::{Transfer, create_iovec, create_msghdr};
use crate::support::call::{Call, call_directly};
use crate::support::descriptor::{Descriptor, FdKind};
use crate::support::errno::{Errno, Result};
use crate::support::real;
use libc::{c_int, c_void, iovec, msghdr, sockaddr, socklen_t};
use std::slice;
use tambour_reactor::Interest::{self, Read, Write};

/// Runs a call on one buffer. `flags` is `None` if the call takes none.
///
/// # Safety
/// `buffer` is valid for the direction of `interest`.
#[inline(always)]
unsafe fn transfer_buffer(
    call: Call,
    interest: Interest,
    buffer: iovec,
    flags: Option<c_int>,
    original: impl Fn() -> isize + Copy,
    call_with_flags: impl Fn(c_int) -> isize,
) -> isize {
    dispatch_io(call, original, move |call| {
        let buffers = [buffer];
        // SAFETY: the caller guarantees that `buffer` is valid.
        unsafe { Transfer::new(call, interest, &buffers, flags, false) }
            .run(original, call_with_flags)
    })
}

/// Runs a call on the buffers of `message`.
///
/// # Safety
/// `message` is null, or valid together with its buffers for the direction of `interest`.
unsafe fn transfer_message(
    call: Call,
    interest: Interest,
    message: *const msghdr,
    flags: Option<c_int>,
    original: impl Fn() -> isize,
    call_with_flags: impl Fn(c_int) -> isize,
) -> Result<isize> {
    // SAFETY: the caller guarantees that `message` and its buffers are valid.
    let transfer = unsafe {
        // For invalid arguments, the kernel chooses the error.
        let Some(message) = message.as_ref() else {
            return call_directly(original);
        };
        let buffers = match message.msg_iovlen {
            0 => &[],
            count if !message.msg_iov.is_null() && count <= libc::UIO_MAXIOV as usize => {
                slice::from_raw_parts(message.msg_iov, count)
            }
            _ => return call_directly(original),
        };
        Transfer::new(call, interest, buffers, flags, message.msg_controllen != 0)
    };
    transfer.run(original, call_with_flags)
}

#[allow(
    invalid_runtime_symbol_definitions,
    reason = "`C-unwind` has the calling convention of `C`, which would abort on a C++ exception"
)]
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn read(fd: c_int, data: *mut c_void, length: usize) -> isize {
    let (call, buffer) = (Call::with_fd("read", fd), create_iovec(data, length));
    // SAFETY: forwards the caller's arguments, to `read` or to its equivalent for a socket.
    unsafe {
        let original = move || real::read()(fd, data, length);
        let call_with_flags = move |flags| real::recv()(fd, data, length, flags);
        transfer_buffer(call, Read, buffer, None, original, call_with_flags)
    }
}

#[allow(
    invalid_runtime_symbol_definitions,
    reason = "`C-unwind` has the calling convention of `C`, which would abort on a C++ exception"
)]
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn write(fd: c_int, data: *const c_void, length: usize) -> isize {
    let (call, buffer) = (Call::with_fd("write", fd), create_iovec(data, length));
    // SAFETY: forwards the caller's arguments, to `write` or to its equivalent for a socket.
    unsafe {
        let original = move || real::write()(fd, data, length);
        let call_with_flags = move |flags| real::send()(fd, data, length, flags);
        transfer_buffer(call, Write, buffer, None, original, call_with_flags)
    }
}

/// Defines hooks for socket calls that take one buffer and `MSG_` flags.
macro_rules! define_socket_hooks {
    ($($interest:ident fn $name:ident($data:ty $(, $argument:ident: $type:ty)*);)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C-unwind" fn $name(
            fd: c_int,
            data: $data,
            length: usize,
            flags: c_int,
            $($argument: $type),*
        ) -> isize {
            let (call, buffer) = (Call::with_fd(stringify!($name), fd), create_iovec(data, length));
            // SAFETY: forwards the caller's arguments, except for `flags`.
            unsafe {
                let call_with_flags = move |flags| real::$name()(fd, data, length, flags, $($argument),*);
                let original = move || call_with_flags(flags);
                transfer_buffer(call, $interest, buffer, Some(flags), original, call_with_flags)
            }
        }
    )*};
}

define_socket_hooks! {
    Read fn recv(*mut c_void);
    Read fn recvfrom(*mut c_void, peer: *mut sockaddr, peer_length: *mut socklen_t);
    Write fn send(*const c_void);
}

/// Sends a datagram to an explicit Unix address. The kernel reports readiness only for a connected
/// peer, so if the recipient's queue is full the call is handed off.
fn send_to_unix_address(
    call: Call,
    original: impl Fn() -> isize,
    call_with_flags: impl Fn(c_int) -> isize,
    flags: c_int,
) -> Result<isize> {
    match call_directly(|| call_with_flags(flags | libc::MSG_DONTWAIT)) {
        Err(Errno::AGAIN)
            if flags & libc::MSG_DONTWAIT == 0
                && !Descriptor::new(call.fd)?.is_known_nonblocking() =>
        {
            hand_off_io(call, original)
        }
        result => result,
    }
}

/// Whether `peer` addresses a datagram from Unix socket `fd`.
///
/// # Safety
/// `peer` is null, or readable for `length` bytes.
unsafe fn is_unix_datagram(fd: c_int, peer: *const sockaddr, length: socklen_t) -> bool {
    let has_family = !peer.is_null() && length as usize >= size_of::<libc::sa_family_t>();
    // SAFETY: the family is the first field, and the caller guarantees that it is readable.
    has_family
        && c_int::from(unsafe { peer.cast::<libc::sa_family_t>().read_unaligned() })
            == libc::AF_UNIX
        && Descriptor::new(fd).and_then(Descriptor::get_kind) == Ok(FdKind::Datagram)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sendto(
    fd: c_int,
    data: *const c_void,
    length: usize,
    flags: c_int,
    peer: *const sockaddr,
    peer_length: socklen_t,
) -> isize {
    // SAFETY: forwards the caller's arguments, except for `flags`.
    unsafe {
        let call_with_flags =
            move |flags| real::sendto()(fd, data, length, flags, peer, peer_length);
        let original = move || call_with_flags(flags);
        dispatch_io(Call::with_fd("sendto", fd), original, |call| {
            if is_unix_datagram(fd, peer, peer_length) {
                return send_to_unix_address(call, original, call_with_flags, flags);
            }
            let buffers = [create_iovec(data, length)];
            Transfer::new(call, Write, &buffers, Some(flags), false).run(original, call_with_flags)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn readv(fd: c_int, buffers: *const iovec, count: c_int) -> isize {
    let create_message = move || create_msghdr(buffers, count as usize);
    // SAFETY: forwards the caller's arguments, to `readv` or to its equivalent for a socket.
    unsafe {
        let original = move || real::readv()(fd, buffers, count);
        let call_with_flags = move |flags| real::recvmsg()(fd, &mut create_message(), flags);
        dispatch_io(Call::with_fd("readv", fd), original, |call| {
            transfer_message(
                call,
                Read,
                &create_message(),
                None,
                original,
                call_with_flags,
            )
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn writev(fd: c_int, buffers: *const iovec, count: c_int) -> isize {
    let create_message = move || create_msghdr(buffers, count as usize);
    // SAFETY: forwards the caller's arguments, to `writev` or to its equivalent for a socket.
    unsafe {
        let original = move || real::writev()(fd, buffers, count);
        let call_with_flags = move |flags| real::sendmsg()(fd, &create_message(), flags);
        dispatch_io(Call::with_fd("writev", fd), original, |call| {
            transfer_message(
                call,
                Write,
                &create_message(),
                None,
                original,
                call_with_flags,
            )
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    // SAFETY: forwards the caller's arguments, except for `flags`.
    unsafe {
        let call_with_flags = move |flags| real::recvmsg()(fd, message, flags);
        let original = move || call_with_flags(flags);
        dispatch_io(Call::with_fd("recvmsg", fd), original, |call| {
            transfer_message(call, Read, message, Some(flags), original, call_with_flags)
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    // SAFETY: forwards the caller's arguments, except for `flags`.
    unsafe {
        let call_with_flags = move |flags| real::sendmsg()(fd, message, flags);
        let original = move || call_with_flags(flags);
        dispatch_io(Call::with_fd("sendmsg", fd), original, |call| {
            if message.as_ref().is_some_and(|message| {
                is_unix_datagram(fd, message.msg_name.cast(), message.msg_namelen)
            }) {
                return send_to_unix_address(call, original, call_with_flags, flags);
            }
            transfer_message(call, Write, message, Some(flags), original, call_with_flags)
        })
    }
}
