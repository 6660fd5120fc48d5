//! Libraries that keep state per thread, with more tasks than a program would have threads.

mod open_telemetry;
mod spans;
mod thread_tables;

use std::fs;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use tambour_services::Latch;

/// More than the 8,192 thread ids that `tracing-subscriber`'s slab can hand out.
const THREAD_BURST_SIZE: usize = 8500;

/// 50,000 where the system allows that many stacks.
fn get_burst_size() -> usize {
    if std::env::var("TAMBOUR_BACKEND").is_ok_and(|backend| backend == "threads") {
        return THREAD_BURST_SIZE;
    }
    // Before Linux 6.13 each stack takes two mappings.
    let read_setting = |path| fs::read_to_string(format!("/proc/sys/{path}")).unwrap();
    let release = read_setting("kernel/osrelease");
    let mut version = release
        .split(['.', '-'])
        .map(|part| part.parse().unwrap_or(0));
    let max_map_count: usize = read_setting("vm/max_map_count").trim().parse().unwrap();
    match (version.next(), version.next()) >= (Some(6), Some(13)) {
        true => 50_000,
        false => 50_000.min(max_map_count / 2 - 5000),
    }
}

/// Runs `task(index, latch)` in `count` tasks, and opens the latch once all of them wait for it.
fn run_burst(count: usize, task: impl Fn(usize, &Latch) + Sync) {
    let latch = Latch::default();
    tambour::scope(|scope| {
        // Also if a task fails before it reaches the latch.
        let _open = std::mem::DropGuard::new(&latch, Latch::open);
        for index in 0..count {
            let (task, latch) = (&task, &latch);
            scope.spawn(move || task(index, latch));
            // In batches, so that `TEST_TIMEOUT` applies to each and not to the whole burst.
            if index % 1000 == 999 || index + 1 == count {
                latch.wait_for_arrivals(index + 1);
            }
        }
    });
}

/// A subscriber's output.
#[derive(Clone, Default)]
struct LogBuffer(Arc<Mutex<Vec<u8>>>);

impl LogBuffer {
    fn get_writer_factory(&self) -> impl Fn() -> Self + use<> {
        let buffer = self.clone();
        move || buffer.clone()
    }

    fn take_text(&self) -> String {
        String::from_utf8(std::mem::take(&mut self.0.lock().unwrap())).unwrap()
    }
}

impl Write for LogBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
