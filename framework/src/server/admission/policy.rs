//! Which requests start, which wait, and which are refused. It reads no clock and takes no lock.
//!
//! # Model
//!
//! Each request belongs to a *load group*, a set of requests of similar cost such as those of one
//! route. Groups are independent here; the scheduler shares the workers and `max_coroutines` between
//! them. A request passes through up to three stages:
//!
//! 1. **Waiting**, in its group's [`WaitQueue`], which chooses the order and the expiry.
//! 2. **Starting**, in the scheduler's queue, until it has a turn and a coroutine. That queue is first
//!    in, first out, so it is kept short: [`MAX_STARTING_PER_WORKER`].
//! 3. **Running.** [`ComputeLimit`] bounds how many of a group compute at once. Requests that park, or
//!    that end within a time slice, never count, so long polls and light routes do not wait for it.
//!
//! A request that meets neither bound skips the first two stages and is not recorded at all. Waiting
//! requests advance when a recorded one starts or ends, and at each [`Policy::tick`], which finds the
//! capacity that was freed in any other way. One is refused only if its wait expires or its queue
//! is full.

use std::collections::BTreeMap;
use std::time::Duration;

use super::compute_limit::{ComputeLimit, Demand};
use super::wait_queue::{WaitQueue, WaiterId};
use crate::refusal::RefusalReason;

/// Enough that a worker does not run out of requests while their successors are being woken.
pub(super) const MAX_STARTING_PER_WORKER: usize = 16;

/// One connection can queue many requests, so `max_connections` alone is no useful bound.
pub(super) const MAX_QUEUE_LEN: usize = 100_000;

/// The end of a request's wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Decision {
    /// It is starting, and must call [`Policy::confirm_start`] or [`Policy::cancel_start`]. A
    /// provisional start was granted before anything was known of the group's CPU use.
    Start {
        is_provisional: bool,
    },
    Refuse(RefusalReason),
}

/// The state of the runtime at one instant.
pub(super) struct Load<'a> {
    pub(super) now: Duration,
    /// Takes a load group.
    pub(super) count_computing: &'a dyn Fn(u16) -> usize,
}

struct Group<T> {
    queue: WaitQueue<T>,
    compute_limit: ComputeLimit,
    starting_count: usize,
}

/// `T` is what the caller needs to notify a waiting request.
pub(super) struct Policy<T> {
    worker_count: usize,
    queue_timeout: Duration,
    /// Boxed, or an insertion would take 2 KiB of the calling coroutine's stack, which stays resident.
    groups: BTreeMap<u16, Box<Group<T>>>,
    /// For the caller to take and deliver, after each call.
    pub(super) decisions: Vec<(T, Decision)>,
}

impl<T> Policy<T> {
    pub(super) fn new(worker_count: usize, queue_timeout: Duration) -> Self {
        Self {
            worker_count,
            queue_timeout,
            groups: BTreeMap::new(),
            decisions: Vec::new(),
        }
    }

    /// Whether no group has any state, so that [`Self::tick`] has nothing to do.
    pub(super) fn is_idle(&self) -> bool {
        self.groups.is_empty()
    }

    pub(super) fn has_waiters(&self) -> bool {
        self.groups.values().any(|group| !group.queue.is_empty())
    }

    /// Whether a new request that has a coroutine may run at once.
    pub(super) fn can_run(&mut self, group_id: u16, load: &Load<'_>) -> bool {
        let was_recorded = self.groups.contains_key(&group_id);
        let group = self.update_group(group_id, load);
        // Unless the group is paced, its waiters only await their turn in the scheduler, which this
        // request has had. Queueing it behind them would keep the queue from ever emptying.
        let must_wait_its_turn = group.compute_limit.is_paced() && group.queue.has_open_waiters();
        let can_run = !group.compute_limit.is_congested() && !must_wait_its_turn;
        if can_run && !was_recorded {
            self.groups.remove(&group_id);
        }
        can_run
    }

    /// Adds a waiting request. Its decision may follow at once.
    pub(super) fn enqueue(
        &mut self,
        group_id: u16,
        (id, arrived_at): (WaiterId, Duration),
        payload: T,
        load: &Load<'_>,
    ) {
        let group = self.update_group(group_id, load);
        if group.queue.len() >= MAX_QUEUE_LEN {
            return self
                .decisions
                .push((payload, Decision::Refuse(RefusalReason::QueueFull)));
        }
        group.queue.push(id, payload, arrived_at);
        self.start_waiters(group_id, load.now);
    }

