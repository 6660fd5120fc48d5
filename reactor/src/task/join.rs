//! A spawned closure's result, and the handle that waits for it.

use super::cancellation::{CancellationToken, run_with_token};
use super::context;
use super::scope::ScopeState;
use super::thread_state;
use super::wait::{Wait, WaitOutcome, wake_waiters};
use crate::sync::wait_table::WaitEntry;
use crate::util::monotonic_time::MonotonicTime;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fmt, mem, thread};
use tambour_coroutine::State;

const NO_COROUTINE: u64 = u64::MAX;

enum ResultSlot<T> {
    Empty,
    /// Receives the result in place of a handle.
    Callback(Box<dyn FnOnce(thread::Result<T>) + Send>),
    Finished(thread::Result<T>),
}

impl<T> ResultSlot<T> {
    fn take_result(&mut self) -> Option<thread::Result<T>> {
        match mem::replace(self, Self::Empty) {
            Self::Finished(result) => Some(result),
            _ => None,
        }
    }
}

/// What a task and its handle share.
struct JoinState<T> {
    cancellation: CancellationToken,
    is_finished: AtomicBool,
    /// The id of the coroutine that started the task, or [`NO_COROUTINE`].
    coroutine_id: AtomicU64,
    result: Mutex<ResultSlot<T>>,
    /// The scope that waits for this state to be dropped.
    scope: Option<Arc<ScopeState>>,
}

impl<T> JoinState<T> {
    /// The key that is woken when the task finishes.
    fn get_wait_key(&self) -> usize {
        self.is_finished.as_ptr().addr()
    }

    fn lock_result(&self) -> MutexGuard<'_, ResultSlot<T>> {
        self.result.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does not unwind.
    fn finish(&self, result: thread::Result<T>) {
        let mut slot = self.lock_result();
        if let ResultSlot::Callback(callback) = mem::replace(&mut *slot, ResultSlot::Empty) {
            drop(slot);
            let _ = panic::catch_unwind(AssertUnwindSafe(|| callback(result)));
            return;
        }
        *slot = ResultSlot::Finished(result);
        drop(slot);
        self.is_finished.store(true, Release);
        wake_waiters(self.get_wait_key(), !0, usize::MAX);
    }
}

impl<T> Drop for JoinState<T> {
    fn drop(&mut self) {
        let result = self
            .result
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .take_result();
        let has_unjoined_panic = matches!(result, Some(Err(_)));
        // The result may borrow from the scope, so it is dropped first, even if that panics.
        let drop_result = panic::catch_unwind(AssertUnwindSafe(|| drop(result)));
        if let Some(scope) = &self.scope {
            scope.remove_task(has_unjoined_panic || drop_result.is_err());
        }
    }
}

/// Waits for a task made by [`spawn`](crate::spawn). Dropping it detaches the task.
pub type JoinHandle<T> = ScopedJoinHandle<'static, T>;

/// Waits for a task, from a thread or a coroutine. The task may borrow for `'scope`.
pub struct ScopedJoinHandle<'scope, T> {
    state: Arc<JoinState<T>>,
    scope: PhantomData<&'scope ()>,
}

/// Wraps `f` as the body of a job, which does not unwind, and returns that with its handle.
pub(crate) fn create_task<'scope, T: Send + 'scope>(
    f: impl FnOnce() -> T + Send + 'scope,
    scope: Option<Arc<ScopeState>>,
) -> (
    impl FnOnce() -> State + Send + 'scope,
    ScopedJoinHandle<'scope, T>,
) {
    if let Some(scope) = &scope {
        scope.add_task();
    }
    let state = Arc::new(JoinState {
        cancellation: CancellationToken::new(),
        is_finished: AtomicBool::new(false),
        coroutine_id: AtomicU64::new(NO_COROUTINE),
        result: Mutex::new(ResultSlot::Empty),
        scope,
    });
    let handle = ScopedJoinHandle {
        state: state.clone(),
        scope: PhantomData,
    };
    let signal_mask = thread_state::get_inherited_signal_mask();
    let body = move || {
        if let Some(mask) = signal_mask {
            thread_state::inherit_signal_mask(mask);
        }
        if let Some(task) = context::get_task() {
            state.coroutine_id.store(task.fiber.id(), Relaxed);
        }
        let result = run_with_token(Some(&state.cancellation), || {
            panic::catch_unwind(AssertUnwindSafe(f))
        });
        let final_state = if result.is_ok() {
            State::Complete
        } else {
            State::Error
        };
        thread_state::stop_accepting_signals();
        state.finish(result);
        final_state
    };
    (body, handle)
}

