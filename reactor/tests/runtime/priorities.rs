//! Priorities, `task::Builder`, and what still runs at `max_coroutines`.

use crate::support::*;
use std::hint::black_box;
use std::io::Write;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use tambour_reactor::metrics::get_task_label;
use tambour_reactor::{
    MonotonicTime, NextAction, Priority, QueueOptions, Runtime, SchedulingClass, count_jobs,
    count_unfinished_tasks, get_queue_delay, get_worker_id, is_screening, scope, spawn,
    spawn_daemon, spawn_queued, spawn_worker_service, task, yield_now,
};
use tambour_services::{Latch, TEST_TIMEOUT, wait_until};

fn with_priority(priority: Priority) -> task::Builder {
    task::Builder::new().priority(priority)
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn queued_tasks_start_in_order_of_priority() {
    let runtime = Runtime::builder()
        .workers(1)
        .slice(TEST_TIMEOUT)
        .build()
        .unwrap();
    let order = Arc::new(Mutex::new(Vec::new()));
    let spawn_all = with_clones!(order => scope(|scope| {
        // This leaves an idle coroutine, so that the order does not depend on the pool manager.
        scope.spawn(|| ()).join().unwrap();
        for priority in [Priority::Low, Priority::Normal, Priority::High, Priority::Normal] {
            let record = || order.lock().unwrap().push(Priority::current());
            with_priority(priority).spawn_scoped(scope, record).unwrap();
        }
    }));
    runtime.spawn(spawn_all).join().unwrap();
    let expected = [
        Priority::High,
        Priority::Normal,
        Priority::Normal,
        Priority::Low,
    ];
    assert_eq!(*order.lock().unwrap(), expected);
}

#[test]
fn low_priority_work_finishes_on_a_saturated_core() {
    let (runtime, done) = (start_runtime(1), Latch::default());
    for priority in [Priority::High, Priority::Normal] {
        let yielder = with_clones!(done => while !done.is_open() { yield_now() });
        with_priority(priority).spawn_on(&runtime, yielder).unwrap();
        with_priority(priority)
            .spawn_on(&runtime, with_clones!(done => done.spin()))
            .unwrap();
    }
    let work = || (0..3).for_each(|_| park_for(MS));
    let task = with_priority(Priority::Low)
        .spawn_on(&runtime, work)
        .unwrap();
    assert!(task.join_timeout(TEST_TIMEOUT).is_ok());
    done.open();
}

#[test]
fn a_priority_is_inherited_and_ends_with_its_task() {
    let runtime = start_runtime(1);
    let get_grandchild_priority = || {
        spawn(|| scope(|scope| scope.spawn(Priority::current).join().unwrap()))
            .join()
            .unwrap()
    };
    for priority in [Priority::Low, Priority::High] {
        let task = with_priority(priority).spawn_on(&runtime, get_grandchild_priority);
        assert_eq!(task.unwrap().join().unwrap(), priority);
        assert_eq!(
            runtime.spawn(Priority::current).join().unwrap(),
            Priority::Normal
        );
    }
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn a_name_labels_its_task_alone() {
    let runtime = start_runtime(1);
    let task = task::Builder::new()
        .name("reindex")
        .spawn_on(&runtime, get_task_label);
    assert_eq!(task.unwrap().join().unwrap(), Some("reindex"));
    assert_eq!(runtime.spawn(get_task_label).join().unwrap(), None);
}

#[test]
fn a_large_stack_is_usable_and_freed_after_its_task() {
    /// Uses about `depth` times 64 KiB of stack.
    fn recurse(depth: usize) -> usize {
        let frame = black_box([1_u8; 64 << 10]);
        park_for(Duration::ZERO);
        (depth.checked_sub(1)).map_or(0, |depth| {
            recurse(depth) + usize::from(black_box(&frame)[depth])
        })
    }
    thread_local!(static TOKEN: std::cell::OnceCell<Arc<()>> = const { std::cell::OnceCell::new() });
    let (runtime, token) = (start_runtime(1), Arc::new(()));
    let work = with_clones!(token => {
        TOKEN.with(|cell| cell.set(token).unwrap());
        spawn(get_worker_id).join().unwrap().map(|_| recurse(128))
    });
    let task = task::Builder::new()
        .stack_size(32 << 20)
        .spawn_on(&runtime, work);
    assert_eq!(task.unwrap().join().unwrap(), Some(128));
    wait_until("the task's thread-locals are dropped", || {
        Arc::strong_count(&token) == 1
    });
}

#[test]
fn an_impossible_stack_size_fails_and_leaves_nothing_running() {
    let runtime = start_runtime(1);
    let task = runtime.spawn(|| {
        let builder = task::Builder::new().stack_size(usize::MAX - (1 << 20));
        scope(|scope| builder.spawn_scoped(scope, || ()).unwrap_err())
    });
    let error = task.join().unwrap();
    assert!(error.to_string().contains("`stack_size`"), "{error}");
    wait_until("no task is counted", || {
        count_unfinished_tasks(&runtime) == 0
    });
}

/// A runtime whose only slot is taken by a request until the latch opens.
fn start_full_runtime() -> (Runtime, Latch) {
    let runtime = Runtime::builder()
        .workers(1)
        .max_coroutines(1)
        .build()
        .unwrap();
    let (started, latch) = (Latch::default(), Latch::default());
    let request = with_clones!(started, latch => { started.open(); latch.park() });
    runtime.spawn(|| spawn_queued(QueueOptions::default(), request));
    started.wait();
    (runtime, latch)
}

#[test]
fn at_the_cap_only_control_and_high_priority_sessions_run() {
    let (runtime, latch) = start_full_runtime();
    let handler_latch = latch.clone();
    let normal = connect_screened(&runtime, QueueOptions::default(), move || {
        handler_latch.is_open().into()
    });
    (&normal).write_all(&[0]).unwrap();
    let probe = connect_screened(&runtime, get_queue_options(Priority::High, 1), || 7);
    assert_eq!([(); 100].map(|()| exchange_byte(&probe, 0)), [Some(7); 100]);
    for class in [SchedulingClass::Control, SchedulingClass::CpuBound] {
        let client = connect(&runtime, (class, MonotonicTime::now() + MS), |_| {
            NextAction::Close
        });
        assert_eq!(read_byte(&client), None);
    }
    latch.open_and_wake();
    assert_eq!(read_byte(&normal), Some(1));
}

#[test]
fn a_request_that_is_still_queued_at_its_deadline_is_screened_again() {
    let (runtime, latch) = start_full_runtime();
    let options = QueueOptions {
        deadline: MonotonicTime::now() + 200 * MS,
        ..QueueOptions::default()
    };
    let (sender, receiver) = mpsc::channel();
    let report = move || sender.send((is_screening(), get_queue_delay())).unwrap();
    let submit = move || (spawn_queued(options, report), MonotonicTime::now()).1;
    let submit_time = runtime.spawn(submit).join().unwrap();
    let client = connect_screened(&runtime, options, || 0);
    assert_eq!(exchange_byte(&client, 0), Some(REFUSED));
    assert!(MonotonicTime::now() >= options.deadline);
    let (was_screening, delay) = receiver.recv_timeout(TEST_TIMEOUT).unwrap();
    assert!(
        was_screening && delay >= options.deadline - submit_time,
        "{delay:?}"
    );
    latch.open_and_wake();
}

#[test]
fn reserved_capacity_for_high_priority_is_bounded() {
    let (runtime, latch) = start_full_runtime();
    let options = QueueOptions {
        deadline: MonotonicTime::now() + 2000 * MS,
        ..get_queue_options(Priority::High, 1)
    };
    let send_request = |_| {
        let client = connect_screened(
            &runtime,
            options,
            with_clones!(latch => (latch.park(), 0).1),
        );
        (&client).write_all(&[0]).unwrap();
        client
    };
    let mut clients: Vec<_> = (0..80).map(send_request).collect();
    assert_eq!(read_byte(clients.pop().unwrap()), Some(REFUSED));
    latch.open_and_wake();
    let answered_count = clients
        .iter()
        .filter(|&client| read_byte(client) == Some(0))
        .count();
    // On the thread back end, a request counts itself only after its worker has picked the next.
    assert!(
        (1..=if runtime.uses_coroutines() { 64 } else { 79 }).contains(&answered_count),
        "{answered_count}"
    );
}

#[test]
fn daemons_are_not_counted_and_services_are_cancelled_with_their_runtime() {
    let (runtime, latch, (sender, receiver)) =
        (start_runtime(2), Latch::default(), mpsc::channel());
    let start_daemons = with_clones!(latch => {
        let worker_id = get_worker_id();
        spawn_daemon(move || latch.park());
        spawn_worker_service(move || {
            let outcome = tambour_reactor::Wait::new("service").cancellable().sleep();
            sender.send((outcome, get_worker_id() == worker_id)).unwrap();
        })
    });
    assert!(runtime.spawn(start_daemons).join().unwrap());
    wait_until("nothing is counted", || {
        count_jobs(&runtime) + count_unfinished_tasks(&runtime) == 0
    });
    drop(runtime);
    let expected = (tambour_reactor::WaitOutcome::Cancelled, true);
    assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Ok(expected));
    latch.open_and_wake();
}
