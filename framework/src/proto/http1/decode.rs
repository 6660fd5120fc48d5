//! Request heads.
//!
//! `fast_path` accepts the common well-formed heads, and `httparse` accepts or refuses all others.
//! Both pass each field to [`ConnectionFields`], which decides the framing of the body.

use std::mem::MaybeUninit;

use http::{Method, StatusCode, Uri, Version};
use httparse::Status;

use super::fast_path::parse_common_head;
use super::fields::ConnectionFields;
use crate::proto::common::Limits;
use crate::proto::common::error::RequestError;
use crate::proto::common::head::RequestHead;
use crate::proto::common::target::validate_uri;

/// Enough for a browser, and small enough that parsing touches no new stack page.
const FIELDS_ON_STACK: usize = 24;

/// The longest target or field name that the `http` crate can hold.
pub(super) const MAX_COMPONENT_LEN: usize = u16::MAX as usize - 1;

/// How the end of a request body is determined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Framing {
    Length(u64),
    Chunked,
}

/// A head, and what it says about the connection.
#[derive(Debug, PartialEq)]
pub(crate) struct DecodedRequest<'a> {
    pub(crate) head: RequestHead<'a>,
    pub(crate) framing: Framing,
    pub(crate) keep_alive: bool,
    pub(crate) expects_continue: bool,
}

/// Records how far a partial head has been examined, so that a head which arrives a byte at a
/// time costs time linear in its size.
#[derive(Debug, Default)]
pub(crate) struct HeadDecoder {
    /// The length of the prefix that contains no blank line.
    searched_len: usize,
    /// The length of the input at the last parse.
    parsed_len: usize,
}

impl HeadDecoder {
    /// How many bytes of blank lines precede the next head. The caller must drop them.
    #[inline]
    pub(crate) fn skip_blank_lines(&mut self, input: &[u8]) -> usize {
        let mut rest = input;
        while let [b'\n', tail @ ..] | [b'\r', b'\n', tail @ ..] = rest {
            rest = tail;
            *self = Self::default();
        }
        input.len() - rest.len()
    }

    /// Decodes the head that `input` starts with. After `None`, call again with more appended.
    /// Not inlined, so that the parser's registers are off the stack before the handler runs.
    #[inline(never)]
    pub(crate) fn decode<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Limits,
    ) -> Result<Option<DecodedRequest<'a>>, RequestError> {
        if self.parsed_len == 0
            && let Some(decoded) = parse_common_head(input, limits)
        {
            return Ok(Some(decoded));
        }
        self.decode_with_httparse(input, limits)
    }

    /// Not inlined, so that the parser's fields are off the stack before the handler runs.
    #[inline(never)]
    fn decode_with_httparse<'a>(
        &mut self,
        input: &'a [u8],
        limits: &Limits,
    ) -> Result<Option<DecodedRequest<'a>>, RequestError> {
        if self.parsed_len > 0 && !self.should_reparse(input, limits) {
            return Ok(None);
        }
        let decoded = parse(input, limits);
        let examined_len = if matches!(decoded, Ok(None)) {
            input.len()
        } else {
            0
        };
        (self.searched_len, self.parsed_len) = (examined_len, examined_len);
        decoded
    }

    /// Whether the head has ended, reached the limit or doubled. Parsing at each doubling refuses
    /// invalid input early, at linear total cost.
    #[cold]
    fn should_reparse(&mut self, input: &[u8], limits: &Limits) -> bool {
        let unsearched = &input[self.searched_len.saturating_sub(2)..];
        self.searched_len = input.len();
        input.len() >= limits.max_head_size.min(2 * self.parsed_len)
            || memchr::memchr_iter(b'\n', unsearched)
                .any(|end| matches!(unsearched[end + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
    }
}

/// The syntax error in a partial head that will never be completed, if it has one.
#[cold]
pub(crate) fn find_syntax_error(input: &[u8], limits: &Limits) -> Option<RequestError> {
    parse(input, limits).err()
}

const TARGET_TOO_LONG: RequestError =
    RequestError::new(StatusCode::URI_TOO_LONG, "the request target is too long");

pub(super) fn parse<'a>(
    input: &'a [u8],
    limits: &Limits,
) -> Result<Option<DecodedRequest<'a>>, RequestError> {
    #[cfg(test)]
    tests::PARSED_BYTES.set(tests::PARSED_BYTES.get() + input.len());
    let input = &input[..input.len().min(limits.max_head_size)];
    let mut stack_fields = [MaybeUninit::uninit(); FIELDS_ON_STACK];
    let mut heap_fields;
    let mut request = httparse::Request::new(&mut []);
    let capacity = FIELDS_ON_STACK.min(limits.max_header_fields);
    let mut status = request.parse_with_uninit_headers(input, &mut stack_fields[..capacity]);
    if status == Err(httparse::Error::TooManyHeaders) {
        heap_fields = Box::new_uninit_slice(limits.max_header_fields);
        status = request.parse_with_uninit_headers(input, &mut heap_fields);
    }
    match status {
        Ok(Status::Complete(len)) => validate_head(&request, &input[..len]).map(Some),
        Ok(Status::Partial) if input.len() < limits.max_head_size => Ok(None),
        Ok(Status::Partial) if request.version.is_none() => Err(TARGET_TOO_LONG),
        Ok(Status::Partial) => Err(RequestError::head_too_large(
            "the request head is too large",
        )),
        Err(error) => Err(map_parse_error(error, input)),
    }
}

