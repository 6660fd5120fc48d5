//! The real functions that an older glibc lacks, each with a fallback.
//!
//! Defining a hook makes its symbol exist. So code that probes for a function before using it, as
//! std does for `statx`, finds it on any glibc, and the call has to work.

use super::errno::{Errno, check_status};
use super::real;
use super::symbol::declare_real_functions;
use super::timeout::{ClockDeadline, TimeValue};
use libc::*;
use std::time::{Duration, SystemTime};

declare_real_functions! {
    statx(c_int, *const c_char, c_int, c_uint, *mut libc::statx) -> c_int = emulate_statx;
    epoll_pwait2(c_int, *mut epoll_event, c_int, *const timespec, *const sigset_t) -> c_int = emulate_epoll_pwait2;
    fcntl64(c_int, c_int, ...) -> c_int = real::fcntl();
    pthread_mutex_clocklock(*mut pthread_mutex_t, clockid_t, *const timespec) -> c_int = emulate_mutex_clocklock;
    pthread_rwlock_clockrdlock(*mut pthread_rwlock_t, clockid_t, *const timespec) -> c_int = emulate_rwlock_clockrdlock;
    pthread_rwlock_clockwrlock(*mut pthread_rwlock_t, clockid_t, *const timespec) -> c_int = emulate_rwlock_clockwrlock;
    pthread_cond_clockwait(*mut pthread_cond_t, *mut pthread_mutex_t, clockid_t, *const timespec) -> c_int = emulate_cond_clockwait;
    sem_clockwait(*mut sem_t, clockid_t, *const timespec) -> c_int = emulate_sem_clockwait;
}

unsafe extern "C-unwind" fn emulate_statx(
    fd: c_int,
    path: *const c_char,
    flags: c_int,
    mask: c_uint,
    metadata: *mut libc::statx,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe { real::syscall()(SYS_statx, fd, path, flags, mask, metadata) as c_int }
}

unsafe extern "C-unwind" fn emulate_epoll_pwait2(
    fd: c_int,
    events: *mut epoll_event,
    capacity: c_int,
    timeout: *const timespec,
    mask: *const sigset_t,
) -> c_int {
    // SAFETY: forwards the caller's arguments. The kernel takes 64-bit times and an 8-byte mask.
    unsafe {
        let timeout = timeout.as_ref().map(|time| time.to_parts());
        let timeout = timeout.as_ref().map_or(std::ptr::null(), |time| time);
        real::syscall()(
            SYS_epoll_pwait2,
            fd,
            events,
            capacity,
            timeout,
            mask,
            8usize,
        ) as c_int
    }
}

/// Repeats `wait`, which takes a deadline on the real-time clock and returns an error number, until
/// `clock` reaches `time`.
///
/// # Safety
/// `time` is readable.
unsafe fn wait_on_clock(
    clock: clockid_t,
    time: *const timespec,
    wait: impl Fn(&timespec) -> c_int,
) -> c_int {
    // SAFETY: the caller guarantees that `time` is readable.
    let Ok(deadline) = (unsafe { ClockDeadline::new(clock, time) }) else {
        return EINVAL;
    };
    loop {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let remaining = deadline.get_remaining().unwrap_or(Duration::MAX);
        match wait(&TimeValue::from_duration(now.saturating_add(remaining))) {
            ETIMEDOUT if !deadline.has_passed() => {}
            status => return status,
        }
    }
}

macro_rules! emulate_with_timed_lock {
    ($($name:ident($lock:ty) = $timed_lock:ident;)*) => {$(
        unsafe extern "C-unwind" fn $name(lock: *mut $lock, clock: clockid_t, time: *const timespec) -> c_int {
            // SAFETY: forwards the caller's `lock` and `time`.
            unsafe { wait_on_clock(clock, time, |time| real::$timed_lock()(lock, time)) }
        }
    )*};
}

emulate_with_timed_lock! {
    emulate_mutex_clocklock(pthread_mutex_t) = pthread_mutex_timedlock;
    emulate_rwlock_clockrdlock(pthread_rwlock_t) = pthread_rwlock_timedrdlock;
    emulate_rwlock_clockwrlock(pthread_rwlock_t) = pthread_rwlock_timedwrlock;
}

unsafe extern "C-unwind" fn emulate_sem_clockwait(
    semaphore: *mut sem_t,
    clock: clockid_t,
    time: *const timespec,
) -> c_int {
    // SAFETY: forwards the caller's `semaphore` and `time`.
    let error_code = unsafe {
        wait_on_clock(clock, time, |time| {
            check_status(real::sem_timedwait()(semaphore, time)).unwrap_or_else(|Errno(code)| code)
        })
    };
    if error_code == 0 {
        return 0;
    }
    Errno(error_code).store();
    -1
}

/// Only process-shared condition variables reach this, and this glibc does not expose their clock.
/// So the wait is a short sleep followed by a spurious wakeup, which POSIX allows.
unsafe extern "C-unwind" fn emulate_cond_clockwait(
    _: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    clock: clockid_t,
    time: *const timespec,
) -> c_int {
    // SAFETY: forwards the caller's `mutex` and `time`.
    unsafe {
        let Ok(deadline) = ClockDeadline::new(clock, time) else {
            return EINVAL;
        };
        match pthread_mutex_unlock(mutex) {
            0 => usleep(1000),
            status => return status,
        };
        match pthread_mutex_lock(mutex) {
            0 if deadline.has_passed() => ETIMEDOUT,
            status => status,
        }
    }
}
