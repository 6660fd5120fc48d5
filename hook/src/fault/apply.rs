//! Applies the action of a matching rule, inside a hook.

use super::registry::match_rules;
use super::rule::{Action, READ_CALLS, WRITE_CALLS};
use crate::support::abort::reset_connections;
use crate::support::call::Call;
use crate::support::descriptor::{Descriptor, FdKind};
use crate::support::errno::{Errno, Result};
use crate::support::real;
use libc::{c_int, sockaddr, socklen_t};
use std::net::SocketAddr;
use std::slice;
use std::time::Duration;
use tambour_reactor::metrics::{get_peer_address, parse_socket_address};
use tambour_reactor::{Interest, MonotonicTime, Wait, WaitOutcome, is_io_abortable, yield_now};

/// Applies delays, switches and errors to any call but `connect`, whose peer is an argument.
#[inline]
pub(crate) fn apply_faults(call: Call) -> Result<()> {
    match call.name {
        "connect" => Ok(()),
        _ => apply_faults_for_peer(call, || get_peer_address(call.fd)),
    }
}

/// # Safety
/// `peer` is null or has `length` readable bytes.
pub(crate) unsafe fn apply_connect_faults(
    call: Call,
    peer: *const sockaddr,
    length: socklen_t,
) -> Result<()> {
    // SAFETY: called only if `peer` is not null.
    let get_bytes = || unsafe { slice::from_raw_parts(peer.cast(), length as usize) };
    apply_faults_for_peer(call, || {
        parse_socket_address((!peer.is_null()).then(get_bytes)?)
    })
}

fn apply_faults_for_peer(call: Call, find_peer: impl FnOnce() -> Option<SocketAddr>) -> Result<()> {
    let (mut delay, mut should_yield) = (Duration::ZERO, false);
    let mut first_error: Option<(u64, c_int)> = None;
    let is_applicable = |action| !matches!(action, Action::Shorten(_));
    match_rules(
        call,
        find_peer,
        is_applicable,
        |action, sequence| match action {
            Action::Delay(duration) => delay = delay.saturating_add(duration),
            Action::Error(errno) => {
                first_error = first_error.into_iter().chain([(sequence, errno)]).min()
            }
            _ => should_yield = true,
        },
    );
    if should_yield {
        yield_now();
    }
    if !delay.is_zero() {
        delay_call(call, delay)?;
    }
    first_error.map_or(Ok(()), |(_, errno)| Err(Errno(errno)))
}

/// Parks for `delay`, or fails with `EAGAIN` after a blocking socket's shorter timeout.
fn delay_call(call: Call, delay: Duration) -> Result<()> {
    let interest = match call.name {
        name if READ_CALLS.contains(&name) => Some(Interest::Read),
        name => WRITE_CALLS.contains(&name).then_some(Interest::Write),
    };
    let timeout = interest.and_then(|interest| {
        let socket = Descriptor::new(call.fd).ok()?;
        let timeout = socket.query_timeout(interest)?;
        (timeout < delay && socket.is_nonblocking() == Ok(false)).then_some(timeout)
    });
    let deadline = MonotonicTime::now() + timeout.unwrap_or(delay);
    let mut wait = Wait::new("injected delay").until(deadline);
    if is_io_abortable() {
        wait = wait.cancellable();
    }
    // The delay simulates a slow peer, so cancellation resets the connection as in a real wait.
    if wait.sleep() == WaitOutcome::Cancelled {
        reset_connections(call.fd);
        return Ok(());
    }
    timeout.map_or(Ok(()), |_| Err(Errno::AGAIN))
}

/// The smallest byte limit among the rules that shorten `call`.
#[inline]
pub(crate) fn find_length_limit(call: Call, get_length: impl Fn() -> usize) -> Option<usize> {
    let is_applicable = |action| {
        matches!(action, Action::Shorten(limit) if limit < get_length())
            && Descriptor::new(call.fd).is_ok_and(allows_partial_transfer)
    };
    let mut min_limit = None;
    match_rules(
        call,
        || get_peer_address(call.fd),
        is_applicable,
        |action, _| {
            if let Action::Shorten(limit) = action {
                min_limit = Some(limit.min(min_limit.unwrap_or(limit)));
            }
        },
    );
    min_limit
}

/// Datagrams and the records of event descriptors are indivisible. After a short count, an event
/// loop waits for a new edge, which [`retrigger_edge`] can cause only on TCP.
fn allows_partial_transfer(descriptor: Descriptor) -> bool {
    match descriptor.get_kind() {
        Ok(FdKind::Tcp | FdKind::File) => true,
        Ok(FdKind::Stream | FdKind::Pipe | FdKind::Fifo) => {
            descriptor.is_nonblocking() == Ok(false)
        }
        _ => false,
    }
}

/// Makes a TCP socket that is still ready report a new edge. The kernel does so whenever a low
/// watermark is set, even to its current value.
pub(crate) fn retrigger_edge(fd: c_int, interest: Interest) {
    let (level, option) = match interest {
        Interest::Read => (libc::SOL_SOCKET, libc::SO_RCVLOWAT),
        Interest::Write => (libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT),
    };
    let (mut value, mut length) = (0, size_of::<c_int>() as socklen_t);
    let value = std::ptr::from_mut::<c_int>(&mut value).cast();
    // SAFETY: each option is one integer.
    unsafe {
        if libc::getsockopt(fd, level, option, value, &mut length) == 0 {
            real::setsockopt()(fd, level, option, value, length);
        }
    }
}
