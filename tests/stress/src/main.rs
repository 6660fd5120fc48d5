//! `soak SECONDS [SEED]` mixes everything that preemption could break and checks each result.
//! `burst COUNT` parks that many coroutines and reports their memory, and what remains after teardown.
//! `cores` times stealing, and counts an idle runtime's wake-ups.
//! `ALLOCATOR` is `system`, `mimalloc` or `jemalloc`.

mod allocator;
mod burst;
mod cores;
mod soak;
mod workloads;

use std::process::ExitCode;
use std::time::Duration;
use tambour_hook as _;

#[global_allocator]
static ALLOCATOR: allocator::SelectedAllocator = allocator::SelectedAllocator;

fn main() -> ExitCode {
    let mut arguments = std::env::args().skip(1);
    let command = arguments.next();
    let numbers: Result<Vec<u64>, _> = arguments.map(|argument| argument.parse()).collect();
    match (command.as_deref(), numbers.as_deref()) {
        (Some("soak"), Ok(&[seconds])) => soak::run(Duration::from_secs(seconds), 1),
        (Some("soak"), Ok(&[seconds, seed])) => soak::run(Duration::from_secs(seconds), seed),
        (Some("burst"), Ok(&[count])) => burst::run(count as usize),
        (Some("cores"), Ok([])) => cores::run(),
        _ => {
            eprintln!("usage: tambour-stress soak SECONDS [SEED] | burst COUNT | cores");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
