//! A seeded simulation of one core, which holds the run queue to its stated bounds over random mixes
//! of work. Time is virtual, so the results are exact and do not depend on the machine.

use super::{RunQueue, Schedulable, Selection};
use crate::scheduler::policy::{Class, Entitlement, Lane, Traits};
use crate::util::monotonic_time::MonotonicTime;
use std::collections::VecDeque;
use std::time::Duration;

const SLICE: Duration = Duration::from_millis(1);
/// The longest turn: the monitor notices an overrun a little late.
const MAX_TURN: Duration = Duration::from_micros(1250);
const TICK: Duration = SLICE;
const SCREENING_TIME: Duration = Duration::from_micros(5);
const LIGHT_TIME: Duration = Duration::from_micros(20);
/// How long the monitor takes to stop an interruptible turn.
const INTERRUPT_DELAY: Duration = Duration::from_micros(60);
const SIMULATED_TIME: Duration = Duration::from_millis(1500);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(7);
const QUEUE_TIMEOUT: Duration = Duration::from_millis(500);

/// A kind of work, which is also its route.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    // Sparse work whose waits are measured.
    Accept,
    Probe,
    Light,
    /// Takes three slices.
    Medium,
    // The load.
    Hog,
    LowHog,
    HighHog,
    /// Holds the core for one turn, until it is handed off.
    Stall,
    ScopedTask,
    Handshake,
    /// A light request that is repeated at once.
    Flood,
}

const MEASURED_KINDS: [Kind; 4] = [Kind::Accept, Kind::Probe, Kind::Light, Kind::Medium];

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unscreened,
    Screening,
    Admitted,
    Started,
}

struct SimulatedWork {
    kind: Kind,
    stage: Stage,
    arrival_time: MonotonicTime,
    used_time: Duration,
}

impl Kind {
    fn get_class(self) -> Class {
        match self {
            Kind::Accept => Class::Control,
            Kind::Probe | Kind::HighHog => Class::High,
            Kind::LowHog => Class::Low,
            Kind::Handshake => Class::CpuBound,
            _ => Class::Normal,
        }
    }

    fn get_cpu_time(self) -> Duration {
        match self {
            Kind::Accept | Kind::Probe | Kind::Light | Kind::Flood => LIGHT_TIME,
            Kind::Medium => SLICE * 3,
            Kind::Hog | Kind::LowHog | Kind::HighHog => Duration::MAX,
            Kind::Stall => MAX_TURN,
            Kind::ScopedTask | Kind::Handshake => Duration::from_micros(400),
        }
    }

    fn is_request(self) -> bool {
        !matches!(self, Kind::Accept | Kind::ScopedTask | Kind::Handshake)
    }

    fn arrive_at(self, arrival_time: MonotonicTime) -> SimulatedWork {
        SimulatedWork {
            kind: self,
            stage: if self.is_request() {
                Stage::Unscreened
            } else {
                Stage::Admitted
            },
            arrival_time,
            used_time: Duration::ZERO,
        }
    }
}

impl Schedulable for SimulatedWork {
    fn is_ordinary(&self) -> bool {
        let traits = self.get_traits();
        matches!(traits.class, Class::Normal | Class::Control) && traits.family_flow == 0
    }

    fn get_traits(&self) -> Traits {
        let (route, is_request) = (self.kind as u64 + 1, self.kind.is_request());
        let (class, label_flow) = match self.stage {
            Stage::Unscreened => (Class::Normal, 0),
            Stage::Screening => (Class::Service, 0),
            Stage::Admitted => (self.kind.get_class(), route << 8),
            Stage::Started => (self.kind.get_class(), route),
        };
        Traits {
            class,
            family_flow: u64::from(self.kind == Kind::ScopedTask) << 63,
            label_flow: label_flow * u64::from(is_request),
            entitlement: (self.stage != Stage::Started)
                .then(|| Entitlement::new(class, is_request)),
            is_expected_to_overrun: false,
            can_be_screened: self.stage == Stage::Unscreened,
            deadline: match self.stage == Stage::Admitted && is_request {
                true => self.arrival_time + QUEUE_TIMEOUT,
                false => MonotonicTime::NEVER,
            },
        }
    }

