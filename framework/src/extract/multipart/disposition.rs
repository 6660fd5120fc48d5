//! The `name` and `filename` parameters of a part's `Content-Disposition`.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use percent_encoding::percent_decode;

use crate::extract::charset::decode_text;
use crate::request::media_type::MediaType;

/// The value of the parameter `extended_name`, or else of `extended_name` without its final `*`.
pub(super) fn decode_parameter(disposition: MediaType<'_>, extended_name: &str) -> Option<String> {
    let extended = disposition.find_parameter(extended_name);
    extended
        .and_then(|value| decode_extended(&value))
        .or_else(|| {
            let value = disposition.find_parameter(extended_name.trim_end_matches('*'))?;
            decode_encoded_word(&value).or_else(|| decode_plain(value))
        })
}

/// Decodes `UTF-8''caf%C3%A9` (RFC 8187), which .NET sends for a file name.
fn decode_extended(value: &[u8]) -> Option<String> {
    let mut components = value.splitn(3, |&byte| byte == b'\'');
    let (encoding, text) = (Encoding::for_label(components.next()?)?, components.nth(1)?);
    Some(
        decode_text(percent_decode(text).into(), encoding)
            .ok()?
            .into_owned(),
    )
}

/// Decodes `=?utf-8?B?Y2Fmw6k=?=` (RFC 2047), which .NET sends for a field name.
fn decode_encoded_word(value: &[u8]) -> Option<String> {
    let encoded = value.strip_prefix(b"=?utf-8?B?")?.strip_suffix(b"?=")?;
    String::from_utf8(BASE64_STANDARD.decode(encoded).ok()?).ok()
}

/// Decodes what browsers and curl send: UTF-8 with three escapes (HTML, "multipart/form-data
/// encoding algorithm"). A header has no charset parameter, so other bytes are HTTP's default,
/// Latin-1.
fn decode_plain(value: Cow<'_, [u8]>) -> Option<String> {
    let text =
        decode_text(value, UTF_8).or_else(|error| decode_text(error.bytes.into(), WINDOWS_1252));
    Some(
        text.ok()?
            .replace("%22", "\"")
            .replace("%0D", "\r")
            .replace("%0A", "\n"),
    )
}
