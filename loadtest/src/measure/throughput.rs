//! Replies a second, and per second of server CPU, under as much load as wrk can make.
//!
//! Warm-up and measurement share one run of wrk, so that opening connections is not measured. wrk
//! reports only when it ends, so the replies in the window are counted from its traffic, divided by
//! the size of one exchange; its final report then shows that every reply had that size.

use super::{Load, compute_rates, wait_for_accepts, wait_until, wait_until_idle};
use crate::child;
use crate::client::{Client, Exchange, Reply};
use crate::process::{Gauge, RunningServer};
use crate::results::{Figures, Metric};
use crate::scenario::{Dependency, Scenario};
use crate::wrk::Wrk;
use anyhow::{Result, ensure};
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

const WARM_UP: Duration = Duration::from_millis(250);
/// Time to make a thread, a coroutine or a pool entry for each connection.
const WARM_UP_PER_CONNECTION: Duration = Duration::from_micros(150);
/// PostgreSQL forks a process for each.
const WARM_UP_PER_POSTGRES_CONNECTION: Duration = Duration::from_millis(8);
const CHECKED_RUN: Duration = Duration::from_millis(80);
/// Longer than the sleep scenario's handlers, whose timers must have fired before the next window.
const IDLE_INTERVAL: Duration = Duration::from_millis(12);

pub(super) struct WrkLoad<'a> {
    plan: WrkPlan<'a>,
    wrk: Wrk,
}

/// What wrk sends, and what it must receive.
struct WrkPlan<'a> {
    scenario: &'a Scenario,
    address: SocketAddr,
    exchange: Exchange,
    /// A reply that was checked. Every other must have its size and body.
    reply: Reply,
}

impl WrkPlan<'_> {
    fn get_in_flight_count(&self) -> u64 {
        u64::from(self.scenario.connections) * self.scenario.pipeline as u64
    }

    fn get_exchange_size(&self) -> u64 {
        self.exchange.request.len() as u64 + self.reply.wire_size
    }

    /// Starts wrk, and returns after `min_duration` once each connection has had replies.
    fn start_wrk(&self, expected_body: Option<&[u8]>, min_duration: Duration) -> Result<Wrk> {
        let batch = self.exchange.request.repeat(self.scenario.pipeline);
        let inputs: Vec<&[u8]> = [&batch[..]].into_iter().chain(expected_body).collect();
        let cores = child::get_load_cores(self.scenario.cores);
        let url = format!("http://{}", self.address);
        let wrk = Wrk::start(&url, self.scenario.connections, cores, &inputs)?;
        thread::sleep(min_duration);
        wait_until("replies", Duration::from_millis(10), || {
            Ok(wrk.read_traffic()? >= 2 * self.get_in_flight_count() * self.get_exchange_size())
        })?;
        Ok(wrk)
    }
}

impl<'a> WrkLoad<'a> {
    pub(super) fn start(scenario: &'a Scenario, server: &mut dyn RunningServer) -> Result<Self> {
        let (address, exchange) = (server.address(), Exchange::of(scenario));
        let plan = WrkPlan {
            scenario,
            address,
            reply: Client::connect(address)?.check(&exchange)?,
            exchange,
        };
        let warm_up_per_connection = match scenario.dependency {
            Some(Dependency::Postgres) => WARM_UP_PER_POSTGRES_CONNECTION,
            _ => WARM_UP_PER_CONNECTION,
        };
        let wrk = plan.start_wrk(
            None,
            WARM_UP + warm_up_per_connection * scenario.connections,
        )?;
        if !scenario.headers.contains("Connection: close") {
            wait_for_accepts(server, scenario.connections)?;
        }
        let load = Self { plan, wrk };
        load.pause(server)?;
        Ok(load)
    }

    fn pause(&self, server: &mut dyn RunningServer) -> Result<()> {
        self.wrk.pause()?;
        wait_until_idle(server, IDLE_INTERVAL)
    }
}

impl Load for WrkLoad<'_> {
    fn measure_window(
        &mut self,
        server: &mut dyn RunningServer,
        window: Duration,
    ) -> Result<Figures> {
        self.wrk.resume()?;
        // The caches hold the previous server, and every connection has a reply waiting.
        thread::sleep(window / 4);
        let cpu_before = server.read(Gauge::Cpu)?;
        let (traffic_before, start) = (self.wrk.read_traffic()?, Instant::now());
        wait_until("a reply", window, || {
            Ok(self.wrk.read_traffic()? > traffic_before && server.read(Gauge::Cpu)? > cpu_before)
        })?;
        let cpu_time = Duration::from_nanos(server.read(Gauge::Cpu)? - cpu_before);
        let (traffic, elapsed) = (self.wrk.read_traffic()? - traffic_before, start.elapsed());
        self.pause(server)?;
        let reply_count = traffic as f64 / self.plan.get_exchange_size() as f64;
        let mut figures = compute_rates(reply_count, cpu_time, elapsed);
        if self.plan.reply.coding.is_some() {
            figures.push((Metric::CompressedBytes, self.plan.reply.body.len() as f64));
        }
        Ok(figures)
    }

    fn finish(self: Box<Self>, compare_bodies: bool) -> Result<()> {
        let Self { plan, wrk } = *self;
        let (summary, reply_size) = (wrk.stop()?, plan.reply.wire_size);
        let max_reply_count = summary.replies + plan.get_in_flight_count();
        ensure!(
            (summary.replies * reply_size..=max_reply_count * reply_size).contains(&summary.bytes),
            "wrong replies: {} of {reply_size} bytes each came to {} bytes",
            summary.replies,
            summary.bytes
        );
        if compare_bodies {
            // Comparing each body slows wrk, so that has a run of its own.
            let wrk = plan.start_wrk(Some(&plan.reply.body), CHECKED_RUN)?;
            wrk.stop()?;
        }
        Client::connect(plan.address)?.check(&plan.exchange)?;
        Ok(())
    }
}

/// For a server that we did not start, only statuses can be checked and only the rate measured.
pub fn measure_url(url: &str, connections: u32, window: Duration) -> Result<Figures> {
    let run = |time: Duration| {
        let wrk = Wrk::start(url, connections, child::get_allowed_cores(), &[])?;
        thread::sleep(time);
        wrk.stop()
    };
    run(window.min(Duration::from_secs(1)))?;
    let summary = run(window)?;
    let rate = summary.replies as f64 * 1e6 / summary.microseconds as f64;
    Ok(vec![(Metric::RepliesPerSecond, rate)])
}
