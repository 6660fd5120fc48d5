//! A core's queued work, ordered by the policy in `policy.rs`. Like the policy, it is pure: the
//! caller supplies the time and says which jobs can start.
//!
//! # The fast path
//!
//! While all work is in the `Ready` lane and that is not congested, `needs_policy` is false, and a
//! push and a pop are those of a FIFO: no clock is read and nothing is classified.
//!
//! # Screening
//!
//! A request's priority and route are known only once it is parsed. So a connection that would have
//! to wait is first *screened*: it runs in the `Control` lane, parses its request without starting
//! the handler, and queues again with a priority, a flow and a deadline. If the deadline passes
//! first, it is screened once more, to refuse the request.
//!
//! # Blocked jobs
//!
//! A job that has no coroutine when its turn comes, or is over the cap, moves to the *blocked* queue
//! of its [`Entitlement`]. Once the head of that queue can start, it competes in its own lane again.
//! No later job of the same entitlement overtakes it.

#[cfg(test)]
mod simulation;

use super::fair_queue::FairQueue;
use super::policy::{CongestionDetector, Entitlement, Lane, LaneSelector, LaneSet, Traits};
use crate::util::deque::Deque;
use crate::util::monotonic_time::MonotonicTime;
use std::time::Duration;

/// How many items of each background lane are searched for a lock's holder.
pub(crate) const MAX_BOOST_CANDIDATES: usize = 256;
/// One background turn in this many ignores boosts, so that a wrong guess starves nothing.
const UNBOOSTED_TURN_INTERVAL: u32 = 8;
/// The most jobs that one pop moves to the blocked queues, so that polls stay frequent.
const MAX_BLOCKED_PER_POP: usize = 256;
/// Deadlines are checked by a scan, at most this often and for at most a few percent of the time.
const MIN_EXPIRY_INTERVAL: Duration = Duration::from_millis(10);
const EXPIRY_INTERVAL_PER_ITEM: Duration = Duration::from_micros(2);
/// How many turns ahead memory is prefetched.
const PREFETCH_DISTANCE: usize = 2;

/// What a [`RunQueue`] holds.
pub(crate) trait Schedulable {
    /// A cheap test for work that, while the core is not congested, is a single item of `Ready`.
    fn is_ordinary(&self) -> bool;

    fn get_traits(&self) -> Traits;

    /// Makes the next run a screening. The class becomes `Service`.
    fn begin_screening(&mut self);

    /// Uses up one boosted turn, if the work has any.
    fn take_boosted_turn(&self) -> bool;

    /// Starts loading what is needed to find the work's stack.
    fn prefetch_header(&self) {}

    /// Starts loading what the work touches first.
    fn prefetch_body(&self) {}
}

pub(crate) enum Selection<T> {
    Run {
        work: T,
        lane: Lane,
        /// No foreground lane has work, so the turn should end as soon as some arrives.
        is_interruptible: bool,
    },
    /// The caller polls, and asks again.
    PollFirst,
    /// Nothing can run. The caller polls again no later than `wakeup_time`.
    Empty { wakeup_time: MonotonicTime },
}

/// The fields of the fast path come first, and `lanes` follows them.
#[repr(C)]
pub(crate) struct RunQueue<T> {
    needs_policy: bool,
    is_congested: bool,
    /// Whether the last search of the background may have missed a boosted task.
    may_have_boosted: bool,
    /// The lane of the current turn, and the time up to which it has been charged.
    current_lane: Lane,
    charged_until: MonotonicTime,
    next_expiry: MonotonicTime,
    background_len: usize,
    congestion: CongestionDetector,
    lanes: [FairQueue<T>; Lane::ALL.len()],
    blocked: [FairQueue<T>; Entitlement::ALL.len()],
    selector: LaneSelector,
    /// By lane: rotates over the blocked queues and the lane's own queue.
    source_cursors: [usize; Lane::ALL.len()],
    background_turn_count: u32,
}

impl<T: Schedulable> RunQueue<T> {
    pub(crate) fn new(slice: Duration, now: MonotonicTime) -> RunQueue<T> {
        RunQueue {
            needs_policy: false,
            is_congested: false,
            may_have_boosted: false,
            current_lane: Lane::Ready,
            charged_until: now,
            next_expiry: MonotonicTime::NEVER,
            background_len: 0,
            congestion: CongestionDetector::default(),
            lanes: Default::default(),
            blocked: Default::default(),
            selector: LaneSelector::new(slice),
            source_cursors: [0; _],
            background_turn_count: 0,
        }
    }

    /// Queues new or woken work.
    #[inline]
    pub(crate) fn push(&mut self, work: T) {
        if !self.is_congested && work.is_ordinary() {
            self.lanes[Lane::Ready as usize].push_single(work);
        } else {
            self.push_classified(work);
        }
    }

