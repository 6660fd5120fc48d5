//! A client that calls a router in process, for tests.
//!
//! ```
//! use tambour::{Json, Router, routing::post, test::TestClient};
//!
//! let app = Router::new().route("/double", post(|Json(n): Json<i32>| Json(2 * n)));
//!
//! let response = TestClient::new(app).post("/double").json(&21).send();
//! assert_eq!(response.status(), 200);
//! assert_eq!(response.json::<i32>(), 42);
//! ```

#[cfg(feature = "cookies")]
mod cookie_store;
mod multipart;

use std::fmt::{self, Debug};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, Method, StatusCode, Uri};
pub use multipart::MultipartForm;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::extract::{ClientIp, Request, TrustedProxy};
use crate::response::{IntoHeaderValue, IntoResponse, Response};
use crate::routing::App;
use crate::{Body, Bytes, Form, Incoming, Json, RequestContext, Router};

/// Sends requests to a router, with no socket.
///
/// Each runs in a coroutine, as in a server, and a handler that panics gives 500. Every method
/// panics on an error in the test, such as an invalid URI.
#[derive(Clone)]
pub struct TestClient {
    app: Arc<App>,
    trusted_proxies: Vec<TrustedProxy>,
    #[cfg(feature = "cookies")]
    cookie_store: Option<Arc<std::sync::Mutex<cookie_store::CookieStore>>>,
}

macro_rules! define_method_shortcuts {
    ($($name:ident $method:ident)*) => {$(
        #[doc = concat!("Starts a `", stringify!($method), "` request.")]
        #[track_caller]
        pub fn $name(&self, uri: &str) -> TestRequest {
            self.request(Method::$method, uri)
        }
    )*};
}

impl TestClient {
    /// A client of `router`.
    pub fn new(router: impl Into<Router>) -> Self {
        Self {
            app: Arc::new(router.into().into_app()),
            trusted_proxies: Vec::new(),
            #[cfg(feature = "cookies")]
            cookie_store: None,
        }
    }

    /// Whether to store the cookies of responses and send them with later requests, as a browser
    /// does; off by default. Clones that are made afterwards share the store. Needs the `cookies`
    /// feature.
    #[cfg(feature = "cookies")]
    #[must_use]
    pub fn cookie_store(mut self, is_enabled: bool) -> Self {
        self.cookie_store = is_enabled.then(Arc::default);
        self
    }

    /// As [`Server::trusted_proxies`](crate::Server::trusted_proxies).
    #[must_use]
    pub fn trusted_proxies(mut self, proxies: impl IntoIterator<Item = TrustedProxy>) -> Self {
        self.trusted_proxies.extend(proxies);
        self
    }

    define_method_shortcuts!(get GET head HEAD post POST put PUT patch PATCH delete DELETE options OPTIONS);

    /// Starts a request.
    #[track_caller]
    pub fn request(&self, method: Method, uri: &str) -> TestRequest {
        let mut request = Request::default();
        *request.method_mut() = method;
        *request.uri_mut() = uri.parse::<Uri>().expect("the URI is not valid");
        TestRequest {
            client: self.clone(),
            request,
        }
    }

    /// Sends a request that was built elsewhere.
    pub fn send(&self, request: Request) -> TestResponse {
        #[cfg(feature = "cookies")]
        if let Some(store) = &self.cookie_store {
            let (path, mut request) = (request.uri().path().to_owned(), request);
            store.lock().unwrap().add_cookies(&mut request);
            let response = self.call_app(request);
            store
                .lock()
                .unwrap()
                .store_cookies(&path, response.headers());
            return response;
        }
        self.call_app(request)
    }

    fn call_app(&self, mut request: Request) -> TestResponse {
        request
            .extensions_mut()
            .get_or_insert_with(|| create_context((Ipv4Addr::LOCALHOST, 0).into()));
        if let Some(len @ 1..) = request.body().exact_len() {
            request
                .headers_mut()
                .entry(CONTENT_LENGTH)
                .or_insert(len.into());
        }
        if !self.trusted_proxies.is_empty() {
            let (mut parts, body) = request.into_parts();
            ClientIp::record(&mut parts, &self.trusted_proxies);
            request = Request::from_parts(parts, body);
        }
        let (app, is_head) = (self.app.clone(), request.method() == Method::HEAD);
        let reply = crate::spawn(move || app.call(&mut Incoming::from(request))).join();
        let mut response = reply.map_or_else(
            |_| StatusCode::INTERNAL_SERVER_ERROR.into_response(),
            Response::from,
        );

        let has_no_body = matches!(response.status().as_u16(), 100..200 | 204 | 304);
        if let Some(len) = response.body().exact_len().filter(|_| !has_no_body) {
            response
                .headers_mut()
                .entry(CONTENT_LENGTH)
                .or_insert(len.into());
        }
        if is_head || has_no_body {
            *response.body_mut() = Body::empty();
        }
        TestResponse(response)
    }
}

