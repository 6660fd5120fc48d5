//! A tower service as a route.

use std::any::Any;
use std::mem;

use http::request::Parts;
use tambour_reactor::MonotonicTime;

use super::async_body::{to_async_body, to_grpc_body};
use super::call::{HttpService, add_connect_info, call_service};
use super::nesting::PrefixRouters;
use super::stop::StopConditions;
use super::upgrade::PendingUpgrade;
use super::{AsyncBody, grpc};
use crate::Body;
use crate::extract::Request;
use crate::response::Response;
use crate::routing::{Route, Service};

/// Mounts a tower service, such as an `axum::Router` or a tonic server.
///
/// Give the result to [`Server::serve`](crate::Server::serve),
/// [`Router::nest_service`](crate::Router::nest_service) or
/// [`Router::fallback_service`](crate::Router::fallback_service).
///
/// Each request's future is polled in that request's coroutine, so an `async fn` that blocks or
/// computes delays no other request. The future is dropped when the client disconnects or the
/// request is cancelled. An error from `service` is logged and answered with 500, except that
/// tower's `Elapsed` gives 504 and its `Overloaded` 503.
///
/// ```
/// use axum::routing::get;
/// use tambour::{Server, tower::wrap_service};
///
/// let app = axum::Router::new().route("/", get(async || "Hello, World!"));
/// let server = Server::bind("127.0.0.1:0")?;
/// # server.handle().shutdown();
/// server.serve(wrap_service(app))?;
/// # std::io::Result::Ok(())
/// ```
pub fn wrap_service(mut service: impl HttpService) -> Route {
    crate::tokio::run_in_context(|| {
        // Until it has its state, an axum router rebuilds its handlers and layers for each request.
        if let Some(router) = (&mut service as &mut dyn Any).downcast_mut::<axum::Router>() {
            *router = mem::take(router).with_state(());
        }
    });
    Route::new(MountedService {
        service,
        prefix_routers: PrefixRouters::default(),
    })
}

struct MountedService<S> {
    service: S,
    prefix_routers: PrefixRouters,
}

impl<S: HttpService> Service for MountedService<S> {
    fn call(&self, request: Request) -> Response {
        let (mut parts, body) = request.into_parts();
        self.prefix_routers.add_axum_extensions(&mut parts);
        let upgrade = PendingUpgrade::start(&mut parts);
        let (body, stop_conditions) = prepare_request(&mut parts, body);
        let request = http::Request::from_parts(parts, body);
        let mut response = call_service(&self.service, request, &stop_conditions);
        if let Some(upgrade) = upgrade {
            upgrade.attach_to(&mut response);
        }
        response
    }
}

fn prepare_request(parts: &mut Parts, body: Body) -> (AsyncBody, StopConditions) {
    let (body, timeout) = if grpc::is_grpc_request(parts) {
        (to_grpc_body(body), grpc::parse_timeout(&parts.headers))
    } else {
        (to_async_body(body), None)
    };
    let stop_conditions = StopConditions {
        probe: add_connect_info(parts),
        on_disconnect: true,
        shutdown_token: None,
        deadline: timeout.map(|timeout| MonotonicTime::now() + timeout),
    };
    (body, stop_conditions)
}
