//! The wire protocols, between a [`Transport`](crate::transport::Transport) and a dispatcher.
//!
//! `session` selects the HTTP version of a connection. `http1` and `http2` are independent of each
//! other, and `common` holds what they share. Nothing here knows the server or the router: both are
//! behind [`common::ProtocolContext`].

pub(crate) mod common;
mod http1;
#[cfg(feature = "http2")]
mod http2;
pub(crate) mod session;
pub mod upgrade;
#[cfg(feature = "ws")]
pub(crate) mod websocket;
