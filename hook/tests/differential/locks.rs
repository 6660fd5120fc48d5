//! Locks, between coroutines and with real threads in both directions.

use crate::harness::*;
use libc::{
    CLOCK_MONOTONIC, CLOCK_REALTIME, EDEADLK, ETIMEDOUT, pthread_cond_t, pthread_mutex_t,
    pthread_rwlock_t, sem_t,
};
use std::cell::RefCell;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Condvar, Mutex, RwLock, mpsc};
use std::{mem, ptr, thread};

/// Runs `f` `iteration_count` times on each of four tasks and two OS threads.
fn run_on_tasks_and_threads(iteration_count: usize, f: impl Fn(usize) + Clone + Send + 'static) {
    let work = move || (0..iteration_count).for_each(f);
    let threads = [(); 2].map(|()| thread::spawn(work.clone()));
    spawn_many(4, work).into_iter().for_each(TaskHandle::join);
    threads
        .into_iter()
        .for_each(|thread| thread.join().unwrap());
}

/// Increments `counter` with a read and a write, which loses updates without mutual exclusion.
fn increment_nonatomically(counter: *mut usize, iteration: usize) {
    unsafe {
        let before = counter.read_volatile();
        if iteration.is_multiple_of(64) {
            libc::usleep(50);
        }
        counter.write_volatile(before + 1);
    }
}

fn create_mutex(
    configure: impl FnOnce(*mut libc::pthread_mutexattr_t) -> i32,
) -> SharedObject<pthread_mutex_t> {
    unsafe {
        let (mutex, mut attributes) = (SharedObject::zeroed(), mem::zeroed());
        libc::pthread_mutexattr_init(&mut attributes);
        assert_eq!(
            configure(&mut attributes) | libc::pthread_mutex_init(mutex.get(), &attributes),
            0
        );
        mutex
    }
}

fn create_condvar(clock: libc::clockid_t, sharing: i32) -> SharedObject<pthread_cond_t> {
    unsafe {
        let (condition, mut attributes) = (SharedObject::zeroed(), mem::zeroed());
        libc::pthread_condattr_init(&mut attributes);
        libc::pthread_condattr_setclock(&mut attributes, clock);
        libc::pthread_condattr_setpshared(&mut attributes, sharing);
        assert_eq!(libc::pthread_cond_init(condition.get(), &attributes), 0);
        condition
    }
}

fn call_futex(
    word: &AtomicU32,
    operation: i32,
    value: u32,
    time: Option<libc::timespec>,
    bits: u32,
) -> CallResult {
    let time = time.as_ref().map_or(ptr::null(), ptr::from_ref);
    check_status(unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            operation,
            value,
            time,
            0usize,
            bits,
        )
    })
}

#[test]
fn a_std_mutex_held_across_a_sleep_parks_its_waiters() {
    assert_parks(vec![0, 1], || {
        let log = Arc::new(Mutex::new(Vec::new()));
        let (mut held, shared) = (log.lock().unwrap(), log.clone());
        let waiter = spawn(move || shared.lock().unwrap().push(1));
        thread::sleep(DELAY);
        held.push(0);
        drop(held);
        waiter.join();
        log.lock().unwrap().clone()
    });
}

#[test]
fn std_locks_and_thread_locals_hold_across_sleeps_and_preemption() {
    thread_local!(static LOCAL_VALUE: RefCell<usize> = const { RefCell::new(0) });
    assert_matches_under_preemption((3000, 3000), || {
        let locks = Arc::new((Mutex::new(0), RwLock::new(0)));
        let shared = locks.clone();
        run_on_tasks_and_threads(500, move |iteration| {
            LOCAL_VALUE.with_borrow_mut(|own| {
                *own = iteration;
                increment_nonatomically(&mut *shared.0.lock().unwrap(), iteration);
                increment_nonatomically(&mut *shared.1.write().unwrap(), iteration);
                let seen = shared.1.read().unwrap();
                let before = *seen;
                (0..500).for_each(|_| std::hint::spin_loop());
                assert_eq!((*seen, *own), (before, iteration));
            });
        });
        (*locks.0.lock().unwrap(), *locks.1.read().unwrap())
    });
}

