//! A Unix socket that can be reset, which an HTTP/1.0 client needs to tell a failed streamed
//! response from a complete one.
//!
//! The peer of a Unix socket sees `ECONNRESET` only if the socket is closed with unread input. So
//! the last byte received stays in the socket's queue until a graceful close.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::MSG_PEEK;
use tambour_reactor::{Interest, Socket};

use crate::body::{CHUNK_SIZE, append_by_reading};

use super::Transport;

#[derive(Clone)]
pub(crate) struct ResettableUnixStream {
    socket: Socket,
    /// Whether the first byte in the socket's queue has already been returned by a read.
    has_retained_byte: Arc<AtomicBool>,
}

impl ResettableUnixStream {
    pub(crate) fn new(socket: Socket) -> Self {
        Self {
            socket,
            has_retained_byte: Arc::default(),
        }
    }

    /// Whether any input has been read, after which the socket must not be read directly.
    pub(crate) fn has_retained_byte(&self) -> bool {
        self.has_retained_byte.load(Relaxed)
    }
}

impl io::Read for &ResettableUnixStream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.socket.try_io(Interest::Read, |_| {
            let (retained_len, is_peer_closed) = (
                usize::from(self.has_retained_byte.load(Relaxed)),
                self.socket.is_peer_closed(),
            );
            let mut queued = vec![0; retained_len + buffer.len().min(CHUNK_SIZE)];
            let count = self.socket.recv(&mut queued, MSG_PEEK)?;
            if count <= retained_len {
                return if count == 0 || is_peer_closed {
                    Ok(0)
                } else {
                    Err(ErrorKind::WouldBlock.into())
                };
            }
            buffer[..count - retained_len].copy_from_slice(&queued[retained_len..count]);
            self.socket.recv(&mut queued[..count - 1], 0)?;
            self.has_retained_byte.store(true, Relaxed);
            Ok(count - retained_len)
        })
    }
}

impl Transport for ResettableUnixStream {
    fn is_plain(&self) -> bool {
        true
    }

    fn socket(&self) -> &Socket {
        &self.socket
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        io::Read::read(&mut &*self, buffer)
    }

    fn try_read_spare(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        append_by_reading(&mut &*self, buffer)
    }

    fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Transport::try_write(&self.socket, slices)
    }

    fn defer_write<R>(&self, deferred: &mut Vec<u8>, call: impl FnOnce() -> R) -> R {
        self.socket.defer_write(deferred, call)
    }

    fn prepare_close(&self) {
        if self.has_retained_byte.swap(false, Relaxed) {
            let _ = self.socket.recv(&mut [0], 0);
        }
    }
}
