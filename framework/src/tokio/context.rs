//! Which tokio runtime the caller's thread-locals name.
//!
//! tokio needs its context outside a poll too: `block_on(sleep(..))` creates the timer first, and
//! sqlx's `Transaction` spawns a task in its destructor. So once a driver exists, every handler and
//! task has the *ambient* context of its worker's driver, and any other thread keeps that of its
//! first `block_on`.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ptr;
use std::task::{Context, Poll, Waker};

use tokio::runtime::{EnterGuard, Handle, RuntimeFlavor};
use tokio::task::coop::poll_proceed;

use super::driver::{Driver, get_driver};

thread_local! {
    static AMBIENT_DRIVER: Cell<Option<Driver>> = const { Cell::new(None) };
    /// Not dropped at thread exit, when tokio's own thread-locals may be gone.
    static AMBIENT_GUARD: Cell<Option<ManuallyDrop<EnterGuard<'static>>>> = const { Cell::new(None) };
    /// Set while `block_on` polls.
    pub(super) static IS_IN_BLOCK_ON: Cell<bool> = const { Cell::new(false) };
}

/// The tokio context in which a caller runs.
pub(super) enum CallerContext {
    /// None, or only the ambient one.
    Plain,
    /// That of an outer `block_on`, or of the application's runtime, which other threads drive.
    Nested,
    /// The caller runs tokio's tasks, none of which makes progress while it blocks.
    Scheduler,
}

#[inline]
pub(super) fn get_caller_context() -> CallerContext {
    if IS_IN_BLOCK_ON.get() {
        return CallerContext::Nested;
    }
    let Some(handle) = get_foreign_handle() else {
        return CallerContext::Plain;
    };
    let is_only_thread = handle.runtime_flavor() == RuntimeFlavor::CurrentThread;
    if (is_only_thread || tokio::task::try_id().is_some()) && is_being_polled() {
        CallerContext::Scheduler
    } else {
        CallerContext::Nested
    }
}

/// Returns the current runtime, unless that is the ambient one.
#[inline]
fn get_foreign_handle() -> Option<Handle> {
    let ambient_id = AMBIENT_DRIVER.get().map(|driver| driver.handle().id());
    let current = Handle::try_current().ok();
    current.filter(|handle| Some(handle.id()) != ambient_id)
}

/// Whether tokio is polling the caller, as opposed to `spawn_blocking` or `Handle::enter`. tokio has
/// no direct query, but only a poll has a cooperative budget, which is a `u8`.
#[cold]
fn is_being_polled() -> bool {
    let context = &mut Context::from_waker(Waker::noop());
    // Dropping this restores the budget.
    let _initial_budget = poll_proceed(context);
    (0..=u8::MAX).any(|_| poll_proceed(context).map(|unit| unit.made_progress()) == Poll::Pending)
}

/// The error for [`CallerContext::Scheduler`].
pub(super) fn describe_blocked_scheduler(function_name: &str) -> String {
    format!(
        "`{function_name}` was called from a tokio task or on a current-thread runtime, whose other \
         tasks cannot run while it blocks; call it from a plain `fn main`, a handler or \
         `tokio::task::spawn_blocking`"
    )
}

/// Fails if blocking in `function_name` would stop a tokio scheduler.
pub(crate) fn check_caller_can_block(function_name: &str) -> std::io::Result<()> {
    match get_caller_context() {
        CallerContext::Scheduler => Err(std::io::Error::other(describe_blocked_scheduler(
            function_name,
        ))),
        _ => Ok(()),
    }
}

/// Returns the caller's driver.
///
/// # Panics
/// If it cannot be started.
#[inline]
#[track_caller]
pub(super) fn require_driver() -> Driver {
    match get_driver() {
        Ok(driver) => driver,
        Err(error) => panic!("cannot start a tokio runtime for `tambour::block_on`: {error}"),
    }
}

/// Calls `function` in a driver's context, so that it may call `tokio::spawn`.
#[cfg(feature = "tower")]
pub(crate) fn run_in_context<R>(function: impl FnOnce() -> R) -> R {
    let _guard = require_driver().enter();
    function()
}

/// Makes `driver` the ambient context, unless the application has entered a runtime of its own.
#[inline]
pub(super) fn enter_ambient_context(driver: Driver) {
    let ambient = AMBIENT_DRIVER.get();
    if ambient.is_none_or(|ambient| !ptr::eq(ambient, driver)) && get_foreign_handle().is_none() {
        leave_ambient_context();
        AMBIENT_GUARD.set(Some(ManuallyDrop::new(driver.enter())));
        AMBIENT_DRIVER.set(Some(driver));
    }
}

pub(super) fn leave_ambient_context() {
    // tokio requires guards to be dropped in order, and the application's may lie above this one.
    if get_foreign_handle().is_none() {
        drop(AMBIENT_GUARD.take().map(ManuallyDrop::into_inner));
    }
    AMBIENT_DRIVER.set(None);
}

/// Gives the ambient context to each handler and task that starts from now on.
pub(super) fn enter_in_every_job() {
    tambour_reactor::set_job_start_callback(|| {
        // A job that needs the driver gets this error again from `block_on`.
        if let Ok(driver) = get_driver() {
            enter_ambient_context(driver);
        }
    });
}

/// Whether the caller has an ambient context.
#[inline]
pub(super) fn has_ambient_context() -> bool {
    AMBIENT_DRIVER.get().is_some()
}
