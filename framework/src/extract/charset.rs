//! Text decoding, by the WHATWG Encoding Standard.

use std::borrow::Cow;
use std::fmt;

use encoding_rs::{Encoding, UTF_8};

use super::rejection::UnsupportedCharset;
use crate::request::media_type::MediaType;

/// The encoding that the `charset` parameter of `content_type` names; UTF-8 if there is none.
pub(super) fn find_encoding(
    content_type: Option<&[u8]>,
) -> Result<&'static Encoding, UnsupportedCharset> {
    let label = content_type.and_then(|value| MediaType::new(value).find_parameter("charset"));
    match label.as_deref() {
        None | Some(b"") => Ok(UTF_8),
        Some(label) => Encoding::for_label_no_replacement(label)
            .ok_or_else(|| UnsupportedCharset::new(String::from_utf8_lossy(label))),
    }
}

/// Decodes a whole document. A byte order mark is removed, and takes priority over `encoding`.
pub(super) fn decode_document<'a>(
    bytes: Cow<'a, [u8]>,
    encoding: &'static Encoding,
) -> Result<Cow<'a, str>, Box<DecodeError>> {
    let Some((encoding, bom_len)) = Encoding::for_bom(&bytes) else {
        return decode_text(bytes, encoding);
    };
    let text = decode_text(bytes[bom_len..].into(), encoding)?;
    Ok(text.into_owned().into())
}

/// Decodes `bytes`, with no copy if `encoding` is UTF-8.
#[inline]
pub(super) fn decode_text<'a>(
    bytes: Cow<'a, [u8]>,
    encoding: &'static Encoding,
) -> Result<Cow<'a, str>, Box<DecodeError>> {
    if encoding != UTF_8 {
        return transcode(&bytes, encoding).map(Cow::Owned);
    }
    match bytes {
        Cow::Borrowed(bytes) => str::from_utf8(bytes)
            .map(Cow::Borrowed)
            .map_err(|_| DecodeError::new(bytes, UTF_8)),
        Cow::Owned(bytes) => String::from_utf8(bytes)
            .map(Cow::Owned)
            .map_err(|error| DecodeError::new(error.as_bytes(), UTF_8)),
    }
}

/// As [`decode_text`] for UTF-8, but bytes that are borrowed from `text` are not validated again.
#[inline]
pub(super) fn decode_substring<'a>(
    text: &'a str,
    bytes: Cow<'a, [u8]>,
) -> Result<Cow<'a, str>, Box<DecodeError>> {
    if let Cow::Borrowed(bytes) = bytes
        && let Some(range) = text.as_bytes().subslice_range(bytes)
        && let Some(substring) = text.get(range)
    {
        return Ok(Cow::Borrowed(substring));
    }
    decode_text(bytes, UTF_8)
}

#[cold]
fn transcode(bytes: &[u8], encoding: &'static Encoding) -> Result<String, Box<DecodeError>> {
    let text = encoding.decode_without_bom_handling_and_without_replacement(bytes);
    text.map(Cow::into_owned)
        .ok_or_else(|| DecodeError::new(bytes, encoding))
}

/// Bytes that are malformed in their encoding.
#[derive(Clone, Debug)]
pub(super) struct DecodeError {
    pub(super) bytes: Vec<u8>,
    encoding: &'static Encoding,
}

impl DecodeError {
    #[cold]
    fn new(bytes: &[u8], encoding: &'static Encoding) -> Box<Self> {
        Box::new(Self {
            bytes: bytes.to_vec(),
            encoding,
        })
    }
}

impl fmt::Display for DecodeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match str::from_utf8(&self.bytes) {
            Err(error) if self.encoding == UTF_8 => error.fmt(f),
            _ => write!(
                f,
                "invalid {} sequence",
                self.encoding.name().to_lowercase()
            ),
        }
    }
}
