//! A dump covers the process, so each test looks for its own functions in it.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{hint::black_box, thread};

use tambour::coroutine::State;
use tambour::observe::Group;
use tambour::routing::get;
use tambour::{Router, Runtime};
use tambour_reactor::coroutine::sys::syscall;
use tambour_services::{Latch, wait_for_value, wait_until};

use crate::{TestServer, has_frame, millis, read_response, with_clones};

/// Defines a function that shows in backtraces.
macro_rules! define_marker_function {
    ($name:ident) => {
        #[inline(never)]
        fn $name(body: impl FnOnce()) {
            body();
            black_box(stringify!($name));
        }
    };
}

fn wait_for_group(function: &str, predicate: impl Fn(&Group) -> bool) -> Group {
    wait_for_value(function, || {
        let dump = tambour::dump();
        let mut groups = dump.groups().iter();
        groups
            .find(|group| has_frame(&group.backtrace, function) && predicate(group))
            .cloned()
    })
}

fn build_one_worker_runtime() -> Runtime {
    Runtime::builder().workers(1).build().unwrap()
}

#[test]
fn waiting_requests_are_grouped_with_their_route_age_and_backtrace() {
    define_marker_function!(wait_for_stock);
    let latch = Latch::default();
    let app = Router::new().route(
        "/stock/{item}",
        get(with_clones!(latch => wait_for_stock(|| latch.wait()))),
    );
    let server = TestServer::start(app, None);
    let requests: Vec<_> = (0..12)
        .map(|item| server.send_get(&format!("/stock/{item}")))
        .collect();
    let all_are_old = |group: &Group| {
        let is_old = |age| millis(100) <= age && age < millis(120_000);
        group.coroutines.len() == 12 && group.coroutines.iter().all(|task| is_old(task.age))
    };
    let group = wait_for_group("wait_for_stock", all_are_old);
    assert_eq!(group.coroutines[0].route, Some("/stock/{item}"));
    let is_in_this_file = |frame: &tambour::observe::Frame| {
        frame
            .location
            .as_ref()
            .is_some_and(|(file, _)| file.ends_with("observe/dump.rs"))
    };
    assert!(
        group.backtrace.frames().any(is_in_this_file),
        "{}",
        group.backtrace
    );
    assert!(
        !has_frame(&group.backtrace, "snapshot_tasks") && !has_frame(&group.backtrace, "http1")
    );

    let heading = "\n12 coroutines parked in futex, /stock/{item}\n";
    let dump = wait_for_value("the heading", || {
        Some(tambour::dump()).filter(|dump| dump.to_string().contains(heading))
    });
    let count_listed = |text: String| {
        let lines = text.split_once(heading).unwrap().1.lines();
        lines
            .take_while(|line| line.starts_with("  #") && line.contains(" on lock 0x"))
            .count()
    };
    assert_eq!(
        (
            count_listed(format!("{dump}")),
            count_listed(format!("{dump:#}"))
        ),
        (10, 12)
    );
    latch.open();
    requests
        .into_iter()
        .for_each(|request| assert_eq!(read_response(request).0, 200));
    assert!(!tambour::dump().to_string().contains("wait_for_stock"));
}

