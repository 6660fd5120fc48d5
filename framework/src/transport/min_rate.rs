//! The minimum rate at which a client must send a request body or accept a response.
//!
//! A transfer has a *deficit*: the time spent waiting for the client, less the time that its bytes
//! would take at the minimum rate. It fails when the deficit reaches the larger of the stall timeout
//! and the grace period. The deficit never falls below zero, so a fast start pays for one pause and
//! not for an endless trickle. Time in which the server is not waiting counts for nothing.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub(crate) struct MinDataRate {
    /// Zero for no minimum.
    pub(crate) bytes_per_second: u32,
    pub(crate) grace_period: Duration,
}

impl MinDataRate {
    pub(crate) const DEFAULT: Self = Self {
        bytes_per_second: 240,
        grace_period: Duration::from_secs(5),
    };

    pub(crate) const NONE: Self = Self {
        bytes_per_second: 0,
        grace_period: Duration::ZERO,
    };

    /// The initial deficit of a request body, which leaves it the grace period. A response starts at
    /// zero, since the client has accepted a socket buffer of it before the first wait.
    pub(crate) fn get_initial_deficit(&self, stall_timeout: Duration) -> Duration {
        stall_timeout.saturating_sub(self.grace_period)
    }

    /// How long a transfer with `deficit` may wait for its next byte.
    pub(crate) fn get_timeout(&self, deficit: Duration, stall_timeout: Duration) -> Duration {
        let max_deficit = stall_timeout.max(self.grace_period);
        match self.bytes_per_second {
            0 => stall_timeout,
            _ => stall_timeout.min(max_deficit.saturating_sub(deficit)),
        }
    }

    /// The deficit after a wait of `wait_time` that ended with `byte_count` bytes.
    pub(crate) fn update_deficit(
        &self,
        deficit: Duration,
        wait_time: Duration,
        byte_count: u64,
    ) -> Duration {
        let credit = Duration::from_secs(byte_count).checked_div(self.bytes_per_second);
        (deficit.saturating_add(wait_time)).saturating_sub(credit.unwrap_or(Duration::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STALL_TIMEOUT: Duration = Duration::from_secs(30);

    /// The second at which a body times out, if it has `head_start` bytes and then `burst_len` bytes
    /// every `interval` seconds. `None` if it lasts an hour.
    fn find_timeout(head_start: u64, burst_len: u64, interval: u64) -> Option<u64> {
        let (rate, interval) = (MinDataRate::DEFAULT, Duration::from_secs(interval));
        let initial = rate.get_initial_deficit(STALL_TIMEOUT);
        let mut deficit = rate.update_deficit(initial, Duration::ZERO, head_start);
        let mut now = Duration::ZERO;
        while now.as_secs() < 3600 {
            let timeout = rate.get_timeout(deficit, STALL_TIMEOUT);
            if timeout < interval {
                return Some((now + timeout).as_secs());
            }
            deficit = rate.update_deficit(deficit, interval, burst_len);
            now += interval;
        }
        None
    }

    #[test]
    fn a_trickle_ends_after_the_grace_period_or_one_stall_timeout() {
        assert_eq!(find_timeout(0, 1, 2), Some(5));
        assert_eq!(find_timeout(1 << 30, 1, 2), Some(30));
        assert_eq!(find_timeout(0, 120, 1), Some(9));
    }

    #[test]
    fn a_slow_client_may_pause_for_the_time_that_it_has_earned() {
        assert_eq!(find_timeout(0, 240, 1), None);
        assert_eq!(find_timeout(8000, 8000, 29), None);
        assert_eq!(find_timeout(1 << 30, 1 << 30, 31), Some(30));
    }
}
