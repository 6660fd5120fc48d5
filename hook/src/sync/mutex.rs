//! pthread mutexes.

use super::contention::{Access, LockWait, SignalPolicy, notify_release};
use super::glibc_layout::{is_checked_relock, is_special_mutex, mutex_needs_os_thread};
use super::kernel_owner::{call_as_thread, try_acquire_as_thread, wait_as_thread};
use crate::support::call::Call;
use crate::support::timeout::{ClockDeadline, NO_TIMEOUT, TimeValue};
use crate::support::{glibc_fallback, real};
use libc::{CLOCK_REALTIME, EBUSY, c_int, clockid_t, pthread_mutex_t, timespec};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use tambour_reactor::coroutine::lock_os_thread;
use tambour_reactor::{run_blocking, wake_waiters};

/// Set once glibc's own condition wait has received a process-private mutex, which it unlocks
/// without calling the hook. From then on, every contended lock is handed off.
static HAS_UNHOOKED_UNLOCKS: AtomicBool = AtomicBool::new(false);

/// Must be called before glibc unlocks `mutex` internally.
///
/// # Safety
/// `mutex` is live.
pub unsafe fn prepare_unhooked_unlock(mutex: *mut pthread_mutex_t) {
    // SAFETY: the caller guarantees that `mutex` is live.
    if !unsafe { is_special_mutex(mutex) } {
        HAS_UNHOOKED_UNLOCKS.store(true, SeqCst);
        wake_waiters(mutex as usize, Access::Exclusive as u32, usize::MAX);
    }
}

/// # Safety
/// `mutex` is live, and `time` is null or readable.
#[inline(always)]
pub unsafe fn lock_mutex(
    mutex: *mut pthread_mutex_t,
    clock: clockid_t,
    time: *const impl TimeValue,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    const NEEDS_HAND_OFF: c_int = -1;
    // SAFETY: the caller guarantees that `mutex` is live.
    unsafe {
        if mutex_needs_os_thread(mutex) {
            lock_os_thread();
            return wait_as_thread(
                "pthread_mutex_lock",
                move || real::pthread_mutex_trylock()(mutex),
                original,
            );
        }
    }
    // SAFETY: the caller guarantees that `mutex` and `time` are valid.
    let lock_contended = move |call: Call| unsafe {
        if is_checked_relock(mutex) {
            return libc::EDEADLK;
        }
        let Ok(deadline) = ClockDeadline::new(clock, time) else {
            return libc::EINVAL;
        };
        let wait = LockWait {
            call,
            address: mutex as usize,
            access: Access::Exclusive,
            deadline,
            signal_policy: SignalPolicy::Ignore,
        };
        let try_lock = || match real::pthread_mutex_trylock()(mutex) {
            EBUSY if is_special_mutex(mutex) || HAS_UNHOOKED_UNLOCKS.load(SeqCst) => NEEDS_HAND_OFF,
            status => status,
        };
        match wait.run(&try_lock) {
            NEEDS_HAND_OFF => run_blocking(call.name, original),
            status => status,
        }
    };
    Call::new("pthread_mutex_lock").dispatch(original, move |call| {
        // SAFETY: the caller guarantees that `mutex` is live.
        Ok(match unsafe { real::pthread_mutex_trylock()(mutex) } {
            EBUSY => lock_contended(call),
            status => status,
        })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_mutex_lock(mutex: *mut pthread_mutex_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    unsafe {
        let original = move || real::pthread_mutex_lock()(mutex);
        lock_mutex(mutex, CLOCK_REALTIME, NO_TIMEOUT, original)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_mutex_timedlock(
    mutex: *mut pthread_mutex_t,
    time: *const timespec,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || real::pthread_mutex_timedlock()(mutex, time);
        lock_mutex(mutex, CLOCK_REALTIME, time, original)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_mutex_clocklock(
    mutex: *mut pthread_mutex_t,
    clock: clockid_t,
    time: *const timespec,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        let original = || glibc_fallback::pthread_mutex_clocklock()(mutex, clock, time);
        lock_mutex(mutex, clock, time, original)
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pthread_mutex_unlock(mutex: *mut pthread_mutex_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    let status = unsafe {
        let original = move || real::pthread_mutex_unlock()(mutex);
        if mutex_needs_os_thread(mutex) {
            call_as_thread(original)
        } else {
            original()
        }
    };
    notify_release(mutex, false);
    status
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_mutex_trylock(mutex: *mut pthread_mutex_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    unsafe {
        let original = move || real::pthread_mutex_trylock()(mutex);
        if mutex_needs_os_thread(mutex) {
            try_acquire_as_thread(original)
        } else {
            original()
        }
    }
}