#[test]
fn channels_carry_values_to_and_from_a_real_thread() {
    assert_matches_under_preemption(2000, || {
        let ((to_thread, from_task), (to_task, from_thread)) =
            (mpsc::sync_channel(0), mpsc::channel());
        thread::spawn(move || {
            from_task
                .iter()
                .try_for_each(|value: usize| to_task.send(value + 1))
        });
        (0..2000).fold(0, |value, _| {
            (to_thread.send(value).unwrap(), from_thread.recv().unwrap()).1
        })
    });
}

#[test]
fn std_timeouts_expire_and_unpark_wakes_its_target() {
    assert_parks((true, true), || {
        let (lock, condition) = (Mutex::new(()), Condvar::new());
        let waited = assert_min_duration(DELAY, || {
            condition.wait_timeout_while(lock.lock().unwrap(), DELAY, |()| true)
        });
        let (_sender, receiver) = mpsc::channel::<()>();
        let received = assert_min_duration(DELAY, || receiver.recv_timeout(DELAY));
        let current_thread = thread::current();
        spawn_delayed(move || current_thread.unpark());
        thread::park();
        (waited.unwrap().1.timed_out(), received.is_err())
    });
}

#[test]
fn real_threads_are_scoped_and_joined() {
    assert_runs_concurrently((1, 2), || {
        let mut borrowed = 0;
        thread::scope(|scope| drop(scope.spawn(|| (thread::sleep(DELAY), borrowed = 1))));
        (
            borrowed,
            thread::spawn(|| (thread::sleep(DELAY), 2).1)
                .join()
                .unwrap(),
        )
    });
}

#[test]
fn a_futex_wait_checks_its_value_its_timeout_and_its_mask() {
    const WAIT: i32 = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    const WAIT_BITS: i32 = libc::FUTEX_WAIT_BITSET | libc::FUTEX_PRIVATE_FLAG;
    assert_parks(
        [libc::EAGAIN, ETIMEDOUT, ETIMEDOUT, ETIMEDOUT, libc::EINVAL].map(Err),
        || {
            let word = AtomicU32::new(1);
            let until = |clock, flag| {
                call_futex(
                    &word,
                    WAIT_BITS | flag,
                    1,
                    Some(add_to_clock(clock, DELAY)),
                    !0,
                )
            };
            [
                call_futex(&word, WAIT, 0, None, 0),
                assert_min_duration(DELAY, || {
                    call_futex(&word, WAIT, 1, Some(to_timespec(DELAY)), 0)
                }),
                assert_min_duration(DELAY, || until(CLOCK_MONOTONIC, 0)),
                assert_min_duration(DELAY, || until(CLOCK_REALTIME, libc::FUTEX_CLOCK_REALTIME)),
                call_futex(&word, WAIT_BITS, 1, None, 0),
            ]
        },
    );
}

#[test]
fn a_futex_wake_counts_coroutines_and_threads_alike() {
    for private in [libc::FUTEX_PRIVATE_FLAG, 0] {
        assert_runs_concurrently((0, 4), move || {
            let word = &*Box::leak(Box::new(AtomicU32::new(0)));
            let wait =
                move || call_futex(word, libc::FUTEX_WAIT_BITSET | private, 0, None, 1).unwrap();
            let wake = |count, bits| {
                call_futex(word, libc::FUTEX_WAKE_BITSET | private, count, None, bits).unwrap()
            };
            let (tasks, thread) = (spawn_many(3, wait), thread::spawn(wait));
            thread::sleep(DELAY);
            let (masked_out, mut woken) = (wake(9, 2), 0);
            while woken < 4 {
                let count = wake(2, 1);
                assert!(count <= 2);
                woken += count;
                sleep_ms(1);
            }
            assert_eq!(
                tasks.into_iter().map(TaskHandle::join).sum::<i64>() + thread.join().unwrap(),
                0
            );
            (masked_out, woken)
        });
    }
}

