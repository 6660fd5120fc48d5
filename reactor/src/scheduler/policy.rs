//! The scheduling policy: which *lane* a piece of work queues in, and which lane runs next. It
//! reads no clock, takes no lock and knows no task, so `run_queue/simulation.rs` tests it.
//!
//! # Model
//!
//! A core runs one *turn* at a time. A turn lasts until the work ends, parks, is preempted or loses
//! its core, so it is at most a little longer than a slice. Each lane has a weight:
//!
//! | lane | weight | holds |
//! |---|---|---|
//! | `Control` | 32 | the server's own work: accepting, screening, refusing, timeouts |
//! | `High` | 32 | everything of high priority |
//! | `Ready` | 16 | new and woken work |
//! | `CpuBound` | 8 | short computations that the server starts itself, such as TLS handshakes |
//! | `Overrun` | 4 | work preempted in its first 8 slices, and connections whose last run was |
//! | `LongRunning` | 4 | work preempted after more than that |
//! | `Low` | 1 | everything of low priority |
//!
//! Lanes share the core by weighted fair queueing. A lane's *virtual time* grows by the time that it
//! runs, divided by its weight, and the lane that would finish one more slice earliest in virtual
//! time runs next. A lane that was empty starts at the weighted mean of the others, so idleness
//! earns nothing. With `T` the longest turn, `w` a lane's weight and `W` the sum of the weights of
//! the lanes in use:
//!
//! - a lane that has work gets at least `w / W` of the core, less `3 * T`, over any period;
//! - it waits at most `T * (2 * W / w + 6)` between two turns;
//! - a heavy lane that is lightly used runs at the end of the current turn, nearly always.
//!
//! The last three lanes are the *background*. When only they have work, the turn is interruptible:
//! the monitor preempts it as soon as anything arrives.
//!
//! Inside a lane, *flows* take turns (`fair_queue.rs`). A flow is a request's tasks, or the work of
//! one route, so a piece of work waits for its own flow and for one quantum of each other flow.

use crate::util::monotonic_time::MonotonicTime;
use std::time::Duration;

/// Work that has used this many whole slices no longer competes with work that just missed one.
const LONG_RUNNING_SLICES: u32 = 8;
/// A turn is charged for at most this many slices. A longer one means that the kernel descheduled
/// the worker, and its lane should not repay that by waiting.
const MAX_CHARGED_SLICES: u32 = 4;
const MAX_WEIGHT: u64 = 32;

/// How a piece of work asks to be scheduled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Class {
    #[default]
    Normal,
    /// The server's own work, which keeps its order of arrival while the core is not congested.
    Control,
    /// The server's own work, which always goes first and stays on its core.
    Service,
    CpuBound,
    High,
    Low,
}

/// Which limits apply to a job that needs a coroutine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entitlement {
    Control,
    HighTask,
    HighRequest,
    Task,
    Request,
}

impl Entitlement {
    pub(crate) const ALL: [Entitlement; 5] = {
        use Entitlement::*;
        [Control, HighTask, HighRequest, Task, Request]
    };

    /// `is_capped`: the job is a request, which `max_coroutines` applies to. A spawned task is not,
    /// since a request that is already running may be waiting for it.
    #[inline]
    pub(crate) fn new(class: Class, is_capped: bool) -> Entitlement {
        match (class, is_capped) {
            (Class::Normal | Class::Low, true) => Entitlement::Request,
            (Class::Normal | Class::Low, false) => Entitlement::Task,
            (Class::High, true) => Entitlement::HighRequest,
            (Class::High, false) => Entitlement::HighTask,
            (Class::Control | Class::Service | Class::CpuBound, _) => Entitlement::Control,
        }
    }
}

/// All that the policy knows of a piece of work.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traits {
    pub(crate) class: Class,
    /// The flow of a request's tasks; zero unless the request has spawned many.
    pub(crate) family_flow: u64,
    /// The flow of its route; zero if unknown.
    pub(crate) label_flow: u64,
    /// `None` for work that has a coroutine.
    pub(crate) entitlement: Option<Entitlement>,
    /// It is a connection whose last run outlasted a slice, so the next is likely to.
    pub(crate) is_expected_to_overrun: bool,
    /// It can be run briefly first, to learn its priority and its route.
    pub(crate) can_be_screened: bool,
    /// When it must be screened if it has not started.
    pub(crate) deadline: MonotonicTime,
}

