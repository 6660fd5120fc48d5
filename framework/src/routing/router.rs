use std::fmt;
use std::panic::Location;
use std::sync::{Arc, OnceLock};

use super::Layer;
use super::error_mapper::ErrorMapper;
use super::handler::Handler;
use super::load_group::LoadGroups;
use super::route::Endpoint;
use super::table::{Entry, Table, Target};
use super::{App, MethodRouter, Route, Service, any, any_service};
use crate::Incoming;
use crate::extract::Request;
use crate::request::pattern::{Pattern, join_paths};
use crate::response::{HttpError, IntoResponse, Response, build_not_found_reply};

/// Maps paths to handlers.
///
/// `S` is the state that its handlers still need; [`with_state`](Self::with_state) supplies it, and
/// only a `Router<()>` can be served.
///
/// ```
/// use tambour::extract::Path;
/// use tambour::{Router, routing::get, test::TestClient};
///
/// let users = Router::new().route("/{id}", get(|Path(id): Path<u32>| format!("user {id}")));
/// let app = Router::new().route("/", get(|| "home")).nest("/users", users);
///
/// assert_eq!(TestClient::new(app).get("/users/7").send().text(), "user 7");
/// ```
#[must_use]
pub struct Router<S = ()> {
    routes: Table<S>,
    /// The fallbacks of nested routers, tried when no route matches.
    nested_fallbacks: Table<S>,
    fallback: MethodRouter<S>,
    has_custom_fallback: bool,
    error_mapper: Option<ErrorMapper>,
    rejects_v07_syntax: bool,
    /// Built when the router is first called as a [`Service`]; cleared by any change.
    app: OnceLock<Box<App>>,
}

