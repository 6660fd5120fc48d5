//! The metrics in Prometheus's text format, version 0.0.4.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::sync::Arc;
use std::time::Duration;

use tambour_reactor::metrics::for_each_task_state;

use super::dump::get_state_name;
use super::{Histogram, Observer, RouteTotals, lock_ignoring_poison};

/// The names for the elements of `Totals::hand_offs`.
pub(super) const HAND_OFF_REASONS: [&str; 3] = ["call", "asleep", "unpreemptible"];

impl Observer {
    /// The metrics, in the text format that Prometheus scrapes.
    pub fn metrics(&self) -> String {
        let (totals, mut encoder) = (self.totals(), TextEncoder::default());
        let all_routes: Vec<(String, &RouteTotals)> = totals
            .routes
            .iter()
            .map(|(name, route)| (format_label("route", name), route))
            .collect();
        // The others are the names of tasks.
        let request_routes: Vec<&(String, &RouteTotals)> = all_routes
            .iter()
            .filter(|(_, route)| !route.responses.is_empty())
            .collect();

        // A count of zero is written too. `increase()` needs two samples, so it would miss all that
        // a series had counted before it first appeared.
        encoder.begin_family("requests_total", "counter", "Requests answered.");
        for (label, route) in &request_routes {
            for (class, count) in (1..).zip(route.requests) {
                encoder.write_sample("", &format!("{label},status=\"{class}xx\""), count);
            }
        }
        let help = "Requests answered, by method and exact status.";
        encoder.begin_family("responses_total", "counter", help);
        for (label, route) in &request_routes {
            for (&(method, status), count) in &route.responses {
                let status = if status == 0 {
                    "other".to_owned()
                } else {
                    status.to_string()
                };
                encoder.write_sample(
                    "",
                    &format!("{label},method=\"{method}\",status=\"{status}\""),
                    count,
                );
            }
        }
        let help = "Requests and connections that the server or a limit refused.";
        encoder.begin_family("refusals_total", "counter", help);
        for (reason, count) in &totals.refusals {
            encoder.write_sample("", &format_label("reason", reason), count);
        }
        let help = "Handlers that exceeded a timeout.";
        encoder.begin_family("handler_timeouts_total", "counter", help);
        encoder.write_sample("", "", totals.handler_timeouts);
        let help = "Handlers that still run after their timeout.";
        encoder.begin_family("timed_out_handlers", "gauge", help);
        encoder.write_sample("", "", totals.timed_out_handlers);
        let help = "From when a worker starts on a request until its response body ends.";
        encoder.begin_family("request_duration_seconds", "histogram", help);
        for (label, route) in &request_routes {
            encoder.write_histogram(label, &route.latency);
        }

        let mut write_times = |name, help, get_time: fn(&RouteTotals) -> Duration| {
            encoder.begin_family(name, "counter", help);
            for (label, route) in &all_routes {
                encoder.write_sample("", label, get_time(route).as_secs_f64());
            }
        };
        write_times("cpu_seconds_total", "Time on a worker.", |route| route.cpu);
        let help = "Time in blocking calls.";
        write_times("parked_seconds_total", help, |route| route.parked);
        let help = "Time waiting to be resumed.";
        write_times("queued_seconds_total", help, |route| route.queued);
        encoder.begin_family("preemptions_total", "counter", "Coroutines preempted.");
        for (label, route) in &all_routes {
            encoder.write_sample("", label, route.preemptions);
        }

        let help = "How long new and woken work waited for a worker.";
        encoder.begin_family("run_queue_delay_seconds", "histogram", help);
        encoder.write_histogram("", &totals.queue_delay);
        let help = "Workers moved to a spare thread.";
        encoder.begin_family("hand_offs_total", "counter", help);
        for (reason, count) in HAND_OFF_REASONS.iter().zip(totals.hand_offs) {
            encoder.write_sample("", &format_label("reason", reason), count);
        }
        encoder.begin_family("connections", "gauge", "Open connections.");
        encoder.write_sample("", "", self.connections());
        encoder.begin_family("coroutines", "gauge", "Coroutines that have work.");
        for (state, count) in self.count_coroutines_by_state() {
            encoder.write_sample("", &format_label("state", state), count);
        }
        // Cloned, so that no lock is held while they run.
        let sources = lock_ignoring_poison(&self.state.metrics_sources).clone();
        for render in sources {
            // OpenMetrics ends with this marker, which must not precede another source.
            for line in render().lines().filter(|&line| line != "# EOF") {
                encoder.text.extend([line, "\n"]);
            }
        }
        encoder.text
    }

    /// Appends the result of `render` to [`metrics`](Self::metrics) at each scrape, so that the
    /// application's own metrics share `/metrics`. It returns Prometheus's text format, as every
    /// metrics library can, and no name in it starts with `tambour_`.
    ///
    /// ```
    /// use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    ///
    /// static ORDERS: AtomicU64 = AtomicU64::new(0);
    /// let observer = tambour::observe::Observer::new()?;
    /// observer.add_metrics(|| format!("# TYPE orders_total counter\norders_total {}", ORDERS.load(Relaxed)));
    /// assert!(observer.metrics().ends_with("orders_total 0\n"));
    /// # std::io::Result::Ok(())
    /// ```
    pub fn add_metrics(&self, render: impl Fn() -> String + Send + Sync + 'static) {
        lock_ignoring_poison(&self.state.metrics_sources).push(Arc::new(render));
    }

    pub(super) fn count_coroutines_by_state(&self) -> BTreeMap<&'static str, usize> {
        let states = ["parked", "preempted", "ready", "running", "yielded"];
        let mut counts = BTreeMap::from(states.map(|state| (state, 0)));
        for_each_task_state(&self.registry, |state| {
            *counts.entry(get_state_name(state)).or_default() += 1;
        });
        counts
    }
}

fn format_label(name: &str, value: &str) -> String {
    let value = value
        .replace('\\', r"\\")
        .replace('"', "\\\"")
        .replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

#[derive(Default)]
struct TextEncoder {
    text: String,
    family_name: &'static str,
}

impl TextEncoder {
    fn begin_family(&mut self, name: &'static str, metric_type: &str, help: &str) {
        self.family_name = name;
        let _ = writeln!(
            self.text,
            "# HELP tambour_{name} {help}\n# TYPE tambour_{name} {metric_type}"
        );
    }

    fn write_sample(&mut self, suffix: &str, labels: &str, value: impl Display) {
        let name = self.family_name;
        let _ = match labels {
            "" => writeln!(self.text, "tambour_{name}{suffix} {value}"),
            _ => writeln!(self.text, "tambour_{name}{suffix}{{{labels}}} {value}"),
        };
    }

    fn write_histogram(&mut self, labels: &str, histogram: &Histogram) {
        let separator = if labels.is_empty() { "" } else { "," };
        for (bound, count) in histogram.cumulative() {
            let bound = bound.map_or("+Inf".into(), |bound| bound.as_secs_f64().to_string());
            self.write_sample(
                "_bucket",
                &format!("{labels}{separator}le=\"{bound}\""),
                count,
            );
        }
        self.write_sample("_sum", labels, histogram.sum.as_secs_f64());
        self.write_sample("_count", labels, histogram.count());
    }
}
