//! `poll` and `select`: call the kernel with a zero timeout, and park until any of the descriptors
//! has an edge.

use super::dispatch::dispatch_io;
use crate::support::abort::run_abortable;
use crate::support::call::{Call, call_directly};
use crate::support::descriptor::Descriptor;
use crate::support::errno::{Errno, Result, require_nonzero};
use crate::support::real;
use crate::support::retry::{RetryLoop, WaitError, resolve_wait};
use crate::support::timeout::{
    TimeValue, compute_deadline, convert_millis, convert_timeval, read_timeout,
};
use libc::{c_int, c_short, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use std::time::Duration;
use std::{ptr, slice};
use tambour_reactor::{FdWatch, Interest, MonotonicTime};

/// `poll_now` makes the call with a zero timeout.
fn wait_for_any(
    call: Call,
    timeout: Option<Duration>,
    mask: *const sigset_t,
    interests: impl Iterator<Item = (c_int, Interest)>,
    mut poll_now: impl FnMut() -> c_int,
    original: impl Fn() -> c_int,
) -> Result<c_int> {
    if timeout == Some(Duration::ZERO) && mask.is_null() {
        return call_directly(poll_now);
    }
    let create_watch = |(fd, interest)| Some(Descriptor::new(fd).ok()?.create_watch(interest));
    let mut watches: Vec<FdWatch> = interests.filter_map(create_watch).collect();
    let result = match mask.is_null() {
        true => RetryLoop::with_deadline(call, compute_deadline(timeout)).run(&mut watches, || {
            require_nonzero(call_directly(&mut poll_now)?)
        }),
        false => Err(WaitError::NotPollable),
    };
    resolve_wait(result, Ok(0), || {
        let fds = watches.iter().map(|watch| watch.fd_state.fd());
        run_abortable(fds, || call.hand_off_with_mask(original))
    })
}

/// # Safety
/// `entries` is null or points to `count` entries.
unsafe fn poll_parking(
    call: Call,
    entries: *mut pollfd,
    count: nfds_t,
    timeout: Option<Duration>,
    mask: *const sigset_t,
    original: impl Fn() -> c_int,
) -> Result<c_int> {
    const WRITE_EVENTS: c_short = libc::POLLOUT | libc::POLLWRNORM | libc::POLLWRBAND;
    const READ_EVENTS: c_short = !(WRITE_EVENTS | libc::POLLERR | libc::POLLHUP | libc::POLLNVAL);
    let entry_count = if entries.is_null() { 0 } else { count as usize };
    let interests = (0..entry_count).flat_map(|index| {
        // SAFETY: `index` is below `count`.
        let pollfd { fd, events, .. } = unsafe { *entries.add(index) };
        let is_write = events & WRITE_EVENTS != 0;
        // Errors and hang-ups are reported even with no `events`, and either interest sees them.
        let is_read = events & READ_EVENTS != 0 || !is_write;
        [
            is_read.then_some((fd, Interest::Read)),
            is_write.then_some((fd, Interest::Write)),
        ]
    });
    // SAFETY: the caller guarantees that `entries` is valid.
    let poll_now = || unsafe { real::poll()(entries, count, 0) };
    wait_for_any(call, timeout, mask, interests.flatten(), poll_now, original)
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn poll(entries: *mut pollfd, count: nfds_t, millis: c_int) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::poll()(entries, count, millis);
        dispatch_io(Call::new("poll"), original, |call| {
            poll_parking(
                call,
                entries,
                count,
                convert_millis(millis),
                ptr::null(),
                original,
            )
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ppoll(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::ppoll()(entries, count, timeout, mask);
        run_ppoll(entries, count, timeout, mask, original)
    }
}

/// # Safety
/// As `ppoll`, which `original` calls.
#[inline(always)]
pub unsafe fn run_ppoll(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: *const impl TimeValue,
    mask: *const sigset_t,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    // SAFETY: the caller guarantees that `entries` and `timeout` are valid.
    dispatch_io(Call::new("ppoll"), original, |call| unsafe {
        poll_parking(call, entries, count, read_timeout(timeout)?, mask, original)
    })
}

/// # Safety
/// Each of `sets` is null or holds `fd_limit` bits.
unsafe fn select_parking(
    call: Call,
    fd_limit: c_int,
    sets: [*mut fd_set; 3],
    timeout: Option<Duration>,
    mask: *const sigset_t,
    original: impl Fn() -> c_int,
) -> Result<c_int> {
    const WORD_BITS: usize = usize::BITS as usize;
    let bit_count = usize::try_from(fd_limit).map_err(|_| Errno::INVAL)?;
    // Some callers pass `RLIMIT_NOFILE` with sets of `FD_SETSIZE` bits, relying on the kernel to stop
    // at the end of its descriptor table, whose size only the kernel knows.
    if bit_count > libc::FD_SETSIZE && !is_open(fd_limit - 1) {
        return call.hand_off_with_mask(original);
    }
    // Each call overwrites the sets with its result, so their input values are saved.
    let saved_sets = sets.map(|set| {
        if set.is_null() {
            return Vec::new();
        }
        // SAFETY: the caller guarantees that `set` holds `bit_count` bits.
        unsafe { slice::from_raw_parts(set.cast::<usize>(), bit_count.div_ceil(WORD_BITS)) }
            .to_vec()
    });
    let restore_sets = || {
        for (set, saved) in sets
            .iter()
            .zip(&saved_sets)
            .filter(|(set, _)| !set.is_null())
        {
            // SAFETY: `saved` was copied from `set`.
            unsafe { ptr::copy_nonoverlapping(saved.as_ptr(), set.cast(), saved.len()) };
        }
    };
    let set_interests = [Interest::Read, Interest::Write, Interest::Read];
    let interests = saved_sets
        .iter()
        .zip(set_interests)
        .flat_map(|(set, interest)| {
            (0..bit_count.min(set.len() * WORD_BITS))
                .filter(|fd| set[fd / WORD_BITS] >> (fd % WORD_BITS) & 1 != 0)
                .map(move |fd| (fd as c_int, interest))
        });
    let poll_now = || {
        restore_sets();
        let mut zero_timeout = timeval::from_parts([0, 0]);
        // SAFETY: the caller guarantees that `sets` are valid.
        unsafe { real::select()(fd_limit, sets[0], sets[1], sets[2], &mut zero_timeout) }
    };
    let original = || {
        restore_sets();
        original()
    };
    wait_for_any(call, timeout, mask, interests, poll_now, original).inspect_err(|_| restore_sets())
}

fn is_open(fd: c_int) -> bool {
    Descriptor::new(fd)
        .and_then(Descriptor::query_status_flags)
        .is_ok()
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn select(
    fd_limit: c_int,
    read_set: *mut fd_set,
    write_set: *mut fd_set,
    except_set: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::select()(fd_limit, read_set, write_set, except_set, timeout);
        run_select(
            fd_limit,
            [read_set, write_set, except_set],
            timeout,
            original,
        )
    }
}

/// Like Linux, writes the remaining time back to `timeout`.
///
/// # Safety
/// As `select`, which `original` calls.
#[inline(always)]
pub unsafe fn run_select(
    fd_limit: c_int,
    sets: [*mut fd_set; 3],
    timeout: *mut impl TimeValue,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    // SAFETY: the caller guarantees that `sets` and `timeout` are valid.
    dispatch_io(Call::new("select"), original, |call| unsafe {
        let duration = timeout.as_ref().copied().map(convert_timeval).transpose()?;
        let deadline = compute_deadline(duration);
        let result = select_parking(call, fd_limit, sets, duration, ptr::null(), original);
        if let Some(timeout) = timeout.as_mut() {
            let remaining = deadline - MonotonicTime::now();
            let parts = [remaining.as_secs() as i64, remaining.subsec_micros().into()];
            *timeout = TimeValue::from_parts(parts);
        }
        result
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pselect(
    fd_limit: c_int,
    read_set: *mut fd_set,
    write_set: *mut fd_set,
    except_set: *mut fd_set,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::pselect()(fd_limit, read_set, write_set, except_set, timeout, mask);
        run_pselect(
            fd_limit,
            [read_set, write_set, except_set],
            timeout,
            mask,
            original,
        )
    }
}

/// # Safety
/// As `pselect`, which `original` calls.
#[inline(always)]
pub unsafe fn run_pselect(
    fd_limit: c_int,
    sets: [*mut fd_set; 3],
    timeout: *const impl TimeValue,
    mask: *const sigset_t,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    // SAFETY: the caller guarantees that `sets` and `timeout` are valid.
    dispatch_io(Call::new("pselect"), original, |call| unsafe {
        select_parking(call, fd_limit, sets, read_timeout(timeout)?, mask, original)
    })
}
