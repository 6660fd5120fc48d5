//! Requests that the server refuses before any handler runs.

use http::StatusCode;

/// The status and the text of the response that refuses a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RequestError {
    pub(crate) status: StatusCode,
    pub(crate) reason: &'static str,
}

impl RequestError {
    pub(crate) const UNSUPPORTED_CONNECT: Self =
        Self::new(StatusCode::NOT_IMPLEMENTED, "CONNECT is not supported");
    pub(crate) const TOO_MANY_FIELDS: Self =
        Self::head_too_large("the request has too many header fields");
    pub(crate) const MISSING_HOST: Self = Self::bad_request("the Host field is missing");
    pub(crate) const INVALID_TARGET: Self = Self::bad_request(
        "the request target is malformed; percent-encode it, and omit any user information",
    );

    pub(crate) const fn new(status: StatusCode, reason: &'static str) -> Self {
        Self { status, reason }
    }

    pub(crate) const fn bad_request(reason: &'static str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, reason)
    }

    pub(crate) const fn head_too_large(reason: &'static str) -> Self {
        Self::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, reason)
    }
}
