//! The policy against a seeded model of one worker and its clients.
//!
//! The worker runs new and woken requests first, for up to a slice each, and otherwise shares its
//! time between the preempted ones. Time advances in steps of `STEP`.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::TICK_INTERVAL;
use super::policy::{Decision, Load, MAX_QUEUE_LEN, MAX_STARTING_PER_WORKER, Policy};

const STEP: Duration = Duration::from_micros(250);
const SLICE: Duration = Duration::from_millis(1);
const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);
const NEVER: Duration = Duration::from_secs(1_000_000);

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A request parks, computes, and parks again.
#[derive(Clone, Copy, Default)]
struct Profile {
    group: u16,
    wait_before: Duration,
    cpu_time: Duration,
    wait_after: Duration,
    client_timeout: Duration,
    /// Whether the client sends another request as soon as this one ends.
    is_closed_loop: bool,
}

impl Profile {
    fn compute(cpu_time: Duration) -> Self {
        Self {
            group: 1,
            cpu_time,
            client_timeout: NEVER,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Stage {
    Waiting,
    Starting { is_provisional: bool },
    Running,
    Answered,
    Refused,
}

struct Request {
    profile: Profile,
    remaining: Profile,
    stage: Stage,
    has_waited: bool,
    arrived_at: Duration,
    ended_at: Duration,
}

struct Simulation {
    now: Duration,
    policy: Policy<usize>,
    requests: Vec<Request>,
    ready: VecDeque<usize>,
    preempted: VecDeque<usize>,
    /// Wake-up times and client timeouts, by request index.
    sleepers: BTreeSet<(Duration, usize)>,
    timeouts: BTreeSet<(Duration, usize)>,
    computing_counts: [usize; 3],
    next_tick_at: Duration,
    random_state: u64,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            policy: Policy::new(1, QUEUE_TIMEOUT),
            requests: Vec::new(),
            ready: VecDeque::new(),
            preempted: VecDeque::new(),
            sleepers: Default::default(),
            timeouts: Default::default(),
            computing_counts: [0; 3],
            next_tick_at: Duration::ZERO,
            random_state: seed,
        }
    }

    /// Uniform in (0, 1].
    fn next_random(&mut self) -> f64 {
        self.random_state = (self.random_state.wrapping_mul(6364136223846793005)).wrapping_add(1);
        ((self.random_state >> 33) + 1) as f64 / (1_u64 << 31) as f64
    }

    fn call_policy<R>(&mut self, call: impl FnOnce(&mut Policy<usize>, &Load<'_>) -> R) -> R {
        let counts = self.computing_counts;
        let load = Load {
            now: self.now,
            count_computing: &|group| counts[usize::from(group)],
        };
        let result = call(&mut self.policy, &load);
        for (index, decision) in std::mem::take(&mut self.policy.decisions) {
            assert_eq!(self.requests[index].stage, Stage::Waiting);
            match decision {
                Decision::Start { is_provisional } => {
                    self.requests[index].stage = Stage::Starting { is_provisional };
                    self.ready.push_back(index);
                }
                Decision::Refuse(_) => self.end_request(index, Stage::Refused),
            }
        }
        result
    }

    /// A request that would not be next in the run queue is screened.
    fn send(&mut self, profile: Profile) -> usize {
        let index = self.requests.len();
        self.requests.push(Request {
            profile,
            remaining: profile,
            stage: Stage::Waiting,
            has_waited: false,
            arrived_at: self.now,
            ended_at: NEVER,
        });
        self.timeouts
            .insert((self.now + profile.client_timeout, index));
        if self.ready.is_empty()
            && self.call_policy(|policy, load| policy.can_run(profile.group, load))
        {
            self.requests[index].stage = Stage::Running;
            self.ready.push_back(index);
        } else {
            self.enqueue(index);
        }
        index
    }

    fn enqueue(&mut self, index: usize) {
        let request = &mut self.requests[index];
        (request.stage, request.has_waited) = (Stage::Waiting, true);
        let (group, position) = (request.profile.group, (index as u64, request.arrived_at));
        self.call_policy(|policy, load| policy.enqueue(group, position, index, load));
    }

    fn end_request(&mut self, index: usize, stage: Stage) {
        let request = &mut self.requests[index];
        (request.stage, request.ended_at) = (stage, self.now);
        let profile = request.profile;
        if stage == Stage::Answered && request.has_waited {
            self.call_policy(|policy, load| policy.finish(profile.group, load));
        }
        if profile.is_closed_loop {
            self.send(profile);
        }
    }

    /// Runs one turn, and fires the timers that it passed.
    fn run_turn(&mut self) {
        let was_preempted = self.ready.is_empty();
        match self
            .ready
            .pop_front()
            .or_else(|| self.preempted.pop_front())
        {
            Some(index) => self.run_request(index, was_preempted),
            None => self.now += STEP,
        }
        while self.sleepers.first().is_some_and(|&(at, _)| at <= self.now) {
            self.ready
                .extend(self.sleepers.pop_first().map(|(_, index)| index));
        }
        while let Some(&(at, index)) = self.timeouts.first()
            && at <= self.now
        {
            self.timeouts.pop_first();
            let group = self.requests[index].profile.group;
            self.policy.mark_closed(group, index as u64, self.now);
        }
        if self.now >= self.next_tick_at {
            self.next_tick_at = self.now + TICK_INTERVAL;
            self.call_policy(|policy, load| policy.tick(load));
        }
    }

    fn run_request(&mut self, index: usize, was_preempted: bool) {
        let group = self.requests[index].profile.group;
        if let Stage::Starting { is_provisional } = self.requests[index].stage {
            if !self.call_policy(|policy, load| policy.confirm_start(group, is_provisional, load)) {
                return self.enqueue(index);
            }
            self.requests[index].stage = Stage::Running;
        }
        let remaining = &mut self.requests[index].remaining;
        let count = &mut self.computing_counts[usize::from(group)];
        *count -= usize::from(was_preempted);
        let mut wait = std::mem::take(&mut remaining.wait_before);
        if wait.is_zero() {
            let run_time = remaining.cpu_time.min(SLICE);
            remaining.cpu_time -= run_time;
            self.now += run_time;
            if !remaining.cpu_time.is_zero() {
                *count += 1;
                return self.preempted.push_back(index);
            }
            wait = std::mem::take(&mut remaining.wait_after);
        }
        match wait.is_zero() {
            true => self.end_request(index, Stage::Answered),
            false => drop(self.sleepers.insert((self.now + wait, index))),
        }
    }

    fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.run_turn();
        }
    }

