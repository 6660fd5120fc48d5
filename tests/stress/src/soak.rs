//! Random work on two workers at a 100 µs slice, checked against what a plain thread computes.

use crate::workloads::{self, compute_hash};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};
use tambour_reactor::Runtime;
use tambour_reactor::coroutine::{Change, State};

const TASK_COUNT: u64 = 48;
const SEED_COUNT: u64 = 12;
/// How long a task may take to finish after the end of the soak.
const JOIN_TIMEOUT: Duration = Duration::from_secs(120);

static PREEMPTION_COUNT: AtomicU64 = AtomicU64::new(0);
static SIGURG_COUNT: AtomicU64 = AtomicU64::new(0);

extern "C" fn count_sigurg(_: i32) {
    SIGURG_COUNT.fetch_add(1, Relaxed);
}

pub fn run(duration: Duration, seed: u64) {
    let seeds: Vec<u64> = (0..SEED_COUNT)
        .map(|index| compute_hash((seed, index)) >> 1)
        .collect();
    let expected = workloads::ALL
        .map(|(_, workload)| Vec::from_iter(seeds.iter().map(|&seed| (seed, workload(seed)))));
    let count_preemptions = |change: Change| {
        if change.to == (State::Suspended { preempted: true }) {
            PREEMPTION_COUNT.fetch_add(1, Relaxed);
        }
    };
    let runtime = Runtime::builder()
        .workers(2)
        .slice(Duration::from_micros(100))
        .listener(count_preemptions)
        .build()
        .unwrap();
    // SAFETY: the handler only counts.
    unsafe { libc::signal(libc::SIGURG, count_sigurg as *const () as usize) };

    let (expected, end) = (Arc::new(expected), Instant::now() + duration);
    let spawn_task = |task: u64| {
        let expected = expected.clone();
        runtime.spawn(move || {
            // Every task does each kind at least once, however slow the machine.
            let kind_count = workloads::ALL.len() as u64;
            let rounds = (0..).take_while(|&round| round < kind_count || Instant::now() < end);
            let check_result = |round: u64| {
                let random = compute_hash((seed, task, round));
                let kind = (if round < kind_count {
                    round + task
                } else {
                    random
                } % kind_count) as usize;
                let ((name, workload), (seed, expected_result)) = (
                    workloads::ALL[kind],
                    expected[kind][(random >> 32) as usize % SEED_COUNT as usize],
                );
                assert_eq!(workload(seed), expected_result, "`{name}` with seed {seed}");
            };
            rounds.map(check_result).count()
        })
    };
    let tasks: Vec<_> = (0..TASK_COUNT).map(spawn_task).collect();

    let mut raised_count = 0;
    while Instant::now() < end {
        // SAFETY: the signal has a handler.
        unsafe { libc::raise(libc::SIGURG) };
        raised_count += 1;
        thread::sleep(Duration::from_millis(10));
    }
    let result_count: usize = tasks
        .into_iter()
        .map(|task| {
            task.join_timeout(JOIN_TIMEOUT)
                .expect("a task hung")
                .unwrap()
        })
        .sum();
    assert_eq!(
        SIGURG_COUNT.load(Relaxed),
        raised_count,
        "the application's handler sees its own signals, and only those"
    );
    let preemptions = PREEMPTION_COUNT.load(Relaxed);
    assert!(preemptions > 0, "nothing was preempted");
    eprintln!("{result_count} results correct, through {preemptions} preemptions");
}
