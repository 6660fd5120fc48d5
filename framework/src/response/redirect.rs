use http::StatusCode;
use http::header::LOCATION;
use percent_encoding::percent_encode_byte;

use super::into_response_by_reply;

/// A response that redirects the client to another URI.
///
/// Every character that a URI may not contain is percent-encoded, so the target cannot inject a
/// header. Existing escapes are kept.
///
/// ```
/// use tambour::response::{IntoResponse, Redirect};
///
/// let response = Redirect::to("/café").into_response();
/// assert_eq!(response.status(), 303);
/// assert_eq!(response.headers()["location"], "/caf%C3%A9");
/// ```
#[derive(Clone, Debug)]
#[must_use = "return it from the handler"]
pub struct Redirect {
    status: StatusCode,
    location: String,
}

impl Redirect {
    /// 303 See Other: the client follows with `GET`, as after a form is posted.
    pub fn to(uri: &str) -> Self {
        Self::new(StatusCode::SEE_OTHER, uri)
    }

    /// 307 Temporary Redirect: the client repeats its method and body.
    pub fn temporary(uri: &str) -> Self {
        Self::new(StatusCode::TEMPORARY_REDIRECT, uri)
    }

    /// 308 Permanent Redirect: the client repeats its method and body, and may cache the redirect.
    pub fn permanent(uri: &str) -> Self {
        Self::new(StatusCode::PERMANENT_REDIRECT, uri)
    }

    fn new(status: StatusCode, uri: &str) -> Self {
        Self {
            status,
            location: encode_uri(uri),
        }
    }

    /// The status of the response.
    pub fn status_code(&self) -> StatusCode {
        self.status
    }

    /// The target, percent-encoded.
    pub fn location(&self) -> &str {
        &self.location
    }
}

/// Percent-encodes the characters of `uri` that RFC 3986 does not allow. That includes `\`, which
/// browsers read as `/`, so that `/\host` would name another site.
fn encode_uri(uri: &str) -> String {
    let mut encoded = String::with_capacity(uri.len());
    let fragment_index = uri.find('#');
    for (index, byte) in uri.bytes().enumerate() {
        let is_allowed = match byte {
            b'%' => uri
                .as_bytes()
                .get(index + 1..index + 3)
                .is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit)),
            b'#' => fragment_index == Some(index),
            _ => byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte),
        };
        if is_allowed {
            encoded.push(byte.into());
        } else {
            encoded.push_str(percent_encode_byte(byte));
        }
    }
    encoded
}

into_response_by_reply!(Redirect, |redirect| {
    (redirect.status, [(LOCATION, redirect.location)], ()).into_reply()
});
