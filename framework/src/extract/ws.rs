//! WebSockets (RFC 6455), with plain blocking `recv` and `send`.
//!
//! ```
//! use tambour::extract::ws::{Message, WebSocketUpgrade};
//! use tambour::{Router, response::Response, routing::get};
//!
//! fn echo(upgrade: WebSocketUpgrade) -> Response {
//!     upgrade.on_upgrade(|mut socket| {
//!         while let Some(Ok(message)) = socket.recv() {
//!             let is_data = matches!(message, Message::Text(_) | Message::Binary(_));
//!             if is_data && socket.send(message).is_err() {
//!                 break;
//!             }
//!         }
//!     })
//! }
//! let app: Router = Router::new().route("/echo", get(echo));
//! ```

use std::fmt;

use http::header::{
    CONNECTION, HOST, HeaderName, ORIGIN, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY,
    SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, Version};
use tungstenite::handshake::derive_accept_key;

use super::FromRequestParts;
use crate::body::Body;
use crate::proto::upgrade::OnUpgrade;
use crate::proto::websocket;
pub use crate::proto::websocket::{
    CloseCode, CloseFrame, Message, Utf8Bytes, WebSocket, WebSocketReceiver, WebSocketSender,
    close_code,
};
use crate::request::origin::{is_same_host, normalize_origin};
use crate::response::{HttpError, HttpErrorKind, IntoResponse, Response, into_response_by_reply};

/// A request to open a WebSocket. Answer it with [`on_upgrade`](Self::on_upgrade).
/// Browsers let any page open a WebSocket, with the user's cookies. So a handshake whose `Origin`
/// differs from its `Host` gets 403, unless [`allow_origins`](Self::allow_origins) lists it. A
/// handshake without `Origin` is not from a browser, and is accepted.
#[derive(Debug)]
pub struct WebSocketUpgrade {
    key: HeaderValue,
    /// The values of `Origin` that are not allowed so far.
    foreign_origins: Vec<HeaderValue>,
    offered_protocols: Vec<String>,
    protocol: Option<HeaderValue>,
    max_message_size: usize,
}

impl WebSocketUpgrade {
    /// Also accepts pages from `origins`, such as `https://app.example.com`.
    ///
    /// # Panics
    ///
    /// If one of `origins` is not `scheme://host` or `scheme://host:port`.
    #[must_use]
    #[track_caller]
    pub fn allow_origins(mut self, origins: impl IntoIterator<Item: AsRef<str>>) -> Self {
        for origin in origins {
            let allowed = normalize_origin(origin.as_ref());
            self.foreign_origins.retain(|origin| *origin != allowed);
        }
        self
    }

    /// Accepts pages from any origin. Use it only if the WebSocket ignores cookies and other
    /// ambient credentials, and the server is not on a private network.
    #[must_use]
    pub fn allow_any_origin(mut self) -> Self {
        self.foreign_origins.clear();
        self
    }

    /// The largest message to receive. Default: 16 MiB. Past it: close code 1009.
    #[must_use]
    pub fn max_message_size(self, max_message_size: usize) -> Self {
        Self {
            max_message_size,
            ..self
        }
    }

    /// Chooses the first of `protocols` that the client offered, if any.
    #[must_use]
    pub fn protocols(self, protocols: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let find_offered = |supported: &str| {
            self.offered_protocols
                .iter()
                .find(|offered| *offered == supported)
        };
        let chosen = protocols
            .into_iter()
            .find_map(|supported| find_offered(supported.as_ref()));
        let protocol = chosen.and_then(|name| name.try_into().ok());
        Self { protocol, ..self }
    }

