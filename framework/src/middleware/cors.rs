//! Cross-origin resource sharing.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::header::{self, ORIGIN, VARY};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};

use super::Layer;
use crate::Reply;
use crate::request::origin::normalize_origin;
use crate::routing::{Route, Routed, Service};

/// Lets pages from other origins call the routes that it wraps, and responds to their preflight
/// requests.
///
/// By default it allows nothing. Add it with `layer`, outside any authentication: browsers send
/// preflights without credentials.
///
/// ```
/// use tambour::http::{HeaderValue, Method, header};
/// use tambour::{Router, middleware::CorsLayer, routing::put};
///
/// let cors = CorsLayer::new()
///     .allow_origin(HeaderValue::from_static("https://app.example"))
///     .allow_methods([Method::GET, Method::PUT])
///     .allow_headers([header::CONTENT_TYPE]);
/// let app: Router = Router::new().route("/note", put(|| "saved")).layer(cors);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CorsLayer {
    origin: AllowOrigin,
    methods: List,
    headers: List,
    exposed_headers: List,
    allows_credentials: bool,
    max_age: Option<HeaderValue>,
}

/// The wildcard `*`.
#[derive(Clone, Copy, Debug)]
pub struct Any;

const WILDCARD: HeaderValue = HeaderValue::from_static("*");

impl CorsLayer {
    /// Allows nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Allows any origin, method and header, without credentials: suitable for a public API.
    pub fn permissive() -> Self {
        Self::new()
            .allow_origin(Any)
            .allow_methods(Any)
            .allow_headers(Any)
            .expose_headers(Any)
    }

    /// Allows any origin with credentials, so any site can act as your users: for development only.
    pub fn very_permissive() -> Self {
        Self::new()
            .allow_origin(AllowOrigin::mirror_request())
            .allow_methods(List::mirror_request())
            .allow_headers(List::mirror_request())
            .allow_credentials(true)
    }

    /// Sets the origins: [`Any`], one `HeaderValue`, a list of them, or an [`AllowOrigin`].
    pub fn allow_origin(self, origin: impl Into<AllowOrigin>) -> Self {
        Self {
            origin: origin.into(),
            ..self
        }
    }

    /// Sets the methods: [`Any`], one, or a list.
    pub fn allow_methods(self, methods: impl Into<AllowMethods>) -> Self {
        Self {
            methods: methods.into(),
            ..self
        }
    }

    /// Sets the headers that a page may send: [`Any`] or a list.
    pub fn allow_headers(self, headers: impl Into<AllowHeaders>) -> Self {
        Self {
            headers: headers.into(),
            ..self
        }
    }

    /// Sets the headers that a page may read: [`Any`] or a list.
    pub fn expose_headers(self, headers: impl Into<ExposeHeaders>) -> Self {
        Self {
            exposed_headers: headers.into(),
            ..self
        }
    }

    /// Whether a page may send cookies. Browsers reject this together with [`Any`], so that
    /// combination panics at start-up.
    pub fn allow_credentials(self, allows_credentials: bool) -> Self {
        Self {
            allows_credentials,
            ..self
        }
    }

    /// Sets how long a browser may cache a preflight response.
    pub fn max_age(self, age: Duration) -> Self {
        Self {
            max_age: Some(age.as_secs().into()),
            ..self
        }
    }

    fn validate(&self) {
        let wildcards = [
            ("allow_origin", matches!(self.origin.0, Origins::Any)),
            ("allow_methods", self.methods.is_any()),
            ("allow_headers", self.headers.is_any()),
            ("expose_headers", self.exposed_headers.is_any()),
        ];
        for (setting, is_any) in wildcards {
            assert!(
                !(is_any && self.allows_credentials),
                "browsers reject `{setting}(Any)` with `allow_credentials(true)`; use a list"
            );
        }
    }

    fn serve(&self, routed: &mut Routed<'_, '_>, inner: &Route) -> Reply {
        let origin = self.origin.resolve(routed);
        let is_allowed = origin.is_some();
        let get_header = |name| routed.incoming.header(name);
        let is_preflight = routed.incoming.method() == Method::OPTIONS
            && get_header(header::ACCESS_CONTROL_REQUEST_METHOD).is_some();

        let mut reply;
        if is_preflight {
            reply = Reply::default();
            let methods = self
                .methods
                .resolve(get_header(header::ACCESS_CONTROL_REQUEST_METHOD));
            let headers = self
                .headers
                .resolve(get_header(header::ACCESS_CONTROL_REQUEST_HEADERS));
            if is_allowed {
                set_header(&mut reply, header::ACCESS_CONTROL_ALLOW_METHODS, methods);
                set_header(&mut reply, header::ACCESS_CONTROL_ALLOW_HEADERS, headers);
                set_header(
                    &mut reply,
                    header::ACCESS_CONTROL_MAX_AGE,
                    self.max_age.clone(),
                );
            }
            let vary = "origin, access-control-request-method, access-control-request-headers";
            reply
                .headers_mut()
                .append(VARY, HeaderValue::from_static(vary));
        } else {
            reply = inner.serve(routed);
            let exposed_headers = self.exposed_headers.resolve(None).filter(|_| is_allowed);
            set_header(
                &mut reply,
                header::ACCESS_CONTROL_EXPOSE_HEADERS,
                exposed_headers,
            );
            if !matches!(self.origin.0, Origins::Any) {
                reply
                    .headers_mut()
                    .append(VARY, HeaderValue::from_static("origin"));
            }
        }
        let credentials =
            (is_allowed && self.allows_credentials).then(|| HeaderValue::from_static("true"));
        set_header(
            &mut reply,
            header::ACCESS_CONTROL_ALLOW_CREDENTIALS,
            credentials,
        );
        set_header(&mut reply, header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        reply
    }
}

fn set_header(reply: &mut Reply, name: HeaderName, value: Option<HeaderValue>) {
    if let Some(value) = value {
        reply.headers_mut().insert(name, value);
    }
}

impl Layer for CorsLayer {
    fn layer(&self, inner: Route) -> Route {
        self.validate();
        let policy = self.clone();
        Route::in_place(move |routed| policy.serve(routed, &inner))
    }
}

/// The allowed origins.
#[derive(Clone)]
pub struct AllowOrigin(Origins);

type Predicate = dyn Fn(&HeaderValue, &Parts) -> bool + Send + Sync;

#[derive(Clone)]
enum Origins {
    Any,
    Mirror,
    List(Arc<[String]>),
    Predicate(Arc<Predicate>),
}

impl AllowOrigin {
    /// Every origin.
    pub fn any() -> Self {
        Self(Origins::Any)
    }

