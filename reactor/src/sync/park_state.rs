//! The race between park and wake: a task is queued exactly once for each park, however the two
//! interleave.
//!
//! A task that decides to park is still on its stack, so it cannot be queued yet. Its worker
//! commits the park after the switch; whichever of the commit and the wake comes second queues it.

use super::atomic::{AtomicU8, Ordering::*};

const RUNNING: u8 = 0;
const PARKED: u8 = 1;
const NOTIFIED: u8 = 2;

#[derive(Default)]
pub(crate) struct ParkState(AtomicU8);

impl ParkState {
    /// Called by the worker once the task is off its stack. Returns `false` if the task was woken
    /// already, in which case the caller queues it.
    #[inline]
    pub(crate) fn commit(&self) -> bool {
        self.0
            .compare_exchange(RUNNING, PARKED, AcqRel, Acquire)
            .is_ok()
    }

    /// Called by any thread after it makes the task's condition true. Returns `true` if the caller
    /// must queue the task.
    #[inline]
    pub(crate) fn notify(&self) -> bool {
        self.0.swap(NOTIFIED, AcqRel) == PARKED
    }

    /// Called by the task before it checks its condition again.
    #[inline]
    pub(crate) fn reset(&self) {
        self.0.swap(RUNNING, AcqRel);
    }
}
