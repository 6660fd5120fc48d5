//! POSIX semaphores.

use super::contention::{Access, LockWait, SignalPolicy, notify_release};
use super::glibc_layout::is_shared_semaphore;
use crate::support::call::Call;
use crate::support::errno::{Errno, check_status};
use crate::support::timeout::{ClockDeadline, NO_TIMEOUT, TimeValue};
use crate::support::{glibc_fallback, real};
use libc::{CLOCK_REALTIME, EBUSY, c_int, clockid_t, sem_t, timespec};

/// # Safety
/// `semaphore` is live, and `time` is null or readable.
#[inline(always)]
pub unsafe fn acquire_semaphore(
    semaphore: *mut sem_t,
    clock: clockid_t,
    time: *const impl TimeValue,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    // SAFETY: the caller guarantees that `semaphore` and `time` are valid.
    Call::new("sem_wait").dispatch(original, move |call| unsafe {
        let deadline = ClockDeadline::new(clock, time)?;
        let try_acquire = || check_status(libc::sem_trywait(semaphore)).unwrap_or(EBUSY);
        if try_acquire() == 0 {
            return Ok(0);
        }
        if is_shared_semaphore(semaphore) {
            return call.hand_off(original);
        }
        let wait = LockWait {
            call,
            address: semaphore as usize,
            access: Access::Exclusive,
            deadline,
            signal_policy: match time.is_null() {
                true => SignalPolicy::FailUnlessRestart,
                false => SignalPolicy::Fail,
            },
        };
        match wait.run(&try_acquire) {
            0 => Ok(0),
            code => Err(Errno(code)),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sem_wait(semaphore: *mut sem_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    unsafe {
        let original = || real::sem_wait()(semaphore);
        acquire_semaphore(semaphore, CLOCK_REALTIME, NO_TIMEOUT, original)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sem_timedwait(semaphore: *mut sem_t, time: *const timespec) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::sem_timedwait()(semaphore, time);
        acquire_semaphore(semaphore, CLOCK_REALTIME, time, original)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sem_clockwait(
    semaphore: *mut sem_t,
    clock: clockid_t,
    time: *const timespec,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || glibc_fallback::sem_clockwait()(semaphore, clock, time);
        acquire_semaphore(semaphore, clock, time, original)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sem_post(semaphore: *mut sem_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    let status = unsafe { real::sem_post()(semaphore) };
    notify_release(semaphore, false);
    status
}
