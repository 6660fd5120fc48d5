use std::cell::Cell;
use std::fmt;
use std::hash::{BuildHasher, RandomState};

use http::request::Parts;
use http::{HeaderName, HeaderValue};

use super::Layer;
use crate::extract::rejection::ExtensionRejection;
use crate::extract::{Extension, FromRequestParts, Request};
use crate::routing::{Route, Service};

/// Assigns each request an id, in its `x-request-id` header, its response's, and [`RequestId`].
///
/// An id in the request is kept if it is at most 128 letters, digits and `-_.:=+/`. Add the layer
/// after [`TraceLayer`](super::TraceLayer), so that it runs first and the id is logged.
///
/// ```
/// use tambour::middleware::{RequestId, RequestIdLayer};
/// use tambour::{Router, routing::get, test::TestClient};
///
/// let app = Router::new().route("/", get(|id: RequestId| id.to_string())).layer(RequestIdLayer::new());
/// let response = TestClient::new(app).get("/").send();
/// let header = response.headers()["x-request-id"].clone();
/// assert_eq!(header, response.text());
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct RequestIdLayer(HeaderName);

impl RequestIdLayer {
    /// Uses the header `x-request-id`.
    pub fn new() -> Self {
        Self(HeaderName::from_static("x-request-id"))
    }

    /// Uses another header.
    pub fn header(self, name: HeaderName) -> Self {
        Self(name)
    }
}

impl Default for RequestIdLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl Layer for RequestIdLayer {
    fn layer(&self, inner: Route) -> Route {
        let name = self.0.clone();
        Route::from_fn(move |mut request: Request| {
            let received = request
                .headers()
                .get(&name)
                .filter(|id| is_valid_id(id.as_bytes()));
            let id = received.cloned().unwrap_or_else(generate_uuid);
            request.headers_mut().insert(&name, id.clone());
            request.extensions_mut().insert(RequestId(id.clone()));
            let mut response = inner.call(request);
            response.headers_mut().insert(&name, id);
            response
        })
    }
}

fn is_valid_id(id: &[u8]) -> bool {
    (1..=128).contains(&id.len())
        && id
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:=+/".contains(byte))
}

/// A version 4 UUID, from a counter hashed under a random key: it needs no system call and no
/// shared state.
fn generate_uuid() -> HeaderValue {
    thread_local! {
        static GENERATOR: (RandomState, Cell<u64>) = (RandomState::new(), Cell::new(0));
    }
    let mut bits = GENERATOR.with(|(key, counter)| {
        let count = counter.replace(counter.get() + 2);
        u128::from(key.hash_one(count)) << 64 | u128::from(key.hash_one(count + 1))
    });
    let text = b"xxxxxxxx-xxxx-4xxx-yxxx-xxxxxxxxxxxx".map(|placeholder| {
        let digits: &[u8] = match placeholder {
            b'x' => b"0123456789abcdef",
            b'y' => b"89ab",
            _ => return placeholder,
        };
        let digit = digits[bits as usize & (digits.len() - 1)];
        bits >>= 4;
        digit
    });
    HeaderValue::from_bytes(&text).expect("hex digits are valid in a header")
}

/// The id that [`RequestIdLayer`] assigned to the request. It is an extractor, and is in the
/// extensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RequestId(HeaderValue);

impl RequestId {
    /// The id as text.
    pub fn as_str(&self) -> &str {
        self.0.to_str().unwrap_or_default()
    }

    /// The id, to forward to another service.
    pub fn header_value(&self) -> &HeaderValue {
        &self.0
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl<S> FromRequestParts<S> for RequestId {
    type Rejection = ExtensionRejection;

    fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ExtensionRejection> {
        Extension::from_request_parts(parts, state).map(|Extension(id)| id)
    }
}
