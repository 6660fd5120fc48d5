//! Running a preempted lock holder first when other tasks wait for its lock.
//!
//! An uncontended lock is taken without a call, so its holder is unknown. But a holder nearly always
//! keeps the lock's address in a register or a near frame, for the unlock; failing that, it has
//! probably woken that lock's waiters before. A wrong guess only reorders background work.

use super::job::Work;
use super::run_queue::RunQueue;
use crate::sync::wait_table;
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

/// How much of each candidate's stack is searched.
const SEARCHED_STACK_LEN: usize = 16 << 10;
/// A lock word lies at most this far into the object that a guard points to.
const MAX_LOCK_OFFSET: usize = 64;
/// The turns for which a suspected holder is preferred.
const BOOSTED_TURNS: u32 = 64;
const MAX_KEYS: usize = 8;

/// A task's use of the CPU during its current job.
#[derive(Default)]
pub(crate) struct SchedulingState {
    was_preempted: Cell<bool>,
    /// The whole slices used. Like the next two fields, it is valid only once `was_preempted`.
    slice_count: Cell<u32>,
    /// The used part of the current slice, when other work has interrupted it.
    partial_slice: Cell<Duration>,
    boosted_turn_count: Cell<u32>,
    last_woken_key: Cell<usize>,
}

impl SchedulingState {
    #[inline]
    pub(crate) fn reset(&self) {
        self.was_preempted.set(false);
    }

    #[inline]
    pub(crate) fn was_preempted(&self) -> bool {
        self.was_preempted.get()
    }

    /// Records a preemption after `run_time`. Returns the whole slices used so far, and whether
    /// part of the current one is left.
    pub(crate) fn record_preemption(&self, run_time: Duration, slice: Duration) -> (u32, bool) {
        if !self.was_preempted.replace(true) {
            self.slice_count.set(0);
            self.partial_slice.set(Duration::ZERO);
            self.boosted_turn_count.set(0);
        }
        let used = self.partial_slice.take().saturating_add(run_time);
        match used < slice {
            true => self.partial_slice.set(used),
            false => self.slice_count.update(|count| count.saturating_add(1)),
        }
        (self.slice_count.get(), used < slice)
    }

    /// The task has woken a waiter on `key`, so it probably released that lock.
    #[inline]
    pub(crate) fn record_wake(&self, key: usize) {
        self.last_woken_key.set(key);
        self.boosted_turn_count.set(0);
    }

    pub(crate) fn take_boosted_turn(&self) -> bool {
        let count = self.boosted_turn_count.get();
        self.boosted_turn_count.set(count.saturating_sub(1));
        count != 0
    }
}

/// A ring of the keys that a runtime's tasks have waited on most recently.
#[derive(Default)]
pub(crate) struct ContendedLocks {
    keys: [AtomicUsize; MAX_KEYS],
    /// The number of keys ever recorded, which wraps.
    sequence: AtomicU32,
}

/// Distinct keys that still have waiters.
pub(crate) struct AwaitedKeys {
    keys: [usize; MAX_KEYS],
    len: usize,
}

impl ContendedLocks {
    pub(crate) fn record(&self, key: usize) {
        self.keys[self.sequence.fetch_add(1, Relaxed) as usize % MAX_KEYS].store(key, Relaxed);
    }

    /// The keys recorded after `seen_sequence`, which is advanced. The caller holds no lock.
    pub(crate) fn take_new_keys(&self, seen_sequence: &Cell<u32>) -> Option<AwaitedKeys> {
        let sequence = self.sequence.load(Relaxed);
        let new_count = sequence.wrapping_sub(seen_sequence.replace(sequence));
        let (mut keys, mut len) = ([0; MAX_KEYS], 0);
        for age in 1..=new_count.min(MAX_KEYS as u32) {
            let key = self.keys[sequence.wrapping_sub(age) as usize % MAX_KEYS].load(Relaxed);
            if !keys.contains(&key) && wait_table::has_waiters(key) {
                keys[len] = key;
                len += 1;
            }
        }
        (len != 0).then_some(AwaitedKeys { keys, len })
    }
}

/// Boosts the background tasks that appear to hold one of `awaited`.
pub(crate) fn boost_holders(run_queue: &mut RunQueue<Work>, awaited: &AwaitedKeys) {
    let keys = &awaited.keys[..awaited.len];
    let points_to_lock = |word: usize| {
        keys.iter()
            .any(|key| key.wrapping_sub(word) <= MAX_LOCK_OFFSET)
    };
    run_queue.visit_boost_candidates(|work| {
        let Work::Task(task) = work else { return };
        let state = &task.scheduling_state;
        // SAFETY: a queued task is stopped while its queue is locked.
        let references_lock = || unsafe {
            task.fiber
                .any_stack_word(SEARCHED_STACK_LEN, points_to_lock)
        };
        if keys.contains(&state.last_woken_key.get()) || references_lock() {
            state.boosted_turn_count.set(BOOSTED_TURNS);
        }
    });
}
