//! Listing every task, while the tasks keep running.
//!
//! A snapshot pins the tasks, so that none is freed, and reads what each has recorded. Stacks need
//! the tasks' cooperation: see [`stack_request`](super::stack_request). They are requested in
//! batches, so that other work never queues behind more than one batch of woken tasks.

use super::stack_request::{self, StackRequest};
use super::{Account, MetricsRegistry, RawBacktrace, WaitTarget};
use crate::task::wait::Wait;
use crate::task::{Task, TaskRef, registry as task_registry};
use crate::util::monotonic_time::MonotonicTime;
use std::ops::Deref;
use std::sync::atomic::Ordering::*;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use tambour_coroutine::State;

const BATCH_SIZE: usize = 256;
const POLL_INTERVAL: Duration = Duration::from_micros(100);
/// The next batch waits this long for the previous one, which a busy worker may be slow to run.
const BATCH_TIMEOUT: Duration = Duration::from_millis(5);
/// A task that has not responded this long after the last batch is listed without a stack.
const DUMP_TIMEOUT: Duration = Duration::from_millis(250);

/// One live coroutine, at the time of a snapshot.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskSnapshot {
    /// Its id within the process.
    pub id: u64,
    /// Its state. The name of a call is empty unless its stack was captured.
    pub state: State,
    /// The route that it serves.
    pub route: Option<&'static str>,
    /// How long ago its request or closure began, to within a few slices.
    pub age: Duration,
    /// When its current wait began, to within a few slices.
    pub waiting_since: Option<MonotonicTime>,
    /// What that wait is for, if its stack was captured.
    pub on: WaitTarget,
    /// The number of the system call that it sleeps in, unseen by any hook.
    pub asleep_in: Option<u32>,
    /// Its account, in an observed runtime.
    pub account: Option<Account>,
    /// In an observed runtime, its time in this state. A dump restarts that of a wait.
    pub unchanged_for: Duration,
    /// In an observed runtime, its time on a worker since it last waited.
    pub burst: Duration,
    /// Its return addresses, innermost first; empty unless its stack was captured.
    pub frames: Vec<usize>,
}

/// Keeps a task, and so its runtime, from being freed.
pub(super) struct PinnedTask(TaskRef);

impl Deref for PinnedTask {
    type Target = Task;

    fn deref(&self) -> &Task {
        &self.0
    }
}

impl Drop for PinnedTask {
    fn drop(&mut self) {
        self.record.pin_count.fetch_sub(1, Release);
    }
}

/// Lists the live tasks of `registry`'s runtimes, or with `None` of the process, and captures the
/// stacks of those for which `needs_stack` is true. It waits only briefly for a task that cannot run.
pub fn snapshot_tasks(
    registry: Option<&MetricsRegistry>,
    needs_stack: impl FnMut(&TaskSnapshot) -> bool,
) -> Vec<TaskSnapshot> {
    snapshot_tasks_by_state(registry, |_| true, needs_stack)
}

/// As [`snapshot_tasks`], for the tasks whose state `is_included` accepts. Any other task costs one
/// load. `is_included` runs under a runtime lock.
pub fn snapshot_tasks_by_state(
    registry: Option<&MetricsRegistry>,
    is_included: fn(State) -> bool,
    mut needs_stack: impl FnMut(&TaskSnapshot) -> bool,
) -> Vec<TaskSnapshot> {
    let (mut snapshots, mut unrequested) = (Vec::new(), Vec::new());
    for task in pin_tasks(registry, is_included) {
        match read_snapshot(&task) {
            Some(snapshot) if needs_stack(&snapshot) => unrequested.push((task, snapshot)),
            snapshot => snapshots.extend(snapshot),
        }
    }
    if !unrequested.is_empty() {
        capture_stacks(unrequested, &mut snapshots);
    }
    snapshots
}

