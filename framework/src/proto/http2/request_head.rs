//! The checks of a request head that `h2` leaves to its caller.

use http::header::{COOKIE, HOST};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method};

use crate::proto::common::Limits;
use crate::proto::common::error::RequestError;
use crate::proto::common::target::{HostValidator, validate_uri};

/// Refuses what HTTP/1.1 refuses, and gives a handler the fields that HTTP/1.1 would.
pub(super) fn validate_and_normalize(
    parts: &mut Parts,
    limits: &Limits,
) -> Result<(), RequestError> {
    if parts.method == Method::CONNECT {
        return Err(RequestError::UNSUPPORTED_CONNECT);
    }
    validate_uri(&parts.uri, &parts.method)?;
    join_cookie_fields(&mut parts.headers);
    normalize_host(parts)?;
    if parts.headers.len() > limits.max_header_fields {
        return Err(RequestError::TOO_MANY_FIELDS);
    }
    Ok(())
}

/// RFC 9113, 8.2.3.
fn join_cookie_fields(headers: &mut HeaderMap) {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let values = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes);
        let joined = values.collect::<Vec<_>>().join(&b"; "[..]);
        if let Ok(joined) = HeaderValue::try_from(joined) {
            headers.insert(COOKIE, joined);
        }
    }
}

/// RFC 9113, 8.3.1: the host is in `:authority`, in `Host`, or in both if they agree.
fn normalize_host(parts: &mut Parts) -> Result<(), RequestError> {
    let (mut validator, mut host) = (HostValidator::default(), None);
    for value in parts.headers.get_all(HOST) {
        validator.record_field(value.as_bytes())?;
        host = Some(value.as_bytes());
    }
    let Some(authority) = parts.uri.authority().map(|authority| authority.as_str()) else {
        return match host {
            None | Some([] | [b':', ..]) => Err(RequestError::MISSING_HOST),
            Some(_) => Ok(()),
        };
    };
    if let Some(host) = host {
        let default_port: &[u8] = if parts.uri.scheme_str() == Some("https") {
            b":443"
        } else {
            b":80"
        };
        let [host, authority] = [host, authority.as_bytes()]
            .map(|value| value.strip_suffix(default_port).unwrap_or(value));
        if !host.eq_ignore_ascii_case(authority) {
            return Err(RequestError::bad_request(
                "the Host field differs from :authority",
            ));
        }
    }
    let value = HeaderValue::from_str(authority).map_err(|_| RequestError::INVALID_TARGET)?;
    let inserted = parts.headers.try_insert(HOST, value);
    inserted
        .map(drop)
        .map_err(|_| RequestError::TOO_MANY_FIELDS)
}
