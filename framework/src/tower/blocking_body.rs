//! An async body as a blocking one, polled by whoever reads or sends it.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::HeaderMap;
use http_body::Body as _;
use http_body_util::LengthLimitError;

use super::AsyncBody;
use super::stop::{StopConditions, StopReason};
use crate::body::{Body, BodyError, BodySource};
use crate::tokio::block_on;

/// A body that is ready in one chunk becomes an in-memory body, which is sent with its head.
/// `get_stop_conditions` is called for any other.
pub(super) fn to_blocking_body(
    body: AsyncBody,
    context: &mut Context<'_>,
    get_stop_conditions: impl FnOnce() -> StopConditions,
) -> Body {
    if body.is_end_stream() {
        return Body::empty();
    }
    let remaining_len = body.size_hint().exact();
    let mut chunks = Chunks {
        body: Some(body),
        trailers: None,
    };
    // Without a length it is a stream, whose first poll could block and delay the head.
    let current = match remaining_len.map(|_| chunks.poll_next(context)) {
        Some(Poll::Ready(Ok(chunk))) if chunks.body.is_none() && chunks.trailers.is_none() => {
            return chunk.into();
        }
        Some(Poll::Ready(result)) => result,
        _ => Ok(Bytes::new()),
    };
    Body::from_source(AsyncSource {
        chunks,
        current,
        remaining_len,
        stop_conditions: get_stop_conditions(),
    })
}

struct Chunks {
    /// `None` after the last chunk.
    body: Option<AsyncBody>,
    trailers: Option<HeaderMap>,
}

impl Chunks {
    /// Returns the next chunk, which is empty only at the end.
    fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        while let Some(body) = &mut self.body {
            let frame = ready!(Pin::new(&mut *body).poll_frame(context));
            let frame = frame.transpose().map_err(to_io_error)?;
            if frame.as_ref().is_none_or(|frame| frame.is_trailers()) || body.is_end_stream() {
                self.body = None;
            }
            match frame.map(|frame| frame.into_data()) {
                Some(Ok(chunk)) if !chunk.is_empty() => return Poll::Ready(Ok(chunk)),
                Some(Err(frame)) => self.trailers = frame.into_trailers().ok(),
                _ => {}
            }
        }
        Poll::Ready(Ok(Bytes::new()))
    }
}

/// Unwraps `error`, so that a failure of the request body keeps its status.
fn to_io_error(error: axum::Error) -> io::Error {
    let cause = error.into_inner();
    if cause.is::<LengthLimitError>() {
        return BodyError::Io(io::Error::new(ErrorKind::FileTooLarge, cause)).into();
    }
    match cause.downcast::<axum::Error>() {
        Ok(inner) => to_io_error(*inner),
        Err(cause) => cause
            .downcast()
            .map_or_else(io::Error::other, |error| *error),
    }
}

struct AsyncSource {
    chunks: Chunks,
    /// The unread part of the last chunk, or an error that is yet to be returned.
    current: io::Result<Bytes>,
    remaining_len: Option<u64>,
    stop_conditions: StopConditions,
}

impl AsyncSource {
    fn take_current(&mut self) -> io::Result<Bytes> {
        std::mem::replace(&mut self.current, Ok(Bytes::new()))
    }

    /// Returns the next chunk, which is empty only at the end.
    fn wait_for_chunk(&mut self) -> io::Result<Bytes> {
        let conditions = &self.stop_conditions;
        let next_chunk = poll_fn(|context| self.chunks.poll_next(context));
        match (conditions.check()).and_then(|()| conditions.block_on(pin!(next_chunk))) {
            Ok(result) => result,
            Err(StopReason::Draining) => {
                self.chunks.body = None;
                Ok(Bytes::new())
            }
            // The protocols do not log this error: the client is the cause.
            Err(reason @ StopReason::Disconnected) => {
                Err(BodyError::Malformed(reason.into()).into())
            }
            Err(reason) => Err(reason.into()),
        }
    }

    /// Returns up to `max_len` bytes; none at the end.
    fn read_chunk(&mut self, max_len: usize) -> io::Result<Bytes> {
        let mut chunk = self.take_current()?;
        if chunk.is_empty() && max_len > 0 {
            chunk = self.wait_for_chunk()?;
        }
        let len = chunk.len().min(max_len);
        self.current = Ok(chunk.split_off(len));
        self.remaining_len = (self.remaining_len).map(|total| total.saturating_sub(len as u64));
        Ok(chunk)
    }
}

impl Read for AsyncSource {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_chunk(buffer.len())?.reader().read(buffer)
    }
}

impl BodySource for AsyncSource {
    fn remaining(&self) -> Option<u64> {
        self.remaining_len
    }

    fn append_to(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let chunk = self.read_chunk(buffer.capacity() - buffer.len())?;
        buffer.extend_from_slice(&chunk);
        Ok(chunk.len())
    }

    /// Flushes only when the body is pending, so that chunks that are ready share a write. `output`
    /// is called outside `block_on`, since it may run a tokio runtime of its own.
    fn write_remaining(&mut self, output: &mut dyn Write) -> io::Result<()> {
        // An event stream may block between events, and so never be pending.
        let is_event_stream = self.stop_conditions.shutdown_token.is_some();
        output.write_all(&self.take_current()?)?;
        while self.chunks.body.is_some() {
            let poll_once = poll_fn(|context| Poll::Ready(self.chunks.poll_next(context)));
            let ready_chunk = if is_event_stream {
                Poll::Pending
            } else {
                block_on(poll_once)
            };
            let chunk = match ready_chunk {
                Poll::Ready(result) => result?,
                Poll::Pending => output.flush().and_then(|()| self.wait_for_chunk())?,
            };
            output.write_all(&chunk)?;
        }
        Ok(())
    }

    fn take_trailers(&mut self) -> Option<HeaderMap> {
        self.chunks.trailers.take()
    }
}
