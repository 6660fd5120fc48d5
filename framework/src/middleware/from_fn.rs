//! Plain functions as layers.

use std::fmt;
use std::sync::Arc;

use super::Layer;
use crate::extract::{FromRequest, FromRequestParts, Request};
use crate::request::tuples::for_each_arity;
use crate::response::{IntoResponse, Response};
use crate::routing::{Route, Service};

/// The rest of the chain: the inner middleware and the handler.
#[derive(Clone, Debug)]
pub struct Next(Route);

impl Next {
    /// Runs the rest of the chain and returns its response.
    #[inline]
    pub fn run(self, request: Request) -> Response {
        self.0.call(request)
    }
}

/// The layer that [`from_fn`] and the related functions return.
#[derive(Clone)]
pub struct FromFnLayer(Arc<dyn Fn(Route) -> Route + Send + Sync>);

impl FromFnLayer {
    fn new(handle: impl Fn(Request, &Route) -> Response + Send + Sync + 'static) -> Self {
        let handle = Arc::new(handle);
        Self(Arc::new(move |inner| {
            let handle = handle.clone();
            Route::from_fn(move |request| handle(request, &inner))
        }))
    }
}

impl Layer for FromFnLayer {
    fn layer(&self, inner: Route) -> Route {
        self.0(inner)
    }
}

impl fmt::Debug for FromFnLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromFnLayer").finish_non_exhaustive()
    }
}

/// Creates a layer from a function `(extractors.., Request, Next) -> impl IntoResponse`.
///
/// ```
/// use tambour::middleware::{self, Next};
/// use tambour::{Router, extract::Request, http::StatusCode, response::Response};
/// use tambour::{routing::get, test::TestClient};
///
/// fn require_key(request: Request, next: Next) -> Result<Response, StatusCode> {
///     match request.headers().get("x-key") {
///         Some(key) if key == "sesame" => Ok(next.run(request)),
///         _ => Err(StatusCode::UNAUTHORIZED),
///     }
/// }
///
/// let app = Router::new().route("/", get(|| "in")).route_layer(middleware::from_fn(require_key));
/// let client = TestClient::new(app);
/// assert_eq!(client.get("/").send().status(), 401);
/// assert_eq!(client.get("/").header("x-key", "sesame").send().text(), "in");
/// ```
pub fn from_fn<F: MiddlewareFn<T, ()>, T>(function: F) -> FromFnLayer {
    from_fn_with_state((), function)
}

/// As [`from_fn`], for a function that takes [`State`](crate::extract::State).
pub fn from_fn_with_state<F, S, T>(state: S, function: F) -> FromFnLayer
where
    F: MiddlewareFn<T, S>,
    S: Send + Sync + 'static,
{
    FromFnLayer::new(move |request, inner| function.run(request, &state, inner))
}

/// Creates a layer from a function `(extractors.., Request) -> Request`. If it returns
/// `Result<Request, E>`, an error is the response.
pub fn map_request<F: MapRequestFn<T, ()>, T>(function: F) -> FromFnLayer {
    map_request_with_state((), function)
}

/// As [`map_request`], for a function that takes [`State`](crate::extract::State).
pub fn map_request_with_state<F, S, T>(state: S, function: F) -> FromFnLayer
where
    F: MapRequestFn<T, S>,
    S: Send + Sync + 'static,
{
    FromFnLayer::new(move |request, inner| function.run(request, &state, inner))
}

/// Creates a layer from a function `(extractors.., Response) -> impl IntoResponse`.
pub fn map_response<F: MapResponseFn<T, ()>, T>(function: F) -> FromFnLayer {
    map_response_with_state((), function)
}

/// As [`map_response`], for a function that takes [`State`](crate::extract::State).
pub fn map_response_with_state<F, S, T>(state: S, function: F) -> FromFnLayer
where
    F: MapResponseFn<T, S>,
    S: Send + Sync + 'static,
{
    FromFnLayer::new(move |request, inner| function.run(request, &state, inner))
}

/// Creates a layer that passes a request on only if `E` can be extracted from it.
pub fn from_extractor<E: FromRequestParts<()> + 'static>() -> FromFnLayer {
    from_extractor_with_state::<E, ()>(())
}

