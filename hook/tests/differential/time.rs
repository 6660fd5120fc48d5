use crate::harness::*;
use libc::{CLOCK_MONOTONIC, CLOCK_REALTIME, EINVAL, TIMER_ABSTIME};
use std::collections::HashSet;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

#[test]
fn every_sleep_call_lasts_its_duration() {
    assert_parks([0; 5], || unsafe {
        let absolute = |clock| {
            libc::clock_nanosleep(
                clock,
                TIMER_ABSTIME,
                &add_to_clock(clock, DELAY),
                null_mut(),
            )
        };
        assert_min_duration(DELAY, || std::thread::sleep(DELAY));
        [
            assert_min_duration(DELAY, || libc::nanosleep(&to_timespec(DELAY), null_mut())),
            assert_min_duration(DELAY, || libc::usleep(25_000)),
            assert_min_duration(DELAY, || absolute(CLOCK_MONOTONIC)),
            assert_min_duration(DELAY, || absolute(CLOCK_REALTIME)),
            libc::sleep(0) as i32,
        ]
    });
}

#[test]
fn an_invalid_time_fails_by_the_error_convention_of_each_call() {
    assert_matches_thread((Err(EINVAL), EINVAL, EINVAL), || unsafe {
        let invalid = libc::timespec {
            tv_sec: 0,
            tv_nsec: 1_000_000_000,
        };
        let sleep_on = |clock, time| libc::clock_nanosleep(clock, 0, &time, null_mut());
        (
            check_status(libc::nanosleep(&invalid, null_mut())),
            sleep_on(CLOCK_MONOTONIC, invalid),
            sleep_on(12345, to_timespec(DELAY)),
        )
    });
}

#[test]
fn sched_yield_runs_another_task_with_preemption_disabled() {
    assert_parks((), || {
        let _preemption_guard = tambour_reactor::hold_preemption();
        let flag = Arc::new(AtomicBool::new(false));
        let setter = flag.clone();
        spawn_delayed(move || setter.store(true, SeqCst));
        while !flag.load(SeqCst) {
            std::thread::yield_now();
        }
    });
}

#[test]
fn a_thousand_sleeping_tasks_use_fewer_than_twenty_threads() {
    let runtime = create_runtime(1);
    let barrier = Arc::new(Barrier::new(1000));
    let sleeper = move || {
        barrier.wait();
        let thread = tambour_reactor::coroutine::sys::gettid();
        sleep_ms(200);
        thread
    };
    let sleepers: Vec<_> = (0..1000).map(|_| runtime.spawn(sleeper.clone())).collect();
    let threads: HashSet<_> = sleepers.into_iter().map(join_task).collect();
    assert!(threads.len() < 20, "{} threads", threads.len());
}

#[test]
fn a_sleep_in_a_bare_coroutine_calls_libc_directly() {
    use tambour_reactor::coroutine::{Coroutine, State};
    let (sender, receiver) = std::sync::mpsc::channel();
    let mut sleeper = Coroutine::new(move || {
        sender
            .send(check_status(unsafe { libc::usleep(25_000) }))
            .unwrap()
    })
    .unwrap();
    assert_min_duration(
        DELAY,
        || while !matches!(sleeper.resume(), State::Complete) {},
    );
    assert_eq!(receiver.recv(), Ok(Ok(0)));
}
