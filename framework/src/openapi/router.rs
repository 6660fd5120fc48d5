//! A router and its description, built together.

use std::fmt;

use utoipa::__dev::{SchemaReferences, Tags};
use utoipa::openapi::{HttpMethod, OpenApi};

use super::description::Description;
use crate::response::ProblemDetails;
use crate::routing::handler::Handler;
use crate::routing::{Layer, MethodFilter, MethodRouter, Router, on};

/// Handlers with their descriptions: the value of [`routes!`](super::routes).
#[must_use]
pub struct Routes<S> {
    handlers: Vec<(String, MethodRouter<S>)>,
    description: Description,
}

impl<S> Default for Routes<S> {
    fn default() -> Self {
        Self {
            handlers: Vec::new(),
            description: Description::default(),
        }
    }
}

impl<S: 'static> Routes<S> {
    /// `P` is the type that `#[utoipa::path]` generated for `handler`.
    #[doc(hidden)]
    pub fn add_handler<P, T: 'static>(mut self, handler: impl Handler<T, S>) -> Self
    where
        P: utoipa::Path + SchemaReferences + Tags<'static>,
    {
        let (path, mut operation) = (P::path(), P::operation());
        // utoipa's own convention for the root of a nested router is the empty path.
        let path = if path.is_empty() { "/".into() } else { path };
        for tag in P::tags() {
            operation.tags.get_or_insert_default().push(tag.into());
        }
        for method in P::methods() {
            let route = on(get_method_filter(&method), handler.clone());
            self.handlers.push((path.clone(), route));
            self.description
                .add_operation(path.clone(), method, operation.clone());
        }
        let mut schemas = Vec::new();
        P::schemas(&mut schemas);
        self.description.add_schemas(schemas);
        self
    }

    /// Wraps only these handlers in `layer`.
    pub fn layer(mut self, layer: impl Layer + Clone) -> Self {
        let wrap = |(path, route): (_, MethodRouter<S>)| (path, route.route_layer(layer.clone()));
        self.handlers = self.handlers.into_iter().map(wrap).collect();
        self
    }
}

impl<S> fmt::Debug for Routes<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.handlers).finish()
    }
}

fn get_method_filter(method: &HttpMethod) -> MethodFilter {
    match method {
        HttpMethod::Get => MethodFilter::GET,
        HttpMethod::Post => MethodFilter::POST,
        HttpMethod::Put => MethodFilter::PUT,
        HttpMethod::Delete => MethodFilter::DELETE,
        HttpMethod::Options => MethodFilter::OPTIONS,
        HttpMethod::Head => MethodFilter::HEAD,
        HttpMethod::Patch => MethodFilter::PATCH,
        HttpMethod::Trace => MethodFilter::TRACE,
    }
}

/// A [`Router`] that also builds its OpenAPI description.
///
/// Add the described routes here, and anything else to the `Router` that
/// [`split_for_parts`](Self::split_for_parts) returns.
#[must_use]
pub struct OpenApiRouter<S = ()> {
    router: Router<S>,
    description: Description,
}

impl<S: Send + Sync + 'static> OpenApiRouter<S> {
    /// A router with no routes, whose description has no title.
    pub fn new() -> Self {
        Router::new().into()
    }

    /// A router whose description starts as `base`: its title, version and security schemes.
    pub fn with_openapi(base: OpenApi) -> Self {
        Self {
            router: Router::new(),
            description: base.into(),
        }
    }

    /// Routes and describes the handlers of `routes!(..)`, whose paths may differ.
    ///
    /// # Panics
    /// As [`Router::route`].
    #[track_caller]
    pub fn routes(mut self, routes: Routes<S>) -> Self {
        for (path, route) in routes.handlers {
            self.router = self.router.route(&path, route);
        }
        self.description.merge(None, routes.description);
        self
    }

    /// As [`Router::route`]. The route is not described.
    #[track_caller]
    pub fn route(mut self, path: &str, methods: MethodRouter<S>) -> Self {
        self.router = self.router.route(path, methods);
        self
    }

    /// As [`Router::nest`]. The described paths get `prefix` too.
    #[track_caller]
    pub fn nest(mut self, prefix: &str, other: Self) -> Self {
        self.router = self.router.nest(prefix, other.router);
        self.description.merge(Some(prefix), other.description);
        self
    }

    /// As [`Router::merge`].
    #[track_caller]
    pub fn merge(mut self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self.router = self.router.merge(other.router);
        self.description.merge(None, other.description);
        self
    }

    /// As [`Router::layer`].
    pub fn layer(mut self, layer: impl Layer) -> Self {
        self.router = self.router.layer(layer);
        self
    }

    /// As [`Router::route_layer`].
    #[track_caller]
    pub fn route_layer(mut self, layer: impl Layer) -> Self {
        self.router = self.router.route_layer(layer);
        self
    }

    /// Formats errors as [`ProblemDetails`], as [`Router::map_error`] does, and describes them as
    /// the `4XX` and `5XX` responses of every operation.
    pub fn problem_details(mut self) -> Self {
        self.router = self.router.map_error(ProblemDetails::from);
        self.description.has_problem_details = true;
        self
    }

    /// As [`Router::with_state`].
    pub fn with_state<S2>(self, state: S) -> OpenApiRouter<S2> {
        OpenApiRouter {
            router: self.router.with_state(state),
            description: self.description,
        }
    }

    /// The router and its description.
    ///
    /// A path parameter that no attribute declares is described as a string, and a response without
    /// a description gets its reason phrase. If several operations have one `operationId`, each gets
    /// its method and path appended.
    ///
    /// # Panics
    /// If the description refers to a schema name that two different types have.
    #[track_caller]
    pub fn split_for_parts(self) -> (Router<S>, OpenApi) {
        (self.router, self.description.into_openapi())
    }
}

impl<S: Send + Sync + 'static> Default for OpenApiRouter<S> {
    fn default() -> Self {
        Self::new()
    }
}

/// None of the routes of `router` is described.
impl<S> From<Router<S>> for OpenApiRouter<S> {
    fn from(router: Router<S>) -> Self {
        let description = Description::default();
        Self {
            router,
            description,
        }
    }
}

impl<S> fmt::Debug for OpenApiRouter<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.router.fmt(f)
    }
}
