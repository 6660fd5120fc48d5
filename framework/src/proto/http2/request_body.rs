//! A request's body. The client's window opens only as the handler reads.

use std::io::{self, Read};
use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, EXPECT};

use super::stream::Stream;
use super::upload::UploadReader;
use super::upload_timer::UploadLimits;
use crate::body::{Body, BodySource, CHUNK_SIZE, PollableSource};

struct RequestBody {
    reader: UploadReader,
    stream: Arc<Stream>,
    /// From `Content-Length`, which `h2` enforces.
    remaining: Option<u64>,
    is_continue_pending: bool,
    /// Whether the body is exempt from `min_data_rate` because it is an open-ended gRPC call.
    is_grpc_stream: bool,
}

pub(super) fn create_body(
    reader: Option<UploadReader>,
    headers: &HeaderMap,
    stream: &Arc<Stream>,
) -> Body {
    let Some(reader) = reader else {
        return Body::empty();
    };
    let get_field = |name| headers.get(name)?.to_str().ok();
    let is_grpc_stream = !headers.contains_key(CONTENT_LENGTH)
        && get_field(CONTENT_TYPE).is_some_and(|value| value.starts_with("application/grpc"));
    if is_grpc_stream {
        reader.set_limits(UploadLimits::StallTimeout);
    }
    Body::from_source(RequestBody {
        is_grpc_stream,
        reader,
        stream: stream.clone(),
        remaining: get_field(CONTENT_LENGTH).and_then(|length| length.parse().ok()),
        is_continue_pending: get_field(EXPECT)
            .is_some_and(|value| value.eq_ignore_ascii_case("100-continue")),
    })
}

impl RequestBody {
    /// Passes at most `max_len` bytes to `copy`; none at the end.
    fn read_with(&mut self, max_len: usize, mut copy: impl FnMut(&[u8])) -> io::Result<usize> {
        if max_len == 0 {
            return Ok(0);
        }
        self.send_continue();
        let poll_read =
            |context: &mut Context<'_>| self.reader.poll_read(context, max_len, &mut copy);
        let count = self.stream.wait_for_input(poll_read)??;
        self.record_read(count);
        Ok(count)
    }

    fn send_continue(&mut self) {
        if mem::take(&mut self.is_continue_pending) {
            self.stream.send_continue();
        }
    }

    fn record_read(&mut self, count: usize) {
        self.remaining = self
            .remaining
            .map(|remaining| remaining.saturating_sub(count as u64));
    }
}

impl Read for RequestBody {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_with(buffer.len(), |data| {
            buffer[..data.len()].copy_from_slice(data);
        })
    }
}

impl BodySource for RequestBody {
    fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    fn append_to(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        self.read_with(buffer.capacity() - buffer.len(), |data| {
            buffer.extend_from_slice(data);
        })
    }

    fn disable_min_data_rate(&mut self) {
        self.is_grpc_stream = false;
        self.reader.set_limits(UploadLimits::StallTimeout);
    }

    fn prepare_to_buffer(&mut self) {
        if mem::take(&mut self.is_grpc_stream) {
            self.reader.set_limits(UploadLimits::All);
        }
    }

    fn take_trailers(&mut self) -> Option<HeaderMap> {
        self.reader.take_trailers()
    }

    fn as_pollable(&mut self) -> Option<&mut dyn PollableSource> {
        // A gRPC service has deadlines of its own, and its streams may be idle for hours.
        if self.is_grpc_stream {
            self.reader.set_limits(UploadLimits::None);
        }
        Some(self)
    }
}

impl PollableSource for RequestBody {
    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        self.send_continue();
        let mut chunk = None;
        let copy = |data: &[u8]| chunk = Some(Bytes::copy_from_slice(data));
        let result = ready!(self.reader.poll_read(context, CHUNK_SIZE, copy));
        self.record_read(result?);
        Poll::Ready(Ok(chunk))
    }
}
