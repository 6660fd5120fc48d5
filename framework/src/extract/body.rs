//! The body as bytes, as text or as a stream.

use std::borrow::Cow;
use std::convert::Infallible;

use http::header::CONTENT_TYPE;

use super::charset::{decode_document, find_encoding};
use super::rejection::{
    BytesRejection, FailedToBufferBody, InvalidUtf8, StringRejection, UnsupportedContentEncoding,
};
use super::traits::from_request_in_place;
use super::{FromRequest, Request};
use crate::body::{BodyError, to_bytes};
use crate::request::media_type::split_list;
use crate::request::{BodyLimit, Routed};
use crate::{Body, Bytes};

/// A layer that sets the maximum body size for `Bytes`, `String`, `Json`, `Form` and `Multipart`,
/// overriding the server's limit. A larger body gets 413.
///
/// It does not limit a handler that streams [`Body`];
/// [`RequestBodyLimitLayer`](crate::middleware::RequestBodyLimitLayer) does.
///
/// ```
/// use tambour::extract::DefaultBodyLimit;
/// use tambour::{Router, routing::post, test::TestClient};
///
/// let app = Router::new().route("/", post(|text: String| text)).layer(DefaultBodyLimit::max(4));
/// assert_eq!(TestClient::new(app).post("/").body("seven").send().status(), 413);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct DefaultBodyLimit(pub(crate) usize);

impl DefaultBodyLimit {
    /// At most `bytes`.
    pub const fn max(bytes: usize) -> Self {
        Self(bytes)
    }

    /// No limit.
    pub const fn disable() -> Self {
        Self(usize::MAX)
    }

    /// Sets the limit for one request, from middleware or an extractor.
    pub fn apply<B>(self, request: &mut Request<B>) {
        request.extensions_mut().insert(BodyLimit(self.0));
    }
}

impl<'a> Routed<'_, 'a> {
    pub(super) fn content_type(&self) -> Option<&[u8]> {
        self.incoming.header(CONTENT_TYPE)
    }

    /// Fails if the body is compressed, which an extractor that parses it would misread.
    pub(super) fn check_content_encoding(&self) -> Result<(), UnsupportedContentEncoding> {
        let mut codings = split_list(self.incoming.header_values("content-encoding"));
        match codings.find(|coding| !is_identity_coding(coding)) {
            Some(coding) => Err(UnsupportedContentEncoding::new(String::from_utf8_lossy(
                coding,
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn collect_body(&mut self) -> Result<Cow<'a, [u8]>, BodyError> {
        self.incoming.collect_body(self.body_limit())
    }
}

/// Whether `coding` leaves the bytes unchanged. Some clients send their charset as a coding.
pub(super) fn is_identity_coding(coding: &[u8]) -> bool {
    ["identity", "utf-8", "utf8"]
        .iter()
        .any(|name| coding.eq_ignore_ascii_case(name.as_bytes()))
}

/// Extracts `T` if the request declares a content type.
pub(super) fn extract_if_content_type<S, T: FromRequest<S>>(
    request: Request,
    state: &S,
) -> Result<Option<T>, T::Rejection> {
    let has_content_type = request.headers().contains_key(CONTENT_TYPE);
    has_content_type
        .then(|| T::from_request(request, state))
        .transpose()
}

impl<S> FromRequest<S> for Request {
    type Rejection = Infallible;

    #[inline]
    fn from_request(request: Request, _: &S) -> Result<Self, Infallible> {
        Ok(request)
    }
}

from_request_in_place!([] Body, Infallible, |routed| Ok(routed.incoming.take_body()));

from_request_in_place!([] Bytes, BytesRejection, |routed| {
    Ok(to_bytes(routed.incoming.take_body(), routed.body_limit())?)
});

from_request_in_place!([] Vec<u8>, BytesRejection, |routed| Ok(routed.collect_body()?.into_owned()));

from_request_in_place!([] String, StringRejection, |routed| {
    routed.check_content_encoding()?;
    let encoding = find_encoding(routed.content_type())?;
    let bytes = routed.collect_body().map_err(FailedToBufferBody::from)?;
    Ok(decode_document(bytes, encoding).map_err(InvalidUtf8::new)?.into_owned())
});