#[test]
fn pthread_mutexes_of_every_kind_are_mutually_exclusive() {
    type Setter = unsafe extern "C" fn(*mut libc::pthread_mutexattr_t, i32) -> i32;
    let kinds: [(Setter, i32); 6] = [
        (libc::pthread_mutexattr_settype, libc::PTHREAD_MUTEX_NORMAL),
        (
            libc::pthread_mutexattr_settype,
            libc::PTHREAD_MUTEX_RECURSIVE,
        ),
        (
            libc::pthread_mutexattr_settype,
            libc::PTHREAD_MUTEX_ERRORCHECK,
        ),
        (
            libc::pthread_mutexattr_setpshared,
            libc::PTHREAD_PROCESS_SHARED,
        ),
        (
            libc::pthread_mutexattr_setrobust,
            libc::PTHREAD_MUTEX_ROBUST,
        ),
        (
            libc::pthread_mutexattr_setprotocol,
            libc::PTHREAD_PRIO_INHERIT,
        ),
    ];
    for (set, value) in kinds {
        assert_matches_under_preemption(1800, move || unsafe {
            let (mutex, counter) = (
                create_mutex(|attributes| set(attributes, value)),
                SharedObject::zeroed(),
            );
            run_on_tasks_and_threads(300, move |iteration| {
                assert_eq!(libc::pthread_mutex_lock(mutex.get()), 0);
                increment_nonatomically(counter.get(), iteration);
                assert_eq!(libc::pthread_mutex_unlock(mutex.get()), 0);
            });
            *counter.get()
        });
    }
}

#[test]
fn an_error_checking_mutex_detects_its_owner_and_times_out_for_others() {
    assert_parks([0, EDEADLK, libc::EPERM, ETIMEDOUT, 0], || unsafe {
        let mutex = create_mutex(|attributes| {
            libc::pthread_mutexattr_settype(attributes, libc::PTHREAD_MUTEX_ERRORCHECK)
        });
        let lock = move |time| {
            libc::pthread_mutex_timedlock(mutex.get(), &add_to_clock(CLOCK_REALTIME, time))
        };
        let (first, again) = (lock(TEST_TIMEOUT), libc::pthread_mutex_lock(mutex.get()));
        let (foreign_unlock, timed) = spawn(move || {
            (
                libc::pthread_mutex_unlock(mutex.get()),
                assert_min_duration(DELAY, || lock(DELAY)),
            )
        })
        .join();
        let waiter = spawn(move || lock(TEST_TIMEOUT));
        thread::sleep(DELAY);
        libc::pthread_mutex_unlock(mutex.get());
        [first, again, foreign_unlock, timed, waiter.join()]
    });
}

#[test]
fn a_pthread_rwlock_admits_all_its_readers_after_a_writer() {
    assert_parks((EDEADLK, vec![0; 3]), || unsafe {
        let lock = SharedObject::<pthread_rwlock_t>::zeroed();
        libc::pthread_rwlock_wrlock(lock.get());
        let readers = spawn_many(3, move || libc::pthread_rwlock_rdlock(lock.get()));
        let again = libc::pthread_rwlock_rdlock(lock.get());
        thread::sleep(DELAY);
        libc::pthread_rwlock_unlock(lock.get());
        (
            again,
            readers
                .into_iter()
                .map(TaskHandle::join)
                .collect::<Vec<_>>(),
        )
    });
}