impl Traits {
    /// The flow to queue in; zero for a flow of its own. A route is one flow only where turns are
    /// slow: elsewhere the order of arrival is what lets a connection batch its streams' writes.
    pub(crate) fn get_flow(&self, are_turns_slow: bool) -> u64 {
        match self.family_flow {
            0 if are_turns_slow => self.label_flow,
            family_flow => family_flow,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Control,
    High,
    Ready,
    CpuBound,
    Overrun,
    LongRunning,
    Low,
}

impl Lane {
    pub(crate) const ALL: [Lane; 7] = {
        use Lane::*;
        [Control, High, Ready, CpuBound, Overrun, LongRunning, Low]
    };
    pub(crate) const BACKGROUND: [Lane; 3] = [Lane::Overrun, Lane::LongRunning, Lane::Low];

    pub(crate) const fn weight(self) -> u64 {
        match self {
            Lane::Control | Lane::High => MAX_WEIGHT,
            Lane::Ready => 16,
            Lane::CpuBound => 8,
            Lane::Overrun | Lane::LongRunning => 4,
            Lane::Low => 1,
        }
    }

    pub(crate) fn is_background(self) -> bool {
        Lane::BACKGROUND.contains(&self)
    }

    /// The lane for new or woken work.
    pub(crate) fn choose_for_ready(traits: &Traits, is_congested: bool) -> Lane {
        match traits.class {
            // Starting it in the foreground would hold light requests up for a whole slice.
            Class::Normal if traits.is_expected_to_overrun => Lane::Overrun,
            Class::Normal => Lane::Ready,
            // An HTTP/2 connection that ran ahead of its streams would write each reply separately.
            Class::Control if !is_congested => Lane::Ready,
            Class::Control | Class::Service => Lane::Control,
            Class::CpuBound => Lane::CpuBound,
            Class::High => Lane::High,
            Class::Low => Lane::Low,
        }
    }

    /// The lane for work that was preempted, having used `slice_count` whole slices.
    pub(crate) fn choose_for_preempted(class: Class, slice_count: u32) -> Lane {
        match class {
            // Most such work is a request that takes a few milliseconds, or that met a page fault.
            // Behind thousands of hogs it would wait seconds for each further slice.
            Class::Normal if slice_count < LONG_RUNNING_SLICES => Lane::Overrun,
            Class::Normal => Lane::LongRunning,
            // Accepting a burst outlasts a slice, and must not then queue behind the hogs.
            Class::Control | Class::Service => Lane::Control,
            Class::CpuBound => Lane::CpuBound,
            Class::High => Lane::High,
            Class::Low => Lane::Low,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LaneSet(u8);

impl LaneSet {
    pub(crate) fn contains(self, lane: Lane) -> bool {
        self.0 & 1 << lane as u8 != 0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Lane> {
        Lane::ALL
            .into_iter()
            .filter(move |&lane| self.contains(lane))
    }
}

impl FromIterator<Lane> for LaneSet {
    fn from_iter<I: IntoIterator<Item = Lane>>(lanes: I) -> LaneSet {
        LaneSet((lanes.into_iter()).fold(0, |bits, lane| bits | 1 << lane as u8))
    }
}

/// The weighted fair queueing between lanes.
pub(crate) struct LaneSelector {
    slice: Duration,
    /// By lane, in nanoseconds times `MAX_WEIGHT / weight`.
    virtual_times: [u64; Lane::ALL.len()],
    /// The weighted mean of the active lanes' virtual times. It never decreases.
    mean_virtual_time: u64,
    /// The lanes that had work at the last selection.
    active_lanes: LaneSet,
}

impl LaneSelector {
    pub(crate) fn new(slice: Duration) -> LaneSelector {
        LaneSelector {
            slice,
            virtual_times: [0; _],
            mean_virtual_time: 0,
            active_lanes: LaneSet::default(),
        }
    }

    /// Charges `lane` for running for `duration`.
    pub(crate) fn charge(&mut self, lane: Lane, duration: Duration) {
        let duration = duration.min(self.slice * MAX_CHARGED_SLICES);
        self.virtual_times[lane as usize] += to_virtual_time(lane, duration);
    }

    /// Chooses among `runnable_lanes`; of equals, the one that is listed first in [`Lane`].
    pub(crate) fn select(&mut self, runnable_lanes: LaneSet) -> Option<Lane> {
        self.advance_mean();
        for lane in runnable_lanes.iter() {
            // A lane that had no work keeps its debt and loses its credit.
            if !self.active_lanes.contains(lane) {
                let virtual_time = &mut self.virtual_times[lane as usize];
                *virtual_time = self.mean_virtual_time.max(*virtual_time);
            }
        }
        self.active_lanes = runnable_lanes;
        let get_finish_time =
            |&lane: &Lane| self.virtual_times[lane as usize] + to_virtual_time(lane, self.slice);
        runnable_lanes.iter().min_by_key(get_finish_time)
    }

    fn advance_mean(&mut self) {
        let (mut weighted_lead, mut total_weight) = (0_i64, 0_i64);
        for lane in self.active_lanes.iter() {
            let lead = self.virtual_times[lane as usize].wrapping_sub(self.mean_virtual_time);
            weighted_lead += lead.cast_signed() * lane.weight().cast_signed();
            total_weight += lane.weight().cast_signed();
        }
        if weighted_lead > 0 {
            self.mean_virtual_time += (weighted_lead / total_weight).cast_unsigned();
        }
    }
}

fn to_virtual_time(lane: Lane, duration: Duration) -> u64 {
    duration.as_nanos() as u64 * (MAX_WEIGHT / lane.weight())
}

/// Decides whether the `Ready` lane is *congested*: its turns are slow, and enough are queued that
/// a newcomer would wait. Only then is work screened and sorted by route, so a core that is merely
/// saturated with light requests pays nothing for either.
#[derive(Default)]
pub(crate) struct CongestionDetector {
    /// The lane's time in nanoseconds and its turns in 256ths, both halved at each update.
    run_nanos: u64,
    turn_count: u64,
    pending_nanos: u64,
    pending_turn_count: u64,
}

impl CongestionDetector {
    /// Screening a request costs about a tenth of this.
    const SLOW_TURN_NANOS: u64 = 50_000;
    /// One turn that parses a batch of HTTP/2 requests says nothing about the turns that it queues.
    const MIN_SAMPLE_NANOS: u64 = 400_000;
    /// Polls may be a hundred fast turns apart, so congestion is also reviewed after this many.
    const REVIEW_TURN_COUNT: u64 = 8;
    const MAX_UNCONGESTED_WAIT: Duration = Duration::from_millis(1);

    #[inline]
    pub(crate) fn count_turn(&mut self) {
        self.pending_turn_count += 1;
    }

    pub(crate) fn add_run_time(&mut self, duration: Duration) {
        self.pending_nanos += duration.as_nanos() as u64;
    }

    pub(crate) fn is_review_due(&self) -> bool {
        self.pending_turn_count >= Self::REVIEW_TURN_COUNT
    }

    /// Takes in the turns since the last update, and judges a lane that holds `queue_len` items.
    pub(crate) fn update(&mut self, queue_len: usize) -> bool {
        if self.pending_turn_count != 0 {
            *self = CongestionDetector {
                run_nanos: self.run_nanos / 2 + self.pending_nanos,
                turn_count: self.turn_count / 2 + self.pending_turn_count * 256,
                ..CongestionDetector::default()
            };
        }
        self.run_nanos >= Self::MIN_SAMPLE_NANOS
            && self.run_nanos * 256 > Self::SLOW_TURN_NANOS * self.turn_count
            && self.estimate_wait(queue_len) >= Self::MAX_UNCONGESTED_WAIT
    }

    /// How long `queue_len` turns of the recent mean length take.
    pub(crate) fn estimate_wait(&self, queue_len: usize) -> Duration {
        let turn_nanos = (self.run_nanos * 256).checked_div(self.turn_count);
        Duration::from_nanos(turn_nanos.unwrap_or(0).saturating_mul(queue_len as u64))
    }
}
