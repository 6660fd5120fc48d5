//! Polling a future on the caller's own stack.

use std::future::poll_fn;
use std::mem::DropGuard;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use tambour_reactor::Wait;
use tokio::task::coop::unconstrained;

use super::context::{self, CallerContext, IS_IN_BLOCK_ON};
use super::parker::Parker;

/// Runs `future` to completion and returns its output. Only the calling coroutine is parked.
///
/// It works in a handler, a task, `main` and a test, and may be nested. The future has a tokio
/// context, with I/O, timers and `tokio::spawn`. What it creates, such as a pool or a task, outlives
/// the call, and may be used from any worker or thread.
///
/// Cancellation does not end it. To stop early, `select!` on
/// [`wait_for_cancellation`](crate::wait_for_cancellation).
///
/// ```
/// use std::time::Duration;
///
/// let answer = tambour::block_on(async {
///     tokio::time::sleep(Duration::from_millis(1)).await;
///     tokio::spawn(async { 6 * 7 }).await
/// });
/// assert_eq!(answer.unwrap(), 42);
/// ```
///
/// # Panics
///
/// In a `tokio::spawn` task or on a current-thread tokio runtime, where it would stop the tasks that
/// `future` may depend on: use `.await` there. Also if the process has no descriptors or threads
/// left to start a tokio runtime.
#[track_caller]
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let Ok(output) = block_on_with(pin!(future.into_future()), |parker| {
        parker.park(Wait::new("block_on"), None, || true);
        Ok::<(), !>(())
    });
    output
}

/// As [`block_on`], but calls `park` whenever `future` is pending, and stops at its first error.
#[inline]
#[track_caller]
pub(crate) fn block_on_with<F: Future, E>(
    mut future: Pin<&mut F>,
    mut park: impl FnMut(&Parker) -> Result<(), E>,
) -> Result<F::Output, E> {
    let mut result = None;
    run_until_ready(&mut |context, parker| {
        result = match future.as_mut().poll(context) {
            Poll::Ready(output) => Some(Ok(output)),
            Poll::Pending => park(parker).err().map(Err),
        };
        result.is_some()
    });
    result.expect("`run_until_ready` returns only after a step that set the result")
}

/// Repeats `step` until it returns true. Not generic, so that programs have one copy.
#[track_caller]
fn run_until_ready(step: &mut dyn FnMut(&mut Context<'_>, &Parker) -> bool) {
    let is_nested = match context::get_caller_context() {
        CallerContext::Plain => false,
        CallerContext::Nested => true,
        CallerContext::Scheduler => {
            let message = context::describe_blocked_scheduler("tambour::block_on");
            panic!("{message}, or use `.await`")
        }
    };
    let driver = context::require_driver();
    if !is_nested && !context::has_ambient_context() {
        context::enter_ambient_context(driver);
    }
    let _restore = DropGuard::new(IS_IN_BLOCK_ON.replace(true), |outer| {
        IS_IN_BLOCK_ON.set(outer)
    });

    Parker::with_cached(|parker, waker| {
        let steps = poll_fn(|outer_context| {
            if step(&mut Context::from_waker(waker), parker) {
                return Poll::Ready(());
            }
            // `step` has already waited. Returning only makes tokio renew the cooperative budget.
            outer_context.waker().wake_by_ref();
            Poll::Pending
        });
        if is_nested {
            // `Handle::block_on` may panic here, and the outer poll's budget is never renewed.
            let _guard = driver.enter();
            let mut steps = pin!(unconstrained(steps));
            let outer_context = &mut Context::from_waker(std::task::Waker::noop());
            while steps.as_mut().poll(outer_context).is_pending() {}
        } else {
            driver.handle().block_on(steps);
        }
    });
}