impl<S: Send + Sync + 'static> Router<S> {
    /// A router that responds to every request with 404.
    pub fn new() -> Self {
        Self {
            routes: Table::new(),
            nested_fallbacks: Table::new(),
            fallback: any_service(Route::in_place(|_| build_not_found_reply())),
            has_custom_fallback: false,
            error_mapper: None,
            rejects_v07_syntax: true,
            app: OnceLock::new(),
        }
    }

    /// Routes `path`.
    ///
    /// `{name}` captures one segment, or the middle of one as in `/v{number}.zip`; `{*name}` at the
    /// end captures the rest. Read them with [`Path`](crate::extract::Path). A literal segment has
    /// priority over a parameter, and a trailing slash is significant. Percent-encoding is not:
    /// `/%7Eada` matches `/~ada`. An encoded slash never separates segments.
    ///
    /// # Panics
    /// If the path is malformed, or a request could match both it and an earlier route. The message
    /// names both and where they were added.
    #[track_caller]
    pub fn route(self, path: &str, methods: MethodRouter<S>) -> Self {
        self.add_entry(path, false, methods)
    }

    /// Routes every method at `path` to `service`.
    #[track_caller]
    pub fn route_service(self, path: &str, service: impl Service) -> Self {
        self.route(path, any_service(service))
    }

    /// Adds the routes of `router` under `prefix`.
    ///
    /// Its handlers and middleware see the URI without the prefix; the full URI is
    /// [`OriginalUri`](crate::extract::OriginalUri). If it has no fallback, this router's applies.
    ///
    /// # Panics
    /// As [`route`](Self::route), and if `prefix` is `/` or has a wildcard.
    #[track_caller]
    pub fn nest(mut self, prefix: &str, router: Self) -> Self {
        self.check_prefix(prefix);
        // A router that formats its errors also formats the 404s under its prefix.
        let needs_fallback = router.has_custom_fallback || router.error_mapper.is_some();
        let mut router = router.apply_error_mapper().layer(StripPrefix::new(prefix));
        if needs_fallback {
            router.nested_fallbacks.entries.push(Entry {
                path: String::new(),
                is_mount: true,
                nested_prefix: None,
                methods: router.fallback,
                location: Location::caller(),
            });
        }
        let add_prefix = |entry: Entry<S>| Entry {
            path: join_paths(prefix, &entry.path),
            nested_prefix: Some(join_paths(
                prefix,
                entry.nested_prefix.as_deref().unwrap_or(""),
            )),
            ..entry
        };
        for entry in router.routes.entries {
            self.routes.insert(add_prefix(entry));
        }
        for entry in router.nested_fallbacks.entries {
            self.nested_fallbacks.insert(add_prefix(entry));
        }
        self.invalidate_app()
    }

    /// Routes `prefix` and every path under it to `service`, which sees the URI without the prefix.
    #[track_caller]
    pub fn nest_service(self, prefix: &str, service: impl Service) -> Self {
        self.check_prefix(prefix);
        self.add_entry(
            prefix,
            true,
            any_service(service).layer(StripPrefix::new(prefix)),
        )
    }

    /// Adds the routes of `other`, each with its existing layers.
    ///
    /// # Panics
    /// If two routes conflict, or both routers have a fallback.
    #[track_caller]
    pub fn merge(mut self, other: impl Into<Self>) -> Self {
        let other = other.into().apply_error_mapper();
        assert!(
            !(self.has_custom_fallback && other.has_custom_fallback),
            "both merged routers have a fallback; call `reset_fallback` on one"
        );
        for entry in other.routes.entries {
            self.routes.insert(entry);
        }
        for entry in other.nested_fallbacks.entries {
            self.nested_fallbacks.insert(entry);
        }
        if other.has_custom_fallback {
            (self.fallback, self.has_custom_fallback) = (other.fallback, true);
        }
        self.invalidate_app()
    }

    /// Routes requests that match no route to `handler`, instead of responding with 404.
    pub fn fallback<H: Handler<T, S>, T: 'static>(self, handler: H) -> Self {
        Self {
            fallback: any(handler),
            has_custom_fallback: true,
            ..self
        }
        .invalidate_app()
    }

    /// As [`fallback`](Self::fallback), for a service.
    pub fn fallback_service(self, service: impl Service) -> Self {
        Self {
            fallback: any_service(service),
            has_custom_fallback: true,
            ..self
        }
        .invalidate_app()
    }

    /// Restores the default fallback, which responds with 404.
    pub fn reset_fallback(self) -> Self {
        Self {
            fallback: Self::new().fallback,
            has_custom_fallback: false,
            ..self
        }
        .invalidate_app()
    }

    /// Calls `handler` instead of responding with 405, on the routes added so far.
    pub fn method_not_allowed_fallback<H: Handler<T, S>, T: 'static>(mut self, handler: H) -> Self {
        let fallback = Endpoint::from_handler(handler);
        self.routes = self
            .routes
            .map_methods(|methods| methods.or_fallback(&fallback));
        self.invalidate_app()
    }

    /// Wraps the routes added so far, and the fallback, in `layer`. The layer added last runs
    /// first.
    pub fn layer(self, layer: impl Layer) -> Self {
        let layer: Arc<dyn Layer> = Arc::new(layer);
        self.map(|endpoint| endpoint.layer(&layer))
    }

    /// Wraps the routes added so far in `layer`, but not the fallback: an authorization check then
    /// does not turn 404 into 401.
    ///
    /// # Panics
    /// If there are no routes yet, since the layer would have no effect.
    #[track_caller]
    pub fn route_layer(mut self, layer: impl Layer) -> Self {
        assert!(
            self.has_routes(),
            "`route_layer` wraps only the routes added before it, and there are none; add them first"
        );
        let layer: Arc<dyn Layer> = Arc::new(layer);
        self.routes = self.routes.map(|endpoint| endpoint.layer(&layer));
        self.invalidate_app()
    }

    /// Formats every error response that the framework produces for this router: rejections, 404,
    /// 405, the errors of the built-in layers, errors that handlers return as `io::Error`,
    /// `BoxError` or [`HttpError`], and panics.
    ///
    /// It applies outside all layers, to routes added before and after this call. The response
    /// keeps headers such as `Allow` and `Retry-After`, and the error's status unless `format` sets
    /// one other than 200. A nested or merged router can have its own `map_error`, which then takes
    /// priority for its routes and for the 404s under its prefix.
    ///
    /// ```
    /// use tambour::response::{HttpError, ProblemDetails};
    /// use tambour::{Json, Router, test::TestClient};
    ///
    /// let rfc_9457: Router = Router::new().map_error(ProblemDetails::from);
    /// let custom = Router::new().map_error(|error: HttpError| Json([error.kind().as_str()]));
    ///
    /// let response = TestClient::new(custom).get("/missing").send();
    /// assert_eq!(response.status(), 404);
    /// assert_eq!(response.text(), r#"["not_found"]"#);
    /// ```
    pub fn map_error<R: IntoResponse>(
        mut self,
        format: impl Fn(HttpError) -> R + Send + Sync + 'static,
    ) -> Self {
        self.error_mapper = Some(ErrorMapper::new(format));
        self.invalidate_app()
    }

    /// Supplies the handlers added so far with the value that [`State`](crate::extract::State)
    /// extracts.
    pub fn with_state<S2>(self, state: S) -> Router<S2> {
        let state = Arc::new(state);
        self.map(|endpoint| endpoint.with_state(&state))
    }

    /// Whether any route has been added.
    pub fn has_routes(&self) -> bool {
        !self.routes.entries.is_empty()
    }

    /// Allows segments that start with `:` or `*`, which are otherwise rejected as the parameter
    /// syntax of other routers.
    pub fn without_v07_checks(self) -> Self {
        Self {
            rejects_v07_syntax: false,
            ..self
        }
    }

    #[track_caller]
    fn add_entry(mut self, path: &str, is_mount: bool, methods: MethodRouter<S>) -> Self {
        self.check_path(path);
        self.routes.insert(Entry {
            path: path.to_owned(),
            is_mount,
            nested_prefix: is_mount.then(|| path.to_owned()),
            methods,
            location: Location::caller(),
        });
        self.invalidate_app()
    }

    #[track_caller]
    fn check_path(&self, path: &str) {
        assert!(
            path.starts_with('/'),
            "the path `{path}` must start with `/`"
        );
        assert!(
            !(self.rejects_v07_syntax && (path.contains("/:") || path.contains("/*"))),
            "the path `{path}` has a segment that starts with `:` or `*`; write a parameter as \
             `{{name}}` and a wildcard as `{{*name}}`, or call `without_v07_checks` to match it literally"
        );
    }

    #[track_caller]
    fn check_prefix(&self, prefix: &str) {
        assert!(
            !matches!(prefix, "" | "/"),
            "cannot nest at the root path; use `merge` or `fallback_service`"
        );
        assert!(
            !prefix.contains("{*"),
            "the prefix `{prefix}` cannot have a wildcard"
        );
        self.check_path(prefix);
    }

    /// Wraps every route in the error mapper, once no more routes or layers can be added.
    fn apply_error_mapper(mut self) -> Self {
        match self.error_mapper.take() {
            Some(mapper) => self.layer(mapper),
            None => self,
        }
    }

    fn invalidate_app(self) -> Self {
        Self {
            app: OnceLock::new(),
            ..self
        }
    }

    fn map<S2>(self, transform: impl Fn(Endpoint<S>) -> Endpoint<S2>) -> Router<S2> {
        Router {
            routes: self.routes.map(&transform),
            nested_fallbacks: self.nested_fallbacks.map(&transform),
            fallback: self.fallback.map(&transform),
            has_custom_fallback: self.has_custom_fallback,
            error_mapper: self.error_mapper,
            rejects_v07_syntax: self.rejects_v07_syntax,
            app: OnceLock::new(),
        }
    }
}

