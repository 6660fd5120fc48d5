use crate::support::{MS, ParkingLatch, gettid, park_for, start_runtime, with_clones};
use std::collections::HashSet;
use std::fs;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, Mutex};
use tambour_reactor::coroutine::{Change, State, sys};
use tambour_reactor::{Runtime, hold_preemption, run_blocking, spawn, yield_now};
use tambour_services::{Latch, wait_until};

/// `hog` runs until its latch opens, which only a task queued behind it does.
fn assert_core_is_not_stalled(hog: fn(&Latch)) {
    let (runtime, started, latch) = (start_runtime(1), Latch::default(), Latch::default());
    let task =
        runtime.spawn(with_clones!(started, latch => { started.open_and_wake(); hog(&latch) }));
    started.park();
    runtime
        .spawn(move || (0..5).for_each(|_| park_for(MS)))
        .join()
        .unwrap();
    runtime.spawn(move || latch.open_and_wake());
    task.join().unwrap();
}

#[test]
fn a_loop_is_preempted() {
    assert_core_is_not_stalled(Latch::spin);
}

#[test]
fn a_loop_that_cannot_be_preempted_is_handed_off() {
    assert_core_is_not_stalled(|latch| {
        let _held = hold_preemption();
        latch.spin();
    });
}

#[test]
fn a_loop_that_blocks_the_signal_is_handed_off() {
    assert_core_is_not_stalled(|latch| {
        sys::change_signal_mask(libc::SIG_BLOCK, sys::ALL_SIGNALS);
        latch.spin();
    });
}

#[test]
fn an_unhooked_sleep_is_handed_off_and_never_interrupted() {
    assert_core_is_not_stalled(|latch| {
        // SAFETY: no descriptors are passed.
        assert_eq!(unsafe { libc::poll(std::ptr::null_mut(), 0, 300) }, 0);
        latch.park();
    });
}

#[test]
fn spare_threads_are_unlimited_and_idle_ones_exit() {
    let (runtime, barrier) = (start_runtime(1), Arc::new(Barrier::new(40)));
    let spawn_barrier_waiter = |is_declared: bool| {
        runtime.spawn(with_clones!(barrier => {
            let wait = || (gettid(), barrier.wait()).0;
            if is_declared { run_blocking("barrier", wait) } else { wait() }
        }))
    };
    let tasks: Vec<_> = (0..40)
        .map(|index| spawn_barrier_waiter(index % 2 == 0))
        .collect();
    let threads: HashSet<_> = tasks.into_iter().map(|task| task.join().unwrap()).collect();
    assert!(threads.len() > 30);
    let count_alive = || {
        threads
            .iter()
            .filter(|tid| fs::exists(format!("/proc/self/task/{tid}")).unwrap())
            .count()
    };
    wait_until("the spares exit", || count_alive() <= 1);
    assert_eq!(runtime.spawn(|| 1).join().unwrap(), 1);
}

/// A runtime, and every change of state in it.
fn start_runtime_with_history() -> (Runtime, Arc<Mutex<Vec<Change>>>) {
    let history = Arc::new(Mutex::new(Vec::new()));
    let log = history.clone();
    let builder = Runtime::builder().workers(1).slice(5 * MS);
    (
        builder
            .listener(move |change| log.lock().unwrap().push(change))
            .build()
            .unwrap(),
        history,
    )
}

/// How many hogs were resumed between each wait in `call` and its end.
fn count_hog_turns_during(call: &'static str, history: &Mutex<Vec<Change>>) -> Vec<usize> {
    let history = history.lock().unwrap();
    let waits = (0..history.len()).filter(|&index| history[index].to == State::Syscall { call });
    let turns = |start: usize| {
        let during = history[start + 1..]
            .iter()
            .take_while(|change| change.id != history[start].id);
        during
            .filter(|change| change.from == State::Suspended { preempted: true })
            .count()
    };
    let mut turns: Vec<_> = waits.map(turns).collect();
    turns.sort();
    turns
}

/// Work that queues behind them waits for all; a busy machine alone can cost it a few turns.
const HOG_COUNT: usize = 16;

fn start_hogs(runtime: &Runtime) -> Latch {
    let (stop, started) = (Latch::default(), Arc::new(AtomicUsize::new(0)));
    for _ in 0..HOG_COUNT {
        runtime.spawn(with_clones!(stop, started => { started.fetch_add(1, SeqCst); stop.spin() }));
    }
    wait_until("the hogs start", || started.load(SeqCst) == HOG_COUNT);
    stop
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn woken_work_runs_before_preempted_work() {
    let (runtime, history) = start_runtime_with_history();
    let stop = start_hogs(&runtime);
    runtime
        .spawn(|| (0..21).for_each(|_| park_for(MS / 10)))
        .join()
        .unwrap();
    stop.open_and_wake();
    assert!(count_hog_turns_during("sleep", &history)[10] < HOG_COUNT / 2);
}

#[test]
fn preempted_work_gets_its_share_of_a_full_core() {
    let (runtime, done) = (start_runtime(1), Latch::default());
    for _ in 0..4 {
        runtime.spawn(with_clones!(done => while !done.is_open() { yield_now() }));
    }
    runtime
        .spawn(|| (0..5_000_000u64).map(black_box).sum::<u64>())
        .join()
        .unwrap();
    done.open_and_wake();
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn a_preempted_lock_holder_runs_before_the_other_hogs() {
    let (runtime, history) = start_runtime_with_history();
    let stop = start_hogs(&runtime);
    for _ in 0..5 {
        // The holder unlocks only once it is resumed after the waiter has arrived.
        let (lock, held, is_awaited) = (Latch::default(), Latch::default(), Latch::default());
        runtime.spawn(with_clones!(lock, held, is_awaited => {
            // A guard keeps its lock's address.
            let guard = black_box(lock.get_address());
            held.open_and_wake();
            is_awaited.spin();
            black_box(&guard);
            lock.open_and_wake();
        }));
        held.park();
        runtime
            .spawn(move || {
                is_awaited.open_and_wake();
                lock.park()
            })
            .join()
            .unwrap();
    }
    stop.open_and_wake();
    let turns = count_hog_turns_during("latch", &history);
    assert!(turns[turns.len() / 2] < HOG_COUNT / 2, "{turns:?}");
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn an_idle_worker_steals_a_hog() {
    let runtime = start_runtime(2);
    let (threads, stop) = (
        Arc::new([0, 1].map(|_| AtomicUsize::new(0))),
        Latch::default(),
    );
    let hog = |index: usize| with_clones!(threads, stop => while !stop.is_open() { threads[index].store(gettid() as usize, SeqCst) });
    let (first, second) = (hog(0), hog(1));
    // The second lands on the worker of the first.
    runtime.spawn(move || {
        spawn(second);
        first();
    });
    wait_until("they run apart", || {
        let [first, second] = [0, 1].map(|index| threads[index].load(SeqCst));
        first != second && first * second != 0
    });
    stop.open_and_wake();
}
