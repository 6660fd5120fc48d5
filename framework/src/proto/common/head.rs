//! A validated request head that borrows the connection's input buffer.

use std::ops::Range;

use bytes::Bytes;
use http::header::{HOST, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Uri, Version};

/// Only the decoder creates one, after validating that every part converts to its `http` type.
#[derive(Debug, PartialEq)]
pub(crate) struct RequestHead<'a> {
    pub(crate) method: Method,
    pub(crate) version: Version,
    pub(crate) target: &'a str,
    /// Where the path ends in `target`. Meaningless if the target is absolute.
    pub(crate) path_len: usize,
    /// The whole head, from the request line to the blank line.
    pub(crate) bytes: &'a [u8],
    pub(crate) field_count: usize,
}

impl<'a> RequestHead<'a> {
    /// Whether the target has a scheme and a host, as requests to a proxy do.
    #[inline]
    pub(crate) fn is_absolute(&self) -> bool {
        !self.target.starts_with('/') && self.target != "*"
    }

    /// The lines after the request line.
    pub(crate) fn field_lines(&self) -> FieldLines<'a> {
        let mut field_lines = FieldLines(self.bytes);
        field_lines.next();
        field_lines
    }

    /// Copies the head and `suffix` into one allocation.
    pub(crate) fn copy_with_suffix(&self, suffix: &[u8]) -> CopiedHead {
        let target_range = self.bytes.subslice_range(self.target.as_bytes());
        CopiedHead {
            fields: RequestHead {
                method: self.method.clone(),
                target: "",
                bytes: &[],
                ..*self
            },
            bytes: [self.bytes, suffix].concat(),
            head_len: self.bytes.len(),
            target_range: target_range.expect("the target is within the head").into(),
        }
    }

    /// Copies the head once; the target and every value share that copy.
    pub(crate) fn to_parts(&self) -> Parts {
        const VALIDATED: &str = "the decoder validated the head";
        let copy = Bytes::copy_from_slice(self.bytes);
        let slice_copy = |part: &[u8]| {
            copy.slice(
                self.bytes
                    .subslice_range(part)
                    .expect("`part` is within the head"),
            )
        };
        let (mut parts, ()) = http::Request::new(()).into_parts();
        parts.method = self.method.clone();
        parts.version = self.version;
        parts.uri = Uri::from_maybe_shared(slice_copy(self.target.as_bytes())).expect(VALIDATED);
        parts.headers.reserve(self.field_count);
        for line in self.field_lines() {
            let colon = line.iter().position(|&byte| byte == b':').expect(VALIDATED);
            let name = HeaderName::from_bytes(&line[..colon]).expect(VALIDATED);
            let value = HeaderValue::from_maybe_shared(slice_copy(line[colon + 1..].trim_ascii()));
            parts.headers.append(name, value.expect(VALIDATED));
        }
        // RFC 9112, 3.2.2: the host of an absolute target replaces the Host field.
        if let Some(authority) = parts.uri.authority() {
            let host = HeaderValue::from_str(authority.as_str()).expect(VALIDATED);
            parts.headers.insert(HOST, host);
        }
        parts
    }
}

/// A [`RequestHead`] that owns its bytes.
pub(crate) struct CopiedHead {
    /// Its `target` and `bytes` are empty.
    fields: RequestHead<'static>,
    bytes: Vec<u8>,
    head_len: usize,
    target_range: Range<usize>,
}

impl CopiedHead {
    /// Returns the head, and the suffix that was copied with it.
    pub(crate) fn split_head(&self) -> (RequestHead<'_>, &[u8]) {
        let (bytes, suffix) = self.bytes.split_at(self.head_len);
        let target = str::from_utf8(&bytes[self.target_range.clone()]);
        let head = RequestHead {
            method: self.fields.method.clone(),
            target: target.expect("the target was a `str`"),
            bytes,
            ..self.fields
        };
        (head, suffix)
    }
}

/// The lines of a head up to the blank one, without their endings.
pub(crate) struct FieldLines<'a>(&'a [u8]);

impl<'a> FieldLines<'a> {
    /// The value of the next field named `name`, in any letter case.
    pub(crate) fn find_value(&mut self, name: &str) -> Option<&'a [u8]> {
        self.find_map(|line| {
            let (start, rest) = line.split_at_checked(name.len())?;
            let value = rest.strip_prefix(b":")?;
            start
                .eq_ignore_ascii_case(name.as_bytes())
                .then(|| value.trim_ascii())
        })
    }
}

impl<'a> Iterator for FieldLines<'a> {
    type Item = &'a [u8];

    fn next(&mut self) -> Option<&'a [u8]> {
        let end = memchr::memchr(b'\n', self.0)?;
        let line = self.0[..end].trim_ascii_end();
        self.0 = &self.0[end + 1..];
        (!line.is_empty()).then_some(line)
    }
}
