//! A panic that a route has answered with a 500, on its way to the log.
//!
//! The handler may have consumed the request by the time that it panics, and copying the method and
//! path beforehand would cost every request. So the reply carries the panic out to the protocol,
//! which still has them. If a layer discards that reply, the panic is logged without them.

use std::sync::{Arc, OnceLock};

use tracing::Span;

use super::Reply;
use crate::log;

/// Logged when dropped.
pub(super) struct CaughtPanic {
    description: String,
    span: Span,
    /// The method and the path.
    pub(super) request_line: OnceLock<String>,
}

/// Logs `description` in the current span once `reply` reaches the protocol or is dropped.
pub(crate) fn attach_panic(reply: &mut Reply, description: String) {
    reply.extensions_mut().insert(Arc::new(CaughtPanic {
        description,
        span: Span::current(),
        request_line: OnceLock::new(),
    }));
}

impl Drop for CaughtPanic {
    fn drop(&mut self) {
        let request_line = self.request_line.get().map_or("a request", String::as_str);
        let _entered = self.span.enter();
        log::error!("{request_line}: {}", self.description);
    }
}
