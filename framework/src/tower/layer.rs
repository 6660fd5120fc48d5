//! A tower layer around blocking routes.
//!
//! The layer's future is polled in the request's coroutine. The route runs in a task of its own, so
//! that the future can still be polled, by a timeout for example, while the handler blocks.

use std::convert::Infallible;
use std::fmt;
use std::mem::DropGuard;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use tambour_reactor::get_cached_time;
use tokio::sync::oneshot;

use super::AsyncBody;
use super::async_body::to_async_body;
use super::blocking_body::to_blocking_body;
use super::call::{HttpService, add_connect_info, call_service};
use super::stop::StopConditions;
use crate::BoxError;
use crate::extract::Request;
use crate::request::{Routed, with_routed};
use crate::response::Response;
use crate::routing::handler_task::HandlerTask;
use crate::routing::{Layer, Route, Service};

/// Adapts a tower layer, or a `tower::ServiceBuilder` of several, to
/// [`Router::layer`](crate::Router::layer).
///
/// Each request waits for the service's `poll_ready`. If the layer drops the inner future, as a
/// timeout does, the handler is [cancelled](crate::is_cancelled). An error from the layer is logged
/// and answered with 500, except that tower's `Elapsed` gives 504 and its `Overloaded` 503.
///
/// ```
/// use std::time::Duration;
/// use tambour::{Router, routing::get, test::TestClient, tower::wrap_layer};
///
/// let timeout = tower::timeout::TimeoutLayer::new(Duration::from_millis(10));
/// let app = Router::new()
///     .route("/", get(|| std::thread::sleep(Duration::from_secs(60))))
///     .layer(wrap_layer(timeout));
/// assert_eq!(TestClient::new(app).get("/").send().status(), 504);
/// ```
pub fn wrap_layer<L>(layer: L) -> WrappedLayer<L>
where
    L: tower::Layer<RouteService, Service: HttpService> + Send + Sync + 'static,
{
    WrappedLayer(layer)
}

/// The layer that [`wrap_layer`] returns.
#[derive(Clone, Debug)]
pub struct WrappedLayer<L>(L);

impl<L> Layer for WrappedLayer<L>
where
    L: tower::Layer<RouteService, Service: HttpService> + Send + Sync + 'static,
{
    fn layer(&self, inner: Route) -> Route {
        // `BufferLayer` spawns its worker here.
        let service = crate::tokio::run_in_context(|| self.0.layer(RouteService(inner)));
        Route::from_fn(move |request: Request| {
            let (mut parts, body) = request.into_parts();
            // A blocking handler is not stopped by a disconnect, with or without a layer.
            let stop_conditions = StopConditions {
                probe: add_connect_info(&mut parts),
                ..StopConditions::default()
            };
            let request = http::Request::from_parts(parts, to_async_body(body));
            call_service(&service, request, &stop_conditions)
        })
    }
}

/// A blocking route as the tower service that a layer wraps. It is always ready.
#[derive(Clone)]
pub struct RouteService(Route);

impl<B> tower::Service<http::Request<B>> for RouteService
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = http::Response<AsyncBody>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<B>) -> Self::Future {
        Box::pin(call_route(self.0.clone(), request.map(AsyncBody::new)))
    }
}

async fn call_route(
    route: Route,
    request: http::Request<AsyncBody>,
) -> Result<http::Response<AsyncBody>, Infallible> {
    let request = request.map(|body| {
        let context = &mut Context::from_waker(Waker::noop());
        to_blocking_body(body, context, StopConditions::default)
    });
    let (end_sender, end_receiver) = oneshot::channel::<()>();
    let serve = move |routed: &mut Routed<'_, '_>| {
        let _dropped_at_end = end_sender;
        route.serve(routed)
    };
    let start_time = get_cached_time();
    let task = with_routed(request, |routed| HandlerTask::spawn(routed, serve));
    let task = DropGuard::new(task, |task| task.abandon(get_cached_time() - start_time));
    let _ = end_receiver.await;
    let reply = DropGuard::dismiss(task).join_or_abandon(Duration::MAX);
    let response = Response::from(reply.expect("the join has no timeout"));
    Ok(response.map(to_async_body))
}

impl fmt::Debug for RouteService {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RouteService")
            .finish_non_exhaustive()
    }
}
