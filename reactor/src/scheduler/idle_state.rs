//! The races between a push and sleep, and between a steal and sleep: work never waits on a worker
//! that will not look at its queue.
//!
//! A worker publishes that it is idle, *then* looks for work once more; a producer adds work,
//! *then* checks whether the worker is idle. A core's own queue is ordered by its lock, and the
//! other cores' queues by the fences here.

use super::atomic::{AtomicU8, Ordering::*, fence};

const ACTIVE: u8 = 0;
const IN_BACKGROUND: u8 = 1;
const SLEEPING: u8 = 2;

#[derive(Default)]
pub(crate) struct IdleState(AtomicU8);

impl IdleState {
    /// Called under the queue's lock, after finding nothing to run.
    #[inline]
    pub(crate) fn set_sleeping(&self) {
        self.0.store(SLEEPING, Relaxed);
    }

    /// Called under the queue's lock, after finding only background work.
    pub(crate) fn set_in_background(&self) {
        self.0.store(IN_BACKGROUND, Relaxed);
    }

    /// Called by the worker, which checks its queue next.
    #[inline]
    pub(crate) fn set_active(&self) {
        self.0.store(ACTIVE, Relaxed);
    }

    /// Called after a push under the queue's lock. Returns whether the caller must notify the poller.
    #[inline]
    pub(crate) fn claim_notification(&self) -> bool {
        self.0.load(Relaxed) != ACTIVE && self.0.swap(ACTIVE, Relaxed) != ACTIVE
    }

    /// Called by a worker between `set_sleeping` and its search for work to steal.
    #[inline]
    pub(crate) fn fence_before_stealing(&self) {
        fence(SeqCst);
    }

    /// Called after publishing stealable work. Returns whether this worker sleeps, in which case
    /// the caller must notify its poller.
    pub(crate) fn claim_steal_notification(&self) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) == SLEEPING
            && self
                .0
                .compare_exchange(SLEEPING, ACTIVE, Relaxed, Relaxed)
                .is_ok()
    }
}
