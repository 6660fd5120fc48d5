use std::any::Any;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tambour_reactor::Priority;

use super::ErrorMapper;
use super::Layer;
use super::handler::Handler;
use crate::proto::common::panic::attach_panic;
use crate::request::{Request, Routed, with_routed};
use crate::response::{HttpError, HttpErrorKind, IntoResponse, Response};
use crate::{Reply, log};

/// A request handler that needs no state: a [`Router`](super::Router), a
/// [`Route`], a directory of files.
///
/// ```
/// use tambour::extract::Request;
/// use tambour::response::{HttpError, HttpErrorKind, IntoResponse, Response};
/// use tambour::{Router, Service, test::TestClient};
///
/// struct EchoPath;
///
/// impl Service for EchoPath {
///     fn call(&self, request: Request) -> Response {
///         request.uri().path().to_owned().into_response()
///     }
/// }
///
/// let client = TestClient::new(Router::new().nest_service("/echo", EchoPath));
/// assert_eq!(client.get("/echo/a/b").send().text(), "/a/b");
/// ```
pub trait Service: Send + Sync + 'static {
    /// Returns the response to `request`. It may block.
    fn call(&self, request: Request) -> Response;

    /// As `call`, but an implementation can avoid building the `Request` and the `Response`.
    #[doc(hidden)]
    fn serve(&self, routed: &mut Routed<'_, '_>) -> Reply {
        self.call(routed.take_request()).into()
    }
}

/// A reference-counted, type-erased [`Service`]: the input and output of a [`Layer`].
///
/// If the service panics, the route returns a 500, which passes through the outer layers.
#[derive(Clone)]
pub struct Route(Arc<dyn Service>, RouteSettings);

/// What the server must know about a route before it runs any of its layers.
#[derive(Clone, Default)]
pub(crate) struct RouteSettings {
    pub(crate) priority: Option<Priority>,
    pub(crate) error_mapper: Option<ErrorMapper>,
}

impl Route {
    /// Erases the type of `service`.
    pub fn new(service: impl Service) -> Self {
        let route = (&service as &dyn Any).downcast_ref::<Self>();
        let settings = route.map(|route| route.1.clone()).unwrap_or_default();
        Self(Arc::new(service), settings)
    }

    #[inline]
    pub(crate) fn settings(&self) -> &RouteSettings {
        &self.1
    }

    pub(crate) fn settings_mut(&mut self) -> &mut RouteSettings {
        &mut self.1
    }

    /// Applies `layer`. The settings of this route override those that the layer gives its own.
    pub(super) fn wrap_in_layer(self, layer: &dyn Layer) -> Self {
        let inner = self.1.clone();
        let Self(service, outer) = layer.layer(self);
        let settings = RouteSettings {
            priority: inner.priority.or(outer.priority),
            error_mapper: inner.error_mapper.or(outer.error_mapper),
        };
        Self(service, settings)
    }

    /// A route that calls `function`.
    pub fn from_fn<R: IntoResponse>(
        function: impl Fn(Request) -> R + Send + Sync + 'static,
    ) -> Self {
        Self::new(RequestFnService(function))
    }

    /// A route that reads the request in the connection's buffer, without building a `Request`.
    pub(crate) fn in_place(
        serve: impl Fn(&mut Routed<'_, '_>) -> Reply + Send + Sync + 'static,
    ) -> Self {
        Self::new(RoutedFnService(serve))
    }
}

impl Service for Route {
    #[inline]
    fn call(&self, request: Request) -> Response {
        catch_handler_panic(|| self.0.call(request))
    }

    #[inline]
    fn serve(&self, routed: &mut Routed<'_, '_>) -> Reply {
        catch_handler_panic(|| self.0.serve(routed))
    }
}

/// Calls `respond`, and answers 500 if it panics. Every layer wraps a [`Route`], so the layers
/// outside a panic see a response.
#[inline]
fn catch_handler_panic<T: From<Reply>>(respond: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(respond))
        .unwrap_or_else(|payload| create_panic_reply(payload).into())
}

#[cold]
#[inline(never)]
fn create_panic_reply(payload: Box<dyn Any + Send>) -> Reply {
    let description = log::describe_panic(&*payload);
    let error = HttpError::new_internal(HttpErrorKind::Panic).with_source(description.clone());
    let mut reply = error.into_reply();
    attach_panic(&mut reply, description);
    reply
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route").finish_non_exhaustive()
    }
}

struct RequestFnService<F>(F);

impl<F: Fn(Request) -> R + Send + Sync + 'static, R: IntoResponse> Service for RequestFnService<F> {
    fn call(&self, request: Request) -> Response {
        self.0(request).into_response()
    }
}

struct RoutedFnService<F>(F);

impl<F: Fn(&mut Routed<'_, '_>) -> Reply + Send + Sync + 'static> Service for RoutedFnService<F> {
    fn call(&self, request: Request) -> Response {
        with_routed(request, &self.0).into()
    }

    #[inline]
    fn serve(&self, routed: &mut Routed<'_, '_>) -> Reply {
        self.0(routed)
    }
}

type BindFn<S> = dyn Fn(&Arc<S>) -> Route + Send + Sync;

/// A route, or a function that builds one from the router's state.
pub(super) enum Endpoint<S> {
    Ready(Route),
    NeedsState(Arc<BindFn<S>>),
}

impl<S: 'static> Endpoint<S> {
    pub(super) fn from_handler<H: Handler<T, S>, T: 'static>(handler: H) -> Self {
        Self::NeedsState(Arc::new(move |state| {
            handler.clone().into_route(state.clone())
        }))
    }

    pub(super) fn from_service(service: impl Service) -> Self {
        Self::Ready(Route::new(service))
    }

    pub(super) fn layer(self, layer: &Arc<dyn Layer>) -> Self {
        match self {
            Self::Ready(route) => Self::Ready(route.wrap_in_layer(&**layer)),
            Self::NeedsState(bind) => {
                let layer = layer.clone();
                Self::NeedsState(Arc::new(move |state| bind(state).wrap_in_layer(&*layer)))
            }
        }
    }

    pub(super) fn bind(self, state: &Arc<S>) -> Route {
        match self {
            Self::Ready(route) => route,
            Self::NeedsState(bind) => bind(state),
        }
    }

    pub(super) fn with_state<S2>(self, state: &Arc<S>) -> Endpoint<S2> {
        Endpoint::Ready(self.bind(state))
    }
}

impl<S> Clone for Endpoint<S> {
    fn clone(&self) -> Self {
        match self {
            Self::Ready(route) => Self::Ready(route.clone()),
            Self::NeedsState(bind) => Self::NeedsState(bind.clone()),
        }
    }
}
