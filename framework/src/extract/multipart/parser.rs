//! The framing of `multipart/form-data` (RFC 2046, section 5.1.1), in bounded memory.
//!
//! ```text
//! preamble CRLF --boundary CRLF headers CRLF content CRLF --boundary ... --boundary-- epilogue
//! ```
//!
//! The preamble is treated as the content of a part that the caller skips. Content ends at the next
//! line that starts with `--boundary`. The line break before that line is not content, and a part
//! with no content may omit it.
//!
//! The buffer has three regions: `start..content_end` is known to be content, `content_end..end` is
//! received but not yet classified, and the rest is free.

use std::io::{ErrorKind, Read};

use http::header::CONTENT_DISPOSITION;
use http::{HeaderMap, HeaderName, HeaderValue};
use memchr::memmem::Finder;
use percent_encoding::percent_encode_byte;

use crate::body::BodyError;
use crate::extract::rejection::MultipartError;
use crate::{Body, Bytes};

/// The buffer grows from the first size to the second, each time that a read fills it.
const INITIAL_BUFFER_LEN: usize = 4 * 1024;
const MAX_BUFFER_LEN: usize = 128 * 1024;
/// The maximum size of the headers of one part.
const MAX_HEADERS_LEN: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
enum ParserState {
    /// At the start of a part's content, where a boundary needs no line break before it.
    ContentStart,
    Content,
    /// `start` is at `--boundary`.
    Boundary,
    Finished,
}

pub(super) struct Parser {
    body: Body,
    /// Finds `\n--boundary`.
    delimiter: Finder<'static>,
    buffer: Vec<u8>,
    start: usize,
    content_end: usize,
    end: usize,
    state: ParserState,
}

impl Parser {
    pub(super) fn new(body: Body, boundary: &[u8]) -> Self {
        Self {
            body,
            delimiter: Finder::new(&[b"\n--", boundary].concat()).into_owned(),
            buffer: vec![0; INITIAL_BUFFER_LEN],
            start: 0,
            content_end: 0,
            end: 0,
            state: ParserState::ContentStart,
        }
    }

    /// The next bytes of the current part; empty at its end.
    pub(super) fn peek_content(&mut self) -> Result<&[u8], MultipartError> {
        if self.state == ParserState::ContentStart {
            self.state = match self.is_at_boundary()? {
                true => ParserState::Boundary,
                false => ParserState::Content,
            };
        }
        while self.state == ParserState::Content && self.start == self.content_end {
            let received = &self.buffer[self.start..self.end];
            // A suffix of this length may be a carriage return and an incomplete delimiter.
            let undecided_len = self.delimiter.needle().len();
            match self.delimiter.find(received) {
                Some(index) if !received[..index].ends_with(b"\r") => {
                    return Err(MultipartError::new(
                        "the line before a boundary ends in LF, not CRLF",
                    ));
                }
                Some(1) => {
                    self.skip(2);
                    self.state = ParserState::Boundary;
                }
                Some(index) => self.content_end += index - 1,
                None if received.len() > undecided_len => {
                    self.content_end = self.end - undecided_len
                }
                None => self.fill_buffer()?,
            }
        }
        Ok(&self.buffer[self.start..self.content_end])
    }

    /// Marks `count` of the bytes that [`peek_content`](Self::peek_content) returned as read.
    pub(super) fn consume(&mut self, count: usize) {
        self.start = self.content_end.min(self.start + count);
    }

    /// Returns and consumes the next bytes of the current part. A large chunk takes ownership of
    /// the buffer instead of copying it.
    pub(super) fn take_content(&mut self) -> Result<Bytes, MultipartError> {
        let len = self.peek_content()?.len();
        let chunk_range = self.start..self.content_end;
        if len < MAX_BUFFER_LEN / 4 {
            self.consume(len);
            return Ok(Bytes::copy_from_slice(&self.buffer[chunk_range]));
        }
        let new_buffer = vec![0; self.buffer.len()];
        let old_buffer = std::mem::replace(&mut self.buffer, new_buffer);
        let unclassified = &old_buffer[self.content_end..self.end];
        self.buffer[..unclassified.len()].copy_from_slice(unclassified);
        (self.start, self.content_end, self.end) = (0, 0, unclassified.len());
        Ok(Bytes::from(old_buffer).slice(chunk_range))
    }

