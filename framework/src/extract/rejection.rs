//! The errors of extractors. Each is a plain-text response that names the field and the cause, and
//! converts to an [`HttpError`].
//!
//! A 4xx status indicates an invalid request, and 500 a bug in the application.

use std::error::Error;
use std::fmt;

use http::StatusCode;
use http::header::ACCEPT_ENCODING;

use super::de;
use crate::body::BodyError;
use crate::response::{BodyReadError, HttpError, HttpErrorKind, into_response_by_reply};

macro_rules! impl_rejection {
    ($name:ident) => {
        impl_rejection!($name, |rejection| rejection.as_http_error().source());
    };
    ($name:ident, |$rejection:ident| $source:expr) => {
        impl Error for $name {
            fn source(&self) -> Option<&(dyn Error + 'static)> {
                let $rejection = self;
                $source
            }
        }

        impl $name {
            /// The status of the response.
            pub fn status(&self) -> StatusCode {
                self.as_http_error().status()
            }

            /// The text of the response.
            pub fn body_text(&self) -> String {
                self.to_string()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.as_http_error().fmt(f)
            }
        }

        impl From<$name> for HttpError {
            fn from(rejection: $name) -> Self {
                rejection.as_http_error().clone()
            }
        }
    };
}

macro_rules! define_causes {
    ($($(#[$doc:meta])* $name:ident = $status:ident $kind:ident $template:literal $(+ $headers:expr)?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(pub(super) HttpError);

        #[allow(dead_code, reason = "some are constructed only by optional features")]
        impl $name {
            #[cold]
            pub(crate) fn new(detail: impl fmt::Display) -> Self {
                Self::with_status(StatusCode::$status, HttpErrorKind::$kind, detail)
            }

            pub(super) fn with_status(status: StatusCode, kind: HttpErrorKind, detail: impl fmt::Display) -> Self {
                Self(HttpError::new(status, kind, format!($template, detail)))
            }

            #[cold]
            pub(super) fn from_de_error(error: de::Error) -> Self {
                Self(error.attach_to(Self::new(&error).0))
            }

            fn as_http_error(&self) -> &HttpError {
                &self.0
            }
        }

        impl_rejection!($name);
        into_response_by_reply!($name, |rejection| ($($headers,)? rejection.0,).into_reply());
    )*};
}

define_causes! {
    /// The body is too large (413), timed out (408) or is incomplete (400).
    FailedToBufferBody = BAD_REQUEST InvalidBody "Cannot read the request: {}";
    /// The body is not valid text in its charset (400).
    InvalidUtf8 = BAD_REQUEST InvalidBody "The body must be UTF-8 text, or declare its charset: {}";
    /// The body declares a charset that is not in the WHATWG Encoding Standard (415).
    UnsupportedCharset = UNSUPPORTED_MEDIA_TYPE UnsupportedMediaType "The charset `{}` is not supported; send UTF-8";
    /// The body has a `Content-Encoding` (415).
    UnsupportedContentEncoding = UNSUPPORTED_MEDIA_TYPE UnsupportedMediaType "`Content-Encoding: {}` is not supported; send the body uncompressed" + [(ACCEPT_ENCODING, "identity")];
    /// The body is JSON, but does not match the type (422).
    JsonDataError = UNPROCESSABLE_ENTITY InvalidData "The JSON body has the wrong shape: {}";
    /// The body is not JSON (400).
    JsonSyntaxError = BAD_REQUEST InvalidBody "The body is not valid JSON: {}";
    /// The request does not declare JSON (415).
    MissingJsonContentType = UNSUPPORTED_MEDIA_TYPE UnsupportedMediaType "Send `Content-Type: application/json`; {}";
    /// The request does not declare a form (415).
    InvalidFormContentType = UNSUPPORTED_MEDIA_TYPE UnsupportedMediaType "Send `Content-Type: application/x-www-form-urlencoded`; {}";
    /// A form in the query string does not match the type (400).
    FailedToDeserializeForm = BAD_REQUEST InvalidQuery "Invalid form: {}";
    /// A form in the body does not match the type (422), or has too many fields (413).
    FailedToDeserializeFormBody = UNPROCESSABLE_ENTITY InvalidData "Invalid form: {}";
    /// The query string does not match the type (400).
    FailedToDeserializeQueryString = BAD_REQUEST InvalidQuery "Invalid query string: {}";
    /// A path parameter does not match its type (400), or the type does not match the route (500).
    FailedToDeserializePathParams = BAD_REQUEST InvalidPath "Invalid path parameter: {}";
    /// The request did not come through a router (500).
    MissingPathParams = INTERNAL_SERVER_ERROR Internal "`{}` works only on a request that a router has matched";
    /// No middleware added the extension (500).
    MissingExtension = INTERNAL_SERVER_ERROR Internal "The request has no `{}`; add it with `.layer(Extension(..))` after the route";
    /// No route matched, as in a fallback (500).
    MatchedPathMissing = INTERNAL_SERVER_ERROR Internal "No route matches `{}`; take `Option<MatchedPath>`";
    /// The route is not nested (500).
    NestedPathRejection = INTERNAL_SERVER_ERROR Internal "`{}` is not in a nested router, so it has no `NestedPath`";
    /// The connection has no IP address, as on a Unix socket (500).
    MissingPeerAddress = INTERNAL_SERVER_ERROR Internal "The client of `{}` has no IP address; take the extractor as an `Option`";
    /// The client did not authenticate in a TLS handshake (403).
    MissingClientCertificate = FORBIDDEN Other "`{}` requires a TLS client certificate";
    /// The request does not declare a multipart form with a boundary (400).
    InvalidBoundary = BAD_REQUEST InvalidHeader "Send `Content-Type: multipart/form-data` with a `boundary`; {}";
}

/// A multipart body is malformed (400), is too large (413), timed out (408) or has a field in an
/// unsupported encoding (415).
#[derive(Clone, Debug)]
pub struct MultipartError(BodyReadError);

#[cfg_attr(not(feature = "multipart"), expect(dead_code))]
impl MultipartError {
    const CONTEXT: &str = "Invalid multipart body";

    #[cold]
    pub(super) fn new(detail: impl fmt::Display) -> Self {
        let message = format!("{}: {detail}", Self::CONTEXT);
        Self(BodyReadError(HttpError::new(
            StatusCode::BAD_REQUEST,
            HttpErrorKind::InvalidBody,
            message,
        )))
    }

    #[cold]
    pub(super) fn for_field(
        status: StatusCode,
        kind: HttpErrorKind,
        name: &str,
        cause: impl fmt::Display,
    ) -> Self {
        let error = HttpError::new(status, kind, format!("{}: {name}: {cause}", Self::CONTEXT));
        Self(BodyReadError(error.with_field(name, cause.to_string())))
    }

    fn as_http_error(&self) -> &HttpError {
        &self.0.0
    }
}

impl From<BodyError> for MultipartError {
    fn from(error: BodyError) -> Self {
        Self(BodyReadError(
            HttpError::from_body_error(Self::CONTEXT, &error).with_source(error),
        ))
    }
}

impl_rejection!(MultipartError, |error| Some(&error.0));
into_response_by_reply!(MultipartError, |error| error.0.0.into_reply());

macro_rules! define_composites {
    ($($(#[$doc:meta])* $name:ident { $($variant:ident),* })*) => {$(
        $(#[$doc])*
        #[derive(Debug)]
        #[non_exhaustive]
        pub enum $name {$(
            #[doc = concat!("See [`", stringify!($variant), "`].")]
            $variant($variant),
        )*}

        impl $name {
            fn as_http_error(&self) -> &HttpError {
                match self { $(Self::$variant(cause) => cause.as_http_error(),)* }
            }
        }

        $(impl From<$variant> for $name {
            fn from(cause: $variant) -> Self {
                Self::$variant(cause)
            }
        })*

        impl_rejection!($name);
        into_response_by_reply!($name, |rejection| match rejection {
            $(Self::$variant(cause) => cause.into_reply(),)*
        });
    )*};
}

define_composites! {
    /// The rejection of `Bytes` and `Vec<u8>`.
    BytesRejection { FailedToBufferBody }
    /// The rejection of `String`.
    StringRejection { FailedToBufferBody, InvalidUtf8, UnsupportedCharset, UnsupportedContentEncoding }
    /// The rejection of [`Json`](super::Json).
    JsonRejection {
        JsonDataError, JsonSyntaxError, MissingJsonContentType, BytesRejection,
        UnsupportedCharset, UnsupportedContentEncoding
    }
    /// The rejection of [`Form`](super::Form).
    FormRejection {
        InvalidFormContentType, FailedToDeserializeForm, FailedToDeserializeFormBody, BytesRejection,
        UnsupportedCharset, UnsupportedContentEncoding
    }
    /// The rejection of [`RawForm`](super::RawForm).
    RawFormRejection { InvalidFormContentType, BytesRejection, UnsupportedContentEncoding }
    /// The rejection of [`Query`](super::Query).
    QueryRejection { FailedToDeserializeQueryString }
    /// The rejection of [`Path`](super::Path) and [`RawPathParams`](super::RawPathParams).
    PathRejection { FailedToDeserializePathParams, MissingPathParams }
    /// The rejection of [`Extension`](super::Extension).
    ExtensionRejection { MissingExtension }
    /// The rejection of [`MatchedPath`](super::MatchedPath).
    MatchedPathRejection { MatchedPathMissing }
    /// The rejection of `Multipart`.
    MultipartRejection { InvalidBoundary, UnsupportedContentEncoding }
}

impl From<BodyError> for FailedToBufferBody {
    fn from(error: BodyError) -> Self {
        Self(HttpError::from_body_error("Cannot read the request", &error).with_source(error))
    }
}

impl From<BodyError> for BytesRejection {
    fn from(error: BodyError) -> Self {
        Self::FailedToBufferBody(error.into())
    }
}

impl FailedToDeserializePathParams {
    pub(super) fn from_type_mismatch(detail: impl fmt::Display) -> Self {
        let message = format!("The handler's `Path` type does not match its route: {detail}");
        Self(HttpError::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            HttpErrorKind::Internal,
            message,
        ))
    }
}

/// The last clause of a message about an unexpected `Content-Type`.
pub(super) fn describe_content_type(content_type: Option<&[u8]>) -> String {
    match content_type {
        Some(value) => format!("the request has `{}`", String::from_utf8_lossy(value)),
        None => "the request has none".to_owned(),
    }
}
