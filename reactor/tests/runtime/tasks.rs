use crate::support::{MS, ParkingLatch, park_for, start_runtime, with_clones};
use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{io, panic, thread};
use tambour_reactor::coroutine::{Change, State};
use tambour_reactor::{
    MonotonicTime, Runtime, Wait, WaitOutcome, is_cancelled, scope, spawn, wait_any, yield_now,
};
use tambour_services::{Latch, wait_until};

thread_local!(static TOKENS: RefCell<Vec<Arc<()>>> = const { RefCell::new(Vec::new()) });

#[test]
fn values_and_panics_reach_threads_and_coroutines() {
    let runtime = start_runtime(1);
    assert_eq!(
        runtime
            .spawn(|| spawn(|| 6 * 7).join().unwrap())
            .join()
            .unwrap(),
        42
    );
    let inner = runtime.spawn(|| {
        spawn(|| -> u8 { panic::panic_any(3u8) })
            .join()
            .unwrap_err()
    });
    assert_eq!(inner.join().unwrap().downcast_ref(), Some(&3u8));
    assert_eq!(
        spawn(|| "outside any runtime").join().unwrap(),
        "outside any runtime"
    );
}

#[test]
fn an_invalid_setting_is_named_in_the_error() {
    let builder = Runtime::builder;
    let cases = [
        (builder().workers(0), "`workers`"),
        (builder().workers(usize::MAX), "`workers`"),
        (builder().slice(Duration::ZERO), "`slice`"),
        (builder().stack_size(1), "`stack_size`"),
        (builder().max_coroutines(0), "`max_coroutines`"),
    ];
    for (builder, name) in cases {
        let error = builder.build().unwrap_err();
        assert!(
            error.kind() == io::ErrorKind::InvalidInput && error.to_string().contains(name),
            "{error}"
        );
    }
    let error = builder().stack_size(usize::MAX / 2).build().unwrap_err();
    assert!(error.to_string().contains("`stack_size`"), "{error}");
}

