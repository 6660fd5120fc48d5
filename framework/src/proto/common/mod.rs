//! What every HTTP version shares: limits, request and reply types, reply rules, error reporting
//! and the lingering close.

pub(crate) mod admission;
mod context;
pub(crate) mod current_client;
pub(super) mod date;
pub(super) mod error;
pub(super) mod head;
mod incoming;
mod limits;
pub(super) mod linger;
pub(crate) mod panic;
mod reply;
pub(super) mod reply_rules;
pub(super) mod report;
pub(super) mod syntax;
pub(super) mod target;

pub(crate) use context::{DRAIN_IDLE_TIMEOUT, Dispatch, ProtocolContext};
pub(super) use incoming::ClientConnection;
pub(crate) use incoming::ClientProbe;
pub use incoming::{Incoming, RequestContext};
pub(crate) use limits::Limits;
pub use reply::Reply;
