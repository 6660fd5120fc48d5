//! Which jobs may start.
//!
//! Two limits apply. The *request limit* is `max_coroutines`, or less while a resource is short.
//! The *reserve* is the last few idle coroutines of each core, which ordinary jobs may not take, so
//! that the server's own work and high-priority work can start when no coroutine can be created.

use super::Scheduler;
use super::job::JobOptions;
use super::policy::Entitlement;
use crate::util::cache_padded::CachePadded;
use std::mem::DropGuard;
use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};

/// The idle coroutines of each core that only the server's own work may take.
const CONTROL_RESERVE: usize = 2;
/// Those, and the ones that high-priority work may take too.
pub(crate) const RESERVED_COROUTINES: usize = CONTROL_RESERVE + 2;
/// How many high-priority requests may run above the request limit.
pub(crate) const MAX_RESERVED_REQUESTS: usize = 64;

pub(crate) struct Capacity {
    request_limit: AtomicUsize,
    /// Added to the cores' job counts: minus the jobs that ended on a thread without a core, and
    /// minus the running daemons, which the limit ignores.
    job_count_offset: CachePadded<AtomicIsize>,
    /// The running requests that were queued with high priority.
    high_request_count: CachePadded<AtomicIsize>,
}

impl Capacity {
    pub(crate) fn new(max_coroutines: usize) -> Capacity {
        Capacity {
            request_limit: AtomicUsize::new(max_coroutines),
            job_count_offset: CachePadded::default(),
            high_request_count: CachePadded::default(),
        }
    }

    #[inline]
    pub(crate) fn request_limit(&self) -> usize {
        self.request_limit.load(Relaxed)
    }

    pub(crate) fn set_request_limit(&self, limit: usize) {
        self.request_limit.store(limit, Relaxed);
    }

    pub(crate) fn adjust_job_count(&self, change: isize) {
        self.job_count_offset.fetch_add(change, Relaxed);
    }

    /// Until the result is dropped, counts a high-priority request, or leaves a daemon uncounted.
    #[inline]
    pub(crate) fn adjust_counts_for(&self, options: &JobOptions) -> Option<impl Sized + use<'_>> {
        let (count, change) = match options.get_entitlement() {
            Entitlement::HighRequest => (&*self.high_request_count, 1),
            _ if options.is_daemon => (&*self.job_count_offset, -1),
            _ => return None,
        };
        count.fetch_add(change, Relaxed);
        Some(DropGuard::new(count, move |count| {
            _ = count.fetch_sub(change, Relaxed)
        }))
    }
}

impl Scheduler {
    /// Whether a job may start on a core that has `idle_count` idle coroutines.
    #[inline]
    pub(crate) fn can_start(&self, entitlement: Entitlement, idle_count: usize) -> bool {
        match entitlement {
            Entitlement::Request => idle_count > RESERVED_COROUTINES && self.is_below_limit(),
            // In a shortage, every other coroutine may belong to a request that waits for a task.
            Entitlement::Task => {
                idle_count > RESERVED_COROUTINES - usize::from(self.is_limit_lowered())
            }
            Entitlement::HighRequest => {
                idle_count > CONTROL_RESERVE && self.can_admit_high_request()
            }
            Entitlement::HighTask => idle_count > CONTROL_RESERVE,
            Entitlement::Control => idle_count > 0,
        }
    }

    /// Whether a resource is short, so that the request limit is below `max_coroutines`.
    #[inline]
    pub(crate) fn is_limit_lowered(&self) -> bool {
        self.capacity.request_limit() < self.config.max_coroutines
    }

    pub(crate) fn can_admit_high_request(&self) -> bool {
        self.capacity.high_request_count.load(Relaxed) < MAX_RESERVED_REQUESTS.cast_signed()
            || self.is_below_limit()
    }

    #[inline]
    fn is_below_limit(&self) -> bool {
        // While there are no more coroutines than the limit, an idle one proves that there is room,
        // and the other cores' counters need not be read.
        let is_proven = self.config.uses_coroutines
            && self.coroutine_pool.coroutine_count() <= self.capacity.request_limit()
            && !self.thread_pool.is_exhausted();
        is_proven || self.count_free_request_slots() != 0
    }

    /// How many more requests may start.
    #[inline(never)]
    pub(crate) fn count_free_request_slots(&self) -> usize {
        // One more request that blocked its thread would leave a core with no worker.
        if self.thread_pool.is_exhausted() {
            return 0;
        }
        self.capacity
            .request_limit()
            .saturating_sub(self.count_jobs())
    }

    /// The started and unfinished jobs that the request limit counts.
    pub(crate) fn count_jobs(&self) -> usize {
        let offset = self.capacity.job_count_offset.load(Relaxed);
        let job_counts = self.cores.iter().map(|core| core.job_count.load(Relaxed));
        job_counts
            .fold(offset, isize::wrapping_add)
            .max(0)
            .cast_unsigned()
    }
}
