//! pthread read-write locks.

use super::contention::{Access, LockWait, SignalPolicy, notify_release};
use super::glibc_layout::{is_special_rwlock, is_write_locked_by_caller, rwlock_needs_os_thread};
use super::kernel_owner::{call_as_thread, try_acquire_as_thread, wait_as_thread};
use crate::support::call::Call;
use crate::support::errno::Errno;
use crate::support::timeout::{ClockDeadline, NO_TIMEOUT, TimeValue};
use crate::support::{glibc_fallback, real};
use libc::{CLOCK_REALTIME, EBUSY, c_int, clockid_t, pthread_rwlock_t, timespec};
use tambour_reactor::coroutine::lock_os_thread;
use tambour_reactor::run_blocking;

/// # Safety
/// `lock` is live, and `time` is null or readable.
#[inline(always)]
pub unsafe fn lock_rwlock(
    lock: *mut pthread_rwlock_t,
    access: Access,
    clock: clockid_t,
    time: *const impl TimeValue,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    // SAFETY: the caller guarantees that `lock` is live.
    let try_lock = move || unsafe {
        match access {
            Access::Shared => libc::pthread_rwlock_tryrdlock(lock),
            Access::Exclusive => real::pthread_rwlock_trywrlock()(lock),
        }
    };
    // SAFETY: the caller guarantees that `lock` is live.
    if unsafe { rwlock_needs_os_thread(lock) } {
        // Only a writer is recorded as the owner.
        if access == Access::Exclusive {
            lock_os_thread();
        }
        return wait_as_thread("pthread_rwlock_lock", try_lock, original);
    }
    // SAFETY: the caller guarantees that `lock` and `time` are valid.
    let parking = move |call: Call| unsafe {
        let deadline = match ClockDeadline::new(clock, time) {
            Ok(deadline) => deadline,
            Err(Errno(code)) => return Ok(code),
        };
        let wait = LockWait {
            call,
            address: lock as usize,
            access,
            deadline,
            signal_policy: SignalPolicy::Ignore,
        };
        Ok(match try_lock() {
            EBUSY if is_write_locked_by_caller(lock) => libc::EDEADLK,
            // A preferred writer blocks new readers only while it waits inside glibc.
            EBUSY if is_special_rwlock(lock) => run_blocking(call.name, original),
            EBUSY => wait.run(&try_lock),
            status => status,
        })
    };
    let status = Call::new("pthread_rwlock_lock").dispatch(original, parking);
    if status == libc::ETIMEDOUT {
        // A coroutine's attempt may have failed only because this waiter was queued in glibc.
        notify_release(lock, true);
    }
    status
}

/// Defines hooks from their access mode, their extra parameters, and the clock and time to use.
macro_rules! define_rwlock_hooks {
    ($($access:ident fn $table:ident::$name:ident($($argument:ident: $type:ty),*) = ($clock:expr, $time:expr);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(lock: *mut pthread_rwlock_t, $($argument: $type),*) -> c_int {
            // SAFETY: forwards the caller's arguments.
            unsafe {
                let original = || $table::$name()(lock, $($argument),*);
                lock_rwlock(lock, Access::$access, $clock, $time, original)
            }
        }
    )*};
}

define_rwlock_hooks! {
    Shared fn real::pthread_rwlock_rdlock() = (CLOCK_REALTIME, NO_TIMEOUT);
    Exclusive fn real::pthread_rwlock_wrlock() = (CLOCK_REALTIME, NO_TIMEOUT);
    Shared fn real::pthread_rwlock_timedrdlock(time: *const timespec) = (CLOCK_REALTIME, time);
    Exclusive fn real::pthread_rwlock_timedwrlock(time: *const timespec) = (CLOCK_REALTIME, time);
    Shared fn glibc_fallback::pthread_rwlock_clockrdlock(clock: clockid_t, time: *const timespec) = (clock, time);
    Exclusive fn glibc_fallback::pthread_rwlock_clockwrlock(clock: clockid_t, time: *const timespec) = (clock, time);
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_rwlock_unlock(lock: *mut pthread_rwlock_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    let status = unsafe {
        let original = move || real::pthread_rwlock_unlock()(lock);
        if rwlock_needs_os_thread(lock) {
            call_as_thread(original)
        } else {
            original()
        }
    };
    notify_release(lock, true);
    status
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_rwlock_trywrlock(lock: *mut pthread_rwlock_t) -> c_int {
    // SAFETY: forwards the caller's argument.
    unsafe {
        let original = move || real::pthread_rwlock_trywrlock()(lock);
        if rwlock_needs_os_thread(lock) {
            try_acquire_as_thread(original)
        } else {
            original()
        }
    }
}
