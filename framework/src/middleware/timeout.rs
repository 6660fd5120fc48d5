use std::cell::Cell;
use std::mem::DropGuard;
use std::time::Duration;

use http::StatusCode;
use tambour_reactor::{MonotonicTime, get_cached_time};

use super::Layer;
use crate::response::{HttpError, HttpErrorKind, IntoResponse};
use crate::routing::handler_task::HandlerTask;
use crate::routing::{Route, Service};

thread_local! {
    /// When the innermost enclosing timeout cancels the calling task.
    static DEADLINE: Cell<MonotonicTime> = const { Cell::new(MonotonicTime::NEVER) };
}

/// Answers 504 if the handler has not returned in time, whether it is waiting or computing.
///
/// The handler is then cancelled, which is cooperative: [`is_cancelled`](crate::is_cancelled) turns
/// true, and [`sleep`](crate::sleep) and body reads fail. A driver's call runs to its end, unless it
/// is inside [`abort_io_on_cancel`](crate::abort_io_on_cancel). Until the handler returns, it counts
/// against the server's limits and appears in metrics and dumps.
///
/// The time that a streamed response body takes does not count.
///
/// ```
/// use std::time::Duration;
/// use tambour::{Router, middleware::TimeoutLayer, routing::get, test::TestClient};
///
/// let app = Router::new()
///     .route("/", get(|| tambour::sleep(Duration::from_secs(60))))
///     .layer(TimeoutLayer::new(Duration::from_millis(10)));
/// assert_eq!(TestClient::new(app).get("/").send().status(), 504);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct TimeoutLayer {
    status: StatusCode,
    timeout: Duration,
}

impl TimeoutLayer {
    /// Answers 504 after `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self::with_status_code(StatusCode::GATEWAY_TIMEOUT, timeout)
    }

    /// Answers `status` after `timeout`. After a 408, some clients repeat a POST whose handler is
    /// still running.
    pub fn with_status_code(status: StatusCode, timeout: Duration) -> Self {
        Self { status, timeout }
    }
}

impl Layer for TimeoutLayer {
    fn layer(&self, inner: Route) -> Route {
        let Self { status, timeout } = *self;
        Route::in_place(move |routed| {
            let deadline = get_cached_time() + timeout;
            // An earlier deadline will answer first, so this layer needs no task.
            if DEADLINE.get() <= deadline {
                return inner.serve(routed);
            }
            let inner = inner.clone();
            let task = HandlerTask::spawn(routed, move |routed| {
                let _restore =
                    DropGuard::new(DEADLINE.replace(deadline), |outer| DEADLINE.set(outer));
                inner.serve(routed)
            });
            task.join_or_abandon(timeout).unwrap_or_else(|| {
                let message = format!("No answer within {timeout:?}");
                HttpError::new(status, HttpErrorKind::Timeout, message).into_reply()
            })
        })
    }
}