    /// Records that a waiting request's client has closed its side of the connection.
    pub(super) fn mark_closed(&mut self, group_id: u16, id: WaiterId, now: Duration) {
        if let Some(group) = self.groups.get_mut(&group_id) {
            group.queue.mark_closed(id, now);
        }
    }

    /// Removes a waiting request whose client has disconnected.
    pub(super) fn cancel_wait(&mut self, group_id: u16, id: WaiterId, now: Duration) -> Option<T> {
        self.groups.get_mut(&group_id)?.queue.remove(id, now)
    }

    /// Call when a starting request has a coroutine. If this returns false, it must enqueue again.
    pub(super) fn confirm_start(
        &mut self,
        group_id: u16,
        is_provisional: bool,
        load: &Load<'_>,
    ) -> bool {
        let group = self.update_group(group_id, load);
        group.starting_count -= 1;
        let can_run = !(is_provisional && group.compute_limit.is_congested());
        // A paced request is not in the computing count yet, so its share only seems free.
        if !group.compute_limit.is_paced() {
            self.start_waiters(group_id, load.now);
        }
        can_run
    }

    /// Call when a starting request will not run.
    pub(super) fn cancel_start(&mut self, group_id: u16, load: &Load<'_>) {
        self.update_group(group_id, load).starting_count -= 1;
        self.finish(group_id, load);
    }

    /// Passes on the capacity of a request that waited and has now ended.
    pub(super) fn finish(&mut self, group_id: u16, load: &Load<'_>) {
        if self.groups.contains_key(&group_id) {
            let group = self.update_group(group_id, load);
            group.compute_limit.record_finish();
            self.start_waiters(group_id, load.now);
        }
    }

    /// Starts and refuses requests as time passes. Call it every few milliseconds.
    pub(super) fn tick(&mut self, load: &Load<'_>) {
        let (group_ids, timeout): (Vec<u16>, _) =
            (self.groups.keys().copied().collect(), self.queue_timeout);
        for group_id in group_ids {
            let group = self.update_group(group_id, load);
            group.queue.advance_period(load.now);
            let expired = std::iter::from_fn(|| group.queue.pop_expired(timeout, load.now));
            let refusals = expired.map(|(payload, reason)| (payload, Decision::Refuse(reason)));
            let refusals: Vec<_> = refusals.collect();
            let demand = match (group.queue.is_empty(), group.queue.has_recent_abandonment()) {
                (true, _) => Demand::None,
                (false, false) => Demand::Waiting,
                (false, true) => Demand::Abandoning,
            };
            group.compute_limit.tick(demand, load.now);
            self.decisions.extend(refusals);
            self.start_waiters(group_id, load.now);
        }
        self.groups.retain(|_, group| {
            !group.queue.is_empty()
                || group.starting_count > 0
                || group.queue.has_recent_abandonment()
                || group.compute_limit.is_threshold_raised()
        });
    }

    /// Creates the group if necessary, and records its computing count.
    fn update_group(&mut self, group_id: u16, load: &Load<'_>) -> &mut Group<T> {
        let group = self.groups.entry(group_id).or_insert_with(|| {
            // Allocated first, so that it is built in place.
            Box::write(
                Box::new_uninit(),
                Group {
                    queue: WaitQueue::new(load.now),
                    compute_limit: ComputeLimit::new(self.worker_count, load.now),
                    starting_count: 0,
                },
            )
        });
        let count = (load.count_computing)(group_id);
        group.compute_limit.record_count(count, load.now);
        group
    }

    fn start_waiters(&mut self, group_id: u16, now: Duration) {
        let Some(group) = self.groups.get_mut(&group_id) else {
            return;
        };
        while !group.queue.is_empty()
            && group.starting_count < self.worker_count * MAX_STARTING_PER_WORKER
            && group.compute_limit.try_acquire_start(group.starting_count)
            && let Some(payload) = group.queue.pop_next(now)
        {
            group.starting_count += 1;
            let is_provisional = !group.compute_limit.is_paced();
            self.decisions
                .push((payload, Decision::Start { is_provisional }));
        }
    }
}