impl Router {
    #[doc(hidden)]
    pub fn into_app(mut self) -> App {
        self = self.apply_error_mapper();
        let state = Arc::new(());
        App {
            trusted_proxies: Vec::new(),
            routes: self.routes.bind(&state, false),
            nested_fallbacks: self.nested_fallbacks.bind(&state, true),
            fallback: Target {
                pattern: Pattern::intern("(fallback)", None, true),
                dispatcher: self.fallback.bind(&state),
                load_groups: LoadGroups::allocate(self.has_custom_fallback),
            },
        }
    }
}

/// A router that passes every request to `route`.
impl From<Route> for Router {
    fn from(route: Route) -> Self {
        Self::new().fallback_service(route)
    }
}

impl Service for Router {
    fn call(&self, request: Request) -> Response {
        let app = self.app.get_or_init(|| Box::new(self.clone().into_app()));
        app.call_nested(&mut Incoming::from(request)).into()
    }
}

impl<S: Send + Sync + 'static> Default for Router<S> {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Clone for Router<S> {
    fn clone(&self) -> Self {
        Self {
            routes: self.routes.clone(),
            nested_fallbacks: self.nested_fallbacks.clone(),
            fallback: self.fallback.clone(),
            error_mapper: self.error_mapper.clone(),
            app: OnceLock::new(),
            ..*self
        }
    }
}

impl<S> fmt::Debug for Router<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.routes.entries.iter();
        f.debug_map()
            .entries(entries.map(|entry| (&entry.path, &entry.methods)))
            .finish()
    }
}

/// Strips this many leading path segments for the inner route.
struct StripPrefix(usize);

impl StripPrefix {
    fn new(prefix: &str) -> Self {
        Self(prefix.trim_end_matches('/').matches('/').count())
    }
}

impl Layer for StripPrefix {
    fn layer(&self, inner: Route) -> Route {
        let count = self.0;
        Route::in_place(move |routed| {
            routed.strip_prefix_segments(count);
            inner.serve(routed)
        })
    }
}
