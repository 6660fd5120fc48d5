//! The transport as `h2` sees it. Writes are buffered until the end of the connection's run.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::transport::Transport;

/// Output is sent once this much is buffered.
const WRITE_BATCH_SIZE: usize = 64 * 1024;
/// The most that one run reads or writes, so that other connections are not starved.
const MAX_BYTES_PER_RUN: u64 = 256 * 1024;

/// It registers no waker: the connection's session waits for the socket itself.
pub(super) struct TransportIo<T>(Arc<Mutex<IoState<T>>>);

pub(super) struct IoState<T> {
    transport: T,
    /// The input that HTTP/1 had read when it detected the preface.
    buffered: io::Cursor<Vec<u8>>,
    output: Vec<u8>,
    /// Bytes in this run.
    pub(super) received_len: u64,
    pub(super) sent_len: u64,
    /// Whether `h2` got `Pending` in this run although the socket may be ready.
    pub(super) was_throttled: bool,
    is_drained: bool,
}

impl<T: Transport> TransportIo<T> {
    pub(super) fn new(transport: T, buffered: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(IoState {
            transport,
            buffered: io::Cursor::new(buffered),
            output: Vec::new(),
            received_len: 0,
            sent_len: 0,
            was_throttled: false,
            is_drained: false,
        })))
    }

    pub(super) fn clone_handle(&self) -> Self {
        Self(self.0.clone())
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, IoState<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Transport> IoState<T> {
    pub(super) fn begin_run(&mut self) {
        (self.received_len, self.sent_len) = (0, 0);
        (self.was_throttled, self.is_drained) = (false, false);
    }

    /// Sends all buffered output, and frees the buffer.
    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.write_output()?;
        self.output = Vec::new();
        Ok(())
    }

    fn write_output(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            let sent_len = self.transport.try_write(&[IoSlice::new(&self.output)])?;
            self.output.drain(..sent_len);
            self.sent_len += sent_len as u64;
        }
        self.transport.try_flush()
    }

    fn read(&mut self, buffer: &mut ReadBuf<'_>) -> io::Result<()> {
        self.was_throttled |= self.received_len >= MAX_BYTES_PER_RUN;
        // `h2` reads again for each stream that it returns, which would be a system call each.
        if self.is_drained || self.received_len >= MAX_BYTES_PER_RUN {
            return Err(ErrorKind::WouldBlock.into());
        }
        let unfilled = buffer.initialize_unfilled();
        let count = match self.buffered.read(unfilled)? {
            0 => {
                self.buffered = io::Cursor::default();
                let read = self.transport.try_read(unfilled);
                read.inspect_err(|error| self.is_drained = error.kind() == ErrorKind::WouldBlock)?
            }
            count => count,
        };
        buffer.advance(count);
        self.received_len += count as u64;
        Ok(())
    }

    fn write(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        if self.output.len() >= WRITE_BATCH_SIZE {
            let result = match self.sent_len < MAX_BYTES_PER_RUN {
                true => self.write_output(),
                false => Err(ErrorKind::WouldBlock.into()),
            };
            result.inspect_err(|_| self.was_throttled = true)?;
        }
        let size = slices.iter().map(|slice| slice.len()).sum();
        self.output.reserve(size);
        for slice in slices {
            self.output.extend_from_slice(slice);
        }
        Ok(size)
    }
}

fn to_poll<R>(result: io::Result<R>) -> Poll<io::Result<R>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}

impl<T: Transport> AsyncRead for TransportIo<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        to_poll(self.lock().read(buffer))
    }
}

impl<T: Transport> AsyncWrite for TransportIo<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        to_poll(self.lock().write(slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
