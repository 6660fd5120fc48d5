//! Handler selection by request method.

use std::fmt;
use std::sync::Arc;

use http::header::ALLOW;
use http::{HeaderValue, StatusCode};

use super::Layer;
use super::handler::Handler;
use super::method_filter::{METHODS, get_method_index};
use super::route::Endpoint;
use super::{MethodFilter, Route, Routed, Service};
use crate::Reply;
use crate::response::build_method_not_allowed_reply;

const GET_INDEX: usize = 0;
const HEAD_INDEX: usize = 1;

/// The handlers of one path, by method. Create one with [`get`], [`post`] or another method
/// function.
///
/// The `GET` handler also serves `HEAD`, without the body. Any other method with no handler gets
/// 405 and an `Allow` header.
///
/// ```
/// use tambour::{Router, routing::get, test::TestClient};
///
/// let client = TestClient::new(Router::new().route("/", get(|| "read").put(|| "written")));
/// assert_eq!(client.put("/").send().text(), "written");
/// assert_eq!(client.delete("/").send().headers()["allow"], "GET,HEAD,PUT");
/// ```
#[must_use]
pub struct MethodRouter<S = ()> {
    endpoints: [Option<Endpoint<S>>; METHODS.len()],
    fallback: Endpoint<S>,
    fallback_kind: FallbackKind,
}

/// The source of the endpoint that serves methods without a handler.
#[derive(Clone, Copy, PartialEq)]
enum FallbackKind {
    /// The built-in 405 response.
    Default,
    /// Set by `fallback`: a 405 from it gets an `Allow` header, and `route_layer` skips it.
    Custom,
    /// Set by `any`: it is an ordinary handler for every method.
    Any,
}

macro_rules! methods {
    ($($name:ident $service:ident $method:ident)*) => {
        $(
            #[doc = concat!("Routes `", stringify!($method), "` requests to `handler`.")]
            pub fn $name<H: Handler<T, S>, T: 'static, S: 'static>(handler: H) -> MethodRouter<S> {
                on(MethodFilter::$method, handler)
            }

            #[doc = concat!("Routes `", stringify!($method), "` requests to `service`.")]
            pub fn $service<S: 'static>(service: impl Service) -> MethodRouter<S> {
                on_service(MethodFilter::$method, service)
            }
        )*

        impl<S: 'static> MethodRouter<S> {$(
            #[doc = concat!("Also routes `", stringify!($method), "` requests, to `handler`.")]
            #[track_caller]
            pub fn $name<H: Handler<T, S>, T: 'static>(self, handler: H) -> Self {
                self.on(MethodFilter::$method, handler)
            }

            #[doc = concat!("Also routes `", stringify!($method), "` requests, to `service`.")]
            #[track_caller]
            pub fn $service(self, service: impl Service) -> Self {
                self.on_service(MethodFilter::$method, service)
            }
        )*}
    };
}

methods! {
    get get_service GET
    head head_service HEAD
    post post_service POST
    put put_service PUT
    patch patch_service PATCH
    delete delete_service DELETE
    options options_service OPTIONS
    trace trace_service TRACE
    connect connect_service CONNECT
}

/// Routes the methods in `filter` to `handler`.
pub fn on<H: Handler<T, S>, T: 'static, S: 'static>(
    filter: MethodFilter,
    handler: H,
) -> MethodRouter<S> {
    MethodRouter::new().on(filter, handler)
}

/// Routes the methods in `filter` to `service`.
pub fn on_service<S: 'static>(filter: MethodFilter, service: impl Service) -> MethodRouter<S> {
    MethodRouter::new().on_service(filter, service)
}

/// Routes every method, standard or not, to `handler`.
pub fn any<H: Handler<T, S>, T: 'static, S: 'static>(handler: H) -> MethodRouter<S> {
    MethodRouter::with_fallback(Endpoint::from_handler(handler), FallbackKind::Any)
}

