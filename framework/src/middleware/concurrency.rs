//! A limit on concurrent requests, fixed or adaptive.

use std::mem::DropGuard;
use std::sync::Arc;

use http::StatusCode;
use http::header::RETRY_AFTER;

use super::Layer;
use crate::limiter::Limiter;
use crate::refusal::count_refusal;
use crate::response::{HttpError, HttpErrorKind, IntoResponse};
use crate::routing::{Route, Service};
use crate::timed_out::collect_timed_out;

const WAIT_NAME: &str = "concurrency limit";

/// The default of [`ConcurrencyLimitLayer::queue`] for an adaptive limit.
const ADAPTIVE_MAX_QUEUE_LEN: usize = 4096;

/// Bounds how many requests run in the wrapped handlers at once, and sheds the rest with 503.
///
/// The count is shared by every route that the layer, or a clone of it, wraps. A request counts
/// until its response body ends, and a handler that has timed out until it returns. Put the layer
/// inside a [`TimeoutLayer`](super::TimeoutLayer), so that the timeout covers the queue too.
///
/// ```
/// use tambour::{Router, middleware::ConcurrencyLimitLayer, routing::post};
///
/// let app: Router = Router::new()
///     .route("/render", post(|| "rendered"))
///     .route_layer(ConcurrencyLimitLayer::new(8).queue(100));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ConcurrencyLimitLayer {
    limiter: Arc<Limiter>,
    max_queue_len: usize,
}

impl ConcurrencyLimitLayer {
    /// Runs at most `max_requests` at once.
    pub fn new(max_requests: usize) -> Self {
        Self {
            limiter: Arc::new(Limiter::new_fixed(WAIT_NAME, max_requests)),
            max_queue_len: 0,
        }
    }

    /// Finds the limit by itself, for routes that share a bottleneck such as a connection pool.
    ///
    /// The limit rises while the handlers' latency stays flat, and settles at about twice the
    /// concurrency that the bottleneck can serve. Up to 4,096 more requests wait, each for at most
    /// 10 s. They start in order, unless clients are giving up: then the newest starts first, since
    /// its client will wait longest. Use one layer for each bottleneck.
    ///
    /// ```
    /// use tambour::{Router, middleware::ConcurrencyLimitLayer, routing::get};
    ///
    /// let app: Router = Router::new()
    ///     .route("/orders", get(|| "from the database"))
    ///     .route_layer(ConcurrencyLimitLayer::adaptive());
    /// ```
    pub fn adaptive() -> Self {
        Self {
            limiter: Arc::new(Limiter::new_adaptive(WAIT_NAME)),
            max_queue_len: ADAPTIVE_MAX_QUEUE_LEN,
        }
    }

    /// Lets up to `max_queue_len` more requests wait before any is shed. A waiting request never
    /// starts once it is cancelled or its client has disconnected.
    pub fn queue(self, max_queue_len: usize) -> Self {
        Self {
            max_queue_len,
            ..self
        }
    }
}

impl Layer for ConcurrencyLimitLayer {
    fn layer(&self, inner: Route) -> Route {
        let Self {
            limiter,
            max_queue_len,
        } = self.clone();
        Route::in_place(move |routed| {
            let get_probe = || routed.incoming.get_probe();
            let decision = limiter.acquire_permit(max_queue_len, get_probe);
            let Ok(permit) = decision.map_err(count_refusal) else {
                let message = "The server is busy; try again shortly";
                let error = HttpError::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    HttpErrorKind::Overloaded,
                    message,
                );
                return ([(RETRY_AFTER, 1)], error).into_reply();
            };
            let permit = DropGuard::new(limiter.clone(), move |limiter| {
                limiter.release_permit(permit)
            });
            let (mut reply, timed_out) = collect_timed_out(|| inner.serve(routed));
            reply
                .body
                .call_on_end(move |_| timed_out.drop_after_handlers(permit));
            reply
        })
    }
}