    /// One origin, such as `https://app.example`.
    pub fn exact(origin: HeaderValue) -> Self {
        Self::list([origin])
    }

    /// These origins. Letter case, a default port and a trailing slash are ignored.
    ///
    /// # Panics
    /// If one is not an origin, such as a host without a scheme or a URL with a path.
    #[track_caller]
    pub fn list(origins: impl IntoIterator<Item = HeaderValue>) -> Self {
        let mut normalized = Vec::new();
        for origin in origins {
            if origin == WILDCARD {
                return Self::any();
            }
            normalized.push(normalize_origin(&String::from_utf8_lossy(
                origin.as_bytes(),
            )));
        }
        Self(Origins::List(normalized.into()))
    }

    /// The origins that `predicate` accepts.
    pub fn predicate(
        predicate: impl Fn(&HeaderValue, &Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self(Origins::Predicate(Arc::new(predicate)))
    }

    /// Every origin, by name, which unlike [`any`](Self::any) works with credentials.
    pub fn mirror_request() -> Self {
        Self(Origins::Mirror)
    }

    fn resolve(&self, routed: &mut Routed<'_, '_>) -> Option<HeaderValue> {
        let origin = || HeaderValue::from_bytes(routed.incoming.header(ORIGIN)?).ok();
        match &self.0 {
            Origins::Any => Some(WILDCARD),
            Origins::Mirror => origin(),
            Origins::List(list) => origin().filter(|origin| {
                list.iter()
                    .any(|allowed| allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
            }),
            Origins::Predicate(predicate) => {
                origin().filter(|origin| predicate(origin, routed.parts()))
            }
        }
    }
}

impl Default for AllowOrigin {
    fn default() -> Self {
        Self::list([])
    }
}

impl fmt::Debug for AllowOrigin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AllowOrigin").finish_non_exhaustive()
    }
}

/// The methods that a page may use.
pub type AllowMethods = List;
/// The headers that a page may send.
pub type AllowHeaders = List;
/// The headers that a page may read.
pub type ExposeHeaders = List;

/// A list of methods or of header names.
#[derive(Clone, Debug, Default)]
pub struct List {
    fixed: Option<HeaderValue>,
    mirrors_request: bool,
}

impl List {
    /// Every name.
    pub fn any() -> Self {
        Self {
            fixed: Some(WILDCARD),
            mirrors_request: true,
        }
    }

    /// These names.
    ///
    /// # Panics
    /// If one has a character that a header cannot hold.
    #[allow(clippy::self_named_constructors)]
    pub fn list(names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let names: Vec<String> = names
            .into_iter()
            .map(|name| name.as_ref().to_owned())
            .collect();
        let joined = || {
            names
                .join(",")
                .try_into()
                .expect("a CORS list has a control character")
        };
        Self {
            fixed: (!names.is_empty()).then(joined),
            mirrors_request: false,
        }
    }

    /// The names that the preflight requests, which unlike [`any`](Self::any) works with
    /// credentials.
    pub fn mirror_request() -> Self {
        Self {
            fixed: None,
            mirrors_request: true,
        }
    }

    fn is_any(&self) -> bool {
        self.fixed == Some(WILDCARD)
    }

    /// `Any` also mirrors the request, because browsers do not apply `*` to `Authorization`.
    fn resolve(&self, requested: Option<&[u8]>) -> Option<HeaderValue> {
        let mirrored = requested
            .filter(|_| self.mirrors_request)
            .and_then(|requested| requested.try_into().ok());
        mirrored.or_else(|| self.fixed.clone())
    }
}

macro_rules! impl_conversions {
    ($([$($generics:tt)*] $from:ty => $to:ty, |$value:pat_param| $convert:expr;)*) => {$(
        impl<$($generics)*> From<$from> for $to {
            fn from($value: $from) -> Self {
                $convert
            }
        }
    )*};
}

impl_conversions! {
    [] Any => AllowOrigin, |Any| Self::any();
    [] HeaderValue => AllowOrigin, |origin| Self::exact(origin);
    [] Vec<HeaderValue> => AllowOrigin, |origins| Self::list(origins);
    [const N: usize] [HeaderValue; N] => AllowOrigin, |origins| Self::list(origins);
    [] Any => List, |Any| Self::any();
    [] Method => List, |method| Self::list([method]);
    [T: AsRef<str>] Vec<T> => List, |names| Self::list(names);
    [T: AsRef<str>, const N: usize] [T; N] => List, |names| Self::list(names);
}
