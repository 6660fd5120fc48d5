//! Locates the data of a request body, and its end.
//!
//! Chunk framing is read strictly (RFC 9112, 7.1): any leniency here is a way to smuggle a request
//! past a proxy that reads it differently. Extensions are checked and dropped.

use http::{HeaderMap, HeaderName, HeaderValue};

use super::decode::Framing;
use crate::proto::common::syntax::TOKEN_BYTES;

/// Bounds the memory of parsed trailers, which is many times their size for short fields.
const MAX_TRAILER_FIELDS: usize = 256;

/// A state machine that buffers only the trailers, so input may be split anywhere.
#[derive(Debug)]
pub(crate) struct BodyDecoder {
    state: State,
    /// The data remaining in the body or the chunk; while a size is being read, its value so far.
    remaining: u64,
    /// Framing bytes since the last data, and their limit.
    framing_len: usize,
    max_framing_len: usize,
    /// The validated trailer lines, each ended by CR alone.
    trailer_lines: Vec<u8>,
    trailer_count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// In a body of declared length.
    Fixed,
    SizeStart,
    Size,
    BeforeExtension,
    Extension,
    Quoted,
    Escaped,
    SizeLf,
    Chunk,
    ChunkCr,
    ChunkLf,
    TrailerStart,
    TrailerName,
    TrailerValue,
    TrailerLf,
    LastLf,
    Done,
}

impl BodyDecoder {
    pub(crate) fn new(framing: Framing, max_framing_len: usize) -> Self {
        let (state, remaining) = match framing {
            Framing::Length(0) => (State::Done, 0),
            Framing::Length(length) => (State::Fixed, length),
            Framing::Chunked => (State::SizeStart, 0),
        };
        Self {
            state,
            remaining,
            framing_len: 0,
            max_framing_len,
            trailer_lines: Vec::new(),
            trailer_count: 0,
        }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// The bytes left in the whole body, if known.
    pub(crate) fn remaining(&self) -> Option<u64> {
        matches!(self.state, State::Fixed | State::Done).then_some(self.remaining)
    }

    /// How many of the next bytes on the wire are data.
    pub(crate) fn next_data_len(&self) -> u64 {
        if matches!(self.state, State::Fixed | State::Chunk) {
            self.remaining
        } else {
            0
        }
    }

    /// Records that the caller consumed `count` bytes, at most [`Self::next_data_len`].
    pub(crate) fn consume_data(&mut self, count: usize) {
        self.remaining -= count as u64;
        match self.state {
            State::Fixed if self.remaining == 0 => self.state = State::Done,
            State::Chunk if self.remaining == 0 => {
                (self.state, self.framing_len) = (State::ChunkCr, 0)
            }
            _ => {}
        }
    }

    /// Consumes framing up to the next data or the end of the body, and returns its length.
    pub(crate) fn skip_framing(&mut self, input: &[u8]) -> Result<usize, &'static str> {
        for (index, &byte) in input.iter().enumerate() {
            if matches!(self.state, State::Fixed | State::Chunk | State::Done) {
                return Ok(index);
            }
            self.framing_len += 1;
            if self.framing_len > self.max_framing_len {
                return Err("the chunk extensions or trailers are too long");
            }
            self.state = self.next_state(byte)?;
            if let State::TrailerName | State::TrailerValue | State::TrailerLf = self.state {
                self.trailer_lines.push(byte);
                self.trailer_count += usize::from(self.state == State::TrailerLf);
                if self.trailer_count > MAX_TRAILER_FIELDS {
                    return Err("the request has more than 256 trailer fields");
                }
            }
        }
        Ok(input.len())
    }

    /// The trailers, if the body has ended with any.
    pub(crate) fn parse_trailers(&self) -> Option<HeaderMap> {
        let parse_line = |line: &[u8]| {
            let colon = line.iter().position(|&byte| byte == b':')?;
            let name = HeaderName::from_bytes(&line[..colon]).ok()?;
            Some((
                name,
                HeaderValue::from_bytes(line[colon + 1..].trim_ascii()).ok()?,
            ))
        };
        let lines = self.trailer_lines.split(|&byte| byte == b'\r');
        (self.is_done() && self.trailer_count > 0).then(|| lines.filter_map(parse_line).collect())
    }

    fn next_state(&mut self, byte: u8) -> Result<State, &'static str> {
        use State::*;
        let is_text = byte == b'\t' || !byte.is_ascii_control();
        if let (SizeStart | Size, Some(digit)) = (self.state, char::from(byte).to_digit(16)) {
            let shifted = self
                .remaining
                .checked_mul(16)
                .ok_or("a chunk size is too large")?;
            self.remaining = shifted + u64::from(digit);
            return Ok(Size);
        }
        Ok(match (self.state, byte) {
            (Size | BeforeExtension, b' ' | b'\t') => BeforeExtension,
            (Size | BeforeExtension, b';') => Extension,
            (Size | Extension, b'\r') => SizeLf,
            (SizeStart | Size | BeforeExtension, _) => {
                return Err("a chunk size is not a hexadecimal number followed by CRLF");
            }
            (Extension, b'"') => Quoted,
            (Quoted, b'"') => Extension,
            (Quoted, b'\\') => Escaped,
            (Extension, _) if is_text => Extension,
            (Quoted | Escaped, _) if is_text => Quoted,
            (Extension | Quoted | Escaped, _) => return Err("a chunk extension is malformed"),
            (SizeLf, b'\n') if self.remaining > 0 => Chunk,
            (SizeLf | TrailerLf, b'\n') => TrailerStart,
            (ChunkCr, b'\r') => ChunkLf,
            (ChunkCr, _) => return Err("a chunk does not end where its size says"),
            (ChunkLf, b'\n') => SizeStart,
            (TrailerStart, b'\r') => LastLf,
            (TrailerStart | TrailerName, _) if TOKEN_BYTES[usize::from(byte)] => TrailerName,
            (TrailerName, b':') => TrailerValue,
            (TrailerValue, b'\r') => TrailerLf,
            (TrailerValue, _) if is_text => TrailerValue,
            (TrailerStart | TrailerName | TrailerValue, _) => {
                return Err("a trailer field is malformed");
            }
            (LastLf, b'\n') => Done,
            _ => return Err("a line of chunk framing does not end in CRLF"),
        })
    }
}