#[test]
fn running_preempted_yielding_and_unpreemptible_coroutines_have_backtraces() {
    define_marker_function!(spin_alone);
    define_marker_function!(spin_with_others);
    define_marker_function!(yield_repeatedly);
    define_marker_function!(spin_without_preemption);
    let (latch, runtime) = (Latch::default(), build_one_worker_runtime());
    let runtime_without_preemption = Runtime::builder()
        .workers(1)
        .slice(millis(3_600_000))
        .build()
        .unwrap();
    let yield_until_open = |latch: Latch| {
        while !latch.is_open() {
            tambour::yield_now()
        }
    };
    let tasks = [
        runtime_without_preemption.spawn(with_clones!(latch => spin_alone(|| latch.spin()))),
        runtime.spawn(with_clones!(latch => spin_with_others(|| latch.spin()))),
        runtime.spawn(with_clones!(latch => yield_repeatedly(|| yield_until_open(latch)))),
        runtime.spawn(with_clones!(latch => spin_without_preemption(|| {
            let _guard = tambour::hold_preemption();
            latch.spin();
        }))),
    ];
    let has_state = |state| move |group: &Group| group.coroutines[0].state == state;
    wait_for_group("spin_alone", has_state(State::Running));
    wait_for_group(
        "spin_with_others",
        has_state(State::Suspended { preempted: true }),
    );
    wait_for_group(
        "yield_repeatedly",
        has_state(State::Suspended { preempted: false }),
    );
    wait_for_group("spin_without_preemption", has_state(State::Running));
    latch.open();
    tasks.into_iter().for_each(|task| task.join().unwrap());
}

#[test]
fn a_dump_includes_its_caller() {
    define_marker_function!(dump_from_task);
    let find_own_group = || {
        dump_from_task(|| {
            drop(wait_for_group("dump_from_task", |group| {
                group.coroutines[0].state == State::Running
            }))
        })
    };
    build_one_worker_runtime()
        .spawn(find_own_group)
        .join()
        .unwrap();
}

#[test]
fn a_call_on_a_thread_of_its_own_has_a_backtrace() {
    define_marker_function!(join_thread);
    let latch = Latch::default();
    let thread = thread::spawn(with_clones!(latch => latch.wait()));
    let runtime = build_one_worker_runtime();
    let task = runtime.spawn(|| join_thread(|| thread.join().unwrap()));
    let group = wait_for_group("join_thread", |group| {
        group.coroutines[0].waiting_since.is_some()
    });
    assert_eq!(
        group.coroutines[0].state,
        State::Syscall {
            call: "pthread_join"
        }
    );
    latch.open();
    task.join().unwrap();
}

#[test]
fn a_sleep_that_no_hook_sees_is_listed_and_not_interrupted() {
    let (mut reader, writer) = UnixStream::pair().unwrap();
    let runtime = build_one_worker_runtime();
    let task = runtime.spawn(move || {
        let mut entry = libc::pollfd {
            fd: reader.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: one valid entry, and no timeout or mask.
        let ready = unsafe { syscall(libc::SYS_ppoll, [&raw mut entry as usize, 1]) }.unwrap();
        (ready, reader.read(&mut [0]).unwrap())
    });
    let heading = format!("asleep in system call {}", libc::SYS_ppoll);
    wait_until("the task sleeps", || {
        tambour::dump().to_string().contains(&heading)
    });
    drop(writer);
    assert_eq!(task.join().unwrap(), (1, 0));
}

#[test]
fn dumps_change_no_result_while_tasks_and_runtimes_start_and_stop() {
    static DUMP_COUNT: AtomicUsize = AtomicUsize::new(0);
    let churn = thread::spawn(|| {
        while DUMP_COUNT.load(SeqCst) < 20 {
            let runtime = Runtime::builder().workers(2).build().unwrap();
            let sleep_and_compute = |n: u64| {
                let start = std::time::Instant::now();
                thread::sleep(millis(n % 3));
                assert!(start.elapsed() >= millis(n % 3));
                tambour::spawn(move || (0..n * 300).map(|n| n.to_string().len()).sum::<usize>())
                    .join()
                    .unwrap()
            };
            let tasks: Vec<_> = (0..20)
                .map(|n| runtime.spawn(move || sleep_and_compute(n)))
                .collect();
            let total: usize = tasks.into_iter().map(|task| task.join().unwrap()).sum();
            assert_eq!(
                total,
                (0..20)
                    .flat_map(|n| 0..n * 300)
                    .map(|n| n.to_string().len())
                    .sum::<usize>()
            );
        }
    });
    while !churn.is_finished() {
        tambour::dump();
        DUMP_COUNT.fetch_add(1, SeqCst);
    }
    churn.join().unwrap();
}
