//! The ways of loading a server, and of measuring it under that load.

mod hog;
mod latency;
mod memory;
mod overload;
pub mod protocols;
pub mod throughput;

use crate::client::TIMEOUT;
use crate::process::{Gauge, RunningServer};
use crate::results::{Figures, Metric};
use crate::scenario::{Kind, Scenario};
use anyhow::{Result, ensure};
use std::thread;
use std::time::{Duration, Instant};

/// A load on one server. It is paused outside [`measure_window`](Self::measure_window), so that
/// several servers can share a core.
pub trait Load {
    fn measure_window(
        &mut self,
        server: &mut dyn RunningServer,
        window: Duration,
    ) -> Result<Figures>;

    /// Ends the load and checks its replies. `compare_bodies` asks for the slower checks too.
    fn finish(self: Box<Self>, _compare_bodies: bool) -> Result<()> {
        Ok(())
    }
}

/// A load that keeps no state between windows, or keeps it in the closure.
impl<F: FnMut(&mut dyn RunningServer, Duration) -> Result<Figures>> Load for F {
    fn measure_window(
        &mut self,
        server: &mut dyn RunningServer,
        window: Duration,
    ) -> Result<Figures> {
        self(server, window)
    }
}

fn box_load<'a>(
    measure: impl FnMut(&mut dyn RunningServer, Duration) -> Result<Figures> + 'a,
) -> Box<dyn Load + 'a> {
    Box::new(measure)
}

/// Connects the load of `scenario` to `server`, and leaves it paused.
pub fn start_load<'a>(
    scenario: &'a Scenario,
    server: &mut dyn RunningServer,
) -> Result<Box<dyn Load + 'a>> {
    Ok(match scenario.kind {
        Kind::Throughput => Box::new(throughput::WrkLoad::start(scenario, server)?),
        Kind::Protocol(protocol) => protocols::start_load(protocol, scenario, server.address())?,
        Kind::Latency { hog_path } => {
            box_load(move |server, window| latency::measure(scenario, server, window, hog_path))
        }
        Kind::Overload { load_factor } => {
            box_load(move |server, window| overload::measure(server.address(), window, load_factor))
        }
        Kind::Idle | Kind::Parked => box_load(|server, _| memory::measure(scenario, server)),
    })
}

/// Calls `condition` after each `interval`, until it is true. `event` names it in the error.
fn wait_until(
    event: &str,
    interval: Duration,
    mut condition: impl FnMut() -> Result<bool>,
) -> Result<()> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        thread::sleep(interval);
        if condition()? {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "waited {TIMEOUT:?} for {event}");
    }
}

/// Waits until the server has accepted `connections`.
fn wait_for_accepts(server: &mut dyn RunningServer, connections: u32) -> Result<()> {
    let event = "the server to accept every connection";
    wait_until(event, Duration::from_millis(20), || {
        Ok(server.read(Gauge::OpenFiles)? >= connections.into())
    })
}

/// Waits until the server has used less than 5% of a core for one `interval`.
fn wait_until_idle(server: &mut dyn RunningServer, interval: Duration) -> Result<()> {
    let mut previous = server.read(Gauge::Cpu)?;
    wait_until("the server to become idle", interval, || {
        let current = server.read(Gauge::Cpu)?;
        let used = Duration::from_nanos(current - std::mem::replace(&mut previous, current));
        Ok(used < interval / 20)
    })
}

/// The figures for `reply_count` replies that took `cpu_time` of the server's time in `elapsed`.
fn compute_rates(reply_count: f64, cpu_time: Duration, elapsed: Duration) -> Figures {
    let (cpu_seconds, seconds) = (cpu_time.as_secs_f64(), elapsed.as_secs_f64());
    vec![
        (Metric::RepliesPerCpuSecond, reply_count / cpu_seconds),
        (Metric::RepliesPerSecond, reply_count / seconds),
        (Metric::ServerCpuPercent, 100.0 * cpu_seconds / seconds),
    ]
}
