//! pthread condition variables, reimplemented for threads as well as coroutines. glibc's wait
//! unlocks its mutex without calling the hook, so coroutines parked on that mutex would not wake.
//!
//! An emulated condition variable is only a key in the wait table. Its memory stays zero, as the
//! static initializer leaves it, except for a marker if it uses the monotonic clock. Any other
//! contents mean that it belongs to glibc, as the process-shared ones do.
//!
//! A condition wait is a POSIX cancellation point. A real thread therefore publishes the key that it
//! waits on, and the `pthread_cancel` hook wakes every published key.

use super::glibc_layout::mutex_needs_os_thread;
use super::kernel_owner::call_as_thread;
use super::mutex::{prepare_unhooked_unlock, pthread_mutex_lock, pthread_mutex_unlock};
use crate::support::timeout::{ClockDeadline, NO_TIMEOUT, TimeValue};
use crate::support::{glibc_fallback, real};
use libc::{
    CLOCK_MONOTONIC, CLOCK_REALTIME, c_int, clockid_t, pthread_cond_t, pthread_condattr_t,
    pthread_mutex_t, pthread_t, timespec,
};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;
use tambour_reactor::{
    MonotonicTime, Wait, WaitOutcome, can_park, run_blocking, run_uninterrupted, wake_waiters,
};

const CALL_NAME: &str = "pthread_cond_wait";
const MONOTONIC_MARKER: usize = u64::from_be_bytes(*b"tambour!") as usize;
const WORD_COUNT: usize = size_of::<pthread_cond_t>() / size_of::<usize>();
/// How often a thread that found no free slot in [`THREAD_WAIT_KEYS`] checks for cancellation.
const CANCEL_POLL_INTERVAL: Duration = Duration::from_secs(1);

unsafe extern "C-unwind" {
    fn pthread_testcancel();
}

/// The keys that real threads are waiting on. Zero is a free slot.
static THREAD_WAIT_KEYS: [AtomicUsize; 1024] = [const { AtomicUsize::new(0) }; 1024];
/// The number of `pthread_cancel` calls so far.
static CANCEL_COUNT: AtomicUsize = AtomicUsize::new(0);

