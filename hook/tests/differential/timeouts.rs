//! Every call that takes a time, by its plain name and, on 32 bits, by its variant for a 64-bit `time_t`.

use crate::harness::*;
use libc::{CLOCK_MONOTONIC, CLOCK_REALTIME, ETIMEDOUT, c_int, c_void, clockid_t};
use std::ptr::null_mut;
use std::time::Duration;

type Pointer = *mut c_void;

fn allocate_zeroed() -> SharedObject<[u64; 8]> {
    SharedObject::zeroed()
}

/// A mutex and a read-write lock that another task has locked permanently.
fn create_held_locks() -> [Pointer; 2] {
    let (mutex, lock) = (allocate_zeroed(), allocate_zeroed());
    spawn(move || unsafe {
        libc::pthread_mutex_lock(mutex.get().cast());
        libc::pthread_rwlock_wrlock(lock.get().cast());
    })
    .join();
    [mutex.get().cast(), lock.get().cast()]
}

macro_rules! define_tests {
    ($module:ident, $field:ty, $($name:ident $parameters:tt = $symbol:literal;)*) => {
        mod $module {
            use super::*;

            type Time = [$field; 2];

            unsafe extern "C" {
                $(#[link_name = $symbol] fn $name $parameters -> c_int;)*
            }

            fn compute_deadline(clock: clockid_t, time: Duration) -> Time {
                let time = add_to_clock(clock, time);
                [time.tv_sec as _, time.tv_nsec as _]
            }

            #[test]
            fn a_lock_times_out_by_either_clock() {
                assert_parks([ETIMEDOUT; 5], || unsafe {
                    let ([mutex, lock], semaphore) = (create_held_locks(), allocate_zeroed().get().cast());
                    let (owned_mutex, condition) = (allocate_zeroed().get().cast(), allocate_zeroed().get().cast());
                    libc::sem_init(semaphore, 0, 0);
                    libc::pthread_mutex_lock(owned_mutex);
                    let waits: [&dyn Fn(clockid_t, &Time) -> c_int; 5] = [
                        &|clock, time| match clock {
                            CLOCK_REALTIME => timed_mutex(mutex, time),
                            _ => clock_mutex(mutex, clock, time),
                        },
                        &|clock, time| match clock {
                            CLOCK_REALTIME => timed_read(lock, time),
                            _ => clock_read(lock, clock, time),
                        },
                        &|clock, time| match clock {
                            CLOCK_REALTIME => timed_write(lock, time),
                            _ => clock_write(lock, clock, time),
                        },
                        &|clock, time| match clock {
                            CLOCK_REALTIME => timed_condition(condition, owned_mutex.cast(), time),
                            _ => clock_condition(condition, owned_mutex.cast(), clock, time),
                        },
                        &|clock, time| {
                            check_status(match clock {
                                CLOCK_REALTIME => timed_semaphore(semaphore.cast(), time),
                                _ => clock_semaphore(semaphore.cast(), clock, time),
                            })
                            .unwrap_err()
                        },
                    ];
                    waits.map(|wait| {
                        let [real, monotonic] = [CLOCK_REALTIME, CLOCK_MONOTONIC]
                            .map(|clock| assert_min_duration(DELAY, || wait(clock, &compute_deadline(clock, DELAY))));
                        assert_eq!(real, monotonic);
                        real
                    })
                });
            }

            #[test]
            fn a_condition_with_the_maximum_deadline_is_woken_by_a_signal() {
                assert_parks(0, || unsafe {
                    let (mutex, condition) = (allocate_zeroed(), allocate_zeroed());
                    libc::pthread_mutex_lock(mutex.get().cast());
                    spawn_delayed(move || {
                        libc::pthread_mutex_lock(mutex.get().cast());
                        libc::pthread_cond_signal(condition.get().cast());
                        libc::pthread_mutex_unlock(mutex.get().cast());
                    });
                    let max_deadline = [<$field>::MAX, 0];
                    timed_condition(condition.get().cast(), mutex.get().cast(), &max_deadline)
                });
            }

            #[test]
            fn a_sleep_or_an_empty_poll_lasts_its_duration() {
                assert_parks(([0; 5], [0, 0]), || unsafe {
                    let (none, time) = (null_mut(), [0, DELAY.as_nanos() as _]);
                    let mut remaining = [0, DELAY.as_micros() as _];
                    let results = [
                        assert_min_duration(DELAY, || sleep(&time, none)),
                        assert_min_duration(DELAY, || clock_sleep(CLOCK_MONOTONIC, 0, &time, none)),
                        assert_min_duration(DELAY, || poll(none, 0, &time, none)),
                        assert_min_duration(DELAY, || masked_select(0, none, none, none, &time, none)),
                        assert_min_duration(DELAY, || select(0, none, none, none, &mut remaining)),
                    ];
                    (results, remaining)
                });
            }
        }
    };
}

macro_rules! define_tests_for_each_time_width {
    ($($name:ident $parameters:tt = $plain:literal, $time64_symbol:literal;)*) => {
        define_tests! { plain, libc::time_t, $($name $parameters = $plain;)* }
        #[cfg(target_pointer_width = "32")]
        define_tests! { time64, i64, $($name $parameters = $time64_symbol;)* }
    };
}

define_tests_for_each_time_width! {
    timed_mutex(_: Pointer, _: &Time) = "pthread_mutex_timedlock", "__pthread_mutex_timedlock64";
    clock_mutex(_: Pointer, _: clockid_t, _: &Time) = "pthread_mutex_clocklock", "__pthread_mutex_clocklock64";
    timed_read(_: Pointer, _: &Time) = "pthread_rwlock_timedrdlock", "__pthread_rwlock_timedrdlock64";
    clock_read(_: Pointer, _: clockid_t, _: &Time) = "pthread_rwlock_clockrdlock", "__pthread_rwlock_clockrdlock64";
    timed_write(_: Pointer, _: &Time) = "pthread_rwlock_timedwrlock", "__pthread_rwlock_timedwrlock64";
    clock_write(_: Pointer, _: clockid_t, _: &Time) = "pthread_rwlock_clockwrlock", "__pthread_rwlock_clockwrlock64";
    timed_condition(_: Pointer, _: Pointer, _: &Time) = "pthread_cond_timedwait", "__pthread_cond_timedwait64";
    clock_condition(_: Pointer, _: Pointer, _: clockid_t, _: &Time) = "pthread_cond_clockwait", "__pthread_cond_clockwait64";
    timed_semaphore(_: Pointer, _: &Time) = "sem_timedwait", "__sem_timedwait64";
    clock_semaphore(_: Pointer, _: clockid_t, _: &Time) = "sem_clockwait", "__sem_clockwait64";
    sleep(_: &Time, _: Pointer) = "nanosleep", "__nanosleep64";
    clock_sleep(_: clockid_t, _: c_int, _: &Time, _: Pointer) = "clock_nanosleep", "__clock_nanosleep_time64";
    poll(_: Pointer, _: libc::nfds_t, _: &Time, _: Pointer) = "ppoll", "__ppoll64";
    select(_: c_int, _: Pointer, _: Pointer, _: Pointer, _: &mut Time) = "select", "__select64";
    masked_select(_: c_int, _: Pointer, _: Pointer, _: Pointer, _: &Time, _: Pointer) = "pselect", "__pselect64";
}
