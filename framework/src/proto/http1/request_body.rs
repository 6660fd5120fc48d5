//! A request body that is still arriving.
//!
//! A `Body` may move to any thread and outlive its handler, so it owns the read side of the
//! connection, a [`BodyReader`]. When the body ends, fails or is dropped, it puts the reader in the
//! [`ReaderSlot`] that it shares with the connection. The connection reads no further request until it
//! has the reader back.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tambour_reactor::{Cancelled, MonotonicTime};

use super::decode::DecodedRequest;
use super::framing::BodyDecoder;
use crate::body::{
    Body, BodyError, BodySource, CHUNK_SIZE, TIMED_OUT_MESSAGE, get_next_buffer_size,
};
use crate::proto::common::Limits;
use crate::proto::common::error::RequestError;
use crate::refusal::{RefusalReason, count_refusal};
use crate::transport::{BlockingWriter, MinDataRate, Transport, read_with_timeout};

const READ_TIMED_OUT: RequestError =
    RequestError::new(StatusCode::REQUEST_TIMEOUT, TIMED_OUT_MESSAGE);
const UNEXPECTED_EOF: RequestError = RequestError::new(
    StatusCode::BAD_REQUEST,
    "the connection closed before the end of the body",
);

/// The read side of a connection, positioned in a body.
pub(super) struct BodyReader<T> {
    transport: T,
    decoder: BodyDecoder,
    buffer: Vec<u8>,
    offset: usize,
    timeout: Duration,
    min_rate: MinDataRate,
    deficit: Duration,
    /// Data bytes consumed so far.
    consumed_len: u64,
    pub(super) failure: Option<RequestError>,
}

impl<T: Transport> BodyReader<T> {
    pub(super) fn is_done(&self) -> bool {
        self.decoder.is_done()
    }

    /// The remaining data length. For a chunked body, it is assumed to equal the length seen so far.
    pub(super) fn estimate_unread_len(&self) -> u64 {
        self.decoder.remaining().unwrap_or(
            self.consumed_len
                .saturating_add(self.decoder.next_data_len()),
        )
    }

    /// Discards the rest of the body, unless the estimate of its length exceeds `max_len`.
    pub(super) fn discard(&mut self, max_len: u64) {
        while self.estimate_unread_len() <= max_len
            && matches!(self.read_buffered(usize::MAX), Ok([_, ..]))
        {}
    }

    /// The input that was read after the end of the body.
    pub(super) fn into_trailing_input(mut self) -> Vec<u8> {
        self.buffer.drain(..self.offset);
        self.buffer
    }

    /// Up to `max_len` bytes of data through the buffer; none at the end.
    fn read_buffered(&mut self, max_len: usize) -> io::Result<&[u8]> {
        loop {
            if let Some(failure) = self.failure {
                return Err(to_io_error(failure));
            }
            match self.decoder.skip_framing(&self.buffer[self.offset..]) {
                Ok(skipped) => self.offset += skipped,
                Err(reason) => {
                    return Err(
                        self.record_failure(RequestError::new(StatusCode::BAD_REQUEST, reason))
                    );
                }
            }
            let buffered = self.buffer.len() - self.offset;
            if self.decoder.is_done() || buffered > 0 {
                let count = self
                    .decoder
                    .next_data_len()
                    .min(buffered.min(max_len) as u64) as usize;
                self.consume(count);
                self.offset += count;
                return Ok(&self.buffer[self.offset - count..self.offset]);
            }
            self.refill()?;
        }
    }

    /// The buffer grows only while reads fill it, so that a slow upload holds little memory.
    fn refill(&mut self) -> io::Result<()> {
        let mut buffer = mem::take(&mut self.buffer);
        let requested_len = get_next_buffer_size(buffer.len(), self.consumed_len).max(2048);
        buffer.clear();
        buffer.reserve_exact(requested_len);
        self.offset = 0;
        let result = self.receive(|transport| transport.try_read_spare(&mut buffer));
        self.buffer = buffer;
        result.map(drop)
    }

