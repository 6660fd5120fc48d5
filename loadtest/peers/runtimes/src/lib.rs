//! What the four programs share. Each runtime has its own, so that only Tambour's has hooks.

use std::time::Duration;

/// The tests: a name, what one operation is, and how many are timed.
pub const TESTS: [(&str, &str, usize); 7] = [
    ("spawn", "spawn and join", 20_000),
    ("switch", "yield, between two tasks", 400_000),
    ("channel", "channel round trip", 100_000),
    ("mutex", "mutex held across a yield, 8 tasks", 80_000),
    ("timers", "timer, 10,000 tasks asleep", 10_000),
    ("more-timers", "timer, 100,000 tasks asleep", 100_000),
    ("echo", "TCP echo round trip, 32 pairs", 32_000),
];

pub const CONTENDER_COUNT: usize = 8;
pub const PAIR_COUNT: usize = 32;
pub const SLEEP_COUNT: usize = 4;

/// Long enough for every sleeper to be asleep at once.
pub fn get_sleep_duration(sleeper: usize) -> Duration {
    Duration::from_micros(400_000 + (sleeper as u64 * 7919) % 100_000)
}

/// Runs the test named on the command line four times, and prints the last run's CPU nanoseconds for
/// each operation: the others fill whatever pool the runtime has.
pub fn report(run: impl Fn(&'static str, usize)) {
    let cpu = || {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
        time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
    };
    let selected = std::env::args().nth(1);
    let (name, _, count) = TESTS
        .into_iter()
        .find(|test| Some(test.0) == selected.as_deref())
        .expect("a test's name");
    (0..3).for_each(|_| run(name, count));
    let start = cpu();
    run(name, count);
    let operations = if name.ends_with("timers") {
        count * SLEEP_COUNT
    } else {
        count
    };
    println!("{}", (cpu() - start) / operations as f64);
}