/// Routes every method, standard or not, to `service`.
pub fn any_service<S: 'static>(service: impl Service) -> MethodRouter<S> {
    MethodRouter::with_fallback(Endpoint::from_service(service), FallbackKind::Any)
}

impl<S: 'static> MethodRouter<S> {
    /// A router that responds to every method with 405.
    pub fn new() -> Self {
        let not_allowed = Route::in_place(|_| build_method_not_allowed_reply());
        Self::with_fallback(Endpoint::Ready(not_allowed), FallbackKind::Default)
    }

    fn with_fallback(fallback: Endpoint<S>, fallback_kind: FallbackKind) -> Self {
        Self {
            endpoints: Default::default(),
            fallback,
            fallback_kind,
        }
    }

    /// Also routes the methods in `filter`, to `handler`.
    ///
    /// # Panics
    /// If a method in `filter` already has a handler.
    #[track_caller]
    pub fn on<H: Handler<T, S>, T: 'static>(self, filter: MethodFilter, handler: H) -> Self {
        self.on_endpoint(filter, &Endpoint::from_handler(handler))
    }

    /// As [`on`](Self::on), for a service.
    #[track_caller]
    pub fn on_service(self, filter: MethodFilter, service: impl Service) -> Self {
        self.on_endpoint(filter, &Endpoint::from_service(service))
    }

    #[track_caller]
    fn on_endpoint(self, filter: MethodFilter, endpoint: &Endpoint<S>) -> Self {
        let endpoints =
            std::array::from_fn(|index| filter.contains_index(index).then(|| endpoint.clone()));
        self.merge(Self {
            endpoints,
            ..Self::new()
        })
    }

    /// Routes the methods that have no handler to `handler`, instead of responding with 405.
    pub fn fallback<H: Handler<T, S>, T: 'static>(self, handler: H) -> Self {
        Self {
            fallback: Endpoint::from_handler(handler),
            fallback_kind: FallbackKind::Custom,
            ..self
        }
    }

    /// As [`fallback`](Self::fallback), for a service.
    pub fn fallback_service(self, service: impl Service) -> Self {
        Self {
            fallback: Endpoint::from_service(service),
            fallback_kind: FallbackKind::Custom,
            ..self
        }
    }

    pub(super) fn or_fallback(self, fallback: &Endpoint<S>) -> Self {
        match self.fallback_kind {
            FallbackKind::Default => Self {
                fallback: fallback.clone(),
                fallback_kind: FallbackKind::Custom,
                ..self
            },
            _ => self,
        }
    }

    /// Adds the handlers of `other`.
    ///
    /// # Panics
    /// If both handle the same method, or both have a fallback.
    #[track_caller]
    pub fn merge(mut self, other: Self) -> Self {
        if let Err(method) = self.try_merge(other) {
            panic!("duplicate handler for {method}; remove one");
        }
        self
    }

    /// Adds the handlers of `other`, or returns the name of a method that both routers handle.
    pub(super) fn try_merge(&mut self, other: Self) -> Result<(), &'static str> {
        for ((existing, added), method) in
            self.endpoints.iter_mut().zip(other.endpoints).zip(METHODS)
        {
            if added.is_some_and(|added| existing.replace(added).is_some()) {
                return Err(method);
            }
        }
        match (self.fallback_kind, other.fallback_kind) {
            (_, FallbackKind::Default) => {}
            (FallbackKind::Default, _) => {
                (self.fallback, self.fallback_kind) = (other.fallback, other.fallback_kind)
            }
            _ => return Err("any method"),
        }
        Ok(())
    }

    /// Wraps the handlers added so far, and the 405 response, in `layer`.
    pub fn layer(self, layer: impl Layer) -> Self {
        let layer: Arc<dyn Layer> = Arc::new(layer);
        self.map(|endpoint| endpoint.layer(&layer))
    }

    /// Wraps the handlers added so far in `layer`, but not the 405 response.
    pub fn route_layer(mut self, layer: impl Layer) -> Self {
        let layer: Arc<dyn Layer> = Arc::new(layer);
        self.endpoints = self
            .endpoints
            .map(|slot| slot.map(|endpoint| endpoint.layer(&layer)));
        if self.fallback_kind == FallbackKind::Any {
            self.fallback = self.fallback.layer(&layer);
        }
        self
    }

    /// Supplies `state` to the handlers added so far.
    pub fn with_state<S2>(self, state: S) -> MethodRouter<S2> {
        let state = Arc::new(state);
        self.map(|endpoint| endpoint.with_state(&state))
    }

    pub(super) fn map<S2>(
        self,
        transform: impl Fn(Endpoint<S>) -> Endpoint<S2>,
    ) -> MethodRouter<S2> {
        MethodRouter {
            endpoints: self.endpoints.map(|slot| slot.map(&transform)),
            fallback: transform(self.fallback),
            fallback_kind: self.fallback_kind,
        }
    }

    pub(super) fn bind(self, state: &Arc<S>) -> MethodDispatcher {
        let mut endpoints = self
            .endpoints
            .map(|slot| slot.map(|endpoint| endpoint.bind(state)));
        if endpoints[HEAD_INDEX].is_none() {
            endpoints[HEAD_INDEX] = endpoints[GET_INDEX].clone();
        }
        let allowed = METHODS
            .iter()
            .zip(&endpoints)
            .filter(|(_, slot)| slot.is_some());
        let allowed: Vec<&str> = allowed.map(|(method, _)| *method).collect();
        let allow = allowed
            .join(",")
            .try_into()
            .expect("method names are valid in a header");
        MethodDispatcher {
            endpoints,
            fallback: self.fallback.bind(state),
            allow: (self.fallback_kind != FallbackKind::Any).then_some(allow),
        }
    }
}

