//! The atomic word through which a carrier and the monitor agree on who owns a core.
//!
//! ```text
//! bits 5..   sequence number of the run
//! bit 4      LOCKED                 the job has locked the thread, and is never preempted
//! bit 3      UNMONITORED            the carrier is in a handed-off call
//! bit 2      CORE_RETAKEN           the core now belongs to another thread
//! bit 1      PREEMPTION_REQUESTED
//! bit 0      RUNNING
//! ```
//!
//! During a run the carrier accesses nothing that only the core's owner may access, so any thread
//! may retake the core. Ending the run clears the flags, advances the sequence number and tells the
//! carrier whether that happened. Other threads set flags by compare-and-swap against the sequence
//! number that they sampled, so a late request never affects the next run.

// The loom models include this file and supply their own `atomic`.
use super::atomic::{AtomicU64, Ordering::*};

const RUNNING: u64 = 1;
const PREEMPTION_REQUESTED: u64 = 2;
const CORE_RETAKEN: u64 = 4;
const UNMONITORED: u64 = 8;
const LOCKED: u64 = 16;
const SEQUENCE_STEP: u64 = 32;

#[derive(Default)]
pub(crate) struct RunState(AtomicU64);

/// One reading of a [`RunState`].
#[derive(Clone, Copy, Default)]
pub(crate) struct RunStateSnapshot(u64);

impl RunStateSnapshot {
    pub(crate) fn is_running(self) -> bool {
        self.0 & RUNNING != 0
    }

    pub(crate) fn is_preemption_requested(self) -> bool {
        self.0 & (PREEMPTION_REQUESTED | LOCKED) == PREEMPTION_REQUESTED
    }

    pub(crate) fn is_core_retaken(self) -> bool {
        self.0 & CORE_RETAKEN != 0
    }

    pub(crate) fn is_locked(self) -> bool {
        self.0 & LOCKED != 0
    }

    /// Whether a run is in progress, outside a handed-off call.
    pub(crate) fn is_in_user_code(self) -> bool {
        self.0 & (RUNNING | UNMONITORED) == RUNNING
    }

    /// Whether a run is in progress that the monitor should limit.
    pub(crate) fn is_monitored(self) -> bool {
        self.is_in_user_code() && !self.is_locked()
    }

    pub(crate) fn count_runs_since(self, earlier: RunStateSnapshot) -> u64 {
        (self.0 / SEQUENCE_STEP).wrapping_sub(earlier.0 / SEQUENCE_STEP)
    }

    /// Whether both snapshots are of the same run, or of the same gap between two runs.
    pub(crate) fn is_same_run(self, other: RunStateSnapshot) -> bool {
        (self.0 ^ other.0) & (!(SEQUENCE_STEP - 1) | RUNNING) == 0
    }
}

impl RunState {
    #[inline]
    pub(crate) fn load(&self) -> RunStateSnapshot {
        RunStateSnapshot(self.0.load(Relaxed))
    }

    /// Releases the carrier's writes to whichever thread retakes the core.
    #[inline]
    pub(crate) fn begin_run(&self) {
        self.0.store(self.0.load(Relaxed) | RUNNING, Release);
    }

    /// Returns whether the carrier still owns its core.
    #[inline]
    pub(crate) fn end_run(&self) -> bool {
        let next = (self.0.load(Relaxed) & !(SEQUENCE_STEP - 1)) + SEQUENCE_STEP;
        !RunStateSnapshot(self.0.swap(next, AcqRel)).is_core_retaken()
    }

    /// Returns `false` if `run` has already ended.
    pub(crate) fn request_preemption(&self, run: RunStateSnapshot) -> bool {
        self.try_set_flags(run, PREEMPTION_REQUESTED, 0)
    }

    /// Retakes the core from `run`. Of all callers, at most one succeeds.
    pub(crate) fn retake_core(&self, run: RunStateSnapshot) -> bool {
        self.try_set_flags(run, CORE_RETAKEN | PREEMPTION_REQUESTED, CORE_RETAKEN)
    }

    /// Called by the carrier around a blocking call that the monitor should ignore.
    pub(crate) fn set_monitored(&self, is_monitored: bool) {
        if is_monitored {
            self.0.fetch_and(!UNMONITORED, Relaxed);
        } else {
            self.0.fetch_or(UNMONITORED, Relaxed);
        }
    }

    /// Called by the carrier. The flag lasts until the run ends.
    pub(crate) fn set_locked(&self) {
        self.0.fetch_or(LOCKED, Relaxed);
    }

    /// Sets `flags` if `run` is still in progress and has none of `conflicting_flags`.
    fn try_set_flags(&self, run: RunStateSnapshot, flags: u64, conflicting_flags: u64) -> bool {
        let update = |current| {
            let is_current = run.is_running() && run.is_same_run(RunStateSnapshot(current));
            (is_current && current & conflicting_flags == 0).then_some(current | flags)
        };
        self.0.try_update(AcqRel, Relaxed, update).is_ok()
    }
}
