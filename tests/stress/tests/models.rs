//! The runtime's lock-free protocols, compiled from their own source against loom, which tries
//! every interleaving and every reordering that their orderings allow.

#[path = "../../../reactor/src/scheduler/idle_state.rs"]
#[expect(dead_code)]
mod idle_state;
#[path = "../../../reactor/src/sync/park_state.rs"]
mod park_state;
#[path = "../../../coroutine/src/preempt/run_state.rs"]
#[expect(dead_code)]
mod run_state;

use atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use loom::cell::UnsafeCell;
use loom::sync::{Arc, Mutex, atomic};
use loom::thread::{self, JoinHandle};

fn spawn_with<S: 'static, T: 'static>(shared: &Arc<S>, body: fn(&S) -> T) -> JoinHandle<T> {
    let shared = shared.clone();
    thread::spawn(move || body(&shared))
}

#[test]
fn a_park_that_races_with_two_wakes_is_queued_exactly_once() {
    loom::model(|| {
        let state = Arc::new(park_state::ParkState::default());
        let wakers = [(); 2].map(|()| spawn_with(&state, park_state::ParkState::notify));
        let requeued = !state.commit();
        let queued_count = wakers
            .into_iter()
            .map(|waker| usize::from(waker.join().unwrap()))
            .sum::<usize>();
        assert_eq!(queued_count + usize::from(requeued), 1);
    });
}

#[test]
fn a_wake_that_races_with_a_spurious_one_is_not_lost() {
    loom::model(|| {
        let shared = Arc::new((park_state::ParkState::default(), AtomicBool::new(false)));
        let (state, condition) = &*shared;
        state.notify();
        let waker = spawn_with(&shared, |(state, condition)| {
            condition.store(true, Relaxed);
            state.notify()
        });
        state.reset();
        let parked = !condition.load(Relaxed) && state.commit();
        assert_eq!(waker.join().unwrap(), parked);
    });
}

#[test]
fn work_pushed_while_a_worker_goes_idle_is_found_or_wakes_it() {
    for enter_idle_state in [
        idle_state::IdleState::set_sleeping,
        idle_state::IdleState::set_in_background,
    ] {
        loom::model(move || {
            let shared = Arc::new((idle_state::IdleState::default(), Mutex::new(0)));
            let push = |(state, queue): &(idle_state::IdleState, Mutex<u32>)| {
                *queue.lock().unwrap() += 1;
                state.claim_notification()
            };
            let pushers = [(); 2].map(|()| spawn_with(&shared, push));
            let queue = shared.1.lock().unwrap();
            let has_gone_idle = *queue == 0;
            if has_gone_idle {
                enter_idle_state(&shared.0);
            }
            drop(queue);
            let wake_count = pushers
                .into_iter()
                .map(|pusher| usize::from(pusher.join().unwrap()))
                .sum::<usize>();
            assert_eq!(wake_count, usize::from(has_gone_idle));
        });
    }
}

#[test]
fn stealable_work_is_found_or_wakes_an_idle_worker() {
    loom::model(|| {
        let shared = Arc::new((idle_state::IdleState::default(), AtomicUsize::new(0)));
        let victim = spawn_with(&shared, |(thief, preempted)| {
            preempted.store(1, Relaxed);
            thief.claim_steal_notification()
        });
        shared.0.set_sleeping();
        shared.0.fence_before_stealing();
        let found = shared.1.load(Relaxed) != 0;
        assert!(victim.join().unwrap() || found);
    });
}

#[test]
fn a_core_has_exactly_one_owner_through_a_hand_off() {
    /// Loom reports two threads that access `core` without ordering.
    struct Carrier {
        run_state: run_state::RunState,
        core: UnsafeCell<u32>,
    }
    impl Carrier {
        fn access_core(&self) {
            // SAFETY: exclusive access is what the model checks.
            self.core
                .with_mut(|access_count| unsafe { *access_count += 1 });
        }

        fn retake_core(&self) -> bool {
            self.run_state
                .retake_core(self.run_state.load())
                .then(|| self.access_core())
                .is_some()
        }
    }
    // Two retakers are the monitor, and the carrier itself before a blocking call.
    for (retaker_count, run_count) in [(2, 1), (1, 2)] {
        let mut model = loom::model::Builder::new();
        // With two, the compare-and-swap retries produce too many schedules to explore.
        model.preemption_bound = (retaker_count == 2).then_some(3);
        model.check(move || {
            let carrier = Arc::new(Carrier {
                run_state: run_state::RunState::default(),
                core: UnsafeCell::new(0),
            });
            let retakers: Vec<_> = (0..retaker_count)
                .map(|_| spawn_with(&carrier, Carrier::retake_core))
                .collect();
            let still_owns_core = (0..run_count).all(|_| {
                carrier.access_core();
                carrier.run_state.begin_run();
                carrier.run_state.end_run()
            });
            let retake_count = retakers
                .into_iter()
                .map(|retaker| usize::from(retaker.join().unwrap()))
                .sum::<usize>();
            assert_eq!(retake_count + usize::from(still_owns_core), 1);
        });
    }
}

#[test]
fn a_late_preemption_request_does_not_affect_the_next_run() {
    loom::model(|| {
        let state = Arc::new(run_state::RunState::default());
        state.begin_run();
        let (first_run, monitor_state) = (state.load(), state.clone());
        let monitor = thread::spawn(move || monitor_state.request_preemption(first_run));
        state.end_run();
        state.begin_run();
        monitor.join().unwrap();
        assert!(!state.load().is_preemption_requested());
    });
}
