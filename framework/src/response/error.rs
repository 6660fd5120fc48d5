//! Errors as responses.

use std::error::Error;
use std::{fmt, io};

use http::StatusCode;
use tambour_reactor::Cancelled;

use super::{HttpError, HttpErrorKind, IntoResponse, Response, into_response_by_reply};
use crate::body::BodyError;
use crate::log::{self, ErrorChain};
use crate::{BoxError, Reply};

/// Logs `error` and returns a 500 without its text, which may contain paths, queries or secrets.
#[cold]
pub(crate) fn report_internal_error(error: impl Into<BoxError>) -> Reply {
    let error = error.into();
    log::error!("handler failed: {}", ErrorChain(&*error));
    HttpError::new_internal(HttpErrorKind::Internal)
        .with_source(error)
        .into_reply()
}

/// The `source` of an error that a handler gets while it reads its own request, such as a
/// `MultipartError`. If the handler returns that error boxed, the response is still a 4xx.
#[derive(Clone, Debug)]
pub(crate) struct BodyReadError(pub(crate) HttpError);

impl fmt::Display for BodyReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Error for BodyReadError {}

/// The response for `error`, if it is an `HttpError`, a cancellation or a failure to read the
/// request's own body.
fn find_request_error(error: &(dyn Error + 'static)) -> Option<HttpError> {
    if let Some(error) = error.downcast_ref::<io::Error>() {
        find_request_error(error.get_ref()?)
    } else if error.is::<Cancelled>() {
        let status = StatusCode::SERVICE_UNAVAILABLE;
        Some(HttpError::new(
            status,
            HttpErrorKind::Timeout,
            "The request was cancelled",
        ))
    } else if let Some(error) = error.downcast_ref::<BodyError>() {
        Some(HttpError::from_body_error("Cannot read the request", error))
    } else if let Some(error) = error
        .source()
        .and_then(|source| source.downcast_ref::<BodyReadError>())
    {
        Some(error.0.clone())
    } else {
        error.downcast_ref::<HttpError>().cloned()
    }
}

into_response_by_reply!(BoxError, |error| match find_request_error(&*error) {
    Some(request_error) => request_error.into_reply(),
    None => report_internal_error(error),
});

// This error is not `Send`, so only its text can be kept as the source.
into_response_by_reply!(Box<dyn Error>, |error| match find_request_error(&*error) {
    Some(request_error) => request_error.into_reply(),
    None => report_internal_error(ErrorChain(&*error).to_string()),
});

into_response_by_reply!(BodyError, |error| BoxError::from(error).into_reply());
into_response_by_reply!(Cancelled, |error| BoxError::from(error).into_reply());
into_response_by_reply!(io::Error, |error| BoxError::from(error).into_reply());
into_response_by_reply!(http::Error, |error| report_internal_error(error));

/// A `Result` whose error is any response, so that `?` works on errors of different types.
///
/// ```
/// use tambour::http::StatusCode;
///
/// fn double(text: String) -> tambour::response::Result<String> {
///     let number: i32 = text.parse().map_err(|_| (StatusCode::BAD_REQUEST, "send a number"))?;
///     Ok(number.checked_mul(2).ok_or(StatusCode::UNPROCESSABLE_ENTITY)?.to_string())
/// }
/// # let _: tambour::routing::MethodRouter = tambour::routing::post(double);
/// ```
pub type Result<T, E = ErrorResponse> = std::result::Result<T, E>;

/// The error of [`Result`].
#[derive(Debug)]
pub struct ErrorResponse(Reply);

impl<T: IntoResponse> From<T> for ErrorResponse {
    fn from(error: T) -> Self {
        Self(error.into_reply())
    }
}

impl<T: IntoResponse> IntoResponse for Result<T> {
    fn into_response(self) -> Response {
        self.into_reply().into()
    }

    fn into_reply(self) -> Reply {
        self.map_or_else(|error| error.0, T::into_reply)
    }
}
