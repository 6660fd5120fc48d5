//! The waiting requests of one load group, and which of them starts next.
//!
//! Oldest first is fair, and refuses nobody as long as clients keep waiting. But if they have a
//! timeout and the queue is longer than that, the oldest request is always the one about to be
//! abandoned, and no reply arrives in time. So while clients are abandoning the queue and the oldest
//! request is near their timeout, the newest starts first. A request that has waited twice as long as
//! any recent abandonment has a client with a longer timeout, and keeps its turn.
//!
//! The first abandonment shows only after the replies in progress have become late. So the newest
//! also starts first while the queue keeps growing although it is being served. Clients that wait for
//! their replies cannot cause that for long.
//!
//! A close cannot be told from a half-close. Either moves the request behind all open ones, where it
//! uses only spare capacity. A client that half-closes does so right after its request, so a later
//! close also shortens the wait to [`CLOSED_TIMEOUT`], which bounds the work that outlasts a burst.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::refusal::RefusalReason;

const HALF_CLOSE_WINDOW: Duration = Duration::from_millis(50);
/// Measured from the request's arrival.
const CLOSED_TIMEOUT: Duration = Duration::from_secs(1);

/// An abandonment counts as recent for one to two of these periods.
const ABANDONMENT_PERIOD: Duration = Duration::from_secs(3);

/// The queue keeps growing if it has grown in each of this many consecutive periods.
const MIN_GROWTH_PERIOD_COUNT: u32 = 3;
const GROWTH_PERIOD: Duration = Duration::from_millis(150);

/// Unique, and increasing in the order of arrival.
pub(super) type WaiterId = u64;

struct Waiter<T> {
    arrived_at: Duration,
    payload: T,
}

pub(super) struct WaitQueue<T> {
    open: BTreeMap<WaiterId, Waiter<T>>,
    half_closed: BTreeMap<WaiterId, Waiter<T>>,
    closed: BTreeMap<WaiterId, Waiter<T>>,
    /// The longest wait that ended in abandonment, in the current and in the previous period.
    abandonment_ages: [Option<Duration>; 2],
    period_end: Duration,
    growth: Growth,
}

#[derive(Default)]
struct Growth {
    period_end: Duration,
    /// The requests that have arrived and started in the current period.
    arrival_count: usize,
    start_count: usize,
    period_count: u32,
}

impl<T> WaitQueue<T> {
    pub(super) fn new(now: Duration) -> Self {
        Self {
            open: BTreeMap::new(),
            half_closed: BTreeMap::new(),
            closed: BTreeMap::new(),
            abandonment_ages: [None; 2],
            period_end: now + ABANDONMENT_PERIOD,
            growth: Growth::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.open.len() + self.half_closed.len() + self.closed.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn has_open_waiters(&self) -> bool {
        !self.open.is_empty()
    }

    pub(super) fn has_recent_abandonment(&self) -> bool {
        self.abandonment_ages != [None; 2]
    }

    pub(super) fn push(&mut self, id: WaiterId, payload: T, arrived_at: Duration) {
        self.growth.arrival_count += 1;
        self.open.insert(
            id,
            Waiter {
                arrived_at,
                payload,
            },
        );
    }

    /// Records that the client has closed its side of the connection.
    pub(super) fn mark_closed(&mut self, id: WaiterId, now: Duration) {
        let Some(waiter) = self.open.remove(&id) else {
            return;
        };
        let age = now - waiter.arrived_at;
        self.record_abandonment(age);
        if age < HALF_CLOSE_WINDOW {
            self.half_closed.insert(id, waiter);
        } else {
            self.closed.insert(id, waiter);
        }
    }

    /// Removes a request whose client has disconnected. `None` if it is no longer queued.
    pub(super) fn remove(&mut self, id: WaiterId, now: Duration) -> Option<T> {
        self.mark_closed(id, now);
        let waiter = self.closed.remove(&id);
        Some(waiter.or_else(|| self.half_closed.remove(&id))?.payload)
    }

    /// Removes the request that should start next.
    pub(super) fn pop_next(&mut self, now: Duration) -> Option<T> {
        let max_abandonment_age = self.abandonment_ages[0].max(self.abandonment_ages[1]);
        let oldest_age = (self.open.first_key_value()).map(|(_, oldest)| now - oldest.arrived_at);
        let entry = match (oldest_age, max_abandonment_age) {
            (Some(age), Some(abandonment_age))
                if (abandonment_age / 4..abandonment_age * 2).contains(&age) =>
            {
                self.open.pop_last()
            }
            (Some(_), None) if self.growth.period_count >= MIN_GROWTH_PERIOD_COUNT => {
                self.open.pop_last()
            }
            (Some(_), _) => self.open.pop_first(),
            (None, _) => (self.half_closed.pop_first()).or_else(|| self.closed.pop_last()),
        };
        self.growth.start_count += 1;
        Some(entry?.1.payload)
    }

    /// Removes one request that has waited too long. An open one may wait for `timeout`.
    pub(super) fn pop_expired(
        &mut self,
        timeout: Duration,
        now: Duration,
    ) -> Option<(T, RefusalReason)> {
        let pop_older = |waiters: &mut BTreeMap<WaiterId, Waiter<T>>, max_age: Duration| {
            let oldest = waiters.first_entry()?;
            (now - oldest.get().arrived_at >= max_age).then(|| oldest.remove().payload)
        };
        if let Some(payload) = pop_older(&mut self.open, timeout) {
            // The client may have given up without closing, so this too reverses the order.
            self.record_abandonment(timeout);
            return Some((payload, RefusalReason::QueueTimeout));
        }
        let half_closed = pop_older(&mut self.half_closed, timeout);
        (half_closed.map(|payload| (payload, RefusalReason::QueueTimeout))).or_else(|| {
            let payload = pop_older(&mut self.closed, timeout.min(CLOSED_TIMEOUT))?;
            Some((payload, RefusalReason::ClientGone))
        })
    }

    /// Forgets the abandonments that are no longer recent, and measures the queue's growth.
    pub(super) fn advance_period(&mut self, now: Duration) {
        let growth = &mut self.growth;
        if now >= growth.period_end {
            let has_grown =
                growth.start_count > 0 && growth.arrival_count > growth.start_count * 3 / 2;
            *growth = Growth {
                period_end: now + GROWTH_PERIOD,
                period_count: if has_grown {
                    growth.period_count + 1
                } else {
                    0
                },
                ..Growth::default()
            };
        }
        if now >= self.period_end {
            self.abandonment_ages = [None, self.abandonment_ages[0]];
            self.period_end = now + ABANDONMENT_PERIOD;
        }
    }

    fn record_abandonment(&mut self, age: Duration) {
        self.abandonment_ages[0] = self.abandonment_ages[0].max(Some(age));
    }
}
