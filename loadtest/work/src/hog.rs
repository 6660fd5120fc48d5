//! Handlers that never give up their core by themselves.

use rustix::thread::{NanosleepRelativeResult, Timespec, nanosleep};
use std::hint::black_box;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

static STEPS_DONE: AtomicU64 = AtomicU64::new(0);

/// Does `steps` steps of the work named `kind`, then gives the reply.
pub fn run(kind: &str, steps: u64) -> &'static str {
    match kind {
        "spin" => repeat(steps, spin),
        "memcpy" => {
            static SOURCE: LazyLock<Vec<u8>> = LazyLock::new(|| vec![1; 4 << 20]);
            let mut destination = SOURCE.clone();
            repeat(steps, || {
                black_box(&mut destination).copy_from_slice(&SOURCE)
            });
        }
        "alloc" => repeat(steps, allocate),
        "syscall" => repeat(steps, sleep_by_raw_syscall),
        _ => return "unknown hog",
    }
    "done"
}

/// The steps done by all hogs so far, and the nanoseconds on a clock read at the same moment.
pub fn progress() -> String {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let steps = STEPS_DONE.load(Ordering::Relaxed);
    format!("{steps} {}", START.elapsed().as_nanos())
}

fn repeat(steps: u64, mut step: impl FnMut()) {
    for _ in 0..steps {
        step();
        STEPS_DONE.fetch_add(1, Ordering::Relaxed);
    }
}

fn spin() {
    let mut state = black_box(1_u64);
    for _ in 0..10_000 {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
    }
    black_box(state);
}

fn allocate() {
    let blocks: Vec<Vec<u8>> = (0..256).map(|n| Vec::with_capacity(16 + n * 8)).collect();
    black_box(blocks);
}

/// rustix makes the system call itself, so no libc hook can see it.
fn sleep_by_raw_syscall() {
    let mut remaining = Timespec {
        tv_sec: 0,
        tv_nsec: 50_000_000,
    };
    while let NanosleepRelativeResult::Interrupted(unslept) = nanosleep(&remaining) {
        remaining = unslept;
    }
}