fn create_context(peer: SocketAddr) -> RequestContext {
    RequestContext {
        peer_addr: Some(peer),
        ..RequestContext::default()
    }
}

impl Debug for TestClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestClient").finish_non_exhaustive()
    }
}

/// A request that is being built.
#[derive(Debug)]
#[must_use = "nothing happens until `send`"]
pub struct TestRequest {
    client: TestClient,
    request: Request,
}

impl TestRequest {
    /// Adds a header, in addition to any of the same name.
    #[track_caller]
    pub fn header(
        mut self,
        name: impl TryInto<HeaderName, Error: Debug>,
        value: impl IntoHeaderValue,
    ) -> Self {
        let name = name.try_into().expect("the header's name is not valid");
        let value = value
            .into_header_value()
            .expect("the header's value is not valid");
        self.request.headers_mut().append(name, value);
        self
    }

    /// Sets the body.
    pub fn body(mut self, body: impl Into<Body>) -> Self {
        *self.request.body_mut() = body.into();
        self
    }

    /// Sets the body to `value` as JSON, and the content type unless there is one.
    #[track_caller]
    pub fn json(self, value: &impl Serialize) -> Self {
        self.set_encoded_body(Json(value).into_response())
    }

    /// Sets the body to `value` as an HTML form, and the content type unless there is one.
    #[track_caller]
    pub fn form(self, value: &impl Serialize) -> Self {
        self.set_encoded_body(Form(value).into_response())
    }

    /// Sets the body to `form`, and the content type unless there is one.
    pub fn multipart(self, form: MultipartForm) -> Self {
        let (content_type, body) = form.finish();
        self.set_encoded_body(([(CONTENT_TYPE, content_type)], body).into_response())
    }

    #[track_caller]
    fn set_encoded_body(mut self, encoded: Response) -> Self {
        assert!(
            encoded.status().is_success(),
            "the value cannot be serialized"
        );
        let content_type = encoded.headers()[CONTENT_TYPE].clone();
        self.request
            .headers_mut()
            .entry(CONTENT_TYPE)
            .or_insert(content_type);
        self.body(encoded.into_body())
    }

    /// Sets the address that [`ConnectInfo`](crate::extract::ConnectInfo) returns, instead of
    /// `127.0.0.1:0`.
    pub fn peer(mut self, address: SocketAddr) -> Self {
        self.request
            .extensions_mut()
            .insert(create_context(address));
        self
    }

    /// Sends the request and waits for the head of the response.
    pub fn send(self) -> TestResponse {
        self.client.send(self.request)
    }
}

/// A response whose body has not been read yet.
#[derive(Debug)]
pub struct TestResponse(Response);

impl TestResponse {
    /// The status.
    pub fn status(&self) -> StatusCode {
        self.0.status()
    }

    /// The headers.
    pub fn headers(&self) -> &HeaderMap {
        self.0.headers()
    }

    /// The whole body.
    #[track_caller]
    pub fn bytes(self) -> Bytes {
        crate::body::to_bytes(self.into_body(), usize::MAX)
            .expect("the response body failed before its end")
    }

    /// The whole body as text.
    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.bytes().into()).expect("the body is not UTF-8")
    }

    /// The whole body, parsed as JSON.
    #[track_caller]
    pub fn json<T: DeserializeOwned>(self) -> T {
        let (status, text) = (self.status(), self.text());
        match Json::from_bytes(text.as_bytes()) {
            Ok(Json(value)) => value,
            Err(cause) => panic!("{cause}\nThe response was {status}: {text}"),
        }
    }

    /// The body, to read as it is produced.
    pub fn into_body(self) -> Body {
        self.0.into_body()
    }
}

impl From<TestResponse> for Response {
    fn from(response: TestResponse) -> Self {
        response.0
    }
}
