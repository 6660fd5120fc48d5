//! Percent-encoding in paths.
//!
//! Clients encode the same path differently: `~` as `%7E`, `é` as `%C3%A9`, `%c3%a9` or raw bytes.
//! Routes and request paths are therefore compared in a *match form*, in which everything is
//! decoded except `%2F`, which must not separate segments, and `%25`, which keeps `%252F` distinct
//! from it.

use std::borrow::Cow;

use percent_encoding::percent_decode;

/// Splits `path` into characters, each as its source text and its decoded byte.
fn split_escapes(mut path: &[u8]) -> impl Iterator<Item = (&[u8], u8)> {
    std::iter::from_fn(move || {
        let len = match path {
            [b'%', high, low, ..] if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => 3,
            _ => 1,
        };
        let source = path.split_off(..len)?;
        Some((source, percent_decode(source).next()?))
    })
}

/// The match form of a request path. Bytes that are not UTF-8 become U+FFFD, which matches only a
/// parameter; `Path` decodes the original bytes and rejects them.
pub(super) fn to_match_form(path: &str) -> Cow<'_, str> {
    if !path.contains('%') {
        return path.into();
    }
    let mut decoded = Vec::with_capacity(path.len());
    for (source, byte) in split_escapes(path.as_bytes()) {
        match (source, byte) {
            (_, b'%') => decoded.extend(b"%25"),
            ([b'%', ..], b'/') => decoded.extend(b"%2F"),
            _ => decoded.push(byte),
        }
    }
    String::from_utf8_lossy(&decoded).into_owned().into()
}

/// The match form of a route, in which a literal brace is doubled.
pub(super) fn route_to_match_form(route: &str) -> String {
    let doubled = [("%7B", "{{"), ("%7b", "{{"), ("%7D", "}}"), ("%7d", "}}")]
        .iter()
        .fold(route.to_owned(), |route, (escape, braces)| {
            route.replace(escape, braces)
        });
    to_match_form(&doubled).into_owned()
}

/// `path` with its escaped unreserved characters decoded (RFC 3986, section 6.2.2.2), or `None` if
/// it has none. `/%61dmin` matches the route `/admin`, so middleware that checks the path for that
/// prefix must see it too.
pub(super) fn decode_unreserved(path: &str) -> Option<String> {
    let mut decoded = Vec::with_capacity(path.len());
    for (source, byte) in split_escapes(path.as_bytes()) {
        // After a `%` that starts no escape, a decoded hex digit would complete one.
        let is_after_percent = matches!(decoded[..], [.., b'%'] | [.., b'%', _]);
        if (byte.is_ascii_alphanumeric() || b"-._~".contains(&byte)) && !is_after_percent {
            decoded.push(byte);
        } else {
            decoded.extend(source);
        }
    }
    String::from_utf8(decoded)
        .ok()
        .filter(|decoded| decoded.len() < path.len())
}
