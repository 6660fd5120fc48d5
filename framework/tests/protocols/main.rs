//! TLS, HTTP/2, WebSocket and server-sent events, tested with real clients.

mod app;
mod bounds;
mod client_certificate;
mod http2;
#[allow(dead_code)]
#[path = "../http/support.rs"]
mod support;
mod tls;
mod websocket;
