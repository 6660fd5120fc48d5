//! The byte stream under a connection: the socket itself, or a layer such as TLS.

mod min_rate;
#[cfg(feature = "tls")]
pub mod tls;
mod unix;
mod writer;

use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use min_rate::MinDataRate;
use tambour_reactor::{Interest, MonotonicTime, Socket};
pub(crate) use unix::ResettableUnixStream;
pub(crate) use writer::BlockingWriter;

/// Certificates in DER, with the end entity's first. Never empty.
pub(crate) type CertificateChain = Arc<[Box<[u8]>]>;

/// A non-blocking byte stream. `WouldBlock` means that the caller should wait on [`Transport::socket`].
pub(crate) trait Transport: Send + Sync + 'static {
    /// Whether [`Transport::socket`] carries the bytes unchanged, so that `sendfile` may be used.
    fn is_plain(&self) -> bool;

    fn socket(&self) -> &Socket;

    /// The certificates with which the client authenticated, once the handshake is complete.
    #[cfg_attr(not(any(feature = "http2", feature = "tls")), expect(dead_code))]
    fn get_client_certificates(&self) -> Option<CertificateChain> {
        None
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize>;

    /// Reads into spare capacity, and extends the length.
    fn try_read_spare(&self, buffer: &mut Vec<u8>) -> io::Result<usize>;

    fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Writes to the socket the bytes that `try_write` accepted and buffered.
    fn try_flush(&self) -> io::Result<()> {
        Ok(())
    }

    /// Runs `call`. If `call` parks or is preempted, the runtime sends `deferred` meanwhile and
    /// removes the bytes that it sent.
    fn defer_write<R>(&self, deferred: &mut Vec<u8>, call: impl FnOnce() -> R) -> R
    where
        Self: Sized;

    /// Called before a graceful close, for a layer that has its own end-of-stream marker.
    /// Idempotent.
    fn prepare_close(&self) {}

    /// Closes the write side gracefully, and leaves the read side open.
    fn shutdown_write(&self) {
        self.prepare_close();
        let _ = self.socket().shutdown(Shutdown::Write);
    }
}

impl Transport for Socket {
    #[inline]
    fn is_plain(&self) -> bool {
        true
    }

    #[inline]
    fn socket(&self) -> &Socket {
        self
    }

    #[inline]
    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Socket::try_read(self, buffer)
    }

    #[inline]
    fn try_read_spare(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        Socket::try_read_spare(self, buffer)
    }

    #[inline]
    fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match slices {
            [only] => Socket::try_write(self, only),
            _ => self.try_write_vectored(slices),
        }
    }

    #[inline]
    fn defer_write<R>(&self, deferred: &mut Vec<u8>, call: impl FnOnce() -> R) -> R {
        Socket::defer_write(self, deferred, call)
    }
}

/// Repeats `attempt` until it does not fail with `WouldBlock`, or `timeout` expires.
pub(crate) fn read_with_timeout(
    socket: &Socket,
    timeout: Duration,
    mut attempt: impl FnMut() -> io::Result<usize>,
) -> io::Result<usize> {
    let mut deadline = None;
    loop {
        match attempt() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                socket.wait_until_ready(
                    Interest::Read,
                    *deadline.get_or_insert_with(|| MonotonicTime::now() + timeout),
                )?;
            }
            result => return result,
        }
    }
}

/// Reads and discards at most 1 MiB. Returns whether any input was available, or an error at the
/// end of the stream.
pub(crate) fn discard_input(socket: &Socket) -> io::Result<bool> {
    let mut scratch = Vec::with_capacity(64 * 1024);
    for read_count in 0..16 {
        match socket.try_read_spare(&mut scratch) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(_) => scratch.clear(),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(read_count > 0),
            Err(error) => return Err(error),
        }
    }
    Ok(true)
}

/// Aborts the connection, so that the peer sees an error rather than an end of stream.
pub(crate) fn reset_connection(socket: &Socket) {
    let _ = socket2::SockRef::from(socket).set_linger(Some(Duration::ZERO));
    let _ = socket
        .abort_connection()
        .or_else(|_| socket.shutdown(Shutdown::Read));
}
