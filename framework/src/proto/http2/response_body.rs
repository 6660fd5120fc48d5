//! Sending a response body. If it fails, the stream is reset, so it never looks complete.

use std::io::{self, Write};
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;

use super::stream::{Stream, StreamProbe};
use crate::body::{Body, BodyKind, BodyLifetime, BodyOutcome, CHUNK_SIZE};
use crate::proto::common::current_client::set_current_client;
use crate::proto::common::reply_rules::{BodyProgress, BodyWriteError};

/// Small writes are buffered into frames of the size that every client accepts.
const FRAME_SIZE: usize = 16 * 1024;

/// Sends `body` after a head that declared `length`.
pub(super) fn send_body(
    stream: &Arc<Stream>,
    body: Body,
    length: Option<u64>,
    lifetime: &mut BodyLifetime,
) -> Result<(), BodyWriteError> {
    let bytes = match body.0 {
        BodyKind::Static(bytes) => Bytes::from_static(bytes),
        BodyKind::Owned(bytes) => bytes.into(),
        BodyKind::Shared(bytes) => bytes,
        other => return send_streamed_body(stream, Body(other), length, lifetime),
    };
    stream
        .send_data(bytes, true)
        .map_err(|_| BodyWriteError::Client)
}

#[inline(never)]
fn send_streamed_body(
    stream: &Arc<Stream>,
    body: Body,
    length: Option<u64>,
    lifetime: &mut BodyLifetime,
) -> Result<(), BodyWriteError> {
    let _client = set_current_client(Arc::new(StreamProbe(stream.clone())));
    let mut writer = BodyWriter {
        stream,
        buffer: Vec::new(),
        progress: BodyProgress::new(length),
    };
    let result = catch_unwind(AssertUnwindSafe(|| body.write_with_trailers(&mut writer)));
    match writer.progress.finish(result) {
        Ok(trailers) => {
            // Before the last frame, so that the client's next request finds its permit released.
            lifetime.end(BodyOutcome::Complete);
            writer.finish(trailers).map_err(|_| BodyWriteError::Client)
        }
        Err(error) => {
            // A reset discards queued frames, so let the connection run and send them first.
            tambour_reactor::yield_now();
            Err(error)
        }
    }
}

struct BodyWriter<'a> {
    stream: &'a Arc<Stream>,
    buffer: Vec<u8>,
    progress: BodyProgress,
}

impl BodyWriter<'_> {
    /// Ends the stream, with its last DATA frame or with `trailers`.
    fn finish(mut self, trailers: Option<HeaderMap>) -> io::Result<()> {
        self.send_buffered(trailers.is_none())?;
        trailers.map_or(Ok(()), |trailers| self.stream.send_trailers(trailers))
    }

    fn send_buffered(&mut self, is_last: bool) -> io::Result<()> {
        let data = mem::take(&mut self.buffer).into();
        let result = self.stream.send_data(data, is_last);
        result.inspect_err(|_| self.progress.record_client_error())
    }
}

impl Write for BodyWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(CHUNK_SIZE)];
        self.progress.record_write(bytes.len())?;
        self.buffer.extend_from_slice(bytes);
        if self.buffer.len() >= FRAME_SIZE {
            self.send_buffered(false)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.progress.record_write(0)?;
        self.send_buffered(false)
    }
}
