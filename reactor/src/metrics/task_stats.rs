//! The account of an observed task, updated at each state transition.
//!
//! `updated_at` is the time up to which the account is complete. Each transition reads the clock
//! once and adds the time since then: to `cpu` when the task stops, and to `parked` and `queued`,
//! split at `woken_at`, when it resumes. The same amounts go to the counters of its label. A reader
//! adds the time since `updated_at` according to the task's current state.
//!
//! Only the task's current owner writes, inside a critical section, so no update needs a
//! read-modify-write instruction. All times are nanoseconds on the registry's clock.

use super::account::CauseTable;
use super::counters::LabelCounters;
use super::events::is_legal_transition;
use super::registry::{RegistryState, Shard, get_shard};
use super::{
    Account, MetricsLabel, ProfileSample, RawBacktrace, RuntimeEvent, TraceSpan, WaitCause,
};
use crate::sync::mutex::Mutex;
use crate::task::{Task, context};
use crate::util::monotonic_time::MonotonicTime;
use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use tambour_coroutine::{Change, State};

/// A number with one writer at a time and any number of readers.
#[derive(Default)]
struct SingleWriterU64(AtomicU64);

impl SingleWriterU64 {
    #[inline]
    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    #[inline]
    fn add(&self, amount: u64) {
        self.set(self.get() + amount);
    }
}

#[derive(Default)]
pub(crate) struct TaskStats {
    updated_at: SingleWriterU64,
    woken_at: SingleWriterU64,
    /// When the operation or job began.
    opened_at: Cell<u64>,
    /// The start of the running time that is not in a trace span yet.
    running_since: Cell<u64>,
    cpu: SingleWriterU64,
    cpu_since_wait: SingleWriterU64,
    parked: SingleWriterU64,
    queued: SingleWriterU64,
    resume_count: SingleWriterU64,
    preemption_count: SingleWriterU64,
    /// Whether an operation of this job has begun.
    has_operation: Cell<bool>,
    /// The part of `cpu` that is not in its label's counters yet.
    unflushed_cpu: Cell<u64>,
    /// The counters are in the shard where the operation began, which the runtime keeps alive.
    label: Cell<Option<(&'static MetricsLabel, NonNull<LabelCounters>)>>,
    wait_cause: Cell<WaitCause>,
    /// The time that a sample of the wait that has just ended represents; zero for no sample.
    pending_sample_nanos: Cell<u64>,
    causes: Mutex<CauseTable>,
}

/// The result of [`TaskStats::read_stats`].
pub(super) struct StatsSnapshot {
    pub(super) account: Account,
    pub(super) time_in_state: Duration,
    pub(super) cpu_since_wait: Duration,
}

#[inline]
fn get_task_shard<'a>(task: &Task) -> (&'a RegistryState, &'a Shard) {
    get_shard(task.core()).expect("a task has stats only in an observed runtime")
}

impl TaskStats {
    #[inline]
    pub(crate) fn record_transition(&self, task: &Task, from: State, to: State) {
        let (registry, shard) = get_task_shard(task);
        if !is_legal_transition(from, to) {
            let (id, label) = (task.fiber.id(), task.fiber.label());
            registry.events.push(RuntimeEvent::Illegal(Change {
                id,
                label,
                from,
                to,
            }));
        }
        let now = registry.read_clock();
        match (from, to) {
            // A new job.
            (State::Ready, _) => {
                self.label.set(None);
                self.has_operation.set(false);
                self.updated_at.set(now);
                self.reset_account();
            }
            (_, State::Running) => self.record_resume(task, from, now),
            _ => return self.record_stop(task, to, now),
        }
        self.running_since.set(now);
        shard.current_task_id.store(task.fiber.id(), Relaxed);
        shard.set_current_label(self.get_label());
    }

    /// Its job, which has just begun, became runnable at `ready_time`.
    #[inline]
    pub(crate) fn record_start_delay(&self, task: &Task, ready_time: MonotonicTime) {
        let (registry, shard) = get_task_shard(task);
        let delay = self
            .opened_at
            .get()
            .saturating_sub(registry.to_nanos(ready_time));
        self.queued.add(delay);
        shard.queue_delay.record(delay);
    }