#[cold]
fn map_parse_error(error: httparse::Error, input: &[u8]) -> RequestError {
    let version = input.splitn(3, |&byte| byte == b' ').nth(2);
    let number = version.and_then(|version| version.strip_prefix(b"HTTP/"));
    match (error, number) {
        (httparse::Error::TooManyHeaders, _) => RequestError::TOO_MANY_FIELDS,
        (
            httparse::Error::Version,
            Some([b'0' | b'2'..=b'9', ..] | [b'1', b'.', b'2'..=b'9', ..]),
        ) => RequestError::new(
            StatusCode::HTTP_VERSION_NOT_SUPPORTED,
            "this HTTP version is not supported",
        ),
        (httparse::Error::HeaderName, _) => {
            RequestError::bad_request("a header field is folded or has a malformed name")
        }
        (httparse::Error::HeaderValue, _) => {
            RequestError::bad_request("a header field's value has a control character")
        }
        (httparse::Error::NewLine, _) => RequestError::bad_request("a line does not end in CRLF"),
        _ => RequestError::bad_request("the request line is malformed"),
    }
}

#[inline]
fn validate_head<'a>(
    request: &httparse::Request<'_, 'a>,
    bytes: &'a [u8],
) -> Result<DecodedRequest<'a>, RequestError> {
    let method = match request.method.unwrap_or_default() {
        "GET" => Method::GET,
        "CONNECT" => {
            return Err(RequestError::UNSUPPORTED_CONNECT);
        }
        other => Method::from_bytes(other.as_bytes())
            .map_err(|_| RequestError::bad_request("the method is malformed"))?,
    };
    let target = request.path.unwrap_or_default();
    let path_len = validate_target(target, &method)?;
    let mut fields = ConnectionFields::default();
    for field in request.headers.iter() {
        fields.record_field(field.name.as_bytes(), field.value)?;
    }
    fields.finish(RequestHead {
        method,
        version: if request.version == Some(1) {
            Version::HTTP_11
        } else {
            Version::HTTP_10
        },
        target,
        path_len,
        bytes,
        field_count: request.headers.len(),
    })
}

/// Validates that `target` converts to a [`Uri`], and returns where its path ends. Browsers leave
/// characters such as `[`, `{` and `|` unescaped, so the rules of `Uri` apply, not those of RFC 3986.
fn validate_target(target: &str, method: &Method) -> Result<usize, RequestError> {
    if target.len() > MAX_COMPONENT_LEN {
        return Err(TARGET_TOO_LONG);
    }
    // `Uri` would silently drop a fragment.
    match Uri::try_from(target) {
        Ok(uri) if !target.contains('#') => validate_uri(&uri, method)?,
        _ => return Err(RequestError::INVALID_TARGET),
    }
    Ok(target.find('?').unwrap_or(target.len()))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    thread_local!(pub(super) static PARSED_BYTES: Cell<usize> = const { Cell::new(0) });

    #[test]
    fn a_head_that_arrives_a_byte_at_a_time_is_parsed_in_linear_time() {
        let limits = Limits::default();
        let fields = format!("x-padding: {}\r\n", "a".repeat(240)).repeat(250);
        let head = format!("GET / HTTP/1.1\r\nHost: a\r\n{fields}\r\n").into_bytes();
        let mut decoder = HeadDecoder::default();
        for len in 1..head.len() {
            assert!(decoder.decode(&head[..len], &limits).unwrap().is_none());
            assert_eq!(decoder.searched_len, len);
        }
        assert_eq!(
            decoder
                .decode(&head, &limits)
                .unwrap()
                .unwrap()
                .head
                .field_count,
            251
        );
        assert!(
            PARSED_BYTES.get() <= 3 * head.len(),
            "parsed {} bytes",
            PARSED_BYTES.get()
        );
    }
}