    /// Whether to read from the socket directly into the caller's buffer of `capacity` bytes.
    fn should_read_directly(&self, capacity: usize) -> bool {
        let is_large_read = match self.decoder.remaining() {
            Some(remaining) => {
                remaining > 0 && capacity as u64 >= remaining.min(CHUNK_SIZE as u64 / 2)
            }
            None => self.decoder.next_data_len().min(capacity as u64) >= CHUNK_SIZE as u64 / 2,
        };
        is_large_read && self.offset == self.buffer.len()
    }

    fn read_directly(&mut self, attempt: impl FnMut(&T) -> io::Result<usize>) -> io::Result<usize> {
        self.receive(attempt).inspect(|&count| self.consume(count))
    }

    fn receive(&mut self, mut attempt: impl FnMut(&T) -> io::Result<usize>) -> io::Result<usize> {
        let timeout = self.min_rate.get_timeout(self.deficit, self.timeout);
        let mut wait_start = None;
        let result = read_with_timeout(self.transport.socket(), timeout, || {
            attempt(&self.transport)
                .inspect_err(|_| _ = wait_start.get_or_insert_with(MonotonicTime::now))
        });
        match result {
            Ok(count @ 1..) => {
                let wait_time =
                    wait_start.map_or(Duration::ZERO, |start| MonotonicTime::now() - start);
                self.deficit = self
                    .min_rate
                    .update_deficit(self.deficit, wait_time, count as u64);
                Ok(count)
            }
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                count_refusal(RefusalReason::SlowClient);
                Err(self.record_failure(READ_TIMED_OUT))
            }
            // The reading task was cancelled; the client is not at fault.
            Err(error) if Cancelled::is_cause_of(&error) => Err(error),
            _ => Err(self.record_failure(UNEXPECTED_EOF)),
        }
    }

    fn consume(&mut self, count: usize) {
        self.decoder.consume_data(count);
        self.consumed_len += count as u64;
    }

    fn record_failure(&mut self, failure: RequestError) -> io::Error {
        self.failure = Some(failure);
        to_io_error(failure)
    }
}

fn to_io_error(failure: RequestError) -> io::Error {
    io::Error::from(match failure {
        READ_TIMED_OUT => BodyError::TimedOut,
        UNEXPECTED_EOF => {
            BodyError::Malformed(io::Error::new(ErrorKind::UnexpectedEof, failure.reason))
        }
        _ => BodyError::Malformed(io::Error::new(ErrorKind::InvalidData, failure.reason)),
    })
}

/// Where the connection gets its [`BodyReader`] back from the body.
pub(super) struct ReaderSlot<T> {
    state: Mutex<SlotState<T>>,
    returned: Condvar,
    /// Bytes read so far, which distinguishes a slow consumer from a stalled one.
    progress: AtomicU64,
}

struct SlotState<T> {
    reader: Option<BodyReader<T>>,
    is_continue_pending: bool,
    has_waiter: bool,
}

impl<T: Transport> ReaderSlot<T> {
    /// Moves `transport` into a new body, whose first bytes are `buffered_body`.
    #[inline(never)]
    pub(super) fn new(
        transport: T,
        request: &DecodedRequest<'_>,
        buffered_body: &[u8],
        limits: &Limits,
    ) -> (Arc<Self>, Body) {
        let is_continue_pending = request.expects_continue && buffered_body.is_empty();
        let slot = Arc::new(Self {
            state: Mutex::new(SlotState {
                reader: None,
                is_continue_pending,
                has_waiter: false,
            }),
            returned: Condvar::new(),
            progress: AtomicU64::new(0),
        });
        let min_rate = limits.min_data_rate;
        let initial_deficit = min_rate.get_initial_deficit(limits.stall_timeout);
        let reader = Some(BodyReader {
            transport,
            decoder: BodyDecoder::new(request.framing, limits.max_head_size),
            buffer: buffered_body.to_vec(),
            offset: 0,
            timeout: limits.stall_timeout,
            min_rate,
            deficit: min_rate.update_deficit(
                initial_deficit,
                Duration::ZERO,
                buffered_body.len() as u64,
            ),
            consumed_len: 0,
            failure: None,
        });
        let body = RequestBody {
            reader,
            slot: slot.clone(),
            is_continue_pending,
            failure: None,
            trailers: None,
        };
        (slot, Body::from_source(body))
    }