/// As [`from_extractor`], for an extractor that needs state.
pub fn from_extractor_with_state<E, S>(state: S) -> FromFnLayer
where
    E: FromRequestParts<S> + 'static,
    S: Send + Sync + 'static,
{
    map_request_with_state(state, |_: E, request: Request| request)
}

/// A function that [`from_fn`] accepts.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a middleware function",
    note = "it takes any extractors that do not consume the body, then `Request`, then `Next`",
    note = "it returns a type that implements `IntoResponse`, and is not `async`",
    note = "if it takes `State`, use `from_fn_with_state`"
)]
pub trait MiddlewareFn<T, S>: Send + Sync + 'static {
    #[doc(hidden)]
    fn run(&self, request: Request, state: &S, inner: &Route) -> Response;
}

/// A function that [`map_request`] accepts.
pub trait MapRequestFn<T, S>: Send + Sync + 'static {
    #[doc(hidden)]
    fn run(&self, request: Request, state: &S, inner: &Route) -> Response;
}

/// A function that [`map_response`] accepts.
pub trait MapResponseFn<T, S>: Send + Sync + 'static {
    #[doc(hidden)]
    fn run(&self, request: Request, state: &S, inner: &Route) -> Response;
}

/// The return type of a [`map_request`] function.
pub trait IntoMapRequestResult {
    #[doc(hidden)]
    fn forward_to(self, inner: &Route) -> Response;
}

impl IntoMapRequestResult for Request {
    fn forward_to(self, inner: &Route) -> Response {
        inner.call(self)
    }
}

impl<E: IntoResponse> IntoMapRequestResult for Result<Request, E> {
    fn forward_to(self, inner: &Route) -> Response {
        self.map(|request| inner.call(request)).into_response()
    }
}

/// Binds each type's name to its extracted value, or returns the rejection.
macro_rules! extract {
    ($request:ident, $state:ident, [$($head:ident),*] $($last:ident)?) => {
        #[allow(unused_mut)]
        let (mut parts, body) = $request.into_parts();
        $(let $head = match $head::from_request_parts(&mut parts, $state) {
            Ok(value) => value,
            Err(rejection) => return rejection.into_response(),
        };)*
        let $request = Request::from_parts(parts, body);
        $(let $last = match $last::from_request($request, $state) {
            Ok(value) => value,
            Err(rejection) => return rejection.into_response(),
        };)?
    };
}

macro_rules! impl_middleware_functions {
    ([$($head:ident),*] $last:ident) => {
        #[allow(non_snake_case)]
        impl<F, R, S, $($head,)* $last> MiddlewareFn<($($head,)* $last,), S> for F
        where
            F: Fn($($head,)* $last, Next) -> R + Send + Sync + 'static,
            $($head: FromRequestParts<S>,)*
            $last: FromRequest<S>,
            R: IntoResponse,
        {
            #[inline]
            fn run(&self, request: Request, state: &S, inner: &Route) -> Response {
                extract!(request, state, [$($head),*] $last);
                self($($head,)* $last, Next(inner.clone())).into_response()
            }
        }

        #[allow(non_snake_case)]
        impl<F, R, S, $($head,)* $last> MapRequestFn<($($head,)* $last,), S> for F
        where
            F: Fn($($head,)* $last) -> R + Send + Sync + 'static,
            $($head: FromRequestParts<S>,)*
            $last: FromRequest<S>,
            R: IntoMapRequestResult,
        {
            fn run(&self, request: Request, state: &S, inner: &Route) -> Response {
                extract!(request, state, [$($head),*] $last);
                self($($head,)* $last).forward_to(inner)
            }
        }

        #[allow(non_snake_case, unused_variables)]
        impl<F, R, S, $($head),*> MapResponseFn<($($head,)*), S> for F
        where
            F: Fn($($head,)* Response) -> R + Send + Sync + 'static,
            $($head: FromRequestParts<S>,)*
            R: IntoResponse,
        {
            fn run(&self, request: Request, state: &S, inner: &Route) -> Response {
                extract!(request, state, [$($head),*]);
                self($($head,)* inner.call(request)).into_response()
            }
        }
    };
}

for_each_arity!(impl_middleware_functions);
