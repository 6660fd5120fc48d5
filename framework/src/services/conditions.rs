//! Conditional and range requests (RFC 9110, sections 13 and 14).

use std::ops::Range;
use std::time::SystemTime;

use http::Method;

use crate::Incoming;
use crate::request::media_type::split_list;

/// The validators of one version of a file.
pub(super) struct Validators<'a> {
    pub(super) etag: &'a [u8],
    /// In whole seconds, as in an HTTP date. `None` if the file has no meaningful date.
    pub(super) last_modified: Option<SystemTime>,
    /// Whether other content codings of the file may have the same date, which makes it a weak
    /// validator (section 8.8.1).
    pub(super) is_date_weak: bool,
    pub(super) len: u64,
}

pub(super) enum Evaluation {
    Full,
    Partial(Range<u64>),
    NotModified,
    PreconditionFailed,
    Unsatisfiable,
}

impl Validators<'_> {
    /// Evaluates the preconditions of `request` in the order of section 13.2.2.
    pub(super) fn evaluate(&self, request: &Incoming<'_>) -> Evaluation {
        let is_unmodified_since =
            |name| Some(self.last_modified? <= parse_date(request.header(name)?)?);
        let is_unchanged = self
            .matches_etag_list(request, "if-match", false)
            .or_else(|| is_unmodified_since("if-unmodified-since"));
        if is_unchanged == Some(false) {
            return Evaluation::PreconditionFailed;
        }
        let is_cached = self
            .matches_etag_list(request, "if-none-match", true)
            .or_else(|| is_unmodified_since("if-modified-since"));
        if is_cached == Some(true) {
            return Evaluation::NotModified;
        }
        let is_strong_match = |validator: &[u8]| match parse_date(validator) {
            Some(date) => !self.is_date_weak && self.last_modified == Some(date),
            None => validator == self.etag,
        };
        request
            .header("range")
            .filter(|_| {
                request.method() == Method::GET
                    && request.header("if-range").is_none_or(is_strong_match)
            })
            .and_then(|header| parse_range(header, self.len))
            .unwrap_or(Evaluation::Full)
    }

    /// Whether the header `name` lists this version; `None` if the header is absent.
    fn matches_etag_list(
        &self,
        request: &Incoming<'_>,
        name: &str,
        accepts_weak: bool,
    ) -> Option<bool> {
        let mut etags = split_list(request.header_values(name)).peekable();
        etags.peek()?;
        Some(etags.any(|etag| {
            etag == b"*"
                || etag == self.etag
                || accepts_weak && etag.strip_prefix(b"W/") == Some(self.etag)
        }))
    }
}

fn parse_date(text: &[u8]) -> Option<SystemTime> {
    httpdate::parse_http_date(str::from_utf8(text).ok()?).ok()
}

/// `None` for a header that is malformed or requests several ranges, which a server may ignore.
fn parse_range(header: &[u8], len: u64) -> Option<Evaluation> {
    let (unit, range) = str::from_utf8(header).ok()?.split_once('=')?;
    let (first, last) = range
        .trim()
        .split_once('-')
        .filter(|_| unit.eq_ignore_ascii_case("bytes"))?;
    let parse_number = |digits: &str| {
        let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        is_number.then(|| digits.parse().unwrap_or(u64::MAX))
    };
    let byte_range = match (first, last) {
        ("", _) if len == 0 => return None,
        ("", count) => len.saturating_sub(parse_number(count)?)..len,
        (first, "") => parse_number(first)?..len,
        (first, last) => {
            let (first, last) = (parse_number(first)?, parse_number(last)?);
            (first <= last).then_some(first..len.min(last.saturating_add(1)))?
        }
    };
    Some(if byte_range.is_empty() {
        Evaluation::Unsatisfiable
    } else {
        Evaluation::Partial(byte_range)
    })
}
