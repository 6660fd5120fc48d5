//! Sleeping and yielding.

use crate::support::call::Call;
use crate::support::errno::{Errno, Result};
use crate::support::real;
use crate::support::timeout::{ClockDeadline, TimeValue, read_timeout};
use libc::{CLOCK_MONOTONIC, CLOCK_REALTIME, c_int, c_uint, clockid_t, timespec};
use std::time::Duration;
use tambour_reactor::{MonotonicTime, Wait, WaitOutcome, run_blocking, yield_now};

fn sleep_until(call: Call, deadline: MonotonicTime) -> Result<c_int> {
    loop {
        match Wait::new(call.name).until(deadline).interruptible().sleep() {
            WaitOutcome::TimedOut => return Ok(0),
            WaitOutcome::Interrupted { .. } => return Err(Errno::INTR),
            _ => {}
        }
    }
}

/// If a signal interrupts the sleep, writes the remaining time to `remaining`.
fn sleep_for(
    call: Call,
    duration: Duration,
    remaining: Option<&mut impl TimeValue>,
) -> Result<c_int> {
    if duration.is_zero() {
        // Spin locks use a zero sleep to yield.
        yield_now();
        return Ok(0);
    }
    let deadline = MonotonicTime::now() + duration;
    sleep_until(call, deadline).inspect_err(|_| {
        if let Some(remaining) = remaining {
            *remaining = TimeValue::from_duration(deadline - MonotonicTime::now());
        }
    })
}

/// Fails with `EFAULT` if `time` is null.
///
/// # Safety
/// `time` is null or readable.
unsafe fn read_duration(time: *const impl TimeValue) -> Result<Duration> {
    // SAFETY: the caller guarantees that `time` is null or readable.
    unsafe { read_timeout(time) }?.ok_or(Errno(libc::EFAULT))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn nanosleep(time: *const timespec, remaining: *mut timespec) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe { run_nanosleep(time, remaining, || real::nanosleep()(time, remaining)) }
}

/// # Safety
/// As `nanosleep`, which `original` calls.
#[inline(always)]
pub unsafe fn run_nanosleep<T: TimeValue>(
    time: *const T,
    remaining: *mut T,
    original: impl Fn() -> c_int,
) -> c_int {
    // SAFETY: the caller guarantees that both pointers are null or valid. `time`, which may alias
    // `remaining`, is read first.
    let parking = |call| unsafe { sleep_for(call, read_duration(time)?, remaining.as_mut()) };
    Call::new("nanosleep").dispatch(original, parking)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn clock_nanosleep(
    clock: clockid_t,
    flags: c_int,
    time: *const timespec,
    remaining: *mut timespec,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::clock_nanosleep()(clock, flags, time, remaining);
        run_clock_nanosleep(clock, flags, time, remaining, original)
    }
}

/// Returns an error number, and leaves `errno` unchanged.
///
/// # Safety
/// As `clock_nanosleep`, which `original` calls.
#[inline(always)]
pub unsafe fn run_clock_nanosleep<T: TimeValue>(
    clock: clockid_t,
    flags: c_int,
    time: *const T,
    remaining: *mut T,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    // SAFETY: as in `run_nanosleep`.
    let parking = |call: Call| unsafe {
        if !matches!(clock, CLOCK_MONOTONIC | CLOCK_REALTIME) {
            return Ok(sleep_on_thread(call, original));
        }
        let duration = read_duration(time)?;
        if flags & libc::TIMER_ABSTIME == 0 {
            return sleep_for(call, duration, remaining.as_mut());
        }
        sleep_until_clock_time(call, clock, time)
    };
    Call::new("clock_nanosleep").dispatch(original, |call| {
        parking(call).or_else(|Errno(code)| Ok(code))
    })
}

/// This and the next function are out of line, to keep the stack of an ordinary sleep small.
#[inline(never)]
fn sleep_on_thread(call: Call, original: impl Fn() -> c_int) -> c_int {
    run_blocking(call.name, original)
}

/// # Safety
/// `time` is readable.
#[inline(never)]
unsafe fn sleep_until_clock_time(
    call: Call,
    clock: clockid_t,
    time: *const impl TimeValue,
) -> Result<c_int> {
    // SAFETY: the caller guarantees that `time` is readable.
    let deadline = unsafe { ClockDeadline::new(clock, time) }?;
    while !deadline.has_passed() {
        sleep_until(call, deadline.to_monotonic())?;
    }
    Ok(0)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn usleep(micros: c_uint) -> c_int {
    // SAFETY: forwards the caller's argument.
    let original = || unsafe { real::usleep()(micros) };
    Call::new("usleep").dispatch(original, |call| {
        sleep_for(
            call,
            Duration::from_micros(micros.into()),
            None::<&mut timespec>,
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sleep(seconds: c_uint) -> c_uint {
    // SAFETY: forwards the caller's argument.
    let original = || i64::from(unsafe { real::sleep()(seconds) });
    let remaining_seconds = Call::new("sleep").dispatch(original, |call| {
        let mut remaining = [0i64; 2];
        let _ = sleep_for(
            call,
            Duration::from_secs(seconds.into()),
            Some(&mut remaining),
        );
        Ok(remaining[0])
    });
    remaining_seconds as c_uint
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pause() -> c_int {
    // SAFETY: no preconditions.
    let original = || unsafe { real::pause()() };
    Call::new("pause").dispatch(original, |call| sleep_until(call, MonotonicTime::NEVER))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sched_yield() -> c_int {
    // SAFETY: no preconditions.
    let original = || unsafe { real::sched_yield()() };
    Call::new("sched_yield").dispatch(original, |_| {
        yield_now();
        Ok(0)
    })
}
