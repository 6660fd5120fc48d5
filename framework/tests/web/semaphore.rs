use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use tambour::{Cancelled, JoinHandle, Runtime, Semaphore};
use tambour_services::Latch;

#[test]
fn tasks_and_threads_never_hold_more_than_the_permits() {
    let semaphore = Semaphore::new(3);
    let holder_count = AtomicUsize::new(0);
    let use_permits = || {
        for _ in 0..50 {
            let _permit = semaphore.acquire().unwrap();
            assert!(holder_count.fetch_add(1, SeqCst) < 3);
            tambour::yield_now();
            holder_count.fetch_sub(1, SeqCst);
        }
    };
    thread::scope(|threads| {
        for _ in 0..3 {
            threads.spawn(use_permits);
        }
        tambour::scope(|tasks| (0..20).for_each(|_| drop(tasks.spawn(use_permits))));
    });
    assert_eq!(semaphore.available_permits(), 3);
}

/// Spawns a task that runs `holding` with a permit, and returns once the task is in the queue.
fn spawn_waiter(
    runtime: &Runtime,
    semaphore: &Arc<Semaphore>,
    holding: impl FnOnce() + Send + 'static,
) -> JoinHandle<Result<(), Cancelled>> {
    let (previous_state, shared) = (format!("{semaphore:?}"), semaphore.clone());
    let task = runtime.spawn(move || shared.acquire_owned().map(|_permit| holding()));
    tambour_services::wait_until("the task is queued", || {
        format!("{semaphore:?}") != previous_state
    });
    task
}

#[test]
fn waiters_are_served_in_order_and_a_cancelled_one_leaves_the_queue() {
    let (runtime, semaphore) = (Runtime::new().unwrap(), Arc::new(Semaphore::new(1)));
    let (order, latch) = (Arc::new(Mutex::new(Vec::new())), Latch::default());
    let permit = semaphore.try_acquire().unwrap();
    let [first, cancelled, last] = [0, 1, 2].map(|index| {
        let (order, latch) = (order.clone(), latch.clone());
        spawn_waiter(&runtime, &semaphore, move || {
            order.lock().unwrap().push(index);
            latch.wait();
        })
    });
    cancelled.cancel();
    assert!(cancelled.join().unwrap().is_err());

    drop(permit);
    assert!(semaphore.try_acquire().is_none(), "overtook the queue");
    latch.open();
    for task in [first, last] {
        task.join().unwrap().unwrap();
    }
    assert_eq!(*order.lock().unwrap(), [0, 2]);
    assert_eq!(semaphore.available_permits(), 1);
}

#[test]
fn neither_a_panic_nor_a_cancellation_that_races_with_a_release_loses_a_permit() {
    let (runtime, semaphore) = (Runtime::new().unwrap(), Arc::new(Semaphore::new(1)));
    for _ in 0..20 {
        let permit = semaphore.acquire().unwrap();
        let task = spawn_waiter(&runtime, &semaphore, || ());
        task.cancel();
        drop(permit);
        let _ = task.join().unwrap();
        assert_eq!(semaphore.available_permits(), 1);
    }
    let permit = semaphore.acquire().unwrap();
    let task = spawn_waiter(&runtime, &semaphore, || panic!("expected"));
    drop(permit);
    assert!(task.join().is_err());
    assert_eq!(semaphore.available_permits(), 1);
}
