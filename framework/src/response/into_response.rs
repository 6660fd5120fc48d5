use std::borrow::Cow;
use std::convert::Infallible;

use bytes::BytesMut;
use http::{HeaderValue, StatusCode};

use super::Response;
use crate::{Body, Bytes, Reply};

/// A value that a handler can return.
///
/// Implement it for your error type, and a handler can use `?`:
///
/// ```
/// use tambour::http::StatusCode;
/// use tambour::response::{IntoResponse, Response};
///
/// struct NoSuchUser(u32);
///
/// impl IntoResponse for NoSuchUser {
///     fn into_response(self) -> Response {
///         (StatusCode::NOT_FOUND, format!("there is no user {}", self.0)).into_response()
///     }
/// }
///
/// let result: Result<String, NoSuchUser> = Err(NoSuchUser(7));
/// assert_eq!(result.into_response().status(), 404);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a response, so a handler cannot return it",
    note = "if this is a future, remove `async` and `.await`: handlers are plain blocking functions",
    note = "wrap data in `Json` (it must implement `Serialize`) or `Html`, or turn it into a `String`",
    note = "for a type of your own, such as an error, implement `IntoResponse`"
)]
pub trait IntoResponse {
    /// Builds the response.
    fn into_response(self) -> Response;

    #[doc(hidden)]
    #[inline]
    fn into_reply(self) -> Reply
    where
        Self: Sized,
    {
        self.into_response().into()
    }
}

/// Implements [`IntoResponse`] by building a [`Reply`], which needs no header map.
macro_rules! into_response_by_reply {
    ([$($generics:tt)*] $type:ty $(where [$($bounds:tt)*])?, |$this:ident| $reply:expr) => {
        impl<$($generics)*> $crate::response::IntoResponse for $type $(where $($bounds)*)? {
            fn into_response(self) -> $crate::response::Response {
                self.into_reply().into()
            }

            #[inline]
            fn into_reply(self) -> $crate::Reply {
                let $this = self;
                $reply
            }
        }
    };
    ($type:ty, |$this:ident| $reply:expr) => {
        $crate::response::into_response_by_reply!([] $type, |$this| $reply);
    };
}

pub(crate) use into_response_by_reply;

#[inline]
fn build_binary_reply(body: impl Into<Body>) -> Reply {
    static CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/octet-stream");
    Reply::new(StatusCode::OK, Some(&CONTENT_TYPE), body.into())
}

into_response_by_reply!(StatusCode, |status| Reply::new(status, None, Body::empty()));
into_response_by_reply!((), |_unit| StatusCode::OK.into_reply());
into_response_by_reply!(Body, |body| Reply::new(StatusCode::OK, None, body));
into_response_by_reply!(&'static str, |text| Reply::text(StatusCode::OK, text));
into_response_by_reply!(String, |text| Reply::text(StatusCode::OK, text));
into_response_by_reply!(Box<str>, |text| text.into_string().into_reply());
into_response_by_reply!(Cow<'static, str>, |text| Reply::text(StatusCode::OK, text));
into_response_by_reply!(&'static [u8], |bytes| build_binary_reply(bytes));
into_response_by_reply!([const N: usize] &'static [u8; N], |bytes| build_binary_reply(bytes.as_slice()));
into_response_by_reply!([const N: usize] [u8; N], |bytes| build_binary_reply(bytes.to_vec()));
into_response_by_reply!(Vec<u8>, |bytes| build_binary_reply(bytes));
into_response_by_reply!(Box<[u8]>, |bytes| build_binary_reply(bytes.into_vec()));
into_response_by_reply!(Cow<'static, [u8]>, |bytes| build_binary_reply(bytes));
into_response_by_reply!(Bytes, |bytes| build_binary_reply(bytes));
into_response_by_reply!(BytesMut, |bytes| build_binary_reply(bytes.freeze()));

impl IntoResponse for Infallible {
    fn into_response(self) -> Response {
        match self {}
    }
}

impl<B: Into<Body>> IntoResponse for Response<B> {
    #[inline]
    fn into_response(self) -> Response {
        self.map(Into::into)
    }
}

impl IntoResponse for http::response::Parts {
    fn into_response(self) -> Response {
        Response::from_parts(self, Body::empty())
    }
}

impl<T: IntoResponse, E: IntoResponse> IntoResponse for Result<T, E> {
    #[inline]
    fn into_response(self) -> Response {
        self.map_or_else(E::into_response, T::into_response)
    }

    #[inline]
    fn into_reply(self) -> Reply {
        self.map_or_else(E::into_reply, T::into_reply)
    }
}

/// An HTML page. It is sent unchanged: escape user input first, as template engines do.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Html<T>(pub T);

impl<T> From<T> for Html<T> {
    fn from(page: T) -> Self {
        Self(page)
    }
}

into_response_by_reply!([T: IntoResponse] Html<T>, |page| {
    static CONTENT_TYPE: HeaderValue = HeaderValue::from_static("text/html; charset=utf-8");
    let mut reply = page.0.into_reply();
    reply.set_content_type(&CONTENT_TYPE);
    reply
});

/// 204 No Content.
#[derive(Clone, Copy, Debug)]
pub struct NoContent;

into_response_by_reply!(NoContent, |_this| StatusCode::NO_CONTENT.into_reply());
