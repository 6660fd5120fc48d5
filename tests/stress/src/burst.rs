//! Many coroutines parked at once: their memory, and its release afterwards.

use std::cell::OnceCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};
use std::{fs, thread};
use tambour_reactor::Runtime;
use tambour_services::wait_until;

/// More coroutines than the pools retain.
const MAX_RETAINED: usize = 32;

static LIVE_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A thread-local that allocates, as a handler's would.
struct Counted(#[expect(dead_code)] Box<[u8; 64]>);

impl Drop for Counted {
    fn drop(&mut self) {
        LIVE_COUNT.fetch_sub(1, Relaxed);
    }
}

thread_local!(static COUNTED: OnceCell<Counted> = const { OnceCell::new() });

fn read_status_field(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Resident memory and page tables, in bytes.
fn read_memory_usage() -> usize {
    (read_status_field("VmRSS:") + read_status_field("VmPTE:")) * 1024
}

fn time_until(description: &str, condition: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    wait_until(description, condition);
    start.elapsed()
}

pub fn run(count: usize) {
    let runtime = Runtime::builder().workers(2).build().unwrap();
    let (initial_memory, barrier) = (read_memory_usage(), Arc::new(Barrier::new(count + 1)));
    for _ in 0..count {
        let barrier = barrier.clone();
        runtime.spawn(move || {
            COUNTED.with(|counted| drop(counted.set(Counted(Box::new([0; 64])))));
            LIVE_COUNT.fetch_add(1, Relaxed);
            barrier.wait();
        });
    }
    let elapsed = time_until("all coroutines are parked", || {
        LIVE_COUNT.load(Relaxed) == count
    });
    let kilobytes_each =
        read_memory_usage().saturating_sub(initial_memory) as f64 / count.max(1) as f64 / 1000.0;
    let (mapping_count, thread_count) = (
        fs::read_to_string("/proc/self/maps")
            .unwrap()
            .lines()
            .count(),
        read_status_field("Threads:"),
    );
    println!(
        "{count} parked in {elapsed:.1?}: {kilobytes_each:.1} KB each, {mapping_count} mappings, {thread_count} threads"
    );

    barrier.wait();
    let elapsed = time_until("the surplus coroutines are torn down", || {
        LIVE_COUNT.load(Relaxed) <= MAX_RETAINED
    });
    thread::sleep(Duration::from_millis(200));
    println!(
        "retired in {elapsed:.1?}: {:.1} MB still held",
        read_memory_usage().saturating_sub(initial_memory) as f64 / 1e6
    );
}
