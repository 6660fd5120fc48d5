//! Logging a failed request, and the reply that its client gets.

use std::any::Any;
use std::fmt::Display;
use std::sync::Arc;

use http::{Method, StatusCode};

use super::Reply;
use super::error::RequestError;
use super::panic::CaughtPanic;
use super::reply_rules::BodyWriteError;
use crate::body::{BodyLifetime, BodyOutcome};
use crate::log;

/// Identifies a request in the log. The query is omitted, since it may hold secrets.
#[derive(Clone, Copy)]
pub(crate) struct ErrorReporter<'a> {
    pub(crate) method: &'a Method,
    pub(crate) path: &'a str,
}

impl ErrorReporter<'_> {
    /// Logs `cause`, and returns a 500 that does not reveal it.
    #[cold]
    pub(crate) fn report_internal_error(self, cause: impl Display) -> Reply {
        self.log_error(cause);
        Reply::text(StatusCode::INTERNAL_SERVER_ERROR, "Internal Server Error")
    }

    #[cold]
    pub(crate) fn report_panic(self, payload: &(dyn Any + Send)) -> Reply {
        self.report_internal_error(log::describe_panic(payload))
    }

    /// Logs the panic that a route answered with `reply`, if there was one.
    #[cold]
    #[inline(never)]
    pub(crate) fn report_caught_panic(self, reply: &mut Reply) {
        if let Some(panic) = reply.extensions_mut().remove::<Arc<CaughtPanic>>() {
            let _ = panic
                .request_line
                .set(format!("{} {}", self.method, self.path));
        }
    }

    /// Logs `error` unless the client caused it, and ends the body's `lifetime` with it.
    #[cold]
    pub(crate) fn report_body_error(self, error: &BodyWriteError, lifetime: &mut BodyLifetime) {
        lifetime.end(match error {
            BodyWriteError::Producer(cause) => {
                self.log_error(format_args!("the response's body failed: {cause}"));
                BodyOutcome::Failed(cause.clone())
            }
            BodyWriteError::Client | BodyWriteError::RequestBody => BodyOutcome::Disconnected,
        });
    }

    fn log_error(self, cause: impl Display) {
        log::error!("{} {}: {cause}", self.method, self.path);
    }
}

/// Logs `error` at debug level, and returns the reply that names it.
#[cold]
pub(crate) fn report_refusal(RequestError { status, reason }: RequestError) -> Reply {
    tracing::debug!(target: "tambour", status = status.as_u16(), "refused a request: {reason}");
    Reply::text(status, reason)
}
