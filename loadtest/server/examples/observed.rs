//! What observing costs. The program's name says what it does, so that the load test can compare
//! copies of it: `accounts` keeps accounts and metrics, `trace` also traces without a break, and
//! any other name observes nothing. `dump` times a dump of 10,000 coroutines instead of serving.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, io, thread};
use tambour::observe::Observer;
use tambour::routing::get;
use tambour::{Router, Runtime, Server};

fn main() -> io::Result<()> {
    let program = env::current_exe()?;
    let is = |name| program.ends_with(name);
    if is("dump") {
        return time_dumps();
    }
    let mut server = Server::bind(work::address())?;
    if is("accounts") || is("trace") {
        let observer = Observer::new()?;
        server = server.observer(&observer);
        if is("trace") {
            thread::spawn(move || {
                loop {
                    observer.trace(Duration::from_millis(500));
                }
            });
        }
    }
    server.serve(Router::new().route("/plaintext", get(|| work::HELLO)))
}

fn time_dumps() -> io::Result<()> {
    static MAX_SLEEP_MICROS: AtomicU64 = AtomicU64::new(0);
    let runtime = Runtime::builder().workers(1).build()?;
    for _ in 0..10_000 {
        runtime.spawn(|| thread::sleep(Duration::MAX));
    }
    runtime.spawn(|| ()).join().expect("it does nothing");
    runtime.spawn(|| {
        loop {
            let start = Instant::now();
            thread::sleep(Duration::from_millis(1));
            MAX_SLEEP_MICROS.fetch_max(start.elapsed().as_micros() as u64, Relaxed);
        }
    });
    for _ in 0..3 {
        thread::sleep(Duration::from_millis(100));
        MAX_SLEEP_MICROS.store(0, Relaxed);
        let start = Instant::now();
        let text = tambour::dump().to_string();
        let (elapsed, max_sleep) = (start.elapsed(), MAX_SLEEP_MICROS.load(Relaxed));
        let largest = text.lines().nth(2).unwrap_or_default();
        println!("{largest}: {elapsed:.0?}; a 1 ms sleep beside it took at most {max_sleep} µs");
    }
    Ok(())
}
