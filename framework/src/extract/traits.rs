use std::convert::Infallible;

use http::request::Parts;

use super::Request;
use crate::request::Routed;
use crate::request::tuples::for_each_arity;
use crate::response::{IntoResponse, Response};

/// An extractor that does not consume the body, and so can be any argument of a handler.
///
/// ```
/// use tambour::extract::FromRequestParts;
/// use tambour::http::{StatusCode, request::Parts};
/// use tambour::{Router, routing::get, test::TestClient};
///
/// struct ApiKey(String);
///
/// impl<S> FromRequestParts<S> for ApiKey {
///     type Rejection = StatusCode;
///
///     fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, StatusCode> {
///         let key = parts.headers.get("x-api-key").and_then(|key| key.to_str().ok());
///         key.map(|key| Self(key.to_owned())).ok_or(StatusCode::UNAUTHORIZED)
///     }
/// }
///
/// let client = TestClient::new(Router::new().route("/", get(|ApiKey(key): ApiKey| key)));
/// assert_eq!(client.get("/").header("x-api-key", "sesame").send().text(), "sesame");
/// assert_eq!(client.get("/").send().status(), 401);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an extractor, or not one that is allowed in this position",
    note = "an argument that consumes the body (`Json`, `Form`, `String`, `Bytes`, `Body`, `Request`) must be the last, and there can be only one",
    note = "for a type of your own, implement `FromRequestParts`, or wrap it in `Path`, `Query`, `State` or `Extension`"
)]
pub trait FromRequestParts<S>: Sized {
    /// The response when extraction fails.
    type Rejection: IntoResponse;

    /// Extracts the value. It may block, for instance to look up a session.
    fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Self::Rejection>;

    #[doc(hidden)]
    fn from_routed_parts(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, Self::Rejection> {
        Self::from_request_parts(routed.parts(), state)
    }
}

/// Markers that prevent the two kinds of [`FromRequest`] implementation from overlapping.
mod via {
    pub enum Parts {}
    pub enum Request {}
}

/// An extractor that may consume the body, and so must be the last argument of a handler.
///
/// Omit `M` when implementing it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an extractor, so a handler cannot take it as an argument",
    note = "wrap it in `Json`, `Form`, `Path` or `Query` (it must implement `Deserialize`), or in `State` or `Extension` (it must be `Clone`)",
    note = "`State<T>` also needs `T` to be the router's state, or to implement `FromRef` for it",
    note = "or implement `FromRequestParts` or `FromRequest` for it"
)]
pub trait FromRequest<S, M = via::Request>: Sized {
    /// The response when extraction fails.
    type Rejection: IntoResponse;

    /// Extracts the value, blocking while the body arrives.
    fn from_request(request: Request, state: &S) -> Result<Self, Self::Rejection>;

    #[doc(hidden)]
    fn from_routed(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, Self::Rejection> {
        Self::from_request(routed.take_request(), state)
    }
}

impl<S, T: FromRequestParts<S>> FromRequest<S, via::Parts> for T {
    type Rejection = T::Rejection;

    fn from_request(request: Request, state: &S) -> Result<Self, T::Rejection> {
        T::from_request_parts(&mut request.into_parts().0, state)
    }

    #[inline]
    fn from_routed(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, T::Rejection> {
        T::from_routed_parts(routed, state)
    }
}

/// Lets a handler take `Option<Self>`: `None` when absent, and still a rejection when malformed.
pub trait OptionalFromRequestParts<S>: Sized {
    /// The response when the value is present but invalid.
    type Rejection: IntoResponse;

    /// Extracts the value, if the request has one.
    fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Option<Self>, Self::Rejection>;
}

/// As [`OptionalFromRequestParts`], for an extractor that consumes the body.
pub trait OptionalFromRequest<S>: Sized {
    /// The response when the value is present but invalid.
    type Rejection: IntoResponse;

    /// Extracts the value, if the request has one.
    fn from_request(request: Request, state: &S) -> Result<Option<Self>, Self::Rejection>;
}

impl<S, T: OptionalFromRequestParts<S>> FromRequestParts<S> for Option<T> {
    type Rejection = T::Rejection;

    fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, T::Rejection> {
        T::from_request_parts(parts, state)
    }
}

impl<S, T: OptionalFromRequest<S>> FromRequest<S> for Option<T> {
    type Rejection = T::Rejection;

    fn from_request(request: Request, state: &S) -> Result<Self, T::Rejection> {
        T::from_request(request, state)
    }
}

impl<S, T: FromRequestParts<S>> FromRequestParts<S> for Result<T, T::Rejection> {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Infallible> {
        Ok(T::from_request_parts(parts, state))
    }

