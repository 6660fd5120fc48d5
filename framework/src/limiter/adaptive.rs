//! Finding a concurrency limit from latency. It is pure: the caller passes the time.
//!
//! A bottleneck that serves K requests at once has a constant latency, the *baseline*, up to a
//! concurrency of K. Above K, latency grows in proportion and throughput stays the same. The target
//! is twice the baseline plus [`LATENCY_MARGIN`], which keeps the bottleneck saturated with a short
//! queue. Each request that ends is a sample of its latency and of the concurrency at its start.
//! After each *window* of samples, the limit becomes
//!
//! ```text
//! mean concurrency × target latency / mean latency
//! ```
//!
//! but at most twice the concurrency that was reached. The baseline is the lowest mean latency so
//! far. It is too low once the work becomes slower, and too high if it was measured above K. Both
//! are corrected by a *search*, which halves the limit until latency stops falling: that latency is
//! the baseline. A search starts when latency exceeds the target, and stops early if the target is
//! met. A complete search runs every [`SEARCH_PERIOD`] windows while latency is high enough to
//! matter, and costs up to half of one window's throughput.
//!
//! When no request ends, as with long polls, there are no samples, and the limit doubles.

use std::time::{Duration, Instant};

const INITIAL_LIMIT: usize = 8;
const MIN_LIMIT: usize = 2;
const MAX_LIMIT: usize = 1 << 20;
/// Queueing of this duration is harmless, and hides the noise in short latencies.
const LATENCY_MARGIN: Duration = Duration::from_millis(50);
/// A window ends after as many samples as the limit, but at least this many ...
const MIN_WINDOW_SAMPLE_COUNT: usize = 8;
/// ... or after this long, or twice the baseline if that is longer.
const MAX_WINDOW_DURATION: Duration = Duration::from_millis(500);
const SEARCH_PERIOD: u32 = 16;
/// Below this latency, a baseline that is too high does no harm.
const MIN_SEARCH_LATENCY: Duration = Duration::from_millis(250);
/// The limit doubles when no request has ended for this long, or for twice the last one's latency.
pub(super) const MIN_STALL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct AdaptiveLimit {
    limit: usize,
    baseline: Option<Duration>,
    window: Window,
    search: Option<Search>,
    windows_until_search: u32,
    /// When a request last ended, or the limit last doubled for lack of that.
    last_progress_at: Instant,
    last_latency: Duration,
}

struct Search {
    /// Only requests that started after the last step measure its limit.
    stepped_at: Instant,
    /// The mean concurrency and latency before that step, if they were measured in this way too.
    previous: Option<(f64, Duration)>,
    stops_at_target: bool,
}

struct Window {
    started_at: Instant,
    max_running_count: usize,
    sample_count: usize,
    running_count_sum: usize,
    latency_sum: Duration,
}

/// The conditions under which a request started.
#[derive(Clone, Copy)]
pub(crate) struct Admission {
    started_at: Instant,
    running_count: usize,
}

impl Window {
    fn new(started_at: Instant) -> Self {
        Self {
            started_at,
            max_running_count: 0,
            sample_count: 0,
            running_count_sum: 0,
            latency_sum: Duration::ZERO,
        }
    }
}

