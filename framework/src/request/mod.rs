//! A request between the protocol and its handler: the result of routing, and header syntax.
//!
//! Routing writes this state, and extractors, middleware and services read it.

#[cfg(any(feature = "fs", feature = "compression"))]
pub(crate) mod accept_encoding;
pub(crate) mod client_ip;
pub(crate) mod matched;
pub(crate) mod media_type;
pub(crate) mod origin;
pub(crate) mod pattern;
mod routed;
pub(crate) mod tuples;

pub use routed::Routed;
pub(crate) use routed::{BodyLimit, replace_path, with_routed};

/// A complete request.
pub type Request<B = crate::Body> = http::Request<B>;
