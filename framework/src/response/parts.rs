//! Response tuples: a status and headers, followed by a body.

use std::convert::Infallible;
use std::fmt::{self, Display};

use http::{Extensions, HeaderMap, HeaderName, HeaderValue, StatusCode};

use super::{
    HttpError, HttpErrorKind, IntoHeaderValue, IntoResponse, Response, into_response_by_reply,
    report_internal_error,
};
use crate::Reply;
use crate::request::tuples::for_each_arity;

/// A value that adds headers or extensions to a response, from the middle of a tuple.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot come before the body in a response tuple",
    note = "the order is: an optional `StatusCode`, then headers, cookies or extensions, then the body"
)]
pub trait IntoResponseParts {
    /// The response when the parts cannot be added.
    type Error: IntoResponse;

    /// Adds to `parts`.
    fn into_response_parts(self, parts: ResponseParts) -> Result<ResponseParts, Self::Error>;
}

/// The headers and extensions of a response that is being built.
#[derive(Debug)]
pub struct ResponseParts(Reply);

impl ResponseParts {
    fn new(mut reply: Reply) -> Self {
        reply.headers_mut();
        Self(reply)
    }

    /// The headers so far.
    pub fn headers(&self) -> &HeaderMap {
        self.0
            .headers()
            .expect("`ResponseParts::new` builds the headers and extensions")
    }

    /// Mutable access to the headers.
    pub fn headers_mut(&mut self) -> &mut HeaderMap {
        self.0.headers_mut()
    }

    /// The extensions so far.
    pub fn extensions(&self) -> &Extensions {
        self.0
            .extensions()
            .expect("`ResponseParts::new` builds the headers and extensions")
    }

    /// Mutable access to the extensions.
    pub fn extensions_mut(&mut self) -> &mut Extensions {
        self.0.extensions_mut()
    }
}

/// A header's name or value has a character that is not allowed, such as a line break (500).
#[derive(Debug)]
pub struct InvalidHeader(pub(crate) String);

impl Display for InvalidHeader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for InvalidHeader {}

into_response_by_reply!(InvalidHeader, |error| report_internal_error(error));

fn convert_header<K, V>((name, value): (K, V)) -> Result<(HeaderName, HeaderValue), InvalidHeader>
where
    K: TryInto<HeaderName, Error: Display>,
    V: IntoHeaderValue,
{
    let name = name
        .try_into()
        .map_err(|cause| InvalidHeader(format!("response header: {cause}")))?;
    match value.into_header_value() {
        Ok(value) => Ok((name, value)),
        Err(cause) => Err(InvalidHeader(format!("response header `{name}`: {cause}"))),
    }
}

/// Each replaces any header of its name.
impl<K, V, const N: usize> IntoResponseParts for [(K, V); N]
where
    K: TryInto<HeaderName, Error: Display>,
    V: IntoHeaderValue,
{
    type Error = InvalidHeader;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, InvalidHeader> {
        for pair in self {
            let (name, value) = convert_header(pair)?;
            parts.headers_mut().insert(name, value);
        }
        Ok(parts)
    }
}

/// Headers that are appended to any of the same name, as several `Set-Cookie`s must be.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct AppendHeaders<I>(pub I);

impl<I, K, V> IntoResponseParts for AppendHeaders<I>
where
    I: IntoIterator<Item = (K, V)>,
    K: TryInto<HeaderName, Error: Display>,
    V: IntoHeaderValue,
{
    type Error = InvalidHeader;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, InvalidHeader> {
        for pair in self.0 {
            let (name, value) = convert_header(pair)?;
            parts.headers_mut().append(name, value);
        }
        Ok(parts)
    }
}

impl IntoResponseParts for HeaderMap {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.headers_mut().extend(self);
        Ok(parts)
    }
}

impl IntoResponseParts for Extensions {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().extend(self);
        Ok(parts)
    }
}

impl IntoResponseParts for () {
    type Error = Infallible;

    fn into_response_parts(self, parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        Ok(parts)
    }
}

impl<T: IntoResponseParts> IntoResponseParts for Option<T> {
    type Error = T::Error;

    fn into_response_parts(self, parts: ResponseParts) -> Result<ResponseParts, T::Error> {
        match self {
            Some(inner) => inner.into_response_parts(parts),
            None => Ok(parts),
        }
    }
}

into_response_by_reply!(HeaderMap, |headers| (headers, ()).into_reply());
into_response_by_reply!(Extensions, |extensions| (extensions, ()).into_reply());
into_response_by_reply!([I] AppendHeaders<I> where [Self: IntoResponseParts], |headers| (headers, ()).into_reply());
into_response_by_reply!([K, V, const N: usize] [(K, V); N] where [Self: IntoResponseParts], |headers| (headers, ()).into_reply());
into_response_by_reply!([R: IntoResponse] (R,), |only| only.0.into_reply());

/// Whether `reply` replaces a response that could not be built. The status and headers that were
/// meant for that response do not apply to it.
#[inline]
fn is_internal_error(reply: &Reply) -> bool {
    reply.status == StatusCode::INTERNAL_SERVER_ERROR
        && reply
            .extensions()
            .and_then(Extensions::get::<HttpError>)
            .is_some_and(|error| error.kind() == HttpErrorKind::Internal)
}

/// Applies `status`, if any, and `parts` to `reply`, unless either is an error.
fn apply_parts(status: Option<StatusCode>, parts: impl IntoResponseParts, reply: Reply) -> Reply {
    if is_internal_error(&reply) {
        return reply;
    }
    match parts.into_response_parts(ResponseParts::new(reply)) {
        Ok(ResponseParts(mut reply)) => {
            reply.status = status.unwrap_or(reply.status);
            reply
        }
        Err(error) => error.into_reply(),
    }
}

into_response_by_reply!([R: IntoResponse] (StatusCode, R), |pair| {
    let mut reply = pair.1.into_reply();
    if !is_internal_error(&reply) {
        reply.status = pair.0;
    }
    reply
});

into_response_by_reply!([R: IntoResponse] (http::response::Parts, R), |pair| {
    let (head, body) = pair;
    apply_parts(Some(head.status), (head.headers, head.extensions), body.into_reply())
});

into_response_by_reply!([R: IntoResponse] (Response<()>, R), |pair| {
    (pair.0.into_parts().0, pair.1).into_reply()
});

macro_rules! impl_for_tuple {
    ([$($head:ident),*] $last:ident) => { impl_for_tuple!($($head)* $last); };
    ($($part:ident)*) => {
        #[allow(non_snake_case)]
        const _: () = {
            impl<$($part: IntoResponseParts),*> IntoResponseParts for ($($part,)*) {
                type Error = Response;

                fn into_response_parts(self, parts: ResponseParts) -> Result<ResponseParts, Response> {
                    let ($($part,)*) = self;
                    $(let parts = $part.into_response_parts(parts).map_err(IntoResponse::into_response)?;)*
                    Ok(parts)
                }
            }

            into_response_by_reply!([$($part: IntoResponseParts,)* R: IntoResponse] ($($part,)* R), |tuple| {
                let ($($part,)* body) = tuple;
                apply_parts(None, ($($part,)*), body.into_reply())
            });

            into_response_by_reply!([$($part: IntoResponseParts,)* R: IntoResponse] (StatusCode, $($part,)* R), |tuple| {
                let (status, $($part,)* body) = tuple;
                apply_parts(Some(status), ($($part,)*), body.into_reply())
            });
        };
    };
}

for_each_arity!(impl_for_tuple);