impl AdaptiveLimit {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            limit: INITIAL_LIMIT,
            baseline: None,
            window: Window::new(now),
            search: None,
            // The first baseline is measured at `INITIAL_LIMIT`, which may exceed K.
            windows_until_search: 0,
            last_progress_at: now,
            last_latency: Duration::ZERO,
        }
    }

    pub(super) fn get_limit(&self) -> usize {
        self.limit
    }

    /// `running_count` includes the new request.
    pub(super) fn record_start(&mut self, running_count: usize, now: Instant) -> Admission {
        // Idle time is not a stall.
        if running_count == 1 {
            self.last_progress_at = now;
        }
        self.window.max_running_count = self.window.max_running_count.max(running_count);
        Admission {
            started_at: now,
            running_count,
        }
    }

    pub(super) fn record_end(&mut self, admission: Admission, now: Instant) {
        (self.last_progress_at, self.last_latency) = (now, now - admission.started_at);
        if let Some(search) = &self.search
            && admission.started_at < search.stepped_at
        {
            return;
        }
        let window = &mut self.window;
        window.sample_count += 1;
        window.running_count_sum += admission.running_count;
        window.latency_sum += self.last_latency;
        let max_duration = MAX_WINDOW_DURATION.max(2 * self.baseline.unwrap_or_default());
        if window.sample_count >= MIN_WINDOW_SAMPLE_COUNT.max(self.limit)
            || now - window.started_at >= max_duration
                && window.sample_count >= self.limit.min(MIN_WINDOW_SAMPLE_COUNT / 2)
        {
            self.update_limit(now);
            self.window = Window::new(now);
        }
    }

    /// Called while requests wait for the limit. `demand` counts those and the running ones.
    pub(super) fn check_stall(&mut self, demand: usize, now: Instant) {
        let interval = MIN_STALL_INTERVAL.max(2 * self.last_latency);
        while now - self.last_progress_at >= interval {
            self.last_progress_at += interval;
            self.limit = self.limit.max(2 * self.limit.min(demand));
        }
    }

    fn update_limit(&mut self, now: Instant) {
        let window = &self.window;
        let concurrency = window.running_count_sum as f64 / window.sample_count as f64;
        let latency = window.latency_sum / window.sample_count as u32;
        let baseline = self.baseline.map_or(latency, |old| old.min(latency));
        self.baseline = Some(baseline);
        let factor = get_target(baseline).div_duration_f64(latency);
        let is_saturated = window.max_running_count >= self.limit;
        self.windows_until_search = self.windows_until_search.saturating_sub(1);
        let (previous, stops_at_target) = match self.search.take() {
            Some(search) if search.stops_at_target && factor >= 1.0 => {
                return self.approach_target(concurrency, latency);
            }
            Some(search)
                if self.limit == MIN_LIMIT || search.is_below_capacity(concurrency, latency) =>
            {
                self.baseline = Some(latency);
                self.windows_until_search = SEARCH_PERIOD;
                return self.approach_target(concurrency, latency);
            }
            Some(search) => (Some((concurrency, latency)), search.stops_at_target),
            // These samples may span the change that raised the latency, so they are no reference.
            None if factor < 0.75 => (None, true),
            None if is_saturated
                && factor < 1.5
                && latency >= MIN_SEARCH_LATENCY
                && self.windows_until_search == 0 =>
            {
                (Some((concurrency, latency)), false)
            }
            None => return self.approach_target(concurrency, latency),
        };
        let step_factor = if previous.is_some() { 0.5 } else { factor };
        self.limit = ((concurrency * step_factor) as usize).max(MIN_LIMIT);
        self.search = Some(Search {
            stepped_at: now,
            previous,
            stops_at_target,
        });
    }

    fn approach_target(&mut self, concurrency: f64, latency: Duration) {
        let target = get_target(self.baseline.unwrap_or(latency));
        let estimate = (concurrency * target.div_duration_f64(latency)).round() as usize;
        // A limit that requests did not reach is not lowered below the initial one.
        let min_limit = match self.window.max_running_count < self.limit {
            true => self.limit.min(INITIAL_LIMIT),
            false => MIN_LIMIT,
        };
        let max_limit = (2 * self.window.max_running_count).clamp(INITIAL_LIMIT, MAX_LIMIT);
        self.limit = estimate.clamp(min_limit, max_limit);
    }
}

impl Search {
    /// Above K, latency falls as the concurrency does. Less than half of that fall means below K.
    fn is_below_capacity(&self, concurrency: f64, latency: Duration) -> bool {
        self.previous.is_some_and(|(old_concurrency, old_latency)| {
            latency > old_latency.mul_f64((1.0 + concurrency / old_concurrency) / 2.0)
        })
    }
}

