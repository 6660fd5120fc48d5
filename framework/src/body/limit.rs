//! A size limit for a body that is streamed.

use std::io::{self, Read};

use http::HeaderMap;

use super::{Body, BodyError, BodySource};

/// `body`, with a read that fails once it exceeds `limit` bytes.
pub(crate) fn limit_body(body: Body, limit: usize) -> Body {
    match body.exact_len() {
        Some(len) if len <= limit as u64 => body,
        declared_len => Body::from_source(LimitedReader {
            body,
            limit,
            total_len: declared_len.unwrap_or(0),
        }),
    }
}

struct LimitedReader {
    body: Body,
    limit: usize,
    /// The bytes read so far. It starts above `limit` if the declared length is.
    total_len: u64,
}

impl BodySource for LimitedReader {
    fn disable_min_data_rate(&mut self) {
        self.body = std::mem::take(&mut self.body).without_min_data_rate();
    }

    fn take_trailers(&mut self) -> Option<HeaderMap> {
        self.body.take_trailers()
    }
}

impl Read for LimitedReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.total_len <= self.limit as u64 {
            let count = self.body.read(buffer)?;
            self.total_len += count as u64;
            if self.total_len <= self.limit as u64 {
                return Ok(count);
            }
        }
        Err(BodyError::TooLarge { limit: self.limit }.into())
    }
}
