//! A task's cancellation as a future.

use std::future::{pending, poll_fn};
use std::task::Poll;

use tambour_reactor::CancellationToken;

/// A future that completes once the calling task or request is [cancelled](crate::is_cancelled).
///
/// It keeps referring to the caller when it is moved into `tokio::spawn`. If nothing can cancel the
/// caller, it never completes.
///
/// ```
/// let task = tambour::spawn(|| tambour::block_on(tambour::wait_for_cancellation()));
/// task.cancel();
/// task.join().unwrap();
/// ```
pub fn wait_for_cancellation() -> impl Future<Output = ()> + Send + 'static {
    let token = CancellationToken::current();
    async move {
        let Some(token) = token else {
            return pending().await;
        };
        let mut listener = None;
        let cancelled = poll_fn(|context| {
            if token.is_cancelled() {
                return Poll::Ready(());
            }
            // Replaced at each poll, since the waker may have changed.
            listener = Some(token.register_waker(context.waker()));
            Poll::Pending
        });
        cancelled.await;
    }
}