    fn begin_screening(&mut self) {
        self.stage = Stage::Screening;
    }

    fn take_boosted_turn(&self) -> bool {
        false
    }
}

#[derive(Default)]
struct LaneRecord {
    /// The time since its last turn, in which it had work.
    current_wait: Duration,
    max_wait: Duration,
    /// How far it is behind its share, since it last was empty or ahead.
    current_deficit: Duration,
    max_deficit: Duration,
}

struct Simulation {
    queue: RunQueue<SimulatedWork>,
    now: MonotonicTime,
    last_poll_time: MonotonicTime,
    has_just_polled: bool,
    /// In order of arrival time.
    arrivals: VecDeque<SimulatedWork>,
    /// How many more requests may start and stay unfinished.
    free_slot_count: isize,
    lanes: [LaneRecord; Lane::ALL.len()],
    /// From arrival to completion or refusal.
    latencies: Vec<(Kind, Duration)>,
    max_refusal_delay: Duration,
}

impl Simulation {
    /// A few bursts of random kinds and sizes, with a steady trickle of the measured kinds.
    fn from_seed(seed: u64, free_slot_count: isize) -> Simulation {
        let mut state = seed;
        let mut draw = |limit: u64| {
            state = state
                .wrapping_mul(6364136223846793005)
                .wrapping_add(1442695040888963407);
            (state >> 33) % limit
        };
        let (start, mut arrivals) = (MonotonicTime(0), Vec::new());
        for (kind, max_count) in [
            (Kind::Hog, 3000),
            (Kind::LowHog, 100),
            (Kind::HighHog, 3),
            (Kind::Stall, 1000),
            (Kind::ScopedTask, 6000),
            (Kind::Handshake, 1500),
            (Kind::Flood, 64),
        ] {
            let count = draw(2) * (1 + draw(max_count));
            let first_time = start + Duration::from_millis(draw(500));
            let gap = Duration::from_micros([0, 30, 300][draw(3) as usize]);
            arrivals
                .extend((0..count as u32).map(|index| kind.arrive_at(first_time + gap * index)));
        }
        for index in 0..SIMULATED_TIME.div_duration_f32(SAMPLE_INTERVAL) as u32 {
            let jitter = Duration::from_micros(draw(SAMPLE_INTERVAL.as_micros() as u64));
            let time = start + SAMPLE_INTERVAL * index + jitter;
            let kinds = &MEASURED_KINDS[..if index % 16 == 0 { 4 } else { 3 }];
            arrivals.extend(kinds.iter().map(|kind| kind.arrive_at(time)));
        }
        arrivals.sort_by_key(|work| work.arrival_time);
        Simulation {
            queue: RunQueue::new(SLICE, start),
            now: start,
            last_poll_time: start,
            has_just_polled: false,
            arrivals: arrivals.into(),
            free_slot_count,
            lanes: Default::default(),
            latencies: Vec::new(),
            max_refusal_delay: Duration::ZERO,
        }
    }

    fn poll(&mut self, has_slept: bool) {
        let now = self.now;
        for _ in 0..256 {
            match self.arrivals.pop_front_if(|work| work.arrival_time <= now) {
                Some(work) => self.queue.push(work),
                None => break,
            }
        }
        self.queue.finish_poll(now, has_slept);
        (self.last_poll_time, self.has_just_polled) = (now, true);
    }

    fn get_next_arrival_time(&self) -> MonotonicTime {
        (self.arrivals.front()).map_or(MonotonicTime::NEVER, |work| work.arrival_time)
    }

