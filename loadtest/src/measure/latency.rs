//! The latency of light requests, sent on a fixed schedule and timed from it, beside hogs.

use super::hog::{calibrate_hog, measure_hog_speed};
use crate::client::{Client, Exchange};
use crate::process::RunningServer;
use crate::results::{Figures, Metric};
use crate::scenario::Scenario;
use anyhow::Result;
use nix::sys::prctl;
use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

/// 500 requests a second.
const INTERVAL: Duration = Duration::from_millis(2);
/// They send in rotation, so a reply may be half a second late before it delays another request.
const SENDER_COUNT: u32 = 250;
const HOG_TIME: Duration = Duration::from_millis(50);
const WARM_UP: Duration = Duration::from_millis(300);

pub(super) fn measure(
    scenario: &Scenario,
    server: &mut dyn RunningServer,
    window: Duration,
    hog_path: Option<&str>,
) -> Result<Figures> {
    // A 99th percentile needs more samples than a rate does.
    let count = (window * 2).div_duration_f64(INTERVAL).round() as u32;
    let address = server.address();
    let light = Exchange::of(scenario);
    let senders = connect_clients(address, SENDER_COUNT, &light)?;
    let Some(hog_path) = hog_path else {
        return Ok(summarize_latencies(send_on_schedule(
            senders, &light, count,
        )?));
    };

    let mut control = Client::connect(address)?;
    let (heavy, full_speed) = calibrate_hog(&mut control, hog_path, HOG_TIME)?;
    let hogs = connect_clients(address, scenario.connections, &light)?;
    let sockets = hogs.iter().map(|hog| hog.0.try_clone());
    let sockets = sockets.collect::<Result<Vec<_>, _>>()?;
    let stopping = AtomicBool::new(false);
    let keep_busy = |mut client: Client| loop {
        if let Err(error) = client.check(&heavy) {
            return if stopping.load(Ordering::SeqCst) {
                Ok(())
            } else {
                Err(error)
            };
        }
    };
    thread::scope(|scope| {
        let spawn = |client| scope.spawn(move || keep_busy(client));
        let hogs: Vec<_> = hogs.into_iter().map(spawn).collect();
        thread::sleep(WARM_UP);
        let measured =
            measure_hog_speed(&mut control, |_| send_on_schedule(senders, &light, count));
        stopping.store(true, Ordering::SeqCst);
        for socket in &sockets {
            let _ = socket.shutdown(Shutdown::Both);
        }
        hogs.into_iter().try_for_each(join_client)?;
        let (speed, latencies) = measured?;
        let mut figures = summarize_latencies(latencies);
        // Only these steps have a fixed cost: the others' depends on the caches and on the heap.
        if hog_path.ends_with("/spin") {
            figures.push((Metric::HogCpuPercent, 100.0 * speed / full_speed));
        }
        Ok(figures)
    })
}

pub(super) fn join_client<T>(thread: ScopedJoinHandle<T>) -> T {
    thread.join().expect("a client thread panicked")
}

fn connect_clients(
    address: SocketAddr,
    count: u32,
    first_exchange: &Exchange,
) -> Result<Vec<Client>> {
    let connect = |_| {
        let mut client = Client::connect(address)?;
        client.check(first_exchange)?;
        Ok(client)
    };
    (0..count).map(connect).collect()
}

/// For each of `count` requests, the time from when it was due until its reply was whole.
fn send_on_schedule(senders: Vec<Client>, light: &Exchange, count: u32) -> Result<Vec<Duration>> {
    let sender_count = senders.len();
    // The senders' threads must all exist before the first request is due.
    let start = Instant::now() + Duration::from_millis(50);
    let send = move |first: u32, mut client: Client| -> Result<_> {
        prctl::set_timerslack(1)?;
        let mut latencies = Vec::new();
        for index in (first..count).step_by(sender_count) {
            let due = start + INTERVAL * index;
            thread::sleep(due.saturating_duration_since(Instant::now()));
            client.check(light)?;
            latencies.push(due.elapsed());
        }
        // Closing the connection now would add to the server's load.
        Ok((latencies, client))
    };
    thread::scope(|scope| {
        let spawn = |(first, client)| scope.spawn(move || send(first, client));
        let threads: Vec<_> = (0..).zip(senders).map(spawn).collect();
        let sent = threads
            .into_iter()
            .map(join_client)
            .collect::<Result<Vec<_>>>()?;
        Ok(sent
            .into_iter()
            .flat_map(|(latencies, _)| latencies)
            .collect())
    })
}

/// The percentile of `sorted_latencies` by nearest rank, in milliseconds.
pub(super) fn compute_percentile_ms(sorted_latencies: &[Duration], percent: usize) -> f64 {
    let rank = (sorted_latencies.len() * percent).div_ceil(100);
    sorted_latencies[rank - 1].as_secs_f64() * 1e3
}

fn summarize_latencies(mut latencies: Vec<Duration>) -> Figures {
    latencies.sort();
    let percentiles = [
        (Metric::P99Ms, 99),
        (Metric::P50Ms, 50),
        (Metric::MaxMs, 100),
    ];
    percentiles
        .map(|(metric, percent)| (metric, compute_percentile_ms(&latencies, percent)))
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};
    use std::net::TcpListener;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let figures = summarize_latencies((1..=200).rev().map(Duration::from_secs).collect());
        let values: Vec<_> = figures.iter().map(|(_, ms)| ms / 1e3).collect();
        assert_eq!(values, [198.0, 100.0, 200.0]);
    }

    #[test]
    fn a_stall_counts_against_every_request_that_was_due_during_it() {
        const STALL: Duration = Duration::from_millis(200);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = Client::connect(listener.local_addr().unwrap()).unwrap();
        thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            let mut stall = Some(STALL);
            while let Ok(1..) = stream.read(&mut [0; 512]) {
                thread::sleep(stall.take().unwrap_or_default());
                let reply = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";
                stream.write_all(reply).unwrap();
            }
        });
        let latencies = send_on_schedule(vec![client], &Exchange::get("/", ""), 50).unwrap();
        assert_eq!(latencies.len(), 50);
        for (index, latency) in (0..).zip(latencies) {
            assert!(latency >= STALL - INTERVAL * index);
        }
    }
}
