//! Monotonic time in one word, so that it fits in an atomic.

use std::ops::{Add, Sub};
use std::time::Duration;
use tambour_coroutine::sys;

/// A reading of `CLOCK_MONOTONIC`, in nanoseconds. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MonotonicTime(pub(crate) u64);

impl MonotonicTime {
    /// Later than every other time.
    pub const NEVER: MonotonicTime = MonotonicTime(u64::MAX);

    /// Reads the clock.
    #[inline]
    pub fn now() -> MonotonicTime {
        MonotonicTime::from_monotonic(sys::read_clock(libc::CLOCK_MONOTONIC))
    }

    /// The time at which `CLOCK_MONOTONIC` reads `reading`.
    #[inline]
    pub fn from_monotonic(reading: Duration) -> MonotonicTime {
        MonotonicTime(0) + reading
    }
}

impl Add<Duration> for MonotonicTime {
    type Output = MonotonicTime;
    #[inline]
    fn add(self, duration: Duration) -> MonotonicTime {
        let nanos = duration
            .as_secs()
            .saturating_mul(1_000_000_000)
            .saturating_add(duration.subsec_nanos().into());
        MonotonicTime(self.0.saturating_add(nanos))
    }
}

impl Sub for MonotonicTime {
    type Output = Duration;
    #[inline]
    fn sub(self, earlier: MonotonicTime) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}
