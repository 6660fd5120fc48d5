//! Moving work between the cores of a runtime.
//!
//! Light requests stay on their connection's core, where their memory is cached. Only background
//! work and a foreground backlog are worth moving.

use super::Scheduler;
use super::core::Core;
use crate::util::deque::Deque;
use std::sync::atomic::Ordering::Relaxed;

/// The most foreground work that one steal takes.
const MAX_STOLEN: usize = 64;

impl Scheduler {
    /// Wakes one sleeping worker, which then tries to steal.
    pub(super) fn wake_idle_worker(&self) {
        let mut cores = self.cores.iter();
        if let Some(core) = cores.find(|core| core.idle_state.claim_steal_notification()) {
            core.poller.notify();
        }
    }

    /// Called by a core that starts background work.
    pub(super) fn balance_background(&self, core: &Core) {
        let own_len = core.background_len.load(Relaxed);
        if own_len != 0 {
            self.wake_idle_worker();
        }
        // With a difference of one, the task would only move back and forth.
        self.steal_background(core, own_len + 2);
    }

    /// Called by a core that is about to sleep. Returns whether it now has work.
    #[inline]
    pub(super) fn steal_before_sleep(&self, thief: &Core) -> bool {
        self.cores.len() > 1 && {
            thief.idle_state.fence_before_stealing();
            self.steal_background(thief, 1) || self.steal_backlog(thief)
        }
    }

    /// The other cores, starting after `thief`, so that thieves spread over their victims.
    fn iter_victims(&self, thief: &Core) -> impl Iterator<Item = &Core> {
        (self.cores[thief.index + 1..].iter()).chain(&self.cores[..thief.index])
    }

    /// Takes one item from a core whose background holds at least `min_len`.
    fn steal_background(&self, thief: &Core, min_len: usize) -> bool {
        if self.background_len.load(Relaxed) < min_len {
            return false;
        }
        let stolen = (self.iter_victims(thief))
            .filter(|victim| victim.background_len.load(Relaxed) >= min_len)
            .find_map(|victim| victim.lock().run_queue.steal_background());
        stolen
            .map(|(lane, work)| thief.lock().run_queue.push_to_lane(lane, work))
            .is_some()
    }

    fn steal_backlog(&self, thief: &Core) -> bool {
        let mut victims = self.iter_victims(thief);
        let Some(victim) = victims.find(|victim| victim.is_backlogged.load(Relaxed)) else {
            return false;
        };
        let mut stolen = Deque::default();
        (victim.lock().run_queue).steal_foreground(MAX_STOLEN, &mut stolen);
        let has_stolen = !stolen.is_empty();
        let mut queues = thief.lock();
        while let Some(work) = stolen.pop_front() {
            queues.run_queue.push(work);
        }
        has_stolen
    }
}
