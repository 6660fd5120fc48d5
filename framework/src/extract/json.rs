use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};
use serde::de::DeserializeOwned;
use serde_path_to_error::Segment;

use super::charset::{decode_document, decode_text, find_encoding};
use super::de;
use super::rejection::{
    BytesRejection, JsonDataError, JsonRejection, JsonSyntaxError, MissingJsonContentType,
    describe_content_type,
};
use super::traits::{deref_to_inner, from_request_in_place};
use super::{OptionalFromRequest, Request};
use crate::request::media_type::MediaType;
use crate::response::Json;

deref_to_inner!(Json);

impl<T: DeserializeOwned> Json<T> {
    /// Parses `bytes` as the extractor does.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, JsonRejection> {
        Self::parse(bytes.into(), UTF_8)
    }

    fn parse(bytes: Cow<'_, [u8]>, encoding: &'static Encoding) -> Result<Self, JsonRejection> {
        // JSON is UTF-8 unless declared otherwise (RFC 8259), so a UTF-16 byte order mark is an
        // error. Validating the whole text once is faster than serde_json's check of each string.
        let text = if encoding == UTF_8 {
            decode_text(bytes, UTF_8)
        } else {
            decode_document(bytes, encoding)
        };
        let text = text.map_err(|cause| {
            JsonSyntaxError::new(format_args!(
                "it must be encoded as {} ({cause})",
                encoding.name()
            ))
        })?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
        serde_json::from_str(text)
            .map(Self)
            .map_err(|error| build_rejection::<T>(text, error))
    }
}

/// Parses `text` again to find the path of the field, so that only a failure has that cost.
#[cold]
fn build_rejection<T: DeserializeOwned>(text: &str, error: serde_json::Error) -> JsonRejection {
    let mut detail = de::Error::new(&error);
    let deserializer = &mut serde_json::Deserializer::from_str(text);
    if let Err(located) = serde_path_to_error::deserialize::<_, T>(deserializer)
        && located
            .path()
            .iter()
            .any(|segment| !matches!(segment, Segment::Unknown))
    {
        detail = detail.in_field(&located.path().to_string());
    }
    if error.is_data() {
        JsonDataError(JsonDataError::from_de_error(detail).0.with_source(error)).into()
    } else {
        JsonSyntaxError(JsonSyntaxError::from_de_error(detail).0.with_source(error)).into()
    }
}

from_request_in_place!([T: DeserializeOwned] Json<T>, JsonRejection, |routed| {
    let content_type = routed.content_type();
    if !content_type.is_some_and(|value| MediaType::new(value).is_json()) {
        return Err(MissingJsonContentType::new(describe_content_type(content_type)).into());
    }
    routed.check_content_encoding()?;
    let encoding = find_encoding(content_type)?;
    Self::parse(routed.collect_body().map_err(BytesRejection::from)?, encoding)
});

/// `None` when the request has no `Content-Type`.
impl<S, T: DeserializeOwned> OptionalFromRequest<S> for Json<T> {
    type Rejection = JsonRejection;

    fn from_request(request: Request, state: &S) -> Result<Option<Self>, JsonRejection> {
        super::body::extract_if_content_type(request, state)
    }
}
