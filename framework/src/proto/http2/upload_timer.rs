//! The stall timeout and the minimum data rate of one upload. The connection runs them, so they
//! apply to a reader that blocks and to one that is polled.

use std::time::Duration;

use tambour_reactor::{MonotonicTime, get_cached_time};

use crate::proto::common::Limits;
use crate::transport::MinDataRate;

/// A timer whose reader is not waiting is checked no more often than this.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Which limits apply to an upload.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum UploadLimits {
    All,
    StallTimeout,
    None,
}

pub(super) struct UploadTimer {
    pub(super) limits: UploadLimits,
    /// While the reader waits: up to when that time has been counted.
    waiting_since: Option<MonotonicTime>,
    /// The time waited since the connection last received upload data.
    stalled_time: Duration,
    deficit: Duration,
}

impl UploadTimer {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            limits: UploadLimits::All,
            waiting_since: None,
            stalled_time: Duration::ZERO,
            deficit: limits
                .min_data_rate
                .get_initial_deficit(limits.stall_timeout),
        }
    }

    pub(super) fn start_wait(&mut self) {
        self.waiting_since.get_or_insert_with(get_cached_time);
    }

    /// Records a run in which this upload received `own_len` bytes, and may count `shared_len` of the
    /// others'. Returns when to call again, or `None` if the upload has timed out.
    pub(super) fn update(
        &mut self,
        own_len: u64,
        shared_len: u64,
        limits: &Limits,
    ) -> Option<MonotonicTime> {
        let (now, progress_len) = (get_cached_time(), own_len.max(shared_len));
        let wait_time = self
            .waiting_since
            .map_or(Duration::ZERO, |since| now - since);
        self.waiting_since = self.waiting_since.filter(|_| own_len == 0).map(|_| now);
        self.stalled_time = match progress_len {
            0 => self.stalled_time + wait_time,
            _ => Duration::ZERO,
        };
        let min_rate = match self.limits {
            UploadLimits::All => limits.min_data_rate,
            UploadLimits::StallTimeout => MinDataRate::NONE,
            UploadLimits::None => return Some(MonotonicTime::NEVER),
        };
        self.deficit = min_rate.update_deficit(self.deficit, wait_time, progress_len);
        let timeout = min_rate
            .get_timeout(self.deficit, limits.stall_timeout)
            .min(limits.stall_timeout.saturating_sub(self.stalled_time));
        match self.waiting_since {
            Some(_) => (!timeout.is_zero()).then(|| now + timeout),
            None => Some(now + timeout.max(MIN_CHECK_INTERVAL)),
        }
    }
}
