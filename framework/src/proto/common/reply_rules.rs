//! Whether a reply has a body, which length its head declares, and holding the body to that length.
//!
//! The server alone decides these, so a handler cannot make a head disagree with its body.

use std::io::{self, ErrorKind};
use std::thread;

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, StatusCode};

use super::Reply;
use super::syntax::parse_decimal;
use crate::body::BodyError;
use crate::log;

/// Whether the body of a final reply is sent, and the `Content-Length` of its head.
pub(crate) enum ReplyFraming {
    HeadOnly(Option<u64>),
    WithBody(Option<u64>),
}

/// Whether [`select_framing`] gives `WithBody`, for a caller that needs no length.
#[inline]
pub(crate) fn is_body_sent(status: StatusCode, method: &Method) -> bool {
    !matches!(status.as_u16(), ..200 | 204 | 205 | 304) && method != Method::HEAD
}

pub(crate) fn select_framing(reply: &Reply, method: &Method) -> ReplyFraming {
    let (actual, declared) = (reply.body.exact_len(), parse_declared_length(reply));
    if is_body_sent(reply.status, method) {
        // A head that declares 0 bytes is a complete response, so a failure could not be signalled.
        return ReplyFraming::WithBody(actual.or(declared.filter(|&len| len > 0)));
    }
    ReplyFraming::HeadOnly(match (reply.status, actual) {
        (StatusCode::NO_CONTENT, _) => None,
        (StatusCode::RESET_CONTENT, _) => Some(0),
        (StatusCode::NOT_MODIFIED, _) => declared,
        // A handler for HEAD may declare the length of a body that it does not produce.
        (_, Some(0) | None) => declared.or(actual),
        (_, Some(_)) => actual,
    })
}

/// The `Content-Length` that the handler set, if it is a number.
fn parse_declared_length(reply: &Reply) -> Option<u64> {
    let value = reply.headers()?.get(CONTENT_LENGTH)?;
    parse_decimal(value.as_bytes().trim_ascii())
}

/// Why a response body was not sent in full.
pub(crate) enum BodyWriteError {
    /// The client disconnected or stalled.
    Client,
    /// The response was produced from the request body, and reading that failed.
    RequestBody,
    /// The producer failed. The message is for the log.
    Producer(String),
}

/// Checks the writes of a body's producer against the declared length, and keeps the first error,
/// since a producer may ignore the errors that it is given.
pub(crate) struct BodyProgress {
    remaining: Option<u64>,
    error: Option<BodyWriteError>,
}

impl BodyProgress {
    pub(crate) fn new(content_length: Option<u64>) -> Self {
        Self {
            remaining: content_length,
            error: None,
        }
    }

    /// Whether a length was declared and all of it has been written.
    pub(crate) fn is_complete(&self) -> bool {
        self.remaining == Some(0)
    }

    /// Counts a write of `len` bytes. Fails if it exceeds the declared length, or after any error.
    pub(crate) fn record_write(&mut self, len: usize) -> io::Result<()> {
        if let (Some(remaining), None) = (&mut self.remaining, &self.error) {
            match remaining.checked_sub(len as u64) {
                Some(rest) => *remaining = rest,
                None => {
                    self.error = Some(BodyWriteError::Producer(format!(
                        "response body exceeds Content-Length: write of {len} bytes with {remaining} bytes remaining"
                    )));
                }
            }
        }
        match &self.error {
            None => Ok(()),
            Some(BodyWriteError::Producer(cause)) => Err(io::Error::other(cause.clone())),
            Some(_) => Err(create_disconnect_error()),
        }
    }

    /// Records that a write to the client failed.
    pub(crate) fn record_client_error(&mut self) {
        self.error = Some(BodyWriteError::Client);
    }

    /// Decides whether the body is complete, given the `result` of its producer, and returns the
    /// trailers that may be sent.
    pub(crate) fn finish(
        &mut self,
        result: thread::Result<io::Result<Option<HeaderMap>>>,
    ) -> Result<Option<HeaderMap>, BodyWriteError> {
        if let Some(error) = self.error.take() {
            return Err(error);
        }
        Err(BodyWriteError::Producer(match (result, self.remaining) {
            (Ok(Ok(_)), Some(remaining @ 1..)) => {
                format!(
                    "response body ended with {remaining} bytes of its Content-Length remaining"
                )
            }
            (Ok(Ok(trailers)), _) => return Ok(trailers.and_then(remove_control_fields)),
            (Ok(Err(error)), _) => match error.downcast::<BodyError>() {
                Ok(BodyError::TimedOut | BodyError::Malformed(_)) => {
                    return Err(BodyWriteError::RequestBody);
                }
                Ok(error) => log::ErrorChain(&error).to_string(),
                Err(error) => log::ErrorChain(&error).to_string(),
            },
            (Err(panic), _) => log::describe_panic(&*panic),
        }))
    }
}

/// RFC 9110, 6.5.1: a trailer cannot control framing, routing or the connection. Returns `None` if
/// no field remains.
fn remove_control_fields(mut trailers: HeaderMap) -> Option<HeaderMap> {
    let names = "connection content-length host keep-alive proxy-connection te trailer \
                 transfer-encoding upgrade";
    for name in names.split(' ') {
        trailers.remove(name);
    }
    (!trailers.is_empty()).then_some(trailers)
}

pub(crate) fn create_disconnect_error() -> io::Error {
    io::Error::new(ErrorKind::BrokenPipe, "the client has disconnected")
}