    /// Queues `first` and then `second`. With `is_next`, they continue the turn that has just ended
    /// and go to the front, provided that the fast path applies. Returns whether they did.
    #[inline]
    pub(crate) fn push_pair(&mut self, first: T, second: T, is_next: bool) -> bool {
        let is_next = is_next && !self.needs_policy && first.is_ordinary() && second.is_ordinary();
        if is_next {
            self.lanes[Lane::Ready as usize].push_front(0, second);
            self.lanes[Lane::Ready as usize].push_front(0, first);
        } else {
            self.push(first);
            self.push(second);
        }
        is_next
    }

    #[inline(never)]
    fn push_classified(&mut self, work: T) {
        let traits = work.get_traits();
        let lane = Lane::choose_for_ready(&traits, self.is_congested);
        // Screening parses a request twice, which only work that would wait anyway can afford.
        if traits.can_be_screened && self.are_turns_slow(lane) && self.get_lane_len(lane) != 0 {
            return self.push_for_screening(work);
        }
        self.push_to_lane(lane, work);
    }

    fn push_for_screening(&mut self, mut work: T) {
        work.begin_screening();
        self.push_to_lane(Lane::Control, work);
    }

    /// Queues `work` at the back of its flow in `lane`.
    pub(crate) fn push_to_lane(&mut self, lane: Lane, work: T) {
        let flow = self.prepare_push(lane, &work);
        self.lanes[lane as usize].push_back(flow, work);
    }

    /// Queues work that was preempted, having used `slice_count` whole slices. If `has_time_left`,
    /// other work cut its slice short, and it continues first.
    pub(crate) fn push_preempted(&mut self, work: T, slice_count: u32, has_time_left: bool) {
        let lane = Lane::choose_for_preempted(work.get_traits().class, slice_count);
        let flow = self.prepare_push(lane, &work);
        self.may_have_boosted = true;
        match has_time_left {
            true => self.lanes[lane as usize].push_front(flow, work),
            false => self.lanes[lane as usize].push_back(flow, work),
        }
    }

    /// Updates the summaries for a push to `lane`, and returns the flow.
    fn prepare_push(&mut self, lane: Lane, work: &T) -> u64 {
        let traits = work.get_traits();
        self.needs_policy |= lane != Lane::Ready;
        self.background_len += usize::from(lane.is_background());
        self.next_expiry = self.next_expiry.min(traits.deadline);
        traits.get_flow(self.are_turns_slow(lane))
    }

    fn are_turns_slow(&self, lane: Lane) -> bool {
        lane != Lane::Ready || self.is_congested
    }

    /// Sets aside a job that cannot start yet.
    #[cold]
    pub(crate) fn block(&mut self, work: T, entitlement: Entitlement) {
        let traits = work.get_traits();
        // It may be of high priority, or the server's own work; and it needs a deadline.
        if traits.can_be_screened {
            return self.push_for_screening(work);
        }
        self.needs_policy = true;
        self.next_expiry = self.next_expiry.min(traits.deadline);
        self.blocked[entitlement as usize].push_back(traits.get_flow(true), work);
    }

    /// Whether [`RunQueue::pop`] must choose. If not, `pop_in_order` sees all queued work.
    #[inline]
    pub(crate) fn needs_policy(&self) -> bool {
        self.needs_policy
    }

    /// The fast path. The caller passes a job that cannot start to [`RunQueue::block`].
    #[inline(always)]
    pub(crate) fn pop_in_order(&mut self) -> Option<T> {
        if self.needs_policy {
            return None;
        }
        let ready = &mut self.lanes[Lane::Ready as usize];
        let work = ready.pop_untimed()?;
        // With thousands of tasks, each one's memory has left the cache and the TLB by its turn.
        if ready.len() > 2 * PREFETCH_DISTANCE {
            ready
                .peek(PREFETCH_DISTANCE)
                .inspect(|work| work.prefetch_body());
            ready
                .peek(2 * PREFETCH_DISTANCE)
                .inspect(|work| work.prefetch_header());
        }
        self.congestion.count_turn();
        Some(work)
    }

