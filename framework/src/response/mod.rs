//! Types that a handler can return.
//!
//! | type | response |
//! |---|---|
//! | `&'static str`, `String` | `text/plain; charset=utf-8` |
//! | `Vec<u8>`, `Bytes`, `&'static [u8]` | `application/octet-stream` |
//! | [`Json`], [`Html`], [`Form`], [`Sse`] | their own content type |
//! | `()`, `StatusCode`, [`NoContent`], [`Redirect`] | no body |
//! | [`Body`](crate::Body), [`Response`] | unchanged |
//! | `(StatusCode, headers.., body)` | the last, with the status and [parts](IntoResponseParts) before it |
//! | `Result<T, E>` | either; `io::Error` is logged and gives a generic 500 |
//! | [`HttpError`], [`ProblemDetails`] | an error as plain text or as JSON |
//!
//! ```
//! use tambour::http::{StatusCode, header};
//! use tambour::response::IntoResponse;
//!
//! let response = (StatusCode::CREATED, [(header::LOCATION, "/users/7")], "created").into_response();
//! ```

mod content_disposition;
mod error;
mod extension;
mod form;
mod header_value;
mod http_error;
mod into_response;
mod json;
mod parts;
mod problem;
mod redirect;
pub mod sse;

pub use content_disposition::ContentDisposition;
pub(crate) use error::{BodyReadError, report_internal_error};
pub use error::{ErrorResponse, Result};
pub use extension::Extension;
pub(crate) use form::FORM_CONTENT_TYPE;
pub use form::Form;
pub use header_value::IntoHeaderValue;
pub use http_error::{FieldError, HttpError, HttpErrorKind};
pub(crate) use http_error::{build_method_not_allowed_reply, build_not_found_reply};
pub(crate) use into_response::into_response_by_reply;
pub use into_response::{Html, IntoResponse, NoContent};
pub use json::Json;
pub use parts::{AppendHeaders, IntoResponseParts, InvalidHeader, ResponseParts};
pub use problem::ProblemDetails;
pub use redirect::Redirect;
pub use sse::Sse;

/// A complete response.
pub type Response<B = crate::Body> = http::Response<B>;