/// The clock of an emulated condition variable, or `None` for one of glibc's.
///
/// # Safety
/// `condvar` is live.
#[inline]
unsafe fn get_emulated_clock(condvar: *mut pthread_cond_t) -> Option<clockid_t> {
    // SAFETY: the caller guarantees that `condvar` is live.
    let words = unsafe { &*condvar.cast::<[AtomicUsize; WORD_COUNT]>() };
    let clock = match words[0].load(Relaxed) {
        0 => CLOCK_REALTIME,
        MONOTONIC_MARKER => CLOCK_MONOTONIC,
        _ => return None,
    };
    let is_tail_zero = words[1..].iter().all(|word| word.load(Relaxed) == 0);
    is_tail_zero.then_some(clock)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cond_init(
    condvar: *mut pthread_cond_t,
    attributes: *const pthread_condattr_t,
) -> c_int {
    let (mut sharing, mut clock) = (libc::PTHREAD_PROCESS_PRIVATE, CLOCK_REALTIME);
    // SAFETY: the caller passes a writable `condvar`, and null or initialized `attributes`.
    unsafe {
        if !attributes.is_null() {
            libc::pthread_condattr_getpshared(attributes, &mut sharing);
            libc::pthread_condattr_getclock(attributes, &mut clock);
        }
        if sharing != libc::PTHREAD_PROCESS_PRIVATE {
            return real::pthread_cond_init()(condvar, attributes);
        }
        condvar.write(libc::PTHREAD_COND_INITIALIZER);
        if clock == CLOCK_MONOTONIC {
            condvar.cast::<usize>().write(MONOTONIC_MARKER);
        }
    }
    0
}

/// Wakes `count` waiters of an emulated `condvar`, or calls `original` for one of glibc's.
///
/// # Safety
/// `condvar` is live.
#[inline(always)]
unsafe fn notify_waiters(
    condvar: *mut pthread_cond_t,
    count: usize,
    original: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller guarantees that `condvar` is live.
    if unsafe { get_emulated_clock(condvar) }.is_none() {
        return original();
    }
    wake_waiters(condvar as usize, !0, count);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cond_signal(condvar: *mut pthread_cond_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    unsafe { notify_waiters(condvar, 1, || real::pthread_cond_signal()(condvar)) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cond_broadcast(condvar: *mut pthread_cond_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    unsafe {
        notify_waiters(condvar, usize::MAX, || {
            real::pthread_cond_broadcast()(condvar)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cond_destroy(condvar: *mut pthread_cond_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    unsafe {
        get_emulated_clock(condvar).map_or_else(|| real::pthread_cond_destroy()(condvar), |_| 0)
    }
}

/// `clock` overrides the clock of `condvar`.
///
/// # Safety
/// `condvar` and `mutex` are live, and `time` is null or readable.
pub unsafe fn wait_on_condvar(
    condvar: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    clock: Option<clockid_t>,
    time: *const impl TimeValue,
    original: impl FnOnce() -> c_int,
) -> c_int {
    // SAFETY: the caller guarantees that the pointers are valid. `condvar` is not read after `mutex`
    // is unlocked, when it may be destroyed. No local has a destructor for `pthread_cancel` to skip.
    unsafe {
        let Some(default_clock) = get_emulated_clock(condvar) else {
            prepare_unhooked_unlock(mutex);
            if mutex_needs_os_thread(mutex) {
                return run_blocking(CALL_NAME, || call_as_thread(original));
            }
            return run_blocking(CALL_NAME, original);
        };
        let Ok(deadline) = ClockDeadline::new(clock.unwrap_or(default_clock), time) else {
            return libc::EINVAL;
        };
        let key = condvar as usize;
        let cancel_count = CANCEL_COUNT.load(SeqCst);
        pthread_testcancel();
        let mut unlock_status = 0;
        let unlock = || {
            unlock_status = pthread_mutex_unlock(mutex);
            unlock_status == 0
        };
        let outcome = if can_park() {
            Wait::new(CALL_NAME)
                .until(deadline.to_monotonic())
                .wait_on_key(key, !0, unlock)
        } else {
            block_thread(deadline.to_monotonic(), key, cancel_count, unlock)
        };
        if unlock_status != 0 {
            return unlock_status;
        }
        let lock_status = pthread_mutex_lock(mutex);
        pthread_testcancel();
        match outcome {
            WaitOutcome::TimedOut if lock_status == 0 && deadline.has_passed() => libc::ETIMEDOUT,
            _ => lock_status,
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cond_wait(
    condvar: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::pthread_cond_wait()(condvar, mutex);
        wait_on_condvar(condvar, mutex, None, NO_TIMEOUT, original)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cond_timedwait(
    condvar: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    time: *const timespec,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::pthread_cond_timedwait()(condvar, mutex, time);
        wait_on_condvar(condvar, mutex, None, time, original)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cond_clockwait(
    condvar: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    clock: clockid_t,
    time: *const timespec,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || glibc_fallback::pthread_cond_clockwait()(condvar, mutex, clock, time);
        wait_on_condvar(condvar, mutex, Some(clock), time, original)
    }
}

/// The key that `thread` waits on is unknown, so every waiting thread is woken. POSIX allows the
/// spurious wakeups.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_cancel(thread: pthread_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    let status = unsafe { real::pthread_cancel()(thread) };
    CANCEL_COUNT.fetch_add(1, SeqCst);
    for slot in &THREAD_WAIT_KEYS {
        match slot.load(SeqCst) {
            0 => {}
            key => _ = wake_waiters(key, !0, usize::MAX),
        }
    }
    status
}

/// Blocks a real thread on `key`, unless [`CANCEL_COUNT`] differs from `cancel_count`. `unlock` runs
/// after the thread has joined the wait table.
fn block_thread(
    deadline: MonotonicTime,
    key: usize,
    cancel_count: usize,
    unlock: impl FnOnce() -> bool,
) -> WaitOutcome {
    let try_claim = |slot: &&AtomicUsize| {
        slot.load(Relaxed) == 0 && slot.compare_exchange(0, key, SeqCst, Relaxed).is_ok()
    };
    let slot = THREAD_WAIT_KEYS.iter().find(try_claim);
    let deadline = match slot {
        Some(_) => deadline,
        None => deadline.min(MonotonicTime::now() + CANCEL_POLL_INTERVAL),
    };
    let wait = Wait::new(CALL_NAME).until(deadline);
    let should_block = || unlock() && CANCEL_COUNT.load(SeqCst) == cancel_count;
    let outcome = run_uninterrupted(|| wait.wait_on_key(key, !0, should_block));
    slot.inspect(|slot| slot.store(0, Relaxed));
    outcome
}
