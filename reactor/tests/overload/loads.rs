//! No kind of work starves another. Each test counts how much of the load ran while a request
//! waited, which does not depend on the machine's speed.

use crate::support::*;
use std::io::Write;
use std::mem::DropGuard;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};
use tambour_reactor::coroutine::{Change, State};
use tambour_reactor::{MonotonicTime, NextAction, Priority, Runtime, SchedulingClass, scope};
use tambour_services::{Latch, TEST_TIMEOUT, wait_until};

/// Raises the limit on descriptors, and lets one load run at a time. Dropping the guard opens the
/// latch, so that a failed test leaves no load running.
fn begin_load() -> (impl Sized, Latch) {
    static LOAD: Mutex<()> = Mutex::new(());
    // SAFETY: zero is a valid `rlimit`, which the calls read and write.
    unsafe {
        let mut limit: libc::rlimit = std::mem::zeroed();
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = limit.rlim_max;
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
    }
    let (lock, done) = (
        LOAD.lock().unwrap_or_else(PoisonError::into_inner),
        Latch::default(),
    );
    (
        DropGuard::new((lock, done.clone()), |(_lock, done)| done.open_and_wake()),
        done,
    )
}

fn spin_for(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {}
}

/// Sends a request of `priority` on a new connection to each worker, for a route of its own. Returns
/// the most that `progress` advanced between a request and its handler.
fn measure_overtaking(runtime: &Runtime, priority: Priority, progress: &Arc<AtomicUsize>) -> usize {
    let at_handler = Arc::new(AtomicUsize::new(0));
    let handler = with_clones!(progress, at_handler => (at_handler.store(progress.load(SeqCst), SeqCst), 1).1);
    let options = get_queue_options(priority, usize::MAX);
    let clients: Vec<_> = (0..runtime.workers())
        .map(|_| connect_screened(runtime, options, handler.clone()))
        .collect();
    let measure = |mut client: &UnixStream| {
        client.write_all(&[0]).unwrap();
        let at_request = progress.load(SeqCst);
        assert_eq!(read_byte(client), Some(1));
        at_handler.load(SeqCst).saturating_sub(at_request)
    };
    clients.iter().map(measure).max().unwrap()
}

#[test]
fn clients_in_raw_system_calls_take_turns_beside_hogs() {
    let ((_load, done), runtime) = (begin_load(), start_runtime(2));
    (0..2).for_each(|_| drop(runtime.spawn(with_clones!(done => done.spin()))));
    done.wait_for_arrivals(2);
    let (start, run_counts) = (
        Latch::default(),
        Arc::new([(); 100].map(|()| AtomicUsize::new(0))),
    );
    let connect_client = |index: usize| {
        let (start, run_counts) = (start.clone(), run_counts.clone());
        connect(
            &runtime,
            (SchedulingClass::Normal, MonotonicTime::now()),
            move |_| {
                start.park();
                thread::sleep(5 * MS);
                run_counts[index].fetch_add(1, SeqCst);
                NextAction::Yield
            },
        )
    };
    let _clients: Vec<_> = (0..100).map(connect_client).collect();
    start.open_and_wake();
    let get_counts = || run_counts.iter().map(|count| count.load(SeqCst));
    // A client whose stall the monitor missed counts as light, and is rightly served more often. So
    // the measure is how much the others got while the slowest waited.
    let mut min_count = 0;
    wait_until(
        "every client has had 3 replies, or all have had 2,000",
        || {
            min_count = get_counts().min().unwrap();
            min_count >= 3 || get_counts().sum::<usize>() >= 2000
        },
    );
    done.open();
    assert!(
        min_count >= 3,
        "one client had {min_count} of 2,000 replies"
    );
}

#[test]
fn a_light_request_overtakes_a_burst_of_raw_system_calls() {
    let ((_load, latch), runtime) = (begin_load(), start_runtime(2));
    let started_count = Arc::new(AtomicUsize::new(0));
    let handler = with_clones!(latch, started_count => {
        started_count.fetch_add(1, SeqCst);
        latch.wait();
        1
    });
    let options = get_queue_options(Priority::Normal, 1);
    let clients: Vec<_> = (0..2000)
        .map(|_| connect_screened(&runtime, options, handler.clone()))
        .collect();
    clients
        .iter()
        .for_each(|mut client| client.write_all(&[0]).unwrap());
    latch.wait_for_arrivals(20);
    let overtaking = [Priority::Normal, Priority::High]
        .map(|priority| measure_overtaking(&runtime, priority, &started_count));
    latch.open();
    assert!(
        overtaking.iter().all(|&count| count < 200),
        "{overtaking:?} of the burst started first"
    );
    assert!(clients.iter().all(|client| read_byte(client) == Some(1)));
}