    /// The worker's loop. It continues past the last arrival, so that stragglers are counted.
    fn run(mut self) -> Simulation {
        let end_time = MonotonicTime(0) + SIMULATED_TIME + QUEUE_TIMEOUT * 2;
        while self.now < end_time {
            if self.now - self.last_poll_time >= TICK {
                self.poll(false);
            }
            let has_free_slot = self.free_slot_count > 0;
            let can_start = |entitlement| entitlement != Entitlement::Request || has_free_slot;
            if let Some(work) = self.queue.pop_in_order() {
                match work
                    .get_traits()
                    .entitlement
                    .filter(|&needed| !can_start(needed))
                {
                    Some(entitlement) => self.queue.block(work, entitlement),
                    None => self.run_turn(work, Lane::Ready, false),
                }
                continue;
            }
            match self.queue.pop(self.now, self.has_just_polled, can_start) {
                Selection::Run {
                    work,
                    lane,
                    is_interruptible,
                } => self.run_turn(work, lane, is_interruptible),
                Selection::PollFirst => self.poll(false),
                Selection::Empty { wakeup_time } => {
                    self.now = wakeup_time
                        .min(self.get_next_arrival_time())
                        .clamp(self.now, end_time);
                    self.poll(true);
                }
            }
        }
        self
    }

    fn run_turn(&mut self, mut work: SimulatedWork, lane: Lane, is_interruptible: bool) {
        let is_screening = work.stage == Stage::Screening;
        let remaining_time = work.kind.get_cpu_time() - work.used_time;
        let duration = match (is_screening, is_interruptible) {
            (true, _) => SCREENING_TIME,
            (false, true) => {
                (self.get_next_arrival_time() - self.now + INTERRUPT_DELAY).min(MAX_TURN)
            }
            (false, false) => MAX_TURN,
        };
        let duration = duration.min(remaining_time);
        self.record_turn(lane, duration);
        (self.now, self.has_just_polled) = (self.now + duration, false);
        let age = self.now - work.arrival_time;
        if is_screening && age < QUEUE_TIMEOUT {
            work.stage = Stage::Admitted;
            return self.queue.push(work);
        }
        if is_screening {
            self.max_refusal_delay = self.max_refusal_delay.max(age - QUEUE_TIMEOUT);
            return self.latencies.push((work.kind, age));
        }
        self.free_slot_count -= isize::from(work.stage != Stage::Started);
        (work.stage, work.used_time) = (Stage::Started, work.used_time + duration);
        if duration < remaining_time {
            let slice_count = work.used_time.div_duration_f32(SLICE) as u32;
            self.queue
                .push_preempted(work, slice_count, duration < SLICE);
            return self.poll(false);
        }
        self.free_slot_count += 1;
        self.latencies.push((work.kind, age));
        if work.kind == Kind::Flood && self.now - MonotonicTime(0) < SIMULATED_TIME {
            let index = self
                .arrivals
                .partition_point(|other| other.arrival_time <= self.now);
            self.arrivals.insert(index, Kind::Flood.arrive_at(self.now));
        }
    }

    fn record_turn(&mut self, running_lane: Lane, duration: Duration) {
        for (lane, record) in Lane::ALL.into_iter().zip(&mut self.lanes) {
            let is_waiting = lane != running_lane && self.queue.get_lane_len(lane) != 0;
            record.current_wait = if is_waiting {
                record.current_wait + duration
            } else {
                Duration::ZERO
            };
            record.max_wait = record.max_wait.max(record.current_wait);
            let deficit = record.current_deficit + duration.div_f64(get_inverse_share(lane));
            record.current_deficit = match lane == running_lane {
                true => deficit.saturating_sub(duration),
                false => deficit * u32::from(is_waiting),
            };
            record.max_deficit = record.max_deficit.max(record.current_deficit);
        }
    }

    /// The sorted latencies of `kind`, all of whose arrivals must have been answered.
    fn get_latencies(&self, kind: Kind) -> Vec<Duration> {
        let of_kind = self.latencies.iter().filter(|latency| latency.0 == kind);
        let mut latencies: Vec<_> = of_kind.map(|latency| latency.1).collect();
        let sample_count = SIMULATED_TIME.div_duration_f32(SAMPLE_INTERVAL) as usize;
        let expected_count = sample_count.div_ceil(if kind == Kind::Medium { 16 } else { 1 });
        assert_eq!(latencies.len(), expected_count, "unanswered {kind:?}");
        latencies.sort();
        latencies
    }