    /// Chooses the next turn. `has_just_polled`: nothing has run since the last poll.
    pub(crate) fn pop(
        &mut self,
        now: MonotonicTime,
        has_just_polled: bool,
        can_start: impl Fn(Entitlement) -> bool,
    ) -> Selection<T> {
        self.charge_current_lane(now);
        if self.is_congested && self.congestion.is_review_due() {
            self.is_congested = self.congestion.update(self.get_lane_len(Lane::Ready));
        }
        for _ in 0..MAX_BLOCKED_PER_POP {
            let unblocked_lanes = Entitlement::ALL.map(|entitlement| {
                let head = self.blocked[entitlement as usize].peek(0)?;
                let lane = Lane::choose_for_ready(&head.get_traits(), true);
                can_start(entitlement).then_some(lane)
            });
            let queued_lanes = Lane::ALL
                .into_iter()
                .filter(|&lane| self.get_lane_len(lane) != 0);
            let runnable_lanes: LaneSet = queued_lanes
                .chain(unblocked_lanes.into_iter().flatten())
                .collect();
            let Some(lane) = self.selector.select(runnable_lanes) else {
                self.begin_turn(Lane::Ready);
                let wakeup_time = self.next_expiry;
                return Selection::Empty { wakeup_time };
            };
            // Foreground work may be waiting in the poller, and this turn would delay it.
            if lane.is_background() && !has_just_polled {
                return Selection::PollFirst;
            }
            if let Some(work) = self.take_startable(lane, &unblocked_lanes, &can_start) {
                self.begin_turn(lane);
                if lane == Lane::Ready {
                    self.congestion.count_turn();
                }
                let is_interruptible = runnable_lanes.iter().all(Lane::is_background);
                return Selection::Run {
                    work,
                    lane,
                    is_interruptible,
                };
            }
        }
        Selection::PollFirst
    }

    /// Takes the next work for `lane`; `None` if that turned out to be a job that cannot start.
    fn take_startable(
        &mut self,
        lane: Lane,
        unblocked_lanes: &[Option<Lane>; Entitlement::ALL.len()],
        can_start: impl Fn(Entitlement) -> bool,
    ) -> Option<T> {
        // The sources take turns: a backlog of spawns must not take every new coroutine.
        let cursor = &mut self.source_cursors[lane as usize];
        let source_count = unblocked_lanes.len() + 1;
        *cursor = (1..=source_count)
            .map(|step| (*cursor + step) % source_count)
            .find(|&source| match unblocked_lanes.get(source) {
                Some(&unblocked_lane) => unblocked_lane == Some(lane),
                None => !self.lanes[lane as usize].is_empty(),
            })?;
        if let Some(blocked) = self.blocked.get_mut(*cursor) {
            return blocked.pop();
        }
        let work = self.take_from_lane(lane)?;
        match work.get_traits().entitlement {
            Some(entitlement)
                if self.get_blocked_len(entitlement) != 0 || !can_start(entitlement) =>
            {
                self.block(work, entitlement);
                None
            }
            _ => Some(work),
        }
    }

    fn take_from_lane(&mut self, lane: Lane) -> Option<T> {
        if lane.is_background() {
            self.background_len -= 1;
            if let Some(work) = self.take_boosted() {
                return Some(work);
            }
        }
        match self.are_turns_slow(lane) {
            true => self.lanes[lane as usize].pop_timed(),
            false => self.lanes[lane as usize].pop_untimed(),
        }
    }

    /// A suspected lock holder takes the turn of any background lane, since its waiter may be of
    /// any priority.
    fn take_boosted(&mut self) -> Option<T> {
        self.background_turn_count = self.background_turn_count.wrapping_add(1);
        if !self.may_have_boosted
            || self
                .background_turn_count
                .is_multiple_of(UNBOOSTED_TURN_INTERVAL)
        {
            return None;
        }
        let boosted = Lane::BACKGROUND.into_iter().find_map(|lane| {
            self.lanes[lane as usize].remove_first(MAX_BOOST_CANDIDATES, T::take_boosted_turn)
        });
        self.may_have_boosted = boosted.is_some();
        boosted
    }

    /// Calls `visit` on the background work that a boost can reach.
    pub(crate) fn visit_boost_candidates(&mut self, mut visit: impl FnMut(&T)) {
        self.may_have_boosted = true;
        for lane in Lane::BACKGROUND {
            let candidates = self.lanes[lane as usize].iter();
            candidates.take(MAX_BOOST_CANDIDATES).for_each(&mut visit);
        }
    }

    fn begin_turn(&mut self, lane: Lane) {
        self.current_lane = lane;
        let other_len = self.get_runnable_len() - self.get_lane_len(Lane::Ready);
        // A turn of another lane must be charged before the fast path resumes.
        self.needs_policy =
            lane != Lane::Ready || self.is_congested || other_len != 0 || self.has_blocked_jobs();
    }

    pub(crate) fn has_blocked_jobs(&self) -> bool {
        self.blocked.iter().any(|blocked| !blocked.is_empty())
    }

