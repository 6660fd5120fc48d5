use http::{Method, StatusCode};

use super::Layer;
use crate::Incoming;
use crate::request::origin::{is_same_host, normalize_origin};
use crate::response::{HttpError, HttpErrorKind, IntoResponse};
use crate::routing::{Route, Service};

/// Rejects cross-origin browser requests that can change state, with 403. This prevents cross-site
/// request forgery without tokens.
///
/// `GET`, `HEAD` and `OPTIONS` always pass, so they must have no side effects. Another request
/// passes if one of these holds:
///
/// - `Sec-Fetch-Site` is `same-origin`, or `none` (the user started the request).
/// - Its `Origin` was given to [`trust_origin`](Self::trust_origin).
/// - It has no `Sec-Fetch-Site`, as over plain HTTP, and `Origin` has the same host and port as `Host`.
/// - It has neither header, so it is not from a browser.
///
/// To exempt a route, add it after the layer.
///
/// ```
/// use tambour::{Router, middleware::CrossOriginProtectionLayer, routing::post, test::TestClient};
///
/// let protection = CrossOriginProtectionLayer::new().trust_origin("https://admin.example");
/// let client = TestClient::new(Router::new().route("/", post(|| "saved")).layer(protection));
/// assert_eq!(client.post("/").header("sec-fetch-site", "cross-site").send().status(), 403);
/// assert_eq!(client.post("/").header("sec-fetch-site", "same-origin").send().status(), 200);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossOriginProtectionLayer {
    trusted_origins: Vec<String>,
}

impl CrossOriginProtectionLayer {
    /// Trusts no other origin.
    pub fn new() -> Self {
        Self::default()
    }

    /// Also accepts requests from `origin`, such as `https://admin.example`.
    ///
    /// # Panics
    /// If `origin` is not `scheme://host` or `scheme://host:port`.
    #[track_caller]
    pub fn trust_origin(mut self, origin: impl AsRef<str>) -> Self {
        let origin = normalize_origin(origin.as_ref());
        assert!(
            origin != "null",
            "the origin `null` cannot be trusted, because any site can send it"
        );
        self.trusted_origins.push(origin);
        self
    }

    fn is_allowed(&self, request: &Incoming<'_>) -> bool {
        if matches!(
            *request.method(),
            Method::GET | Method::HEAD | Method::OPTIONS
        ) {
            return true;
        }
        let origin = request.header("origin");
        let is_same_origin = match request.header("sec-fetch-site") {
            Some(site) => matches!(site, b"same-origin" | b"none"),
            None => origin.is_none_or(|origin| {
                request
                    .header("host")
                    .is_some_and(|host| is_same_host(origin, host))
            }),
        };
        is_same_origin
            || self
                .trusted_origins
                .iter()
                .any(|trusted| origin == Some(trusted.as_bytes()))
    }
}

impl Layer for CrossOriginProtectionLayer {
    fn layer(&self, inner: Route) -> Route {
        let policy = self.clone();
        Route::in_place(move |routed| {
            if policy.is_allowed(routed.incoming) {
                return inner.serve(routed);
            }
            let message = "Cross-origin request rejected: its `Origin` is not this server or a trusted origin";
            HttpError::new(StatusCode::FORBIDDEN, HttpErrorKind::CrossOrigin, message).into_reply()
        })
    }
}
