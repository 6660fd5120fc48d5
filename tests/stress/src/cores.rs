//! Work stealing of two CPU-bound tasks between two workers, and the wake-ups of an idle runtime.

use std::hint::black_box;
use std::time::{Duration, Instant};
use std::{fs, thread};
use tambour_reactor::{Runtime, scope};

const ROUND_COUNT: usize = 9;
const IDLE_DURATION: Duration = Duration::from_secs(5);

fn burn_cpu() {
    black_box(
        (0..100_000_000u64).fold(1u64, |value, round| black_box(value.rotate_left(5) ^ round)),
    );
}

/// The voluntary context switches of all threads except the main one.
fn count_context_switches() -> u64 {
    let read_count = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status")).ok()?;
        let is_runtime_thread = thread.file_name() != *std::process::id().to_string();
        let line = status
            .lines()
            .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        line.filter(|_| is_runtime_thread)?
            .trim()
            .parse::<u64>()
            .ok()
    };
    fs::read_dir("/proc/self/task")
        .unwrap()
        .flatten()
        .filter_map(read_count)
        .sum()
}

pub fn run() {
    let runtime = Runtime::builder().workers(2).build().unwrap();
    let time_tasks = |task_count: usize| {
        let start = Instant::now();
        // Tasks start on the worker that spawns them.
        runtime
            .spawn(move || scope(|scope| (0..task_count).for_each(|_| drop(scope.spawn(burn_cpu)))))
            .join()
            .unwrap();
        start.elapsed().as_secs_f64()
    };
    let mut ratios: Vec<f64> = (0..ROUND_COUNT)
        .map(|_| time_tasks(2) / time_tasks(1))
        .collect();
    ratios.sort_by(f64::total_cmp);
    println!(
        "two CPU-bound tasks from one worker take {:.2}× the time of one (median of {ROUND_COUNT})",
        ratios[ROUND_COUNT / 2]
    );

    thread::sleep(Duration::from_secs(3));
    let before = count_context_switches();
    thread::sleep(IDLE_DURATION);
    println!(
        "{} wake-ups in {IDLE_DURATION:?} of idleness",
        count_context_switches().saturating_sub(before)
    );
}