impl<'scope, T> ScopedJoinHandle<'scope, T> {
    /// Waits for the task, and returns its value or its panic.
    pub fn join(self) -> thread::Result<T> {
        self.wait_until_finished(MonotonicTime::NEVER);
        let result = self.state.lock_result().take_result();
        result.expect("a finished task has a result")
    }

    /// As [`join`](Self::join), but returns the handle if the task has not finished within `timeout`.
    pub fn join_timeout(
        self,
        timeout: Duration,
    ) -> Result<thread::Result<T>, ScopedJoinHandle<'scope, T>> {
        match self.wait_until_finished(MonotonicTime::now() + timeout) {
            true => Ok(self.join()),
            false => Err(self),
        }
    }

    /// Whether [`join`](Self::join) would return at once.
    pub fn is_finished(&self) -> bool {
        self.state.is_finished.load(Acquire)
    }

    /// Asks the task to stop. It sets [`is_cancelled`](crate::is_cancelled) in the task and in its
    /// scopes, and ends [`sleep`](crate::sleep), body I/O and waits in admission queues. Other calls
    /// are unaffected, except inside [`abort_io_on_cancel`](crate::abort_io_on_cancel).
    pub fn cancel(&self) {
        self.state.cancellation.cancel();
    }

    /// Returns whether the task has finished.
    fn wait_until_finished(&self, deadline: MonotonicTime) -> bool {
        let (wait, key) = (Wait::new("join").until(deadline), self.state.get_wait_key());
        while !self.is_finished()
            && wait.wait_on_key(key, !0, || !self.is_finished()) != WaitOutcome::TimedOut
        {}
        self.is_finished()
    }
}

#[doc(hidden)]
impl<T> JoinHandle<T> {
    /// Detaches the task, which passes its result to `callback` as its last step. If it has finished
    /// already, the caller does.
    pub fn on_finish(self, callback: impl FnOnce(thread::Result<T>) + Send + 'static) {
        let mut slot = self.state.lock_result();
        let Some(result) = slot.take_result() else {
            *slot = ResultSlot::Callback(Box::new(callback));
            return;
        };
        drop(slot);
        callback(result);
    }

    /// `None` until the task has started, and on the thread back end.
    pub fn get_coroutine_id(&self) -> Option<u64> {
        Some(self.state.coroutine_id.load(Relaxed)).filter(|&id| id != NO_COROUTINE)
    }
}

impl<T> fmt::Debug for ScopedJoinHandle<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle")
            .field("finished", &self.is_finished())
            .finish_non_exhaustive()
    }
}

/// Waits until one of `tasks` has finished, and returns its index.
///
/// # Panics
/// If `tasks` is empty, since that wait would never end.
pub fn wait_any<T>(tasks: &[ScopedJoinHandle<'_, T>]) -> usize {
    assert!(!tasks.is_empty(), "`wait_any` needs at least one task");
    let find_finished = || tasks.iter().position(ScopedJoinHandle::is_finished);
    loop {
        if let Some(index) = find_finished() {
            return index;
        }
        let entries = tasks
            .iter()
            .map(|task| WaitEntry::new(task.state.get_wait_key(), !0));
        Wait::new("join").wait_on_entries(entries, None, || find_finished().is_none());
    }
}
