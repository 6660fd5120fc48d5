//! Admission control, for any protocol: `policy` decides, a [`Controller`] runs it against the clock
//! and the runtime, and a [`PendingRequest`] takes one request through it.

mod compute_limit;
mod policy;
mod request;
#[cfg(test)]
mod simulation;
mod wait_queue;

use std::mem::{self, DropGuard};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{io, thread};

use tambour_reactor::{
    Priority, count_computing_tasks, hold_preemption, is_screening, may_have_computing_tasks,
};

use self::compute_limit::MIN_THRESHOLD_PER_WORKER;
use self::policy::{Decision, Load, Policy};
pub(super) use self::request::{PendingRequest, Step};

pub(super) const DEFAULT_QUEUE_TIMEOUT: Duration = Duration::from_secs(30);

/// The time between ticks while requests wait, and while the policy only has state to expire.
const TICK_INTERVAL: Duration = Duration::from_millis(5);
const IDLE_TICK_INTERVAL: Duration = Duration::from_millis(100);

/// What admission control knows about a request.
#[derive(Clone, Copy, Debug)]
pub(super) struct RequestClass {
    pub(super) priority: Priority,
    /// The group that its handler passes to `set_load_group`.
    pub(super) load_group: u16,
}

/// Receives a waiting request's [`Decision`].
struct Notifier {
    decision: Mutex<Option<Decision>>,
    waker: Waker,
}

/// One server's admission control.
pub(super) struct Controller {
    /// Whether the policy has any state. Each request reads it.
    is_busy: AtomicBool,
    worker_count: usize,
    queue_timeout: Duration,
    created_at: Instant,
    /// Boxed, to keep writes to the lock off the cache line of `is_busy`.
    state: Box<Mutex<State>>,
    ticker_wakeup: Box<Condvar>,
}

struct State {
    policy: Policy<Arc<Notifier>>,
    /// The ticker's current wait; `None` if it has no timeout.
    tick_interval: Option<Duration>,
    is_stopped: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Controller {
    /// Starts the thread that ticks, which ends when the guard is dropped. It is a thread so that it
    /// needs no coroutine while those are short.
    pub(super) fn start(
        worker_count: usize,
        queue_timeout: Duration,
    ) -> io::Result<(Arc<Self>, impl Drop + use<>)> {
        let controller = Arc::new(Self {
            is_busy: AtomicBool::new(false),
            worker_count,
            queue_timeout,
            created_at: Instant::now(),
            state: Box::new(Mutex::new(State {
                policy: Policy::new(worker_count, queue_timeout),
                tick_interval: None,
                is_stopped: false,
            })),
            ticker_wakeup: Box::default(),
        });
        let ticker = controller.clone();
        let builder = thread::Builder::new().name("tambour-queue".into());
        builder.spawn(move || ticker.run_ticker())?;
        let guard = DropGuard::new(controller.clone(), |controller| {
            lock(&controller.state).is_stopped = true;
            controller.ticker_wakeup.notify_one();
        });
        Ok((controller, guard))
    }

    /// False while every request may start at once.
    #[inline]
    pub(super) fn is_active(&self) -> bool {
        self.is_busy.load(Relaxed) || may_have_computing_tasks() || is_screening()
    }

    /// Whether the calling job may run a new request of `class`, with no [`PendingRequest`].
    pub(super) fn can_run(&self, class: RequestClass) -> bool {
        let group = class.load_group;
        let is_far_from_limit = || {
            !self.is_busy.load(Relaxed)
                && count_computing_tasks(group) < self.worker_count * MIN_THRESHOLD_PER_WORKER
        };
        !is_screening()
            && (class.priority == Priority::High
                || is_far_from_limit()
                || self.update_policy(|policy, load| policy.can_run(group, load)))
    }

    /// Calls `update` under the lock, and delivers the decisions that result.
    fn update_policy<R>(
        &self,
        update: impl FnOnce(&mut Policy<Arc<Notifier>>, &Load<'_>) -> R,
    ) -> R {
        let _preemption_guard = hold_preemption();
        let mut state = lock(&self.state);
        let load = Load {
            now: self.created_at.elapsed(),
            count_computing: &count_computing_tasks,
        };
        let result = update(&mut state.policy, &load);
        let decisions = mem::take(&mut state.policy.decisions);
        for (notifier, decision) in &decisions {
            *lock(&notifier.decision) = Some(*decision);
        }
        let is_busy = !state.policy.is_idle();
        if self.is_busy.load(Relaxed) != is_busy {
            self.is_busy.store(is_busy, Relaxed);
        }
        if let Some(interval) = state.choose_tick_interval()
            && state.tick_interval.is_none_or(|current| interval < current)
        {
            state.tick_interval = Some(interval);
            self.ticker_wakeup.notify_one();
        }
        // A waker may own a connection, whose other requests take the lock when they are dropped.
        drop(state);
        for (notifier, _) in decisions {
            notifier.waker.wake_by_ref();
        }
        result
    }

    fn run_ticker(&self) {
        loop {
            self.update_policy(|policy, load| policy.tick(load));
            let mut state = lock(&self.state);
            if state.is_stopped {
                return;
            }
            state.tick_interval = state.choose_tick_interval();
            match state.tick_interval {
                Some(interval) => drop(self.ticker_wakeup.wait_timeout(state, interval)),
                None => drop(self.ticker_wakeup.wait(state)),
            }
        }
    }
}

impl State {
    fn choose_tick_interval(&self) -> Option<Duration> {
        match self.policy.has_waiters() {
            true => Some(TICK_INTERVAL),
            false => (!self.policy.is_idle()).then_some(IDLE_TICK_INTERVAL),
        }
    }
}
