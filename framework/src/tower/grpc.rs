//! What a gRPC service expects of its transport.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderMap, Version};

use crate::response::{IntoResponse, Response};

pub(super) fn is_grpc_request(parts: &Parts) -> bool {
    let has_grpc_type = || {
        let content_type = parts.headers.get(CONTENT_TYPE);
        let suffix =
            content_type.and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
        matches!(suffix, Some([] | [b'+' | b';', ..]))
    };
    parts.version == Version::HTTP_2 && has_grpc_type()
}

/// Parses `grpc-timeout`: up to eight digits and a unit. Like tonic, ignores a malformed value.
pub(super) fn parse_timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get("grpc-timeout")?.as_bytes().split_last()?;
    let digits = str::from_utf8(digits).ok().filter(|text| text.len() <= 8)?;
    let unit = match unit {
        b'H' => Duration::from_hours(1),
        b'M' => Duration::from_mins(1),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    Some(unit * digits.parse::<u32>().ok()?)
}

/// A trailers-only response with the status `DEADLINE_EXCEEDED`.
pub(super) fn create_deadline_response() -> Response {
    let headers = [
        ("content-type", "application/grpc"),
        ("grpc-status", "4"),
        ("grpc-message", "no response within grpc-timeout"),
    ];
    headers.into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(value: &str) -> Option<Duration> {
        let field = ("grpc-timeout".parse().unwrap(), value.parse().unwrap());
        parse_timeout(&HeaderMap::from_iter([field]))
    }

    #[test]
    fn timeout_is_parsed_in_each_unit() {
        assert_eq!(parse("99999999H"), Some(Duration::from_hours(99_999_999)));
        for value in ["1M", "60S", "60000m", "60000000u"] {
            assert_eq!(parse(value), Some(Duration::from_secs(60)));
        }
        assert_eq!(parse("5n"), Some(Duration::from_nanos(5)));
    }

    #[test]
    fn malformed_timeout_is_ignored() {
        for value in ["", "S", "5", "5s", "-5S", "1.5S", "123456789S"] {
            assert_eq!(parse(value), None, "{value}");
        }
    }
}
