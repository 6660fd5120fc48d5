//! `epoll_wait`, in which drivers with a private event loop block. An epoll descriptor is readable
//! while it has events, so it is waited on like any other descriptor.

use super::dispatch::{dispatch_io, hand_off_io};
use crate::support::abort::run_abortable;
use crate::support::call::{Call, call_directly};
use crate::support::descriptor::{Descriptor, EDGE_TRIGGERED_ONLY, FdKind};
use crate::support::errno::{Result, preserve_errno, require_nonzero};
use crate::support::retry::{RetryLoop, resolve_wait};
use crate::support::timeout::{TimeValue, compute_deadline, convert_millis, read_timeout};
use crate::support::{glibc_fallback, real};
use libc::{c_int, epoll_event, sigset_t, timespec};
use std::ptr;
use std::time::Duration;
use tambour_reactor::Interest;

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_create1(flags: c_int) -> c_int {
    // SAFETY: forwards the caller's argument.
    let fd = unsafe { real::epoll_create1()(flags) };
    preserve_errno(|| Descriptor::register_fd(fd, Some(FdKind::Device), EDGE_TRIGGERED_ONLY));
    fd
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_ctl(
    epoll_fd: c_int,
    operation: c_int,
    fd: c_int,
    event: *mut epoll_event,
) -> c_int {
    // SAFETY: forwards the caller's arguments. If an addition or a change succeeds, `event` is
    // readable.
    unsafe {
        let status = real::epoll_ctl()(epoll_fd, operation, fd, event);
        if status == 0
            && operation != libc::EPOLL_CTL_DEL
            && (*event).events & libc::EPOLLET as u32 == 0
            && let Ok(epoll) = Descriptor::new(epoll_fd)
        {
            epoll.update_flags(EDGE_TRIGGERED_ONLY, 0);
        }
        status
    }
}

/// # Safety
/// `events` is writable for `capacity` events.
unsafe fn epoll_wait_parking(
    call: Call,
    events: *mut epoll_event,
    capacity: c_int,
    timeout: Option<Duration>,
    mask: *const sigset_t,
    original: impl Fn() -> c_int,
) -> Result<c_int> {
    if !mask.is_null() {
        return run_abortable([call.fd], || call.hand_off_with_mask(original));
    }
    // SAFETY: the caller guarantees that `events` is writable.
    let poll_now = || call_directly(|| unsafe { real::epoll_wait()(call.fd, events, capacity, 0) });
    let epoll = Descriptor::new(call.fd)?;
    if timeout == Some(Duration::ZERO) || capacity <= 0 {
        return poll_now();
    }
    let mut watches = [epoll.create_watch(Interest::Read)];
    // A level-triggered registration is reported again without a new edge, so such a set is never
    // known to be drained.
    let mut retry = RetryLoop::with_deadline(call, compute_deadline(timeout))
        .skip_attempt_if_drained(epoll.has_flag(EDGE_TRIGGERED_ONLY));
    let result = retry.run(&mut watches, || require_nonzero(poll_now()?));
    if result.is_ok_and(|count| count < capacity) && retry.has_parked() && !retry.is_verified() {
        epoll
            .state
            .set_drained(Interest::Read, watches[0].edge_count);
    }
    resolve_wait(result, Ok(0), || hand_off_io(call, original))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_wait(
    fd: c_int,
    events: *mut epoll_event,
    capacity: c_int,
    millis: c_int,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::epoll_wait()(fd, events, capacity, millis);
        dispatch_io(Call::with_fd("epoll_wait", fd), original, |call| {
            epoll_wait_parking(
                call,
                events,
                capacity,
                convert_millis(millis),
                ptr::null(),
                original,
            )
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_pwait(
    fd: c_int,
    events: *mut epoll_event,
    capacity: c_int,
    millis: c_int,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::epoll_pwait()(fd, events, capacity, millis, mask);
        dispatch_io(Call::with_fd("epoll_pwait", fd), original, |call| {
            epoll_wait_parking(
                call,
                events,
                capacity,
                convert_millis(millis),
                mask,
                original,
            )
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_pwait2(
    fd: c_int,
    events: *mut epoll_event,
    capacity: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || glibc_fallback::epoll_pwait2()(fd, events, capacity, timeout, mask);
        run_epoll_pwait2(fd, events, capacity, timeout, mask, original)
    }
}

/// # Safety
/// As `epoll_pwait2`, which `original` calls.
#[inline(always)]
pub unsafe fn run_epoll_pwait2(
    fd: c_int,
    events: *mut epoll_event,
    capacity: c_int,
    timeout: *const impl TimeValue,
    mask: *const sigset_t,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    // SAFETY: the caller guarantees that `events` and `timeout` are valid.
    dispatch_io(Call::with_fd("epoll_pwait2", fd), original, |call| unsafe {
        epoll_wait_parking(
            call,
            events,
            capacity,
            read_timeout(timeout)?,
            mask,
            original,
        )
    })
}