    fn charge_current_lane(&mut self, now: MonotonicTime) {
        let duration = now - self.charged_until;
        self.charged_until = self.charged_until.max(now);
        if self.current_lane == Lane::Ready {
            self.congestion.add_run_time(duration);
        }
        if self.needs_policy {
            self.selector.charge(self.current_lane, duration);
        }
        // On the fast path too, so that a flow of slow turns loses the front at the next poll.
        self.lanes[self.current_lane as usize].charge(duration);
    }

    /// Called after each poll, once its work is queued. `has_slept`: the core was idle before it.
    #[inline]
    pub(crate) fn finish_poll(&mut self, now: MonotonicTime, has_slept: bool) {
        if has_slept {
            self.charged_until = now;
            self.congestion = CongestionDetector::default();
            self.is_congested = false;
        } else {
            self.update_congestion(now);
        }
        if now >= self.next_expiry {
            self.screen_expired(now);
        }
    }

    fn update_congestion(&mut self, now: MonotonicTime) {
        self.charge_current_lane(now);
        let was_congested = self.is_congested;
        self.is_congested = self.congestion.update(self.get_lane_len(Lane::Ready));
        if self.is_congested && !was_congested {
            // What was queued in order of arrival is classified now.
            self.needs_policy = true;
            let mut unsorted = Deque::default();
            self.lanes[Lane::Ready as usize].extract_singles(&mut unsorted);
            while let Some(work) = unsorted.pop_front() {
                self.push_classified(work);
            }
        }
    }

    #[cold]
    fn screen_expired(&mut self, now: MonotonicTime) {
        let (mut expired, mut next_deadline) = (Deque::default(), MonotonicTime::NEVER);
        let mut interval = MIN_EXPIRY_INTERVAL;
        for queue in self.lanes.iter_mut().chain(&mut self.blocked) {
            queue.extract_if(&mut expired, |work| {
                let deadline = work.get_traits().deadline;
                if deadline > now {
                    next_deadline = next_deadline.min(deadline);
                    interval += EXPIRY_INTERVAL_PER_ITEM;
                }
                deadline <= now
            });
        }
        self.background_len = Lane::BACKGROUND
            .map(|lane| self.get_lane_len(lane))
            .iter()
            .sum();
        self.next_expiry = next_deadline.max(now + interval);
        while let Some(work) = expired.pop_front() {
            self.push_for_screening(work);
        }
    }

    /// For a thief: takes one item from the longest background lane.
    pub(crate) fn steal_background(&mut self) -> Option<(Lane, T)> {
        let lane = (Lane::BACKGROUND.into_iter()).max_by_key(|&lane| self.get_lane_len(lane))?;
        let work = self.lanes[lane as usize].pop_back()?;
        self.background_len -= 1;
        Some((lane, work))
    }

    /// For a thief: moves the older half of each foreground lane to `output`, up to `max_count` in
    /// all. `Control` is left, since its work is brief or is bound to this core.
    pub(crate) fn steal_foreground(&mut self, max_count: usize, output: &mut Deque<T>) {
        for lane in [Lane::High, Lane::Ready, Lane::CpuBound] {
            let queue = &mut self.lanes[lane as usize];
            for _ in 0..(queue.len() / 2).min(max_count - output.len()) {
                queue
                    .pop()
                    .into_iter()
                    .for_each(|work| output.push_back(work));
            }
        }
    }

    #[inline]
    pub(crate) fn get_lane_len(&self, lane: Lane) -> usize {
        self.lanes[lane as usize].len()
    }

    pub(crate) fn get_blocked_len(&self, entitlement: Entitlement) -> usize {
        self.blocked[entitlement as usize].len()
    }

    /// The number of items in all lanes, which excludes blocked jobs.
    pub(crate) fn get_runnable_len(&self) -> usize {
        self.lanes.iter().map(FairQueue::len).sum()
    }

    #[inline]
    pub(crate) fn get_foreground_len(&self) -> usize {
        match self.needs_policy {
            true => self.get_runnable_len() - self.background_len,
            false => self.get_lane_len(Lane::Ready),
        }
    }

    #[inline]
    pub(crate) fn has_runnable_work(&self) -> bool {
        self.get_foreground_len() + self.background_len != 0
    }

    #[inline]
    pub(crate) fn background_len(&self) -> usize {
        self.background_len
    }

    /// How long the `Ready` lane would take to empty, at the recent length of its turns.
    pub(crate) fn estimate_ready_wait(&self) -> Duration {
        self.congestion
            .estimate_wait(self.get_lane_len(Lane::Ready))
    }

    /// Frees the capacity that a burst left behind.
    pub(crate) fn shrink(&mut self) {
        (self.lanes.iter_mut().chain(&mut self.blocked)).for_each(FairQueue::shrink);
    }
}
