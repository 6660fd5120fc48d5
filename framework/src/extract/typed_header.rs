//! Headers as the types of the `headers` crate. Needs the `headers` feature.

use std::convert::Infallible;
use std::fmt;

use headers::{Header, HeaderMapExt};
use http::request::Parts;
use http::{HeaderName, StatusCode};

use super::traits::deref_to_inner;
use super::{FromRequestParts, OptionalFromRequestParts};
use crate::response::{
    HttpError, HttpErrorKind, IntoResponseParts, ResponseParts, into_response_by_reply,
};

/// A parsed header, as an extractor or in a response tuple. Needs the `headers` feature.
///
/// A header that is missing or malformed gets 400. `Option<TypedHeader<T>>` allows a missing one.
///
/// ```
/// use tambour::headers::{Authorization, authorization::Bearer};
/// use tambour::{Router, TypedHeader, routing::get, test::TestClient};
///
/// fn show_token(TypedHeader(auth): TypedHeader<Authorization<Bearer>>) -> String {
///     auth.token().to_owned()
/// }
///
/// let client = TestClient::new(Router::new().route("/", get(show_token)));
/// assert_eq!(client.get("/").header("authorization", "Bearer abc").send().text(), "abc");
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TypedHeader<T>(pub T);

deref_to_inner!(TypedHeader);

impl<S, T: Header> OptionalFromRequestParts<S> for TypedHeader<T> {
    type Rejection = TypedHeaderRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, TypedHeaderRejection> {
        let header = parts.headers.typed_try_get().map(|header| header.map(Self));
        header.or(Err(TypedHeaderRejection {
            name: T::name(),
            is_missing: false,
        }))
    }
}

impl<S, T: Header> FromRequestParts<S> for TypedHeader<T> {
    type Rejection = TypedHeaderRejection;

    fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, TypedHeaderRejection> {
        <Self as OptionalFromRequestParts<S>>::from_request_parts(parts, state)?.ok_or(
            TypedHeaderRejection {
                name: T::name(),
                is_missing: true,
            },
        )
    }
}

impl<T: Header> IntoResponseParts for TypedHeader<T> {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.headers_mut().typed_insert(self.0);
        Ok(parts)
    }
}

into_response_by_reply!([T: Header] TypedHeader<T>, |header| (header, ()).into_reply());

/// The rejection of [`TypedHeader`] (400). Its text omits the value, which may be a credential.
#[derive(Debug)]
pub struct TypedHeaderRejection {
    name: &'static HeaderName,
    is_missing: bool,
}

impl TypedHeaderRejection {
    /// The name of the header.
    pub fn name(&self) -> &HeaderName {
        self.name
    }

    /// Whether the header is absent, as opposed to malformed.
    pub fn is_missing(&self) -> bool {
        self.is_missing
    }

    fn describe_cause(&self) -> &'static str {
        if self.is_missing {
            "missing"
        } else {
            "malformed"
        }
    }
}

impl fmt::Display for TypedHeaderRejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "The header `{}` is {}", self.name, self.describe_cause())
    }
}

impl std::error::Error for TypedHeaderRejection {}

impl From<TypedHeaderRejection> for HttpError {
    fn from(rejection: TypedHeaderRejection) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            HttpErrorKind::InvalidHeader,
            rejection.to_string(),
        )
        .with_field(rejection.name.as_str(), rejection.describe_cause())
    }
}

into_response_by_reply!(TypedHeaderRejection, |rejection| HttpError::from(rejection)
    .into_reply());