    /// Sends Poisson arrivals at `load_factor` times the capacity, and varies each one's CPU time.
    fn run_open_loop(&mut self, profile: Profile, load_factor: f64, duration: Duration) {
        let (end, mut next_arrival) = (self.now + duration, self.now);
        while self.now < end {
            while next_arrival <= self.now {
                let cpu_time = profile.cpu_time.mul_f64(0.5 + self.next_random());
                self.send(Profile {
                    cpu_time,
                    ..profile
                });
                next_arrival += profile
                    .cpu_time
                    .mul_f64(-self.next_random().ln() / load_factor);
            }
            self.run_turn();
        }
    }

    /// The share of the time since `start` that went to replies which arrived in time.
    fn measure_goodput(&self, start: Duration) -> f64 {
        let in_time = self.requests.iter().filter(|request| {
            request.stage == Stage::Answered
                && request.ended_at >= start
                && request.ended_at - request.arrived_at <= request.profile.client_timeout
        });
        let useful_time: Duration = in_time.map(|request| request.profile.cpu_time).sum();
        useful_time.div_duration_f64(self.now - start)
    }

    fn count_in_stage(&self, stage: Stage) -> usize {
        let requests = self.requests.iter();
        requests.filter(|request| request.stage == stage).count()
    }

    fn get_latency(&self, index: usize) -> Duration {
        assert_eq!(self.requests[index].stage, Stage::Answered);
        self.requests[index].ended_at - self.requests[index].arrived_at
    }
}

#[test]
fn overload_keeps_ninety_percent_goodput_and_ends_within_two_seconds() {
    for seed in 0..48 {
        let mut simulation = Simulation::new(seed);
        let cpu_micros = [1_000, 3_000, 20_000, 50_000][seed as usize % 4];
        let load_factor = [1.2, 2.0, 10.0][seed as usize % 3];
        let profile = Profile {
            wait_before: millis([0, 5][seed as usize / 12 % 2]),
            wait_after: millis([0, 30][seed as usize / 24]),
            client_timeout: millis(1000),
            ..Profile::compute(Duration::from_micros(cpu_micros))
        };
        let duration = (profile.cpu_time * 600).max(millis(4000));
        simulation.run_open_loop(profile, load_factor, duration);
        // The requests that are running at the first abandonment are late too, which a short run
        // would overweight.
        let warm_up = millis(if cpu_micros < 20_000 { 2500 } else { 0 });
        let goodput = simulation.measure_goodput(warm_up);
        assert!(goodput >= 0.9, "seed {seed}: goodput is {goodput}");
        simulation.run_for(millis(2000));
        let ended = [Stage::Answered, Stage::Refused].map(|stage| simulation.count_in_stage(stage));
        assert_eq!(
            ended[0] + ended[1],
            simulation.requests.len(),
            "seed {seed}"
        );
        simulation.run_for(millis(6100));
        assert!(simulation.policy.is_idle(), "seed {seed}");
    }
}

#[test]
fn the_onset_of_overload_wastes_no_work() {
    for seed in 0..8 {
        let mut simulation = Simulation::new(seed);
        let profile = Profile {
            client_timeout: millis(1000),
            ..Profile::compute(millis(20))
        };
        simulation.run_open_loop(profile, 10.0, millis(3000));
        let answered = simulation
            .requests
            .iter()
            .filter(|request| request.stage == Stage::Answered);
        let max_latency = answered
            .map(|request| request.ended_at - request.arrived_at)
            .max();
        assert!(
            max_latency.unwrap() < profile.client_timeout,
            "seed {seed}: {max_latency:?}"
        );
    }
}

