//! The errors that the framework itself responds with.

use std::error::Error;
use std::fmt;
use std::sync::Arc;

use http::StatusCode;

use super::{IntoResponse, into_response_by_reply};
use crate::body::BodyError;
use crate::{BoxError, Reply};

/// An error response that the framework produced: a rejection, a 404, a timeout, a panic.
///
/// As a response it is plain text. [`Router::map_error`](crate::Router::map_error) formats it in
/// any other way. A handler or a layer can return one too, to get the same format.
///
/// ```
/// use tambour::http::StatusCode;
/// use tambour::response::{HttpError, HttpErrorKind};
///
/// let error = HttpError::new(StatusCode::CONFLICT, HttpErrorKind::Other, "The name is taken");
/// assert_eq!(error.with_field("name", "already in use").field(), Some("name"));
/// ```
#[derive(Clone, Debug)]
pub struct HttpError(Box<ErrorDetails>);

#[derive(Clone, Debug)]
struct ErrorDetails {
    status: StatusCode,
    kind: HttpErrorKind,
    message: String,
    field_errors: Vec<FieldError>,
    source: Option<Arc<dyn Error + Send + Sync>>,
}

/// The error of one field of the request.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FieldError {
    /// The field's path, such as `items[0].count`, or the name of a parameter or header.
    pub path: String,
    /// Why the value is invalid.
    pub message: String,
}

macro_rules! define_kinds {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// The category of an [`HttpError`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum HttpErrorKind {
            $($(#[$doc])* $variant,)*
        }

        impl HttpErrorKind {
            /// The variant's name in snake case, such as `not_found`.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

define_kinds! {
    /// No route or file matches the path (404).
    NotFound = "not_found",
    /// The route has no handler for the method (405).
    MethodNotAllowed = "method_not_allowed",
    /// A path parameter cannot be deserialized (400).
    InvalidPath = "invalid_path",
    /// The query string cannot be deserialized (400).
    InvalidQuery = "invalid_query",
    /// A header is missing or malformed (400).
    InvalidHeader = "invalid_header",
    /// The body is malformed or incomplete (400).
    InvalidBody = "invalid_body",
    /// The body is well-formed, but does not match the handler's type (422).
    InvalidData = "invalid_data",
    /// The value violates a validation rule (422).
    Validation = "validation",
    /// The body exceeds a limit (413).
    BodyTooLarge = "body_too_large",
    /// The body's media type, charset or content coding is not supported (415).
    UnsupportedMediaType = "unsupported_media_type",
    /// A conditional or range request for a file cannot be satisfied (412, 416).
    Precondition = "precondition",
    /// The request came from an origin that is not allowed (403).
    CrossOrigin = "cross_origin",
    /// The client exceeded its rate limit (429).
    RateLimited = "rate_limited",
    /// The server or a concurrency limit shed the request (503).
    Overloaded = "overloaded",
    /// The handler or the request body timed out (408, or the status of the `TimeoutLayer`).
    Timeout = "timeout",
    /// The handler panicked (500).
    Panic = "panic",
    /// The handler returned an error, or the application is misconfigured (500).
    Internal = "internal",
    /// Any other error.
    Other = "other",
}

impl HttpError {
    /// An error whose `message` is sent to the client.
    pub fn new(status: StatusCode, kind: HttpErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(ErrorDetails {
            status,
            kind,
            message: message.into(),
            field_errors: Vec::new(),
            source: None,
        }))
    }

    /// A 500 whose message reveals nothing about its cause.
    pub(crate) fn new_internal(kind: HttpErrorKind) -> Self {
        Self::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            kind,
            "Internal Server Error",
        )
    }

    /// The error for a failure to read the request body. Its message starts with `context`.
    pub(crate) fn from_body_error(context: &str, error: &BodyError) -> Self {
        let kind = match error.status() {
            StatusCode::PAYLOAD_TOO_LARGE => HttpErrorKind::BodyTooLarge,
            StatusCode::REQUEST_TIMEOUT => HttpErrorKind::Timeout,
            StatusCode::SERVICE_UNAVAILABLE => HttpErrorKind::Overloaded,
            _ => HttpErrorKind::InvalidBody,
        };
        Self::new(error.status(), kind, format!("{context}: {error}"))
    }

    /// Adds the error of the field at `path`.
    #[must_use]
    pub fn with_field(mut self, path: impl Into<String>, message: impl Into<String>) -> Self {
        let (path, message) = (path.into(), message.into());
        self.0.field_errors.push(FieldError { path, message });
        self
    }

    /// Sets what [`Error::source`] returns. It is not sent to the client.
    #[must_use]
    pub fn with_source(mut self, source: impl Into<BoxError>) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    /// The status of the response.
    pub fn status(&self) -> StatusCode {
        self.0.status
    }

    /// The category.
    pub fn kind(&self) -> HttpErrorKind {
        self.0.kind
    }

    /// A description for the client. The text of a handler's error or panic is only in
    /// [`Error::source`].
    pub fn message(&self) -> &str {
        match &*self.0.message {
            "" => self.0.status.canonical_reason().unwrap_or_default(),
            message => message,
        }
    }

    /// The path of the first invalid field, if the error concerns one.
    pub fn field(&self) -> Option<&str> {
        self.0.field_errors.first().map(|error| &*error.path)
    }

    /// Every invalid field. Deserialization stops at the first; validation reports all.
    pub fn field_errors(&self) -> &[FieldError] {
        &self.0.field_errors
    }
}

impl fmt::Display for HttpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl Error for HttpError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

// The error stays in the extensions, where `Router::map_error` finds it.
into_response_by_reply!(HttpError, |error| {
    let mut reply = match &*error.0.message {
        "" => error.status().into_reply(),
        message => Reply::text(error.status(), message.to_owned()),
    };
    reply.extensions_mut().insert(error);
    reply
});

/// A 404 with no body.
pub(crate) fn build_not_found_reply() -> Reply {
    HttpError::new(StatusCode::NOT_FOUND, HttpErrorKind::NotFound, "").into_reply()
}

/// A 405 with no body.
pub(crate) fn build_method_not_allowed_reply() -> Reply {
    HttpError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        HttpErrorKind::MethodNotAllowed,
        "",
    )
    .into_reply()
}