#[test]
fn timers_fire_in_order_and_never_early() {
    let runtime = Runtime::builder()
        .workers(1)
        .slice(Duration::from_secs(60))
        .build()
        .unwrap();
    let (order, parked, start_latch) = (
        Arc::new(Mutex::new(Vec::new())),
        Arc::new(AtomicUsize::new(0)),
        Latch::default(),
    );
    let start = Arc::new(Mutex::new(MonotonicTime::NEVER));
    let spawn_sleeper = |index_in_order: u32| {
        runtime.spawn(with_clones!(order, parked, start_latch, start => {
            parked.fetch_add(1, SeqCst);
            start_latch.park();
            let deadline = *start.lock().unwrap() + MS / 10 * index_in_order;
            // Every third wait is cancelled from the middle of the heap.
            if index_in_order.is_multiple_of(3) {
                assert!(spawn(yield_now).join_timeout(Duration::from_secs(60)).is_ok());
            }
            assert_eq!(Wait::new("sleep").until(deadline).sleep(), WaitOutcome::TimedOut);
            assert!(MonotonicTime::now() >= deadline);
            order.lock().unwrap().push(index_in_order);
        }))
    };
    let tasks: Vec<_> = (0..200)
        .map(|index| spawn_sleeper(index * 77 % 200))
        .collect();
    wait_until("all are parked", || parked.load(SeqCst) == 200);
    *start.lock().unwrap() = MonotonicTime::now() + 1000 * MS;
    start_latch.open_and_wake();
    tasks.into_iter().for_each(|task| task.join().unwrap());
    let mut order = order.lock().unwrap();
    if !runtime.uses_coroutines() {
        // The kernel runs woken threads in any order.
        order.sort();
    }
    assert_eq!(*order, Vec::from_iter(0..200));
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn a_listener_sees_a_park_and_its_call() {
    let states = Arc::new(Mutex::new(Vec::new()));
    let log = states.clone();
    let builder = Runtime::builder().workers(1).slice(Duration::from_secs(60));
    let runtime = builder
        .listener(move |change: Change| log.lock().unwrap().push(change.to))
        .build()
        .unwrap();
    let task = runtime.spawn(|| {
        park_for(MS);
        yield_now();
        panic::resume_unwind(Box::new(()))
    });
    assert!(task.join().is_err());
    wait_until("it ends", || {
        states.lock().unwrap().last() == Some(&State::Error)
    });
    use State::*;
    let expected = [
        Running,
        Syscall { call: "sleep" },
        Ready,
        Running,
        Suspended { preempted: false },
        Running,
        Error,
    ];
    assert_eq!(*states.lock().unwrap(), expected);
}

#[test]
fn join_timeout_returns_the_handle_and_wait_any_finds_the_first() {
    let (runtime, latches) = (start_runtime(1), [(); 3].map(|()| Latch::default()));
    let mut tasks: Vec<_> = latches
        .iter()
        .map(|latch| runtime.spawn(with_clones!(latch => latch.park())))
        .collect();
    let last = tasks.pop().unwrap().join_timeout(5 * MS).unwrap_err();
    tasks.push(last);
    let waiter = runtime.spawn(move || wait_any(&tasks));
    latches[1].open_and_wake();
    assert_eq!(waiter.join().unwrap(), 1);
    latches.iter().for_each(Latch::open_and_wake);
}

#[test]
fn cancel_ends_the_blocked_and_later_waits_of_that_task_alone() {
    let runtime = start_runtime(1);
    let wait_for_cancellation = || Wait::new("sleep").cancellable().sleep();
    let task = runtime
        .spawn(move || {
            (
                wait_for_cancellation(),
                wait_for_cancellation(),
                is_cancelled(),
            )
        })
        .join_timeout(5 * MS)
        .unwrap_err();
    task.cancel();
    assert_eq!(
        task.join().unwrap(),
        (WaitOutcome::Cancelled, WaitOutcome::Cancelled, true)
    );
    assert!(!runtime.spawn(is_cancelled).join().unwrap());
}

#[test]
fn a_scope_waits_for_its_tasks_and_reports_an_unjoined_panic() {
    let task = start_runtime(1).spawn(|| {
        let mut cells = [0; 10];
        scope(|scope| {
            for (number, cell) in cells.iter_mut().enumerate() {
                scope.spawn(move || {
                    park_for(MS);
                    *cell = number;
                });
            }
        });
        let joined = panic::catch_unwind(|| {
            scope(|scope| scope.spawn(|| -> u8 { panic!("joined") }).join().is_err())
        });
        let unjoined = panic::catch_unwind(|| {
            scope(|scope| drop(scope.spawn(|| -> u8 { panic!("unjoined") })))
        });
        (cells.iter().sum::<usize>(), joined.ok(), unjoined.is_err())
    });
    assert_eq!(task.join().unwrap(), (45, Some(true), true));
}

#[test]
fn wakes_cross_workers_and_threads_without_loss() {
    let runtime = Runtime::builder()
        .workers(2)
        .slice(MS / 10)
        .build()
        .unwrap();
    let turn = Arc::new(AtomicUsize::new(0));
    let create_player = |player_index: usize| {
        with_clones!(turn => for round in 0..3000 {
            let (key, waiting) = (Arc::as_ptr(&turn) as usize, || turn.load(SeqCst) != round * 4 + player_index);
            while waiting() {
                Wait::new("turn").wait_on_key(key, 1 << player_index, waiting);
            }
            turn.fetch_add(1, SeqCst);
            tambour_reactor::wake_waiters(key, 1 << ((player_index + 1) % 4), 1);
        })
    };
    let tasks = [0, 1, 2].map(|player_index| runtime.spawn(create_player(player_index)));
    thread::spawn(create_player(3)).join().unwrap();
    tasks.into_iter().for_each(|task| task.join().unwrap());
    assert_eq!(turn.load(SeqCst), 12_000);
}

#[test]
fn surplus_coroutines_retire_and_their_destructors_run() {
    let (runtime, token, latch) = (start_runtime(1), Arc::new(()), Latch::default());
    let body = with_clones!(token, latch => { TOKENS.with_borrow_mut(|tokens| tokens.push(token)); latch.park() });
    let tasks: Vec<_> = (0..500).map(|_| runtime.spawn(body.clone())).collect();
    drop(body);
    assert!(runtime.spawn(|| ()).join().is_ok());
    latch.open_and_wake();
    tasks.into_iter().for_each(|task| task.join().unwrap());
    wait_until("the burst retires", || Arc::strong_count(&token) < 20);
    drop(runtime);
    wait_until("the rest retire", || Arc::strong_count(&token) == 1);
}

#[test]
fn tasks_outlive_their_runtime_like_detached_threads() {
    let (runtime, token, latch) = (start_runtime(1), Arc::new(()), Latch::default());
    let handle = runtime.handle();
    let task = runtime.spawn(with_clones!(token, latch => {
        TOKENS.with_borrow_mut(|tokens| tokens.push(token));
        latch.park();
        spawn(|| 5).join().unwrap()
    }));
    drop(runtime);
    latch.open_and_wake();
    assert_eq!(task.join().unwrap(), 5);
    wait_until("it cleans up after the last", || {
        Arc::strong_count(&token) == 1
    });
    assert_eq!(handle.spawn(|| 6).join().unwrap(), 6);
}
