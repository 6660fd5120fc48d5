//! When a resource runs short, the runtime keeps its own work going, and recovers.

use crate::support::*;
use std::fs;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use tambour_reactor::{Priority, QueueOptions, Runtime, get_core_load, spawn, spawn_queued};
use tambour_services::{Latch, run_in_subprocess, run_on_both_backends, wait_until};

/// Reads a field of `/proc/self/status`; sizes are in KiB.
fn read_status(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    line.trim_matches(|character: char| !character.is_ascii_digit())
        .parse()
        .unwrap()
}

fn count_worker_threads() -> usize {
    let threads = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = threads.filter_map(|thread| fs::read_to_string(thread.path().join("comm")).ok());
    names.filter(|name| name == "tambour-worker\n").count()
}

fn set_limit(resource: libc::__rlimit_resource_t, bytes: libc::rlim_t) {
    let limit = libc::rlimit {
        rlim_cur: bytes,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: `limit` is readable.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

/// Queues `count` requests that each run `handler`, and returns the number that have finished.
fn queue_requests(
    runtime: &Runtime,
    count: usize,
    handler: impl Fn() + Clone + Send + 'static,
) -> Arc<AtomicUsize> {
    let finished_count = Arc::new(AtomicUsize::new(0));
    let request = with_clones!(finished_count => {
        handler();
        finished_count.fetch_add(1, SeqCst);
    });
    runtime.spawn(move || {
        (0..count).for_each(|_| spawn_queued(QueueOptions::default(), request.clone()))
    });
    finished_count
}

/// Waits, through high-priority requests, until the runtime reports a shortage with requests blocked.
fn wait_for_shortage(runtime: &Runtime) {
    let is_short = || {
        let load = get_core_load();
        u8::from(load.is_resource_short && load.blocked_request_count != 0)
    };
    let connect_probe =
        |_| connect_screened(runtime, get_queue_options(Priority::High, 1), is_short);
    let probes: Vec<_> = (0..runtime.workers()).map(connect_probe).collect();
    wait_until("a probe reports the shortage", || {
        probes
            .iter()
            .any(|probe| exchange_byte(probe, 0) == Some(1))
    });
}

fn assert_stacks_leave_room_for_the_heap(resource: libc::__rlimit_resource_t) {
    let output = run_in_subprocess(&[], || {
        set_limit(resource, 1536 << 20);
        let (runtime, latch) = (start_runtime(2), Latch::default());
        // Each request needs a second coroutine, once all that can start have started.
        let handler =
            with_clones!(latch => { latch.park(); spawn(|| park_for(MS)).join().unwrap() });
        let finished_count = queue_requests(&runtime, 2000, handler);
        wait_for_shortage(&runtime);
        black_box(Vec::<u8>::with_capacity(128 << 20));
        latch.open_and_wake();
        wait_until("every request finishes", || {
            finished_count.load(SeqCst) == 2000
        });

        set_limit(resource, libc::RLIM_INFINITY);
        let (latch, started_count) = (Latch::default(), Arc::new(AtomicUsize::new(0)));
        queue_requests(
            &runtime,
            1000,
            with_clones!(latch, started_count => { started_count.fetch_add(1, SeqCst); latch.park() }),
        );
        wait_until("the limit is lifted", || started_count.load(SeqCst) == 1000);
    });
    assert_eq!(
        output.matches("so new requests wait").count(),
        1,
        "{output}"
    );
}

#[test]
fn stacks_leave_room_under_an_address_space_limit() {
    assert_stacks_leave_room_for_the_heap(libc::RLIMIT_AS);
}

#[test]
fn stacks_leave_room_under_a_data_limit() {
    assert_stacks_leave_room_for_the_heap(libc::RLIMIT_DATA);
}

#[test]
fn failed_thread_starts_keep_the_cores_running_and_are_not_owed_afterwards() {
    run_on_both_backends(|| {
        let (runtime, latch) = (start_runtime(2), Latch::default());
        // Idle coroutines for the burst, so that it is threads that run short.
        let started_count = Arc::new(AtomicUsize::new(0));
        let warm_up = with_clones!(latch, started_count => { started_count.fetch_add(1, SeqCst); latch.park() });
        let warm_count = if runtime.uses_coroutines() { 200 } else { 1 };
        let finished_count = queue_requests(&runtime, warm_count, warm_up);
        wait_until("the coroutines exist", || {
            started_count.load(SeqCst) == warm_count
        });
        latch.open_and_wake();
        wait_until("they are idle", || {
            finished_count.load(SeqCst) == warm_count
        });

        let latch = Latch::default();
        let limit = ((read_status("VmData:") << 10) + (60 << 20)) * 8 / 7;
        set_limit(libc::RLIMIT_DATA, limit as libc::rlim_t);
        let finished_count = queue_requests(&runtime, 3000, with_clones!(latch => latch.wait()));
        wait_for_shortage(&runtime);
        latch.open();
        wait_until("every request finishes", || {
            finished_count.load(SeqCst) == 3000
        });
        wait_until("the surplus threads exit", || {
            count_worker_threads() == runtime.workers()
        });
    });
}

#[test]
fn retiring_a_burst_does_not_trim_a_large_application_heap() {
    run_in_subprocess(&[], || {
        // Holes of 60 KiB between live blocks: only `malloc_trim` returns those to the kernel.
        let mut blocks: Vec<_> = (0..4096).map(|_| black_box(vec![1_u8; 60 << 10])).collect();
        blocks
            .iter_mut()
            .step_by(2)
            .for_each(|block| *block = Vec::new());
        let resident_kib = read_status("VmRSS:");
        thread_local!(static TOKEN: std::cell::OnceCell<Arc<()>> = const { std::cell::OnceCell::new() });
        let (runtime, latch, token) = (start_runtime(1), Latch::default(), Arc::new(()));
        let hold_token = with_clones!(latch, token => { TOKEN.with(|cell| drop(cell.set(token))); latch.park() });
        let tasks: Vec<_> = (0..200)
            .map(|_| runtime.spawn(hold_token.clone()))
            .collect();
        drop(hold_token);
        runtime.spawn(|| ()).join().unwrap();
        latch.open_and_wake();
        tasks.into_iter().for_each(|task| task.join().unwrap());
        wait_until("the burst is retired", || Arc::strong_count(&token) < 20);
        park_for(500 * MS);
        assert!(read_status("VmRSS:") > resident_kib - (32 << 10));
    });
}

#[test]
fn a_sudden_shortage_leaves_a_coroutine_for_tasks_and_ends_without_new_requests() {
    run_in_subprocess(&[], || {
        let (runtime, latch) = (start_runtime(1), Latch::default());
        let started_count = Arc::new(AtomicUsize::new(0));
        let handler = with_clones!(latch, started_count => {
            started_count.fetch_add(1, SeqCst);
            latch.park();
            spawn(|| ()).join().unwrap();
        });
        // Every coroutine that can exist is held by a request that then needs one more.
        let finished_count = queue_requests(&runtime, 20, handler);
        wait_until("the requests start", || started_count.load(SeqCst) == 20);
        let _ballast = black_box(Vec::<u8>::with_capacity(1 << 30));
        let limit = (read_status("VmData:") << 10) + (64 << 20);
        set_limit(libc::RLIMIT_DATA, limit as libc::rlim_t);
        let hold_coroutine = with_clones!(finished_count => wait_for_count(&finished_count, 20));
        let holders = [(); 2].map(|()| runtime.spawn(hold_coroutine.clone()));
        let is_short = || u8::from(get_core_load().is_resource_short);
        let probe = connect_screened(&runtime, get_queue_options(Priority::High, 1), is_short);
        wait_until("the shortage is reported", || {
            exchange_byte(&probe, 0) == Some(1)
        });
        latch.open_and_wake();
        wait_until("every request finishes", || {
            finished_count.load(SeqCst) == 20
        });
        holders
            .into_iter()
            .for_each(|holder| holder.join().unwrap());

        set_limit(libc::RLIMIT_DATA, libc::RLIM_INFINITY);
        wait_until("the shortage ends", || exchange_byte(&probe, 0) == Some(0));
    });
}

fn wait_for_count(count: &AtomicUsize, expected: usize) {
    while count.load(SeqCst) < expected {
        park_for(MS);
    }
}
