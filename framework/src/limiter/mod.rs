//! The permits of a concurrency limit or a semaphore, and the queue for them.
//!
//! A released permit goes directly to a waiter, so a new request cannot overtake the queue, and the
//! queue is empty whenever a permit is free. Every decision about a waiter is made under the lock,
//! as it is removed from the queue.
//!
//! In sustained overload a FIFO queue serves only requests whose clients are about to give up, and
//! all of its work is wasted. A LIFO queue avoids that, but starves clients that would have waited.
//! So an adaptive limiter is FIFO until a waiter is abandoned, by a disconnect, a cancellation or
//! the queue's timeout, and LIFO for [`LIFO_DURATION`] after that.

mod adaptive;
pub(crate) mod semaphore;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use tambour_reactor::{MonotonicTime, Wait, WaitOutcome, wake_waiters};

use crate::proto::common::ClientProbe;
use crate::refusal::RefusalReason;
use adaptive::{AdaptiveLimit, Admission, MIN_STALL_INTERVAL};

/// How long a request may wait for an adaptive limit.
const ADAPTIVE_QUEUE_TIMEOUT: Duration = Duration::from_secs(10);
const LIFO_DURATION: Duration = Duration::from_secs(1);

pub(crate) struct Limiter {
    /// The call that dumps and accounts show for a waiter.
    wait_name: &'static str,
    state: Mutex<LimiterState>,
}

struct LimiterState {
    limit: Limit,
    running_count: usize,
    /// By order of arrival.
    waiters: BTreeMap<u64, Arc<Waiter>>,
    next_sequence_number: u64,
    last_abandoned_at: Option<Instant>,
}

enum Limit {
    Fixed(usize),
    Adaptive(AdaptiveLimit),
}

struct Waiter {
    probe: Option<Arc<dyn ClientProbe>>,
    decision: OnceLock<Decision>,
}

type Decision = Result<Permit, RefusalReason>;

/// What [`Limiter::release_permit`] needs to know of a permit: nothing, unless the limit is adaptive.
pub(crate) type Permit = Option<Admission>;

impl Limiter {
    pub(crate) const fn new_fixed(wait_name: &'static str, max_running_count: usize) -> Self {
        Self::with_limit(wait_name, Limit::Fixed(max_running_count))
    }

    pub(crate) fn new_adaptive(wait_name: &'static str) -> Self {
        Self::with_limit(
            wait_name,
            Limit::Adaptive(AdaptiveLimit::new(Instant::now())),
        )
    }

    const fn with_limit(wait_name: &'static str, limit: Limit) -> Self {
        let state = Mutex::new(LimiterState {
            limit,
            running_count: 0,
            waiters: BTreeMap::new(),
            next_sequence_number: 0,
            last_abandoned_at: None,
        });
        Self { wait_name, state }
    }

    fn lock_state(&self) -> MutexGuard<'_, LimiterState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes a permit, waiting if the queue is shorter than `max_queue_len`. A cancelled task gets
    /// none.
    pub(crate) fn acquire_permit(
        &self,
        max_queue_len: usize,
        get_probe: impl FnOnce() -> Option<Arc<dyn ClientProbe>>,
    ) -> Decision {
        let mut state = self.lock_state();
        state.check_stall();
        let permit = if state.has_free_permit() {
            let permit = state.admit_request();
            drop(state);
            permit
        } else if state.make_room_in_queue(max_queue_len) {
            self.wait_in_queue(state, get_probe())?
        } else {
            return Err(RefusalReason::ConcurrencyLimit);
        };
        // A cancellation may have raced with the admission.
        if tambour_reactor::is_cancelled() {
            self.release_permit(permit);
            return Err(RefusalReason::QueueTimeout);
        }
        Ok(permit)
    }

    fn try_acquire_permit(&self) -> Option<Permit> {
        let mut state = self.lock_state();
        state.has_free_permit().then(|| state.admit_request())
    }

    /// Must be called exactly once for each permit.
    pub(crate) fn release_permit(&self, permit: Permit) {
        let mut state = self.lock_state();
        state.running_count -= 1;
        if let (Limit::Adaptive(limit), Some(admission)) = (&mut state.limit, permit) {
            limit.record_end(admission, Instant::now());
        }
        state.admit_waiters();
    }

    fn count_free_permits(&self) -> usize {
        self.lock_state().count_free_permits()
    }