    /// Skips the rest of the current part, and returns the headers of the next and their size.
    pub(super) fn next_part(&mut self) -> Result<Option<(HeaderMap, usize)>, MultipartError> {
        while let count @ 1.. = self.peek_content()?.len() {
            self.consume(count);
        }
        if self.state == ParserState::Finished {
            return Ok(None);
        }
        let boundary_len = self.delimiter.needle().len() - 1;
        while self.end - self.start < boundary_len + 2 {
            self.fill_buffer()?;
        }
        self.skip(boundary_len);
        if self.buffer[self.start..].starts_with(b"--") {
            self.state = ParserState::Finished;
            return Ok(None);
        }
        self.state = ParserState::ContentStart;

        let mut remaining_len = MAX_HEADERS_LEN;
        if !self.read_line(&mut remaining_len)?.is_empty() {
            return Err(MultipartError::new(
                "a boundary is followed by other text on its line",
            ));
        }
        let mut headers = HeaderMap::new();
        while !self.is_at_boundary()?
            && let line @ [_, ..] = self.read_line(&mut remaining_len)?
        {
            let (name, value) = parse_header(line).ok_or_else(|| {
                let line = String::from_utf8_lossy(&line[..line.len().min(80)]);
                MultipartError::new(format_args!("`{line}` is not a header"))
            })?;
            headers.append(name, value);
        }
        Ok(Some((headers, MAX_HEADERS_LEN - remaining_len)))
    }

    /// Whether the next bytes are `--boundary`. Reads only until that is decided.
    fn is_at_boundary(&mut self) -> Result<bool, MultipartError> {
        loop {
            let (received, boundary) = (
                &self.buffer[self.start..self.end],
                &self.delimiter.needle()[1..],
            );
            if received.len() >= boundary.len() || !boundary.starts_with(received) {
                return Ok(received.starts_with(boundary));
            }
            self.fill_buffer()?;
        }
    }

    /// The next line, without trailing white space. Subtracts its length from `remaining_len`.
    fn read_line(&mut self, remaining_len: &mut usize) -> Result<&[u8], MultipartError> {
        let mut line_len = 0;
        loop {
            let line_feed = memchr::memchr(b'\n', &self.buffer[self.start + line_len..self.end]);
            line_len = line_feed.map_or(self.end - self.start, |index| line_len + index + 1);
            if line_len > *remaining_len {
                return Err(MultipartError::new(format_args!(
                    "a part's headers exceed {MAX_HEADERS_LEN} bytes"
                )));
            }
            if line_feed.is_some() {
                *remaining_len -= line_len;
                self.skip(line_len);
                return Ok(self.buffer[self.start - line_len..self.start].trim_ascii_end());
            }
            self.fill_buffer()?;
        }
    }

    fn skip(&mut self, count: usize) {
        self.start += count;
        self.content_end = self.start;
    }

    /// Reads more of the body. The buffer must hold no unconsumed content.
    fn fill_buffer(&mut self) -> Result<(), MultipartError> {
        if self.end == self.buffer.len() {
            self.buffer.resize(MAX_BUFFER_LEN.min(4 * self.end), 0);
        }
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.content_end, self.end) = (0, 0, self.end - self.start);
        }
        match self.body.read(&mut self.buffer[self.end..]) {
            Ok(0) => Err(MultipartError::new(
                "it ends before its closing boundary; check that the boundary is the one in \
                 `Content-Type`, and that lines end in CRLF",
            )),
            Ok(count) => {
                self.end += count;
                Ok(())
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => Ok(()),
            Err(error) => Err(BodyError::from(error).into()),
        }
    }
}

fn parse_header(line: &[u8]) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_at(memchr::memchr(b':', line)?);
    let (name, value) = (HeaderName::from_bytes(name).ok()?, value[1..].trim_ascii());
    let value = match HeaderValue::from_bytes(value) {
        Err(_) if name == CONTENT_DISPOSITION => escape_control_bytes(value).try_into(),
        result => result,
    };
    Some((name, value.ok()?))
}

/// Clients escape only CR and LF in a field's name or file name, and a `HeaderValue` cannot hold the
/// other control characters.
#[cold]
fn escape_control_bytes(value: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(value.len());
    for &byte in value {
        match byte.is_ascii_control() && byte != b'\t' {
            true => escaped.extend(percent_encode_byte(byte).bytes()),
            false => escaped.push(byte),
        }
    }
    escaped
}
