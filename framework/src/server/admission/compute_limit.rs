//! How many waiting requests of one load group may start, as far as the CPU is concerned.
//!
//! The input is the group's *computing count*: its tasks that were preempted and have not parked
//! since. They share the workers, so each one delays all the others. The group is *congested* while
//! that count is at the threshold, and then nothing starts. From then until its queue is empty, the
//! group is *paced*:
//!
//! - A request that ends starts the next one. This alone sustains a handler that only computes.
//! - Ticks start requests at `start_rate`. A handler may park before it computes, so the count lags
//!   behind the starts, and starting every waiter would congest the group with all of them. The rate
//!   doubles while there is no congestion, and falls by the factor by which the count overshoots.
//!
//! The threshold is the number of tasks that stop computing in [`TARGET_BACKLOG`] of congestion, so a
//! cheap handler gets a high one. Computing tasks may also never end, or may wait for a queued
//! request by spinning. So if the count has not fallen for a while, the threshold doubles, and that
//! excess goes as the count falls.

use std::time::Duration;

/// Enough to keep a worker busy between starts, and few enough that an expensive request takes at
/// most four times its CPU time.
pub(super) const MIN_THRESHOLD_PER_WORKER: usize = 4;
const MAX_THRESHOLD_PER_WORKER: usize = 64;
/// The CPU time for each worker that the computing tasks of a group should need in total.
const TARGET_BACKLOG: Duration = Duration::from_millis(50);
/// The drain rate is an average over about this much congestion.
const DRAIN_RATE_WINDOW: Duration = Duration::from_millis(500);

/// Starts per second and worker.
const INITIAL_START_RATE: f64 = 800.0;
const MIN_START_RATE: f64 = 20.0;
const MAX_START_RATE: f64 = 100_000.0;
const RATE_DOUBLING_TIME: Duration = Duration::from_millis(100);

/// A late tick counts as this long, so that it causes no burst.
const MAX_TICK_LENGTH: Duration = Duration::from_millis(20);

/// How long the count must not fall before the threshold first doubles, and before it doubles again.
const FIRST_STALL_TIMEOUT: Duration = Duration::from_secs(1);
const NEXT_STALL_TIMEOUT: Duration = Duration::from_millis(250);
/// The same while clients are disconnecting, which more concurrency would make worse.
const OVERLOADED_STALL_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct ComputeLimit {
    worker_count: usize,
    /// The sum of the part that follows the drain rate, and `stall_excess`.
    threshold: usize,
    stall_excess: usize,
    count: usize,
    counted_at: Duration,
    /// The time spent congested, and the decreases of the count in that time.
    congested_time: Duration,
    drained_count: f64,
    /// The highest count of the current congestion, or 0.
    peak_count: usize,
    /// The lowest count since that peak. Tasks that park briefly make the count fall and rise again,
    /// so only a new low is progress.
    lowest_count: usize,
    /// When the count last reached a new low or was below the threshold.
    last_progress_at: Duration,
    last_tick_at: Duration,
    is_paced: bool,
    start_rate: f64,
    /// How many requests may start before the next tick, if the group is paced.
    start_credit: f64,
}

impl ComputeLimit {
    pub(super) fn new(worker_count: usize, now: Duration) -> Self {
        Self {
            worker_count,
            threshold: worker_count * MIN_THRESHOLD_PER_WORKER,
            stall_excess: 0,
            count: 0,
            counted_at: now,
            congested_time: TARGET_BACKLOG / 4,
            drained_count: 0.0,
            peak_count: 0,
            lowest_count: 0,
            last_progress_at: now,
            last_tick_at: now,
            is_paced: false,
            start_rate: INITIAL_START_RATE,
            start_credit: 0.0,
        }
    }

    pub(super) fn is_congested(&self) -> bool {
        self.count >= self.threshold
    }

    pub(super) fn is_paced(&self) -> bool {
        self.is_paced
    }

    pub(super) fn is_threshold_raised(&self) -> bool {
        self.stall_excess > 0
    }

    pub(super) fn record_count(&mut self, count: usize, now: Duration) {
        let decrease = self.count.saturating_sub(count);
        if self.is_congested() {
            self.congested_time += now - self.counted_at;
            self.drained_count += decrease as f64;
        }
        if self.congested_time > DRAIN_RATE_WINDOW {
            self.congested_time /= 2;
            self.drained_count /= 2.0;
        }
        (self.count, self.counted_at) = (count, now);
        self.stall_excess = self.stall_excess.saturating_sub(2 * decrease);
        let drained_per_backlog =
            self.drained_count * TARGET_BACKLOG.div_duration_f64(self.congested_time);
        self.threshold = self.stall_excess
            + (drained_per_backlog as usize).clamp(
                self.worker_count * MIN_THRESHOLD_PER_WORKER,
                self.worker_count * MAX_THRESHOLD_PER_WORKER,
            );
        if count < self.lowest_count || !self.is_congested() {
            (self.lowest_count, self.last_progress_at) = (count, now);
        } else if count > self.peak_count {
            self.lowest_count = count;
        }
        if self.is_congested() {
            (self.is_paced, self.start_credit) = (true, 0.0);
            self.peak_count = self.peak_count.max(count);
        } else if self.peak_count > 0 {
            let overshoot = (self.peak_count as f64 / self.threshold as f64).max(1.0);
            self.start_rate = (self.start_rate / overshoot).max(MIN_START_RATE);
            self.peak_count = 0;
        }
    }

    /// Lets another request replace one that has ended.
    pub(super) fn record_finish(&mut self) {
        self.start_credit += 1.0;
    }

    /// Whether one more request may start, beside `starting_count` that are about to.
    pub(super) fn try_acquire_start(&mut self, starting_count: usize) -> bool {
        if !self.is_paced {
            return true;
        }
        let may_start = self.start_credit >= 1.0 && self.count + starting_count < self.threshold;
        if may_start {
            self.start_credit -= 1.0;
        }
        may_start
    }

    pub(super) fn tick(&mut self, demand: Demand, now: Duration) {
        let elapsed = (now - self.last_tick_at).min(MAX_TICK_LENGTH);
        self.last_tick_at = now;
        let stall_timeout = match demand {
            Demand::None => return self.is_paced = self.is_congested(),
            Demand::Abandoning => OVERLOADED_STALL_TIMEOUT,
            Demand::Waiting if self.is_threshold_raised() => NEXT_STALL_TIMEOUT,
            Demand::Waiting => FIRST_STALL_TIMEOUT,
        };
        if !self.is_congested() {
            let growth = elapsed.div_duration_f64(RATE_DOUBLING_TIME).exp2();
            self.start_rate = (self.start_rate * growth).min(MAX_START_RATE);
            let earned = self.start_rate * self.worker_count as f64 * elapsed.as_secs_f64();
            self.start_credit = self.start_credit.fract() + earned;
        } else if now - self.last_progress_at >= stall_timeout {
            self.stall_excess += 2 * self.count - self.threshold;
            self.record_count(self.count, now);
        }
    }
}

/// The state of a group's queue.
#[derive(Clone, Copy)]
pub(super) enum Demand {
    None,
    Waiting,
    /// Requests are waiting, and clients have recently disconnected from the queue.
    Abandoning,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_that_only_fluctuates_is_a_stall() {
        let mut limit = ComputeLimit::new(1, Duration::ZERO);
        let may_start = (0..400).any(|step| {
            let now = Duration::from_millis(5) * step;
            limit.record_count(100 - step as usize % 3, now);
            limit.tick(Demand::Waiting, now);
            limit.try_acquire_start(0)
        });
        assert!(may_start);
    }
}
