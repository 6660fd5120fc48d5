use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use http::header::CONTENT_TYPE;
use http::{Method, StatusCode};
use serde::de::DeserializeOwned;

use super::charset::{decode_document, find_encoding};
use super::de::{self, urlencoded};
use super::rejection::{
    BytesRejection, FailedToDeserializeForm, FailedToDeserializeFormBody, FormRejection,
    InvalidFormContentType, RawFormRejection, UnsupportedContentEncoding, describe_content_type,
};
use super::traits::{deref_to_inner, from_request_in_place};
use super::{FromRequest, OptionalFromRequest, Request};
use crate::Bytes;
use crate::request::Routed;
use crate::request::media_type::MediaType;
use crate::response::{FORM_CONTENT_TYPE, Form, HttpErrorKind};

deref_to_inner!(Form);

fn is_in_query(method: &Method) -> bool {
    matches!(*method, Method::GET | Method::HEAD)
}

fn check_form_headers<E>(routed: &Routed<'_, '_>) -> Result<(), E>
where
    E: From<InvalidFormContentType> + From<UnsupportedContentEncoding>,
{
    let content_type = routed.content_type();
    if !content_type.is_some_and(|value| MediaType::new(value).has_essence(FORM_CONTENT_TYPE)) {
        return Err(InvalidFormContentType::new(describe_content_type(content_type)).into());
    }
    Ok(routed.check_content_encoding()?)
}

/// Limits the number of fields, so that parsing takes less than 16 times `body_limit` in memory.
fn check_field_count(body: &[u8], body_limit: usize) -> Result<(), FailedToDeserializeFormBody> {
    let max_field_count = (body_limit / 16).max(1 << 17);
    if body.len() <= max_field_count || urlencoded::split_pairs(body).nth(max_field_count).is_none()
    {
        return Ok(());
    }
    Err(FailedToDeserializeFormBody::with_status(
        StatusCode::PAYLOAD_TOO_LARGE,
        HttpErrorKind::BodyTooLarge,
        format_args!("it has more than {max_field_count} fields"),
    ))
}

fn parse_body<T: DeserializeOwned>(
    mut body: Cow<'_, [u8]>,
    mut encoding: &'static Encoding,
    body_limit: usize,
) -> Result<T, FailedToDeserializeFormBody> {
    // In UTF-16 the separators are not ASCII bytes, so the body is decoded before it is split.
    if encoding.output_encoding() != encoding || Encoding::for_bom(&body).is_some() {
        let text = decode_document(body, encoding).map_err(de::Error::new);
        let text = text.map_err(FailedToDeserializeFormBody::from_de_error)?;
        (body, encoding) = (text.into_owned().into_bytes().into(), UTF_8);
    }
    check_field_count(&body, body_limit)?;
    // `curl --data-binary @file` sends the file's final line breaks; one in a value is escaped.
    let trimmed_len = body.trim_ascii_end().len();
    let line_break = memchr::memchr2(b'\r', b'\n', &body[trimmed_len..]);
    let body = &body[..line_break.map_or(body.len(), |index| trimmed_len + index)];
    urlencoded::from_bytes(body, encoding).map_err(FailedToDeserializeFormBody::from_de_error)
}

from_request_in_place!([T: DeserializeOwned] Form<T>, FormRejection, |routed| {
    Ok(Self(if is_in_query(routed.incoming.method()) {
        let query = routed.incoming.query().unwrap_or("").as_bytes();
        urlencoded::from_bytes(query, UTF_8).map_err(FailedToDeserializeForm::from_de_error)?
    } else {
        check_form_headers::<FormRejection>(routed)?;
        let encoding = find_encoding(routed.content_type())?;
        let body = routed.collect_body().map_err(BytesRejection::from)?;
        parse_body(body, encoding, routed.body_limit())?
    }))
});

/// `None` when the request has no `Content-Type` or, for `GET` and `HEAD`, no query string.
impl<S, T: DeserializeOwned> OptionalFromRequest<S> for Form<T> {
    type Rejection = FormRejection;

    fn from_request(request: Request, state: &S) -> Result<Option<Self>, FormRejection> {
        let is_present = if is_in_query(request.method()) {
            request.uri().query().is_some_and(|query| !query.is_empty())
        } else {
            request.headers().contains_key(CONTENT_TYPE)
        };
        is_present
            .then(|| <Self as FromRequest<S>>::from_request(request, state))
            .transpose()
    }
}

/// An HTML form, not parsed.
#[derive(Clone, Debug)]
pub struct RawForm(pub Bytes);

from_request_in_place!([] RawForm, RawFormRejection, |routed| {
    Ok(Self(if is_in_query(routed.incoming.method()) {
        Bytes::copy_from_slice(routed.incoming.query().unwrap_or("").as_bytes())
    } else {
        check_form_headers::<RawFormRejection>(routed)?;
        routed.collect_body().map_err(BytesRejection::from)?.into_owned().into()
    }))
});
