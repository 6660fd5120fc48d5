//! Tasks that borrow from their parent.

use super::cancellation::CancellationParent;
use super::join::ScopedJoinHandle;
use super::spawn::{self, get_child_options};
use super::wait::{Wait, wake_waiters};
use crate::scheduler::retain_current_or_default;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::{fmt, ptr};

/// Spawns tasks that may borrow anything that outlives the call to [`scope`].
pub struct Scope<'scope, 'env: 'scope> {
    pub(super) state: Arc<ScopeState>,
    pub(super) cancellation_parent: CancellationParent,
    /// Both lifetimes are invariant, so that neither can shrink to admit a shorter borrow.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

#[derive(Default)]
pub(crate) struct ScopeState {
    running_count: AtomicUsize,
    has_unjoined_panic: AtomicBool,
}

impl ScopeState {
    fn get_wait_key(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    pub(super) fn add_task(&self) {
        self.running_count.fetch_add(1, Relaxed);
    }

    pub(super) fn remove_task(&self, has_unjoined_panic: bool) {
        self.has_unjoined_panic
            .fetch_or(has_unjoined_panic, Relaxed);
        if self.running_count.fetch_sub(1, Release) == 1 {
            wake_waiters(self.get_wait_key(), !0, usize::MAX);
        }
    }
}

/// As `std::thread::scope`, with coroutines: it returns when every task spawned in it has ended.
/// Cancelling the caller cancels those tasks.
///
/// ```
/// let words = ["block", "freely"];
/// let letters = tambour_reactor::scope(|scope| {
///     let tasks = words.each_ref().map(|word| scope.spawn(|| word.len()));
///     tasks.into_iter().map(|task| task.join().unwrap()).sum::<usize>()
/// });
/// assert_eq!(letters, 11);
/// ```
///
/// # Panics
/// If `f` panics, or a task that nobody joined did.
pub fn scope<'env, F, T>(f: F) -> T
where
    F: for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> T,
{
    let scope = Scope {
        state: Arc::default(),
        cancellation_parent: CancellationParent::capture(),
        lifetimes: PhantomData,
    };
    let result = panic::catch_unwind(AssertUnwindSafe(|| f(&scope)));
    let has_running_tasks = || scope.state.running_count.load(Acquire) != 0;
    while has_running_tasks() {
        Wait::new("join").wait_on_key(scope.state.get_wait_key(), !0, has_running_tasks);
    }
    let value = result.unwrap_or_else(|panic| panic::resume_unwind(panic));
    assert!(
        !scope.state.has_unjoined_panic.load(Relaxed),
        "a scoped task panicked"
    );
    value
}

impl<'scope> Scope<'scope, '_> {
    /// As [`spawn`](crate::spawn), for a closure that borrows.
    pub fn spawn<F, T>(&'scope self, f: F) -> ScopedJoinHandle<'scope, T>
    where
        F: FnOnce() -> T + Send + 'scope,
        T: Send + 'scope,
    {
        let (job, handle) = spawn::create_scoped_job(self, get_child_options(), f);
        retain_current_or_default(&job.options).submit(job);
        handle
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope")
            .field("running", &self.state.running_count)
            .finish_non_exhaustive()
    }
}