fn get_target(baseline: Duration) -> Duration {
    2 * baseline + LATENCY_MARGIN
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;
    use std::collections::{BTreeMap, BinaryHeap};

    use super::*;

    /// A FIFO pool behind the limit, with unlimited demand.
    struct Simulation {
        limit: AdaptiveLimit,
        now: Instant,
        /// When each connection of the pool becomes free.
        free_times: BinaryHeap<Reverse<Instant>>,
        /// The running requests, by the time at which they end.
        running: BTreeMap<(Instant, u64), Admission>,
        random_state: u64,
    }

    impl Simulation {
        fn new(pool_size: usize) -> Self {
            let now = Instant::now();
            Self {
                limit: AdaptiveLimit::new(now),
                now,
                free_times: vec![Reverse(now); pool_size].into(),
                running: BTreeMap::new(),
                random_state: 7,
            }
        }

        /// Serves requests that take 0.5 to 1.5 times `service_time`, for `duration`. Returns the
        /// pool's utilization and the 95th percentile of the latency.
        fn run(&mut self, service_time: Duration, duration: Duration) -> (f64, Duration) {
            let (end, mut latencies) = (self.now + duration, Vec::new());
            while self.now < end {
                self.limit.check_stall(MAX_LIMIT, self.now);
                while self.running.len() < self.limit.get_limit() {
                    self.random_state = self.random_state.wrapping_mul(6364136223846793005) + 1;
                    let jitter = 0.5 + (self.random_state >> 40) as f64 / (1 << 24) as f64;
                    let mut free_time = self.free_times.peek_mut().unwrap();
                    free_time.0 = free_time.0.max(self.now) + service_time.mul_f64(jitter);
                    let admission = self.limit.record_start(self.running.len() + 1, self.now);
                    self.running
                        .insert((free_time.0, self.random_state), admission);
                }
                let (&(ended_at, _), &admission) = self.running.first_key_value().unwrap();
                self.now = ended_at.min(self.now + MIN_STALL_INTERVAL);
                if self.now == ended_at {
                    self.running.pop_first();
                    self.limit.record_end(admission, ended_at);
                    latencies.push(ended_at - admission.started_at);
                }
            }
            latencies.sort();
            let busy_time = service_time * latencies.len() as u32;
            let utilization = busy_time.div_duration_f64(duration * self.free_times.len() as u32);
            (
                utilization,
                latencies
                    .get(latencies.len() * 95 / 100)
                    .copied()
                    .unwrap_or_default(),
            )
        }

        #[track_caller]
        fn assert_converges(&mut self, service_millis: u64) {
            let service_time = Duration::from_millis(service_millis);
            // Requests that started at the previous service time end first.
            let backlog = self.free_times.iter().map(|time| time.0).max().unwrap() - self.now;
            self.run(
                service_time,
                backlog + 100 * service_time + Duration::from_secs(2),
            );
            let (utilization, latency) =
                self.run(service_time, 200 * service_time + Duration::from_secs(1));
            assert!(
                utilization > 0.9 && latency < 7 * service_time + 4 * LATENCY_MARGIN,
                "pool of {}, {service_time:?}: utilization {utilization:.2}, p95 {latency:?}",
                self.free_times.len()
            );
        }
    }

    #[test]
    fn any_pool_is_saturated_with_a_short_queue() {
        for pool_size in [1, 2, 4, 10, 64] {
            for service_millis in [1, 5, 20, 100, 500] {
                Simulation::new(pool_size).assert_converges(service_millis);
            }
        }
    }

    #[test]
    fn the_limit_follows_changes_of_the_service_time() {
        for pool_size in [1, 4, 32] {
            let mut simulation = Simulation::new(pool_size);
            for service_millis in [2, 200, 20, 60, 5] {
                simulation.assert_converges(service_millis);
            }
        }
    }

    #[test]
    fn requests_that_do_not_end_are_not_held_back() {
        let mut simulation = Simulation::new(100_000);
        simulation.run(Duration::from_secs(60), Duration::from_secs(3));
        assert!(
            simulation.running.len() >= 10_000,
            "{}",
            simulation.running.len()
        );
    }
}