    /// The response that opens the WebSocket. `callback` then runs, and may block. For an origin
    /// that is not allowed the response is 403, and `callback` never runs.
    ///
    /// The connection lasts until it is closed, or the socket and all its halves are dropped.
    #[must_use = "the handler must return this response"]
    pub fn on_upgrade(self, callback: impl FnOnce(WebSocket) + Send + 'static) -> Response {
        if !self.foreign_origins.is_empty() {
            let message = "The WebSocket's `Origin` differs from its `Host`, and the route does not allow that origin";
            return HttpError::new(StatusCode::FORBIDDEN, HttpErrorKind::CrossOrigin, message)
                .into_response();
        }
        let Self {
            key,
            protocol,
            max_message_size,
            ..
        } = self;
        let mut response = Response::new(Body::empty());
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        let headers = response.headers_mut();
        insert_upgrade_fields(headers);
        let accept = derive_accept_key(key.as_bytes()).try_into();
        headers.insert(
            SEC_WEBSOCKET_ACCEPT,
            accept.expect("base64 is a valid value"),
        );
        headers.extend(protocol.clone().map(|name| (SEC_WEBSOCKET_PROTOCOL, name)));
        response
            .extensions_mut()
            .insert(OnUpgrade::new(move |connection| {
                websocket::run_websocket(connection, protocol, max_message_size, callback);
            }));
        response
    }
}

fn insert_upgrade_fields(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

fn split_field(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter();
    let lists = values.filter_map(|value| value.to_str().ok());
    lists.flat_map(|list| list.split(',')).map(str::trim)
}

/// Whether `key` is 16 bytes in base64.
fn is_valid_key(key: &&HeaderValue) -> bool {
    let is_digit = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    let digits = key.as_bytes().strip_suffix(b"==");
    digits.is_some_and(|digits| digits.len() == 22 && digits.iter().all(is_digit))
}

impl<S> FromRequestParts<S> for WebSocketUpgrade {
    type Rejection = WebSocketUpgradeRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, WebSocketUpgradeRejection> {
        let headers = &parts.headers;
        let has_token =
            |name, token| split_field(headers, name).any(|item| item.eq_ignore_ascii_case(token));
        let (status, text) = if parts.method != Method::GET {
            (StatusCode::BAD_REQUEST, "A WebSocket opens with GET")
        } else if parts.version != Version::HTTP_11 {
            (StatusCode::BAD_REQUEST, "A WebSocket opens over HTTP/1.1")
        } else if !has_token(CONNECTION, "upgrade") || !has_token(UPGRADE, "websocket") {
            let text = "This is a WebSocket: send `Connection: upgrade` and `Upgrade: websocket`";
            (StatusCode::UPGRADE_REQUIRED, text)
        } else if !has_token(SEC_WEBSOCKET_VERSION, "13") {
            (
                StatusCode::UPGRADE_REQUIRED,
                "Send `Sec-WebSocket-Version: 13`",
            )
        } else if let Some(key) = headers.get(SEC_WEBSOCKET_KEY).filter(is_valid_key) {
            let is_foreign = |origin: &&HeaderValue| {
                !headers
                    .get(HOST)
                    .is_some_and(|host| is_same_host(origin.as_bytes(), host.as_bytes()))
            };
            return Ok(Self {
                key: key.clone(),
                foreign_origins: headers
                    .get_all(ORIGIN)
                    .iter()
                    .filter(is_foreign)
                    .cloned()
                    .collect(),
                offered_protocols: split_field(headers, SEC_WEBSOCKET_PROTOCOL)
                    .map(Into::into)
                    .collect(),
                protocol: None,
                max_message_size: 16 * 1024 * 1024,
            });
        } else {
            (
                StatusCode::BAD_REQUEST,
                "Send a `Sec-WebSocket-Key` of 16 bytes in base64",
            )
        };
        Err(WebSocketUpgradeRejection { status, text })
    }
}

/// The request does not ask for a WebSocket of version 13 (426), or asks wrongly (400).
#[derive(Debug)]
pub struct WebSocketUpgradeRejection {
    status: StatusCode,
    text: &'static str,
}

impl WebSocketUpgradeRejection {
    /// The status of the response.
    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The text of the response.
    pub fn body_text(&self) -> String {
        self.text.to_owned()
    }
}

impl fmt::Display for WebSocketUpgradeRejection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.text)
    }
}

impl std::error::Error for WebSocketUpgradeRejection {}

into_response_by_reply!(WebSocketUpgradeRejection, |this| {
    let mut reply =
        HttpError::new(this.status, HttpErrorKind::InvalidHeader, this.text).into_reply();
    if this.status == StatusCode::UPGRADE_REQUIRED {
        let headers = reply.headers_mut();
        insert_upgrade_fields(headers);
        headers.insert(SEC_WEBSOCKET_VERSION, HeaderValue::from_static("13"));
    }
    reply
});
