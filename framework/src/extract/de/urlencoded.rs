//! The `application/x-www-form-urlencoded` syntax: `name=value&name=value`.

use std::borrow::Cow;

use encoding_rs::Encoding;
use percent_encoding::percent_decode;
use serde::de::DeserializeOwned;

use super::pair::Text;
use super::{Error, Pair, PairSource, from_pairs};
use crate::extract::charset::{decode_substring, decode_text};
use crate::request::media_type::split_at_byte;

pub(in crate::extract) fn split_pairs(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    input
        .split(|&byte| byte == b'&')
        .filter(|pair| !pair.is_empty())
}

pub(in crate::extract) fn from_bytes<T: DeserializeOwned>(
    input: &[u8],
    encoding: &'static Encoding,
) -> Result<T, Error> {
    let mut pairs = parse_pairs(input, |bytes| decode_text(bytes, encoding));
    from_pairs(&mut pairs, PairSource::Form)
}

pub(in crate::extract) fn from_str<T: DeserializeOwned>(input: &str) -> Result<T, Error> {
    let mut pairs = parse_pairs(input.as_bytes(), |bytes| decode_substring(input, bytes));
    from_pairs(&mut pairs, PairSource::Form)
}

fn parse_pairs<'a>(input: &'a [u8], decode: impl Fn(Cow<'a, [u8]>) -> Text<'a>) -> Vec<Pair<'a>> {
    let mut pairs = Vec::with_capacity(8);
    for pair in split_pairs(input) {
        let (name, value) = split_at_byte(pair, b'=');
        pairs.push(Pair::new(
            decode(unescape_component(name)),
            decode(unescape_component(value)),
        ));
    }
    pairs
}

#[inline]
fn unescape_component(encoded: &[u8]) -> Cow<'_, [u8]> {
    if !encoded.iter().any(|byte| matches!(byte, b'+' | b'%')) {
        return Cow::Borrowed(encoded);
    }
    if !encoded.contains(&b'%') {
        let replace_plus = |&byte| if byte == b'+' { b' ' } else { byte };
        return encoded.iter().map(replace_plus).collect();
    }
    let mut bytes = Vec::with_capacity(encoded.len() + 1);
    for word in encoded.split(|&byte| byte == b'+') {
        bytes.extend(percent_decode(word));
        bytes.push(b' ');
    }
    bytes.pop();
    Cow::Owned(bytes)
}
