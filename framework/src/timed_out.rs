//! Handlers that have timed out and still run.
//!
//! Their requests are answered, but they still use the resources that limits protect. So each is
//! listed for metrics and dumps, and keeps alive the guards of the limits that its request passed.
//!
//! A limit cannot know in advance whether a handler inside it will time out, and the common request
//! must not pay for that case. So the limit runs its inner service under [`collect_timed_out`], and
//! [`TimedOutEntry`] reports to the enclosing collectors through a thread-local. Only then is the
//! guard moved to the heap.

use std::cell::Cell;
use std::mem::DropGuard;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use slab::Slab;
use tambour_reactor::metrics::increment_counter;

/// The runtime's counter of handlers that have timed out. Lower indices count refusals.
pub(crate) const TIMED_OUT_COUNTER_INDEX: usize = 16;
/// The runtime's counter of those that have since ended.
pub(crate) const FINISHED_COUNTER_INDEX: usize = 17;

static RUNNING_HANDLERS: Mutex<Slab<TimedOutHandler>> = Mutex::new(Slab::new());

thread_local! {
    /// `Some` inside [`collect_timed_out`].
    static COLLECTED: Cell<Option<TimedOutSet>> = const { Cell::new(None) };
}

/// A handler that still runs after its request timed out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TimedOutHandler {
    /// The matched route.
    pub route: &'static str,
    /// The coroutine that runs it; `None` if it runs on an OS thread or was never started.
    pub coroutine_id: Option<u64>,
    /// The timeout that it exceeded.
    pub timeout: Duration,
    /// When that happened.
    pub timed_out_at: Instant,
}

/// The guards that one handler keeps alive. They are dropped with the last clone.
#[derive(Clone, Default)]
pub(crate) struct RetainedGuards(Arc<Mutex<Vec<Arc<dyn Send + Sync>>>>);

/// The handlers that timed out within one call of [`collect_timed_out`].
#[derive(Default)]
pub(crate) struct TimedOutSet(Vec<RetainedGuards>);

impl TimedOutSet {
    /// Drops `guard` once every handler in the set has ended.
    #[inline]
    pub(crate) fn drop_after_handlers(self, guard: impl Send + Sync + 'static) {
        if !self.0.is_empty() {
            self.share_guard(Arc::new(guard));
        }
    }

    #[cold]
    fn share_guard(self, guard: Arc<dyn Send + Sync>) {
        for guards in self.0 {
            lock_ignoring_poison(&guards.0).push(guard.clone());
        }
    }

    /// Adds these handlers to the caller's collector, if it has one.
    #[inline]
    pub(crate) fn report_to_caller(&self) {
        if !self.0.is_empty()
            && let Some(mut collected) = COLLECTED.take()
        {
            collected.0.extend_from_slice(&self.0);
            COLLECTED.set(Some(collected));
        }
    }
}

/// Runs `f`, and also returns the handlers that timed out within it.
#[inline]
pub(crate) fn collect_timed_out<T>(f: impl FnOnce() -> T) -> (T, TimedOutSet) {
    let outer_set = COLLECTED.replace(Some(TimedOutSet::default()));
    let restore = DropGuard::new(outer_set, |outer_set| COLLECTED.set(outer_set));
    let (result, inner_set) = (f(), COLLECTED.take().unwrap_or_default());
    drop(restore);
    inner_set.report_to_caller();
    (result, inner_set)
}

/// Lists a handler as timed out. The handler's task owns it.
pub(crate) struct TimedOutEntry {
    key: usize,
    guards: RetainedGuards,
}

impl TimedOutEntry {
    /// Also reports the handler to the caller's collector.
    pub(crate) fn new(route: &'static str, coroutine_id: Option<u64>, timeout: Duration) -> Self {
        let handler = TimedOutHandler {
            route,
            coroutine_id,
            timeout,
            timed_out_at: Instant::now(),
        };
        let key = lock_ignoring_poison(&RUNNING_HANDLERS).insert(handler);
        let guards = RetainedGuards::default();
        TimedOutSet(vec![guards.clone()]).report_to_caller();
        increment_counter(TIMED_OUT_COUNTER_INDEX);
        Self { key, guards }
    }

    /// Removes the entry, and returns the guards that it kept alive.
    pub(crate) fn finish(self) -> RetainedGuards {
        lock_ignoring_poison(&RUNNING_HANDLERS).remove(self.key);
        increment_counter(FINISHED_COUNTER_INDEX);
        self.guards
    }
}

/// The timed-out handlers of the whole process, the oldest first.
pub(crate) fn list_timed_out_handlers() -> Vec<TimedOutHandler> {
    let handlers = lock_ignoring_poison(&RUNNING_HANDLERS).clone();
    let mut handlers = Vec::from_iter(handlers.into_iter().map(|(_, handler)| handler));
    handlers.sort_by_key(|handler| handler.timed_out_at);
    handlers
}

fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
