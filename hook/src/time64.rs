//! The variants that a 32-bit program calls when it is built with a 64-bit `time_t`, as Debian's are.

use crate::io::{epoll, fd_tracking, fortified, message_batch, poll, read_write};
use crate::signal::wait;
use crate::support::call::Call;
use crate::support::symbol::declare_real_functions;
use crate::support::timeout::Timespec64;
use crate::sync::contention::Access;
use crate::sync::{condvar, mutex, rwlock, semaphore};
use crate::time::sleep;
use libc::*;

/// Defines each hook as an expression, in which the closure parameter is the original call.
macro_rules! define_time64_hooks {
    ($($name:ident($($argument:ident: $type:ty),*) = |$original:ident| $body:expr;)*) => {
        pub mod real {
            use super::*;
            declare_real_functions! { $($name($($type),*) -> c_int;)* }
        }

        $(#[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: forwards the caller's arguments.
            unsafe {
                let $original = move || real::$name()($($argument),*);
                $body
            }
        })*
    };
}

define_time64_hooks! {
    __nanosleep64(time: *const Timespec64, remaining: *mut Timespec64)
        = |original| sleep::run_nanosleep(time, remaining, original);
    __clock_nanosleep_time64(clock: clockid_t, flags: c_int, time: *const Timespec64, remaining: *mut Timespec64)
        = |original| sleep::run_clock_nanosleep(clock, flags, time, remaining, original);
    __ppoll64(entries: *mut pollfd, count: nfds_t, timeout: *const Timespec64, mask: *const sigset_t)
        = |original| poll::run_ppoll(entries, count, timeout, mask, original);
    __select64(fd_limit: c_int, read_set: *mut fd_set, write_set: *mut fd_set, except_set: *mut fd_set, time: *mut [i64; 2])
        = |original| poll::run_select(fd_limit, [read_set, write_set, except_set], time, original);
    __pselect64(fd_limit: c_int, read_set: *mut fd_set, write_set: *mut fd_set, except_set: *mut fd_set, timeout: *const Timespec64, mask: *const sigset_t)
        = |original| poll::run_pselect(fd_limit, [read_set, write_set, except_set], timeout, mask, original);
    __epoll_pwait2_time64(fd: c_int, events: *mut epoll_event, capacity: c_int, timeout: *const Timespec64, mask: *const sigset_t)
        = |original| epoll::run_epoll_pwait2(fd, events, capacity, timeout, mask, original);
    __pthread_mutex_timedlock64(mutex: *mut pthread_mutex_t, time: *const Timespec64)
        = |original| mutex::lock_mutex(mutex, CLOCK_REALTIME, time, original);
    __pthread_mutex_clocklock64(mutex: *mut pthread_mutex_t, clock: clockid_t, time: *const Timespec64)
        = |original| mutex::lock_mutex(mutex, clock, time, original);
    __pthread_rwlock_timedrdlock64(rwlock: *mut pthread_rwlock_t, time: *const Timespec64)
        = |original| rwlock::lock_rwlock(rwlock, Access::Shared, CLOCK_REALTIME, time, original);
    __pthread_rwlock_timedwrlock64(rwlock: *mut pthread_rwlock_t, time: *const Timespec64)
        = |original| rwlock::lock_rwlock(rwlock, Access::Exclusive, CLOCK_REALTIME, time, original);
    __pthread_rwlock_clockrdlock64(rwlock: *mut pthread_rwlock_t, clock: clockid_t, time: *const Timespec64)
        = |original| rwlock::lock_rwlock(rwlock, Access::Shared, clock, time, original);
    __pthread_rwlock_clockwrlock64(rwlock: *mut pthread_rwlock_t, clock: clockid_t, time: *const Timespec64)
        = |original| rwlock::lock_rwlock(rwlock, Access::Exclusive, clock, time, original);
    __sem_timedwait64(semaphore: *mut sem_t, time: *const Timespec64)
        = |original| semaphore::acquire_semaphore(semaphore, CLOCK_REALTIME, time, original);
    __sem_clockwait64(semaphore: *mut sem_t, clock: clockid_t, time: *const Timespec64)
        = |original| semaphore::acquire_semaphore(semaphore, clock, time, original);
    __pthread_cond_timedwait64(condvar: *mut pthread_cond_t, mutex: *mut pthread_mutex_t, time: *const Timespec64)
        = |original| condvar::wait_on_condvar(condvar, mutex, None, time, original);
    __pthread_cond_clockwait64(condvar: *mut pthread_cond_t, mutex: *mut pthread_mutex_t, clock: clockid_t, time: *const Timespec64)
        = |original| condvar::wait_on_condvar(condvar, mutex, Some(clock), time, original);
    __sigtimedwait64(set: *const sigset_t, info: *mut siginfo_t, timeout: *const Timespec64)
        = |_original| wait::wait_for_signal("sigtimedwait", set, sigdelset, |set| real::__sigtimedwait64()(set, info, timeout));
    __recvmmsg64(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut Timespec64)
        = |original| match timeout.is_null() {
            true => message_batch::recvmmsg(fd, messages, count, flags, std::ptr::null_mut()),
            false => Call::with_fd("recvmmsg", fd).dispatch(original, |call| call.hand_off(original)),
        };
}

/// Defines hooks that differ from another only in their name.
macro_rules! define_alias_hooks {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty = $target:path;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: both functions have the same contract.
            unsafe { $target($($argument),*) }
        }
    )*};
}

define_alias_hooks! {
    __recvmsg64(fd: c_int, message: *mut msghdr, flags: c_int) -> isize = read_write::recvmsg;
    __sendmsg64(fd: c_int, message: *const msghdr, flags: c_int) -> isize = read_write::sendmsg;
    __sendmmsg64(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int = message_batch::sendmmsg;
    __setsockopt64(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int = fd_tracking::setsockopt;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __ppoll64_chk(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: *const Timespec64,
    mask: *const sigset_t,
    capacity: usize,
) -> c_int {
    fortified::check_capacity(count as usize, capacity / size_of::<pollfd>());
    // SAFETY: forwards the caller's arguments.
    unsafe { __ppoll64(entries, count, timeout, mask) }
}