impl<S: 'static> Default for MethodRouter<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Clone for MethodRouter<S> {
    fn clone(&self) -> Self {
        Self {
            endpoints: self.endpoints.clone(),
            fallback: self.fallback.clone(),
            fallback_kind: self.fallback_kind,
        }
    }
}

impl<S> fmt::Debug for MethodRouter<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let handled = METHODS
            .iter()
            .zip(&self.endpoints)
            .filter(|(_, slot)| slot.is_some());
        f.debug_set()
            .entries(handled.map(|(method, _)| method))
            .finish()
    }
}

/// A [`MethodRouter`] whose handlers are bound to their state.
pub(super) struct MethodDispatcher {
    endpoints: [Option<Route>; METHODS.len()],
    fallback: Route,
    allow: Option<HeaderValue>,
}

impl MethodDispatcher {
    #[inline]
    pub(super) fn get_route(&self, method_index: usize) -> &Route {
        let endpoint = self.endpoints.get(method_index).and_then(Option::as_ref);
        endpoint.unwrap_or(&self.fallback)
    }

    /// The methods that have an endpoint of their own.
    pub(super) fn list_methods(&self) -> Vec<&'static str> {
        let slots = METHODS.iter().zip(&self.endpoints);
        slots
            .filter_map(|(&method, slot)| slot.as_ref().map(|_| method))
            .collect()
    }

    #[inline]
    pub(super) fn serve(&self, routed: &mut Routed<'_, '_>) -> Reply {
        match self
            .endpoints
            .get(get_method_index(routed.incoming.method()))
        {
            Some(Some(route)) => route.serve(routed),
            _ => self.serve_fallback(routed),
        }
    }

    #[inline(never)]
    fn serve_fallback(&self, routed: &mut Routed<'_, '_>) -> Reply {
        let mut reply = self.fallback.serve(routed);
        if let Some(allow) = &self.allow
            && reply.status == StatusCode::METHOD_NOT_ALLOWED
        {
            reply
                .headers_mut()
                .entry(ALLOW)
                .or_insert_with(|| allow.clone());
        }
        reply
    }
}