    /// Called by the waker, before it queues the parked task.
    pub(crate) fn record_wake(&self, task: &Task) {
        self.woken_at.set(get_task_shard(task).0.read_clock());
    }

    #[inline]
    fn reset_account(&self) {
        self.opened_at.set(self.updated_at.get());
        if self.parked.get() != 0 {
            self.causes.lock().clear();
        }
        self.cpu.set(0);
        self.cpu_since_wait.set(0);
        self.parked.set(0);
        self.queued.set(0);
        self.resume_count.set(0);
        self.preemption_count.set(0);
    }

    #[inline]
    fn get_label(&self) -> Option<&'static MetricsLabel> {
        self.label.get().map(|(label, _)| label)
    }

    #[inline]
    fn get_counters<'a>(&self, task: &Task) -> &'a LabelCounters {
        match self.label.get() {
            // SAFETY: the runtime, which outlives the job, keeps the shard alive.
            Some((_, counters)) => unsafe { counters.as_ref() },
            None => &get_task_shard(task).1.unlabelled,
        }
    }

    /// Completes the account of the running task up to `now`.
    #[inline]
    pub(super) fn add_running_time(&self, now: u64) {
        let elapsed = now.saturating_sub(self.updated_at.get());
        self.updated_at.set(now);
        self.cpu.add(elapsed);
        self.cpu_since_wait.add(elapsed);
        self.unflushed_cpu.update(|nanos| nanos + elapsed);
    }

    /// Passes the running time up to `updated_at` to the label's counters and to the trace.
    #[inline]
    fn flush_running_time(&self, task: &Task) {
        let end = self.updated_at.get();
        self.get_counters(task).cpu.add(self.unflushed_cpu.take());
        self.log_span(task, State::Running, self.running_since.replace(end), end);
    }

    #[inline]
    fn record_stop(&self, task: &Task, to: State, now: u64) {
        self.add_running_time(now);
        self.flush_running_time(task);
        match to {
            State::Syscall { call } => self.record_park(task, call),
            State::Suspended { preempted: true } => {
                self.preemption_count.add(1);
                self.get_counters(task).preemptions.add(1);
            }
            _ => {}
        }
    }

    /// The peer is resolved now, since the descriptor may be closed by the time the wait ends.
    #[inline(never)]
    fn record_park(&self, task: &Task, call: &'static str) {
        let peer_cache = &get_task_shard(task).0.peer_cache;
        let target = task.record.get_wait_target();
        let on = target.resolve(call, |fd_state| peer_cache.get_peer(fd_state));
        self.wait_cause.set(WaitCause { call, on });
        self.cpu_since_wait.set(0);
    }

    #[inline(never)]
    fn record_resume(&self, task: &Task, from: State, now: u64) {
        let ((registry, shard), counters) = (get_task_shard(task), self.get_counters(task));
        let stopped_at = self.updated_at.get().min(now);
        let (mut ready_at, mut queued_state) = (stopped_at, from);
        let was_parked = matches!(from, State::Syscall { .. });
        // A snapshot wakes a parked task for its stack, which is not the task's own doing.
        let is_counted = !(was_parked && task.fiber.has_resume_callback());
        if was_parked {
            (ready_at, queued_state) = (self.woken_at.get().clamp(stopped_at, now), State::Ready);
            let parked_nanos = ready_at - stopped_at;
            self.parked.add(parked_nanos);
            counters.parked.add(parked_nanos);
            if parked_nanos != 0 {
                let time = Duration::from_nanos(parked_nanos);
                self.causes.lock().add_time(self.wait_cause.get(), time);
            }
            if is_counted {
                shard.queue_delay.record(now - ready_at);
            }
            self.log_span(task, from, stopped_at, ready_at);
            let profile_start = registry.profile_start_nanos.load(Relaxed);
            if profile_start != 0 {
                let interval = registry.wait_interval_nanos.load(Relaxed);
                let interval_count =
                    (ready_at / interval).saturating_sub(stopped_at.max(profile_start) / interval);
                if interval_count != 0 {
                    self.pending_sample_nanos.set(interval_count * interval);
                    task.fiber
                        .set_resume_callback(super::stack_request::handle_resume);
                }
            }
        }
        self.updated_at.set(now);
        self.queued.add(now - ready_at);
        counters.queued.add(now - ready_at);
        self.resume_count.add(is_counted.into());
        self.log_span(task, queued_state, ready_at, now);
    }

    #[inline]
    fn log_span(&self, task: &Task, state: State, start_nanos: u64, end_nanos: u64) {
        let (registry, shard) = get_task_shard(task);
        if registry.is_tracing.load(Relaxed)
            && let Some(spans) = shard.spans.get()
        {
            spans.push(TraceSpan {
                start_nanos,
                duration_nanos: end_nanos.saturating_sub(start_nanos),
                task_id: task.fiber.id(),
                worker_index: task.core().index as u32,
                state,
                label: self.get_label(),
            });
        }
    }

    /// Begins an operation and returns its start. That is `updated_at`, which saves a clock read
    /// and includes the time that it took to read and parse a request.
    #[inline]
    pub(super) fn begin_operation(
        &self,
        task: &Task,
        label: &'static MetricsLabel,
        counters: &LabelCounters,
    ) -> u64 {
        if self.has_operation.replace(true) {
            if !self
                .get_label()
                .is_some_and(|previous| ptr::eq(previous, label))
            {
                self.flush_running_time(task);
            }
            self.reset_account();
        }
        self.label.set(Some((label, counters.into())));
        get_task_shard(task).1.set_current_label(Some(label));
        self.opened_at.get()
    }

    /// Called by the task once it is resumed: logs the wait that it is in, if a profile asked.
    pub(super) fn sample_wait(&self, task: &Task) {
        let weight = Duration::from_nanos(self.pending_sample_nanos.take());
        if !weight.is_zero() {
            log_sample(
                task,
                Some((self.wait_cause.get(), weight)),
                RawBacktrace::capture,
            );
        }
    }

    /// The stats of a task that is in `state`. The current wait is not in any cause yet.
    pub(super) fn read_stats(&self, task: &Task, state: State) -> StatsSnapshot {
        let (now, updated_at) = (get_task_shard(task).0.read_clock(), self.updated_at.get());
        let to_duration = |nanos: &SingleWriterU64| Duration::from_nanos(nanos.get());
        let mut account = Account {
            cpu: to_duration(&self.cpu),
            parked: to_duration(&self.parked),
            queued: to_duration(&self.queued),
            resumes: self.resume_count.get(),
            preemptions: self.preemption_count.get(),
            causes: self.causes.lock().clone(),
        };
        let mut cpu_since_wait = to_duration(&self.cpu_since_wait);
        let mut time_in_state = Duration::from_nanos(now.saturating_sub(updated_at));
        match state {
            State::Running => {
                account.cpu += time_in_state;
                cpu_since_wait += time_in_state;
            }
            State::Syscall { .. } => account.parked += time_in_state,
            _ => {
                let parked = Duration::from_nanos(self.woken_at.get().saturating_sub(updated_at));
                time_in_state = time_in_state.saturating_sub(parked);
                account.parked += parked;
                account.queued += time_in_state;
            }
        }
        StatsSnapshot {
            account,
            time_in_state,
            cpu_since_wait,
        }
    }
}

/// A probe: logs where the calling task is, if its runtime is being profiled.
pub(super) fn sample_running_task(program_counter: usize, can_unwind: bool) {
    let Some(task) = context::get_task().filter(|task| task.stats.is_some()) else {
        return;
    };
    if get_task_shard(&task).0.profile_start_nanos.load(Relaxed) != 0 {
        log_sample(&task, None, |backtrace| match can_unwind {
            true => backtrace.capture(),
            false => backtrace.set_leaf(program_counter),
        });
    }
}

#[inline(never)]
fn log_sample(
    task: &Task,
    wait: Option<(WaitCause, Duration)>,
    capture: impl FnOnce(&mut RawBacktrace),
) {
    if let Some(samples) = get_task_shard(task).1.samples.get() {
        let mut sample = ProfileSample {
            label: task.fiber.label(),
            wait,
            backtrace: RawBacktrace::EMPTY,
        };
        capture(&mut sample.backtrace);
        samples.push(sample);
    }
}