#[test]
fn a_pthread_rwlock_is_mutually_exclusive() {
    assert_matches_under_preemption(1800, || unsafe {
        let (lock, counter) = (
            SharedObject::<pthread_rwlock_t>::zeroed(),
            SharedObject::zeroed(),
        );
        run_on_tasks_and_threads(300, move |iteration| {
            assert_eq!(libc::pthread_rwlock_wrlock(lock.get()), 0);
            increment_nonatomically(counter.get(), iteration);
            libc::pthread_rwlock_unlock(lock.get());
            assert_eq!(libc::pthread_rwlock_rdlock(lock.get()), 0);
            let before = counter.get().read_volatile();
            libc::sched_yield();
            assert_eq!(counter.get().read_volatile(), before);
            libc::pthread_rwlock_unlock(lock.get());
        });
        *counter.get()
    });
}

#[test]
fn a_semaphore_waits_times_out_and_counts() {
    assert_parks((Err(ETIMEDOUT), Ok(0)), || unsafe {
        let semaphore = SharedObject::<sem_t>::zeroed();
        libc::sem_init(semaphore.get(), 0, 0);
        let timed = assert_min_duration(DELAY, || {
            check_status(libc::sem_timedwait(
                semaphore.get(),
                &add_to_clock(CLOCK_REALTIME, DELAY),
            ))
        });
        spawn_delayed(move || libc::sem_post(semaphore.get()));
        (timed, check_status(libc::sem_wait(semaphore.get())))
    });
    for shared in [0, 1] {
        assert_matches_under_preemption(1800, move || unsafe {
            let (semaphore, counter) = (SharedObject::<sem_t>::zeroed(), SharedObject::zeroed());
            libc::sem_init(semaphore.get(), shared, 1);
            run_on_tasks_and_threads(300, move |iteration| {
                assert_eq!(check_status(libc::sem_wait(semaphore.get())), Ok(0));
                increment_nonatomically(counter.get(), iteration);
                libc::sem_post(semaphore.get());
            });
            *counter.get()
        });
    }
}

#[test]
fn a_condition_times_out_by_its_own_clock_holding_the_mutex() {
    for clock in [CLOCK_REALTIME, CLOCK_MONOTONIC] {
        assert_parks((ETIMEDOUT, libc::EBUSY, 0), move || unsafe {
            let (mutex, condition) = (
                create_mutex(|_| 0),
                create_condvar(clock, libc::PTHREAD_PROCESS_PRIVATE),
            );
            libc::pthread_mutex_lock(mutex.get());
            let waited = assert_min_duration(DELAY, || {
                libc::pthread_cond_timedwait(
                    condition.get(),
                    mutex.get(),
                    &add_to_clock(clock, DELAY),
                )
            });
            (
                waited,
                libc::pthread_mutex_trylock(mutex.get()),
                libc::pthread_cond_destroy(condition.get()),
            )
        });
    }
}

#[test]
fn a_condition_loses_no_signal_between_threads_and_coroutines() {
    for sharing in [libc::PTHREAD_PROCESS_PRIVATE, libc::PTHREAD_PROCESS_SHARED] {
        assert_matches_under_preemption(1200, move || unsafe {
            let mutex =
                create_mutex(|attributes| libc::pthread_mutexattr_setpshared(attributes, sharing));
            let (freed, taken, counter) = (
                create_condvar(CLOCK_MONOTONIC, sharing),
                SharedObject::<bool>::zeroed(),
                SharedObject::zeroed(),
            );
            run_on_tasks_and_threads(200, move |iteration| {
                libc::pthread_mutex_lock(mutex.get());
                while taken.get().replace(true) {
                    assert_eq!(libc::pthread_cond_wait(freed.get(), mutex.get()), 0);
                }
                libc::pthread_mutex_unlock(mutex.get());
                increment_nonatomically(counter.get(), iteration);
                libc::pthread_mutex_lock(mutex.get());
                taken.get().write(false);
                libc::pthread_cond_signal(freed.get());
                libc::pthread_mutex_unlock(mutex.get());
            });
            *counter.get()
        });
    }
}