    #[track_caller]
    fn assert_latency(&self, seed: u64, kind: Kind, [p95_millis, max_millis]: [u64; 2]) {
        let latencies = self.get_latencies(kind);
        let (p95, max) = (
            latencies[latencies.len() * 95 / 100],
            latencies[latencies.len() - 1],
        );
        let (p95_bound, max_bound) = (
            Duration::from_millis(p95_millis),
            Duration::from_millis(max_millis),
        );
        assert!(
            p95 <= p95_bound && max <= max_bound,
            "seed {seed}: {kind:?} took {p95:?} at p95, {max:?} at most"
        );
    }
}

/// `W / w`, with every lane in use.
fn get_inverse_share(lane: Lane) -> f64 {
    Lane::ALL.map(Lane::weight).iter().sum::<u64>() as f64 / lane.weight() as f64
}

#[test]
fn every_lane_and_class_meets_its_bounds() {
    for seed in 0..40 {
        let simulation = Simulation::from_seed(seed, isize::MAX / 2).run();
        for (lane, record) in Lane::ALL.into_iter().zip(&simulation.lanes) {
            let (wait, deficit) = (record.max_wait, record.max_deficit);
            let max_wait = MAX_TURN.mul_f64(2.0 * get_inverse_share(lane) + 6.0);
            assert!(wait <= max_wait, "seed {seed}: {lane:?} waited {wait:?}");
            assert!(
                deficit <= 3 * MAX_TURN,
                "seed {seed}: {lane:?} fell {deficit:?} behind"
            );
        }
        // The maximum is that of an arrival behind thousands of simultaneous ones, which are
        // screened first.
        simulation.assert_latency(seed, Kind::Accept, [8, 40]);
        simulation.assert_latency(seed, Kind::Probe, [8, 40]);
        simulation.assert_latency(seed, Kind::Light, [15, 50]);
        simulation.assert_latency(seed, Kind::Medium, [120, 120]);
    }
}

#[test]
fn at_the_cap_probes_are_answered_and_other_requests_are_refused_on_time() {
    let mut max_refusal_delay = Duration::ZERO;
    for seed in 0..12 {
        let simulation = Simulation::from_seed(seed, 50).run();
        simulation.assert_latency(seed, Kind::Accept, [8, 40]);
        simulation.assert_latency(seed, Kind::Probe, [8, 40]);
        simulation.assert_latency(seed, Kind::Light, [540, 540]);
        max_refusal_delay = max_refusal_delay.max(simulation.max_refusal_delay);
    }
    let expected = Duration::from_nanos(1)..Duration::from_millis(60);
    assert!(
        expected.contains(&max_refusal_delay),
        "{max_refusal_delay:?}"
    );
}

/// An HTTP/2 connection takes one slow turn to parse a hundred requests, each of which wakes it again
/// as it finishes. Returns how often it runs, and so writes, before the last has finished.
fn count_runs_during_a_batch(parse_time: Duration) -> usize {
    let (mut now, mut run_count, mut is_connection_queued) = (MonotonicTime(0), 0, false);
    let mut queue = RunQueue::new(SLICE, now);
    queue.push(Kind::Accept.arrive_at(now));
    queue.pop_in_order().unwrap();
    let stage = Stage::Admitted;
    (0..100).for_each(|_| {
        queue.push(SimulatedWork {
            stage,
            ..Kind::Light.arrive_at(now)
        })
    });
    now = now + parse_time;
    queue.finish_poll(now, false);
    while let Selection::Run { work, .. } = queue.pop(now, true, |_| true) {
        now = now + Duration::from_micros(3);
        if work.kind == Kind::Accept {
            (run_count, is_connection_queued) = (run_count + 1, false);
        } else if !std::mem::replace(&mut is_connection_queued, true) {
            queue.push(Kind::Accept.arrive_at(now));
        }
    }
    run_count
}

#[test]
fn one_slow_turn_does_not_make_a_connection_write_each_reply_separately() {
    assert_eq!(count_runs_during_a_batch(Duration::from_micros(300)), 1);
    assert!(count_runs_during_a_batch(MAX_TURN) < 30);
}