#[test]
fn a_long_wait_before_computing_causes_no_collapse() {
    for seed in 0..4 {
        let mut simulation = Simulation::new(seed);
        let profile = Profile {
            wait_before: millis(50 * (seed + 1)),
            client_timeout: millis(1000),
            ..Profile::compute(millis(20))
        };
        simulation.run_open_loop(profile, 10.0, millis(20_000));
        let goodput = simulation.measure_goodput(millis(5000));
        assert!(goodput >= 0.6, "seed {seed}: goodput is {goodput}");
    }
}

#[test]
fn load_below_capacity_is_answered_promptly() {
    for seed in 0..12 {
        let mut simulation = Simulation::new(seed);
        let profile = Profile {
            wait_after: millis([0, 100, 10_000][seed as usize % 3]),
            ..Profile::compute(millis([2, 20][seed as usize % 2]))
        };
        simulation.run_open_loop(profile, 0.7, millis(10_000));
        simulation.run_for(millis(11_000));
        for index in 0..simulation.requests.len() {
            let latency = simulation.get_latency(index) - profile.wait_after;
            assert!(latency < profile.cpu_time * 40, "seed {seed}: {latency:?}");
        }
    }
}

#[test]
fn closed_loop_clients_are_served_in_turn_and_never_refused() {
    let mut simulation = Simulation::new(0);
    for _ in 0..500 {
        simulation.send(Profile {
            is_closed_loop: true,
            ..Profile::compute(millis(20))
        });
    }
    simulation.run_for(millis(60_000));
    assert_eq!(simulation.count_in_stage(Stage::Refused), 0);
    assert!(simulation.measure_goodput(Duration::ZERO) > 0.99);
    for request in &simulation.requests {
        let waited = request.ended_at.min(simulation.now) - request.arrived_at;
        assert!(waited < millis(10_500), "{waited:?}");
    }
}

#[test]
fn a_client_that_keeps_waiting_is_answered_during_overload() {
    let mut simulation = Simulation::new(0);
    let flood = Profile {
        client_timeout: millis(1000),
        ..Profile::compute(millis(20))
    };
    simulation.run_open_loop(flood, 10.0, millis(3000));
    let same_group = simulation.send(Profile::compute(millis(20)));
    let other_group = simulation.send(Profile {
        group: 2,
        ..Profile::compute(STEP)
    });
    simulation.run_open_loop(flood, 10.0, millis(3000));
    assert!(simulation.get_latency(same_group) < millis(2500));
    assert!(simulation.get_latency(other_group) < millis(10));
}

#[test]
fn requests_that_never_end_do_not_block_their_group() {
    let mut simulation = Simulation::new(0);
    for _ in 0..1000 {
        simulation.send(Profile::compute(NEVER));
    }
    simulation.run_for(millis(5000));
    assert_eq!(simulation.count_in_stage(Stage::Running), 1000);
    let light = simulation.send(Profile::compute(STEP));
    simulation.run_for(millis(10));
    assert_eq!(simulation.requests[light].stage, Stage::Answered);
}

#[test]
fn a_half_closed_request_is_answered_once_there_is_capacity() {
    let mut simulation = Simulation::new(0);
    for client_timeout in [NEVER, Duration::ZERO] {
        for _ in 0..100 {
            simulation.send(Profile {
                client_timeout,
                ..Profile::compute(millis(20))
            });
        }
    }
    simulation.run_for(millis(4500));
    assert_eq!(simulation.count_in_stage(Stage::Answered), 200);
}

#[test]
fn a_request_that_cannot_start_is_refused_at_the_queue_timeout() {
    let mut simulation = Simulation::new(0);
    simulation.run_open_loop(Profile::compute(millis(20)), 3.0, millis(60_000));
    assert!(simulation.count_in_stage(Stage::Refused) > 0);
    for request in &simulation.requests {
        let waited = request.ended_at.min(simulation.now) - request.arrived_at;
        match request.stage {
            Stage::Refused => assert!(waited.abs_diff(QUEUE_TIMEOUT) < millis(10)),
            Stage::Waiting => assert!(waited < QUEUE_TIMEOUT + millis(10)),
            _ => {}
        }
    }
}

#[test]
fn a_full_queue_refuses_only_its_own_group() {
    let (mut simulation, profile) = (Simulation::new(0), Profile::compute(STEP));
    // The first request runs without queueing.
    for _ in 0..1 + MAX_STARTING_PER_WORKER + MAX_QUEUE_LEN + 3 {
        simulation.send(profile);
    }
    simulation.send(Profile {
        group: 2,
        ..profile
    });
    assert_eq!(simulation.count_in_stage(Stage::Refused), 3);
}