    fn from_routed_parts(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, Infallible> {
        Ok(T::from_routed_parts(routed, state))
    }
}

impl<S, T: FromRequest<S>> FromRequest<S> for Result<T, T::Rejection> {
    type Rejection = Infallible;

    fn from_request(request: Request, state: &S) -> Result<Self, Infallible> {
        Ok(T::from_request(request, state))
    }

    fn from_routed(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, Infallible> {
        Ok(T::from_routed(routed, state))
    }
}

impl<S> FromRequestParts<S> for () {
    type Rejection = Infallible;

    fn from_request_parts(_: &mut Parts, _: &S) -> Result<(), Infallible> {
        Ok(())
    }
}

macro_rules! impl_for_tuple {
    ([$($head:ident),*] $last:ident) => {
        impl<S, $($head: FromRequestParts<S>,)* $last: FromRequestParts<S>> FromRequestParts<S>
            for ($($head,)* $last,)
        {
            type Rejection = Response;

            fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Response> {
                Ok((
                    $($head::from_request_parts(parts, state).map_err(IntoResponse::into_response)?,)*
                    $last::from_request_parts(parts, state).map_err(IntoResponse::into_response)?,
                ))
            }
        }
    };
}

for_each_arity!(impl_for_tuple);

/// Runs extractors on the head of a request, from middleware or from another extractor.
pub trait RequestPartsExt {
    /// Runs an extractor that needs no state.
    fn extract<E: FromRequestParts<()>>(&mut self) -> Result<E, E::Rejection> {
        self.extract_with_state(&())
    }

    /// Runs an extractor.
    fn extract_with_state<E: FromRequestParts<S>, S>(
        &mut self,
        state: &S,
    ) -> Result<E, E::Rejection>;
}

impl RequestPartsExt for Parts {
    fn extract_with_state<E: FromRequestParts<S>, S>(
        &mut self,
        state: &S,
    ) -> Result<E, E::Rejection> {
        E::from_request_parts(self, state)
    }
}

/// Runs extractors on a complete request, from middleware or from another extractor.
pub trait RequestExt: Sized {
    /// Runs an extractor that may consume the body and needs no state.
    fn extract<E: FromRequest<(), M>, M>(self) -> Result<E, E::Rejection> {
        self.extract_with_state(&())
    }

    /// Runs an extractor that may consume the body.
    fn extract_with_state<E: FromRequest<S, M>, S, M>(self, state: &S) -> Result<E, E::Rejection>;

    /// Runs an extractor that needs no state, and keeps the request.
    fn extract_parts<E: FromRequestParts<()>>(&mut self) -> Result<E, E::Rejection> {
        self.extract_parts_with_state(&())
    }

    /// Runs an extractor, and keeps the request.
    fn extract_parts_with_state<E: FromRequestParts<S>, S>(
        &mut self,
        state: &S,
    ) -> Result<E, E::Rejection>;
}

impl RequestExt for Request {
    fn extract_with_state<E: FromRequest<S, M>, S, M>(self, state: &S) -> Result<E, E::Rejection> {
        E::from_request(self, state)
    }

    fn extract_parts_with_state<E: FromRequestParts<S>, S>(
        &mut self,
        state: &S,
    ) -> Result<E, E::Rejection> {
        let (mut parts, body) = std::mem::take(self).into_parts();
        let extracted = E::from_request_parts(&mut parts, state);
        *self = Request::from_parts(parts, body);
        extracted
    }
}

/// Implements [`FromRequest`] with one function that reads the request through [`Routed`].
macro_rules! from_request_in_place {
    ([$($generics:tt)*] $type:ty, $rejection:ty, |$routed:ident| $extract:expr) => {
        impl<S, $($generics)*> $crate::extract::FromRequest<S> for $type {
            type Rejection = $rejection;

            fn from_request(request: $crate::extract::Request, state: &S) -> Result<Self, $rejection> {
                $crate::request::with_routed(request, |routed| Self::from_routed(routed, state))
            }

            fn from_routed($routed: &mut $crate::request::Routed<'_, '_>, _: &S) -> Result<Self, $rejection> {
                $extract
            }
        }
    };
}

/// Implements `Deref` and `DerefMut` for a newtype.
macro_rules! deref_to_inner {
    ($wrapper:ident) => {
        impl<T> std::ops::Deref for $wrapper<T> {
            type Target = T;

            fn deref(&self) -> &T {
                &self.0
            }
        }

        impl<T> std::ops::DerefMut for $wrapper<T> {
            fn deref_mut(&mut self) -> &mut T {
                &mut self.0
            }
        }
    };
}

pub(super) use {deref_to_inner, from_request_in_place};