/// One request spawns `task_count` tasks that each call `work`. Asserts that a light request waits
/// for fewer than `max_overtaking` of them.
fn assert_scope_shares_one_turn(task_count: usize, max_overtaking: usize, work: fn(&Latch)) {
    let ((_load, done), runtime) = (begin_load(), start_runtime(2));
    let (spawned, started_count) = (Latch::default(), Arc::new(AtomicUsize::new(0)));
    let request = runtime.spawn(with_clones!(spawned, done, started_count => scope(|scope| {
        for _ in 0..task_count {
            scope.spawn(|| if !done.is_open() {
                started_count.fetch_add(1, SeqCst);
                work(&done);
            });
        }
        spawned.open();
    })));
    spawned.wait();
    let overtaking = measure_overtaking(&runtime, Priority::Normal, &started_count);
    done.open_and_wake();
    assert!(
        overtaking < max_overtaking,
        "{overtaking} tasks started first"
    );
    request.join().unwrap();
}

#[test]
fn a_scope_of_computing_tasks_shares_its_requests_turn() {
    assert_scope_shares_one_turn(6000, 300, |_| spin_for(MS * 2 / 5));
}

#[test]
fn a_scope_of_sleeping_tasks_shares_its_requests_turn() {
    assert_scope_shares_one_turn(10_000, 500, Latch::park);
}

#[test]
fn a_burst_of_connections_and_their_handshakes_overtakes_hogs() {
    const HOG_COUNT: usize = 600;
    const CONNECTION_COUNT: usize = 300;
    let ((_load, done), hog_turns) = (begin_load(), Arc::new(AtomicUsize::new(0)));
    let counter = hog_turns.clone();
    let count_hog_turn = move |change: Change| {
        let is_hog =
            change.label == Some("hog") && change.to == State::Suspended { preempted: true };
        counter.fetch_add(is_hog.into(), SeqCst);
    };
    let runtime = Runtime::builder()
        .workers(2)
        .listener(count_hog_turn)
        .build()
        .unwrap();
    let start_hog = with_clones!(done => done.spin());
    for _ in 0..HOG_COUNT {
        tambour_reactor::task::Builder::new()
            .name("hog")
            .spawn_on(&runtime, start_hog.clone())
            .unwrap();
    }
    done.wait_for_arrivals(HOG_COUNT);

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let listener = UnixListener::bind(&path).unwrap();
    listener.set_nonblocking(true).unwrap();
    let clients: Vec<_> = (0..CONNECTION_COUNT)
        .map(|_| UnixStream::connect(&path).unwrap())
        .collect();
    let (handle, acceptor) = (runtime.handle(), listener.try_clone().unwrap());
    let (turns_at_last_reply, turns) = (Arc::new(AtomicUsize::new(0)), hog_turns.clone());
    let last_turns = turns_at_last_reply.clone();
    register_closure(
        &runtime,
        listener,
        (SchedulingClass::Control, MonotonicTime::now()),
        move |_| {
            for (connection, _) in std::iter::from_fn(|| acceptor.accept().ok()) {
                connection.set_nonblocking(true).unwrap();
                let (turns, last_turns) = (turns.clone(), last_turns.clone());
                let scheduling = (SchedulingClass::CpuBound, MonotonicTime::now());
                register_closure(&handle, connection, scheduling, move |socket| {
                    spin_for(MS / 5);
                    last_turns.fetch_max(turns.load(SeqCst), SeqCst);
                    write_byte(socket, 1);
                    NextAction::Close
                });
            }
            NextAction::Close
        },
    );
    let turns_at_start = hog_turns.load(SeqCst);
    for client in &clients {
        client.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        assert_eq!(read_byte(client), Some(1));
    }
    let probe_overtaking = measure_overtaking(&runtime, Priority::High, &hog_turns);
    done.open();
    let overtaking = turns_at_last_reply
        .load(SeqCst)
        .saturating_sub(turns_at_start);
    assert!(
        overtaking < HOG_COUNT / 2,
        "the hogs had {overtaking} turns"
    );
    assert!(
        probe_overtaking < 100,
        "the hogs had {probe_overtaking} turns before the probe"
    );
}