    fn lock(&self) -> MutexGuard<'_, SlotState<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends `100 Continue` if it is pending. The lock orders it before the final response.
    pub(super) fn send_continue(&self, writer: &BlockingWriter<'_, T>) -> io::Result<()> {
        let mut state = self.lock();
        if mem::take(&mut state.is_continue_pending) {
            writer.write_all(&mut [IoSlice::new(b"HTTP/1.1 100 Continue\r\n\r\n")])?;
        }
        Ok(())
    }

    /// Whether the client is still waiting for `100 Continue`.
    pub(super) fn is_continue_pending(&self) -> bool {
        self.lock().is_continue_pending
    }

    pub(super) fn try_take_reader(&self) -> Option<BodyReader<T>> {
        self.lock().reader.take()
    }

    /// Waits for the body to return the reader, until the body has read nothing for `timeout`.
    pub(super) fn wait_for_reader(&self, timeout: Duration) -> Option<BodyReader<T>> {
        let mut state = self.lock();
        state.has_waiter = true;
        let mut last_progress = None;
        while state.reader.is_none() {
            let progress = Some(self.progress.load(Relaxed));
            if mem::replace(&mut last_progress, progress) == progress {
                break;
            }
            let is_empty = |state: &mut SlotState<T>| state.reader.is_none();
            let waited = self.returned.wait_timeout_while(state, timeout, is_empty);
            state = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.reader.take()
    }
}

struct RequestBody<T: Transport> {
    reader: Option<BodyReader<T>>,
    slot: Arc<ReaderSlot<T>>,
    is_continue_pending: bool,
    failure: Option<RequestError>,
    trailers: Option<HeaderMap>,
}

impl<T: Transport> RequestBody<T> {
    fn read_with(
        &mut self,
        read: impl FnOnce(&mut BodyReader<T>) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let Some(reader) = &mut self.reader else {
            return self
                .failure
                .map_or(Ok(0), |failure| Err(to_io_error(failure)));
        };
        if mem::take(&mut self.is_continue_pending) {
            self.slot
                .send_continue(&BlockingWriter::new(&reader.transport, reader.timeout))?;
        }
        let result = read(reader);
        self.slot.progress.store(reader.consumed_len, Relaxed);
        self.failure = reader.failure;
        if reader.is_done() || self.failure.is_some() {
            self.trailers = reader.decoder.parse_trailers();
            self.return_reader();
        }
        result
    }

    fn return_reader(&mut self) {
        if let Some(reader) = self.reader.take() {
            let mut state = self.slot.lock();
            state.reader = Some(reader);
            // Notifying is a system call even when nobody waits.
            if state.has_waiter {
                self.slot.returned.notify_one();
            }
        }
    }
}

impl<T: Transport> Read for RequestBody<T> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if buffer.is_empty() {
            return Ok(0);
        }
        self.read_with(|reader| {
            if reader.should_read_directly(buffer.len()) {
                let max_len = reader.decoder.next_data_len().min(buffer.len() as u64) as usize;
                return reader
                    .read_directly(|transport| transport.try_read(&mut buffer[..max_len]));
            }
            reader.read_buffered(buffer.len())?.read(buffer)
        })
    }
}

impl<T: Transport> BodySource for RequestBody<T> {
    fn remaining(&self) -> Option<u64> {
        match &self.reader {
            Some(reader) => reader.decoder.remaining(),
            None => self.failure.is_none().then_some(0),
        }
    }

    fn append_to(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let capacity = buffer.capacity() - buffer.len();
        self.read_with(|reader| {
            if reader.should_read_directly(capacity)
                && capacity as u64 <= reader.decoder.next_data_len()
            {
                return reader.read_directly(|transport| transport.try_read_spare(buffer));
            }
            let data = reader.read_buffered(capacity)?;
            buffer.extend_from_slice(data);
            Ok(data.len())
        })
    }

    fn disable_min_data_rate(&mut self) {
        if let Some(reader) = &mut self.reader {
            reader.min_rate = MinDataRate::NONE;
        }
    }

    fn take_trailers(&mut self) -> Option<HeaderMap> {
        self.trailers.take()
    }
}

impl<T: Transport> Drop for RequestBody<T> {
    fn drop(&mut self) {
        self.return_reader();
    }
}