    fn wait_in_queue(
        &self,
        mut state: MutexGuard<'_, LimiterState>,
        probe: Option<Arc<dyn ClientProbe>>,
    ) -> Decision {
        let waiter = Arc::new(Waiter {
            probe,
            decision: OnceLock::new(),
        });
        let sequence_number = state.next_sequence_number;
        state.next_sequence_number += 1;
        state.waiters.insert(sequence_number, waiter.clone());
        // Nothing else runs the adaptive limit's timer, so its waiters wake at doubling intervals.
        let (mut interval, deadline) = match state.limit {
            Limit::Fixed(_) => (Duration::MAX, MonotonicTime::NEVER),
            Limit::Adaptive(_) => (
                MIN_STALL_INTERVAL,
                MonotonicTime::now() + ADAPTIVE_QUEUE_TIMEOUT,
            ),
        };
        drop(state);
        loop {
            let outcome = Wait::new(self.wait_name)
                .until(deadline.min(MonotonicTime::now() + interval))
                .cancellable()
                .wait_on_key(waiter.get_wait_key(), !0, || {
                    waiter.decision.get().is_none()
                });
            if matches!(outcome, WaitOutcome::Cancelled | WaitOutcome::TimedOut) {
                let mut state = self.lock_state();
                if outcome == WaitOutcome::Cancelled || MonotonicTime::now() >= deadline {
                    state.abandon_waiter(sequence_number, RefusalReason::QueueTimeout);
                }
                state.check_stall();
                interval = interval.saturating_mul(2);
            }
            if let Some(&decision) = waiter.decision.get() {
                return decision;
            }
        }
    }
}

impl LimiterState {
    fn count_free_permits(&self) -> usize {
        let limit = match &self.limit {
            Limit::Fixed(limit) => *limit,
            Limit::Adaptive(limit) => limit.get_limit(),
        };
        limit.saturating_sub(self.running_count)
    }

    fn has_free_permit(&self) -> bool {
        self.count_free_permits() > 0
    }

    fn is_lifo(&self) -> bool {
        matches!(self.limit, Limit::Adaptive(_))
            && self
                .last_abandoned_at
                .is_some_and(|time| time.elapsed() < LIFO_DURATION)
    }

    fn admit_request(&mut self) -> Permit {
        self.running_count += 1;
        match &mut self.limit {
            Limit::Fixed(_) => None,
            Limit::Adaptive(limit) => Some(limit.record_start(self.running_count, Instant::now())),
        }
    }

    /// Returns whether another request can wait. In LIFO order the oldest waiter is the least
    /// likely to be served, so it is refused in place of the new one.
    fn make_room_in_queue(&mut self, max_queue_len: usize) -> bool {
        self.remove_disconnected_waiters();
        if self.waiters.len() >= max_queue_len
            && self.is_lifo()
            && let Some((_, oldest)) = self.waiters.pop_first()
        {
            oldest.decide(Err(RefusalReason::ConcurrencyLimit));
        }
        self.waiters.len() < max_queue_len
    }

    fn abandon_waiter(&mut self, sequence_number: u64, reason: RefusalReason) {
        if let Some(waiter) = self.waiters.remove(&sequence_number) {
            waiter.decide(Err(reason));
            self.last_abandoned_at = Some(Instant::now());
        }
    }

    /// Checks both ends of the queue, from which the next waiter is taken.
    fn find_disconnected_waiter(&self) -> Option<u64> {
        let ends = [
            self.waiters.first_key_value(),
            self.waiters.last_key_value(),
        ];
        let mut ends = ends.into_iter().flatten();
        Some(*ends.find(|(_, waiter)| waiter.is_disconnected())?.0)
    }

    fn remove_disconnected_waiters(&mut self) {
        while let Some(sequence_number) = self.find_disconnected_waiter() {
            self.abandon_waiter(sequence_number, RefusalReason::ClientGone);
        }
    }

    fn check_stall(&mut self) {
        if !self.waiters.is_empty()
            && let Limit::Adaptive(limit) = &mut self.limit
        {
            limit.check_stall(self.running_count + self.waiters.len(), Instant::now());
            self.admit_waiters();
        }
    }

    fn admit_waiters(&mut self) {
        self.remove_disconnected_waiters();
        while !self.waiters.is_empty() && self.has_free_permit() {
            let next = match self.is_lifo() {
                true => self.waiters.pop_last(),
                false => self.waiters.pop_first(),
            };
            if let Some((_, waiter)) = next {
                waiter.decide(Ok(self.admit_request()));
            }
            self.remove_disconnected_waiters();
        }
    }
}

impl Waiter {
    fn get_wait_key(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn is_disconnected(&self) -> bool {
        self.probe
            .as_ref()
            .is_some_and(|probe| probe.is_disconnected())
    }

    fn decide(&self, decision: Decision) {
        self.decision.get_or_init(|| decision);
        wake_waiters(self.get_wait_key(), !0, 1);
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.lock_state();
        formatter
            .debug_struct("Limiter")
            .field("running_count", &state.running_count)
            .field("queue_len", &state.waiters.len())
            .finish_non_exhaustive()
    }
}
