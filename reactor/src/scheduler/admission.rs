//! What a server needs from the scheduler to decide whether a request starts, waits or is refused.
//!
//! A [`Screened`](crate::SchedulingClass::Screened) session checks [`is_screening`] before each
//! handler. On an unloaded core that is false, and the handler starts. Otherwise the session keeps
//! its input and returns [`NextAction::Enqueue`](crate::NextAction::Enqueue), or refuses.

use super::job::{JobOptions, box_closure};
use super::policy::{Entitlement, Lane};
use super::retain_current_or_default;
use crate::task::context::{self, get_cached_time};
use crate::task::priority::Priority;
use crate::util::monotonic_time::MonotonicTime;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tambour_coroutine::State;

/// How a parsed request waits for its turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueOptions {
    /// `High` also has reserved capacity above `max_coroutines`.
    pub priority: Priority,
    /// Requests with the same non-zero key, such as a route's address, share one turn.
    pub flow: usize,
    /// If the request has not started by then, it runs with [`is_screening`] true, about 10 ms later.
    pub deadline: MonotonicTime,
}

impl Default for QueueOptions {
    fn default() -> QueueOptions {
        QueueOptions {
            priority: Priority::Normal,
            flow: 0,
            deadline: MonotonicTime::NEVER,
        }
    }
}

/// The work that waits on the caller's core.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CoreLoad {
    /// New and woken work.
    pub ready_count: usize,
    /// How long that work will take, at the recent length of its turns.
    pub ready_wait: Duration,
    /// Normal-priority work that outlasted a slice, or is expected to.
    pub preempted_count: usize,
    /// Requests that wait for a coroutine or for `max_coroutines`.
    pub blocked_request_count: usize,
    /// Whether memory, mappings or threads are short, so that fewer than `max_coroutines` may run.
    pub is_resource_short: bool,
}

/// Whether the calling job may only parse, queue, refuse or close. It runs on reserved capacity,
/// so it must not block or start a handler.
#[inline]
pub fn is_screening() -> bool {
    context::get_job_state().is_some_and(|state| state.is_screening())
}

/// The time since the calling job first became runnable, including every screening and wait since,
/// to within a slice. It reads no clock in a coroutine.
#[inline]
pub fn get_queue_delay() -> Duration {
    context::get_job_state().map_or(Duration::ZERO, |state| {
        get_cached_time() - state.ready_time()
    })
}

/// Whether the caller's core had congested, preempted or blocked work at its last poll. It costs
/// one load, so it can guard [`get_core_load`].
#[inline]
pub fn is_core_loaded() -> bool {
    context::get_core().is_some_and(|core| core.is_loaded.load(Relaxed))
}

/// Measures the caller's core, under its lock. Outside a runtime, everything is zero.
pub fn get_core_load() -> CoreLoad {
    let Some(core) = context::get_core() else {
        return CoreLoad::default();
    };
    let (scheduler, queues) = (core.scheduler(), core.lock());
    let run_queue = &queues.run_queue;
    CoreLoad {
        ready_count: run_queue.get_lane_len(Lane::Ready),
        ready_wait: run_queue.estimate_ready_wait(),
        preempted_count: run_queue.background_len() - run_queue.get_lane_len(Lane::Low),
        blocked_request_count: run_queue.get_blocked_len(Entitlement::Request),
        is_resource_short: scheduler.thread_pool.is_exhausted()
            || scheduler.capacity.request_limit() < scheduler.config.max_coroutines,
    }
}

/// As [`spawn_queued`], with the default options.
pub fn spawn_capped(f: impl FnOnce() + Send + 'static) {
    spawn_queued(QueueOptions::default(), f);
}

/// Runs `f` as a request that shares its connection with others. Like a session, and unlike a
/// spawned task, it waits under `max_coroutines`. A panic in `f` is discarded.
pub fn spawn_queued(options: QueueOptions, f: impl FnOnce() + Send + 'static) {
    let options = JobOptions {
        is_capped: true,
        flow: options.flow,
        deadline: options.deadline,
        ..JobOptions::new(options.priority.to_class())
    };
    let body =
        || panic::catch_unwind(AssertUnwindSafe(f)).map_or(State::Error, |()| State::Complete);
    retain_current_or_default(&options).submit(box_closure(options, body));
}