/// Calls `visit` with the state of each live task of `registry`'s runtimes.
pub fn for_each_task_state(registry: &MetricsRegistry, visit: impl FnMut(State)) {
    let tasks = pin_tasks(Some(registry), |_| true);
    tasks
        .iter()
        .filter_map(|task| task.record.get_state())
        .for_each(visit);
}

fn capture_stacks(
    mut unrequested: Vec<(PinnedTask, TaskSnapshot)>,
    snapshots: &mut Vec<TaskSnapshot>,
) {
    // A task has room for one request.
    static REQUESTER: Mutex<()> = Mutex::new(());
    let _guard = REQUESTER.lock().unwrap_or_else(PoisonError::into_inner);
    RawBacktrace::initialize_unwinder();
    let mut pending: Vec<StackRequest> = Vec::new();
    while !unrequested.is_empty() {
        let overdue_count = pending.len();
        let batch = unrequested.drain(unrequested.len().saturating_sub(BATCH_SIZE)..);
        pending.extend(batch.map(|(task, snapshot)| StackRequest::send(task, snapshot)));
        let (timeout, max_pending_count) = match unrequested.is_empty() {
            true => (DUMP_TIMEOUT, 0),
            false => (BATCH_TIMEOUT, overdue_count + BATCH_SIZE / 4),
        };
        let deadline = MonotonicTime::now() + timeout;
        loop {
            pending.retain_mut(|request| !request.poll_response(snapshots));
            if pending.len() <= max_pending_count || MonotonicTime::now() >= deadline {
                break;
            }
            stack_request::interrupt_running_tasks(&pending);
            let _ = Wait::new("dump")
                .until(MonotonicTime::now() + POLL_INTERVAL)
                .sleep();
        }
    }
    snapshots.extend(pending.iter().map(|request| request.snapshot.clone()));
}

fn pin_tasks(
    registry: Option<&MetricsRegistry>,
    is_included: fn(State) -> bool,
) -> Vec<PinnedTask> {
    let is_in_registry = |task: &Task| {
        let metrics = task.core().scheduler().config.metrics.as_ref();
        registry.is_none_or(|registry| {
            metrics.is_some_and(|own| Arc::ptr_eq(&own.registry, &registry.0))
        })
    };
    let mut pinned = Vec::new();
    loop {
        let tasks = task_registry::lock();
        let task_count = tasks.len();
        if task_count <= pinned.capacity() {
            for (_, &task) in tasks.iter() {
                // A task that has a state has a job, and so a core.
                if task.record.get_state().is_some_and(is_included) && is_in_registry(&task) {
                    task.record.pin_count.fetch_add(1, Relaxed);
                    pinned.push(PinnedTask(task));
                }
            }
            return pinned;
        }
        // The global allocator is never called under a runtime lock.
        drop(tasks);
        pinned.reserve(task_count + task_count / 8);
    }
}

/// What can be read without disturbing the task; `None` if its job has ended.
fn read_snapshot(task: &Task) -> Option<TaskSnapshot> {
    let (record, state) = (&task.record, task.record.get_state()?);
    let stats = task
        .stats
        .as_ref()
        .map(|stats| stats.read_stats(task, state));
    // The times are meaningless if the state changed while they were read.
    let consistent_stats = stats.as_ref().filter(|_| record.get_state() == Some(state));
    let (unchanged_for, burst) = consistent_stats.map_or_else(Default::default, |stats| {
        (stats.time_in_state, stats.cpu_since_wait)
    });
    Some(TaskSnapshot {
        id: task.fiber.id(),
        state,
        route: task.fiber.label(),
        age: MonotonicTime::now() - record.get_job_start(),
        waiting_since: matches!(state, State::Syscall { .. }).then(|| record.get_wait_start()),
        on: WaitTarget::None,
        asleep_in: record.find_unhooked_syscall().map(|(number, _)| number),
        account: stats.map(|stats| stats.account),
        unchanged_for,
        burst,
        frames: Vec::new(),
    })
}
