//! Cooperative cancellation, on both back ends.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};
use tambour_reactor::{
    CancellationToken, Cancelled, Runtime, is_cancelled, run_uncancellable, scope, sleep, spawn,
    spawn_child,
};
use tambour_services::{Latch, TEST_TIMEOUT, wait_until};

fn run_on_both_backends(test: impl Fn(&Runtime)) {
    tambour_services::run_on_both_backends(|| {
        test(&Runtime::builder().workers(2).build().unwrap())
    });
}

/// Runs `innermost` under `depth` nested scopes, each in a task of its own.
fn run_nested<T: Send>(depth: usize, innermost: &(dyn Fn() -> T + Sync)) -> T {
    match depth {
        0 => innermost(),
        _ => scope(|scope| {
            scope
                .spawn(|| run_nested(depth - 1, innermost))
                .join()
                .unwrap()
        }),
    }
}

#[test]
fn sleep_lasts_its_duration_unless_it_is_cancelled() {
    run_on_both_backends(|runtime| {
        let (duration, start) = (Duration::from_millis(20), Instant::now());
        assert_eq!(
            runtime.spawn(move || sleep(duration)).join().unwrap(),
            Ok(())
        );
        assert_eq!(sleep(duration), Ok(()));
        assert!(start.elapsed() >= 2 * duration);

        let task = runtime.spawn(|| [sleep(Duration::MAX), sleep(Duration::ZERO)]);
        task.cancel();
        assert_eq!(task.join().unwrap(), [Err(Cancelled); 2]);
        assert_eq!(
            runtime.spawn(|| sleep(Duration::ZERO)).join().unwrap(),
            Ok(())
        );
    });
}

#[test]
fn cancellation_reaches_running_and_later_scoped_tasks_at_any_depth() {
    run_on_both_backends(|runtime| {
        let (sender, receiver) = mpsc::channel();
        let task = runtime.spawn(move || {
            let running = run_nested(200, &|| (sender.send(()), sleep(TEST_TIMEOUT)).1);
            (running, run_nested(3, &is_cancelled))
        });
        receiver.recv().unwrap();
        task.cancel();
        assert_eq!(task.join().unwrap(), (Err(Cancelled), true));
    });
}

#[test]
fn cancelling_a_scoped_task_affects_neither_its_owner_nor_its_siblings() {
    run_on_both_backends(|_| {
        let latch = Latch::default();
        let results = scope(|scope| {
            let sibling = scope.spawn(|| (latch.wait(), is_cancelled()).1);
            let target = scope.spawn(|| run_nested(1, &|| sleep(TEST_TIMEOUT)));
            target.cancel();
            let result = target.join().unwrap();
            latch.open();
            (result, sibling.join().unwrap(), is_cancelled())
        });
        assert_eq!(results, (Err(Cancelled), false, false));
    });
}

#[test]
fn a_child_is_cancelled_with_its_parent_and_a_spawned_task_is_not() {
    run_on_both_backends(|runtime| {
        let task = runtime.spawn(|| {
            let child = spawn_child(|| sleep(TEST_TIMEOUT)).join().unwrap();
            (
                child,
                spawn(is_cancelled).join().unwrap(),
                run_uncancellable(is_cancelled),
            )
        });
        task.cancel();
        assert_eq!(task.join().unwrap(), (Err(Cancelled), false, false));
    });
}

#[test]
fn code_under_a_token_is_cancelled_by_the_token_or_by_its_task() {
    run_on_both_backends(|runtime| {
        for cancels_task in [false, true] {
            let token = CancellationToken::new();
            let shared_token = token.clone();
            let task =
                runtime.spawn(move || (shared_token.run(|| sleep(TEST_TIMEOUT)), is_cancelled()));
            if cancels_task {
                task.cancel()
            } else {
                token.cancel()
            }
            assert_eq!(task.join().unwrap(), (Err(Cancelled), cancels_task));
            assert_eq!(token.is_cancelled(), !cancels_task);
        }
    });
}

#[test]
fn a_waker_is_woken_once_unless_its_listener_was_dropped() {
    #[derive(Default)]
    struct WakeCounter(AtomicUsize);
    impl Wake for WakeCounter {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, SeqCst);
        }
    }
    let token = CancellationToken::new();
    let counters: [Arc<WakeCounter>; 3] = Default::default();
    let register = |index: usize| token.register_waker(&Waker::from(counters[index].clone()));
    let _early = register(0);
    drop(register(1));
    token.cancel();
    token.cancel();
    let _late = register(2);
    assert_eq!(
        counters.each_ref().map(|counter| counter.0.load(SeqCst)),
        [1, 0, 1]
    );
    assert_eq!(counters.each_ref().map(Arc::strong_count), [1; 3]);
}

#[test]
fn a_finish_callback_receives_the_result_of_a_running_or_finished_task() {
    run_on_both_backends(|runtime| {
        let (latch, (sender, receiver)) = (Latch::default(), mpsc::channel());
        let shared_latch = latch.clone();
        let [running, finished] = [
            runtime.spawn(move || (shared_latch.wait(), 1).1),
            runtime.spawn(|| 2),
        ];
        wait_until("the task finishes", || finished.is_finished());
        for task in [running, finished] {
            let sender = sender.clone();
            task.on_finish(move |result| sender.send(result.unwrap()).unwrap());
        }
        assert_eq!(Vec::from_iter(receiver.try_iter()), [2]);
        latch.open();
        assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Ok(1));
    });
}

#[cfg(native)]
#[test]
fn a_child_runs_in_the_turn_of_its_parent_but_a_loop_of_children_starves_nothing() {
    let runtime = Runtime::builder().workers(1).build().unwrap();
    let task = runtime.spawn(|| {
        // A poll that is due sends the child to the back of the queue.
        let has_overtaken = (0..100).any(|_| {
            let queued = spawn(|| ());
            let child = spawn_child(|| ());
            let has_overtaken = child.is_finished() && !queued.is_finished();
            queued.join().unwrap();
            has_overtaken
        });
        let (queued, start) = (spawn(|| ()), Instant::now());
        while !queued.is_finished() && start.elapsed() < TEST_TIMEOUT {
            spawn_child(|| ()).join().unwrap();
        }
        (has_overtaken, queued.is_finished())
    });
    assert_eq!(task.join().unwrap(), (true, true));
}
