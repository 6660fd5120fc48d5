//! Whether a core's new requests mostly end up waiting for admission.
//!
//! Background work is normally preempted as soon as anything arrives. At ten times its capacity a
//! server would pay for that several times for each request that it only queues, and its handlers
//! are the background. So while sessions suspend at a high rate, arrivals wait for the end of a slice.

use crate::util::monotonic_time::MonotonicTime;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// A core is overloaded for one period after this many suspensions in one period.
const MIN_SUSPENSION_COUNT: u32 = 16;
const PERIOD: Duration = Duration::from_millis(100);

/// A lost update only delays a change of state, so the fields need no ordering between them.
#[derive(Default)]
pub(crate) struct OverloadDetector {
    suspension_count: AtomicU32,
    period_end: AtomicU64,
    overload_end: AtomicU64,
}

impl OverloadDetector {
    pub(super) fn record_suspension(&self, now: MonotonicTime) {
        if now.0 >= self.period_end.load(Relaxed) {
            self.period_end.store((now + PERIOD).0, Relaxed);
            self.suspension_count.store(0, Relaxed);
        }
        if self.suspension_count.fetch_add(1, Relaxed) + 1 >= MIN_SUSPENSION_COUNT {
            self.overload_end.store((now + PERIOD).0, Relaxed);
        }
    }

    pub(super) fn is_overloaded(&self, now: MonotonicTime) -> bool {
        now.0 < self.overload_end.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_frequent_suspensions_are_overload_and_it_ends_with_them() {
        for (interval_millis, expected) in [(20, false), (2, true)] {
            let (detector, mut now) = (OverloadDetector::default(), MonotonicTime(1));
            for _ in 0..200 {
                now = now + Duration::from_millis(interval_millis);
                detector.record_suspension(now);
            }
            assert_eq!(detector.is_overloaded(now), expected);
            assert!(!detector.is_overloaded(now + PERIOD));
        }
    }
}
