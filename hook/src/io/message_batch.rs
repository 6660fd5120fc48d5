//! `recvmmsg` and `sendmmsg`, which transfer several messages in one call.

use super::dispatch::{dispatch_io, hand_off_io};
use crate::support::call::{Call, call_directly};
use crate::support::descriptor::{Descriptor, FdKind};
use crate::support::errno::{Errno, Result, check_status};
use crate::support::real;
use crate::support::retry::{RetryLoop, resolve_wait};
use libc::{MSG_DONTWAIT, c_int, c_uint, mmsghdr, timespec};
use tambour_reactor::Interest::{self, Read, Write};

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> c_int {
    // SAFETY: forwards the caller's `messages` from `index` on.
    let call_from = |index: c_uint, flags| unsafe {
        real::recvmmsg()(
            fd,
            messages.wrapping_add(index as usize),
            count - index,
            flags,
            timeout,
        )
    };
    let original = || call_from(0, flags);
    dispatch_io(Call::with_fd("recvmmsg", fd), original, |call| {
        // The kernel checks `timeout` only between messages, which retries cannot reproduce.
        if !timeout.is_null() && flags & MSG_DONTWAIT == 0 {
            return hand_off_io(call, original);
        }
        let min_count = match flags & libc::MSG_WAITFORONE {
            0 => count,
            _ => count.min(1),
        };
        transfer_batch(call, Read, min_count, flags, call_from)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sendmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> c_int {
    let count = count.min(libc::UIO_MAXIOV as c_uint);
    // SAFETY: forwards the caller's `messages` from `index` on.
    let call_from = |index: c_uint, flags| unsafe {
        real::sendmmsg()(
            fd,
            messages.wrapping_add(index as usize),
            count - index,
            flags,
        )
    };
    let parking = |call| transfer_batch(call, Write, count, flags, call_from);
    dispatch_io(
        Call::with_fd("sendmmsg", fd),
        || call_from(0, flags),
        parking,
    )
}

/// Transfers at least `min_count` messages. An error after the first returns the partial count.
fn transfer_batch(
    call: Call,
    interest: Interest,
    min_count: c_uint,
    flags: c_int,
    call_from: impl Fn(c_uint, c_int) -> c_int,
) -> Result<c_int> {
    let socket = Descriptor::new(call.fd)?;
    let original = || call_from(0, flags);
    if socket.is_known_nonblocking() || flags & (MSG_DONTWAIT | libc::MSG_ERRQUEUE) != 0 {
        return call_directly(original);
    }
    if socket.get_kind()? != FdKind::Datagram {
        // On a stream, a non-blocking attempt could stop in the middle of a message.
        return hand_off_io(call, original);
    }
    let mut total = 0;
    loop {
        // The socket's timeout applies to each message.
        let mut retry = RetryLoop::with_descriptor(call, socket, interest).with_restart(total == 0);
        let attempt = || check_status(call_from(total as c_uint, flags | MSG_DONTWAIT));
        match retry.run(&mut [socket.create_watch(interest)], attempt) {
            Ok(count) if count == 0 || (total + count) as c_uint >= min_count => {
                return Ok(total + count);
            }
            Ok(count) => total += count,
            Err(_) if total > 0 => return Ok(total),
            error => return resolve_wait(error, Err(Errno::AGAIN), || hand_off_io(call, original)),
        }
    }
}
