//! HTTP/1.0 and 1.1, as RFC 9110 and RFC 9112 define them.
//!
//! `decode`, `fields`, `framing` and `encode` convert between bytes and values, and use no socket.
//! `connection` reads once, runs an `exchange` for each buffered request, and then writes once.

mod admission;
mod buffers;
mod connection;
mod decode;
mod encode;
mod exchange;
mod fast_path;
mod fields;
mod framing;
mod request_body;
mod response_body;

pub(super) use connection::{Connection, Transition};
