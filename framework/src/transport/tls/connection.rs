//! A blocking TLS stream, for a `TcpServer`.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use tambour_reactor::abort_io_on_cancel;

use super::{HTTP_PROTOCOLS, Tls};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// An established TLS connection. Dropping it sends `close_notify`, except in a panic.
#[derive(Debug)]
pub struct TlsConnection(StreamOwned<ServerConnection, TcpStream>);

impl TlsConnection {
    pub(crate) fn accept(tls: &Tls, stream: TcpStream) -> io::Result<Self> {
        let mut config = ServerConfig::clone(&tls.config());
        config.alpn_protocols.retain(|protocol| {
            !HTTP_PROTOCOLS
                .iter()
                .any(|http| http.as_bytes() == protocol)
        });
        let mut connection = ServerConnection::new(Arc::new(config)).map_err(io::Error::other)?;
        let mut handshake_stream = DeadlineStream {
            stream: &stream,
            deadline: Instant::now() + HANDSHAKE_TIMEOUT,
        };
        while connection.is_handshaking() {
            abort_io_on_cancel(|| connection.complete_io(&mut handshake_stream))?;
        }
        stream.set_read_timeout(None)?;
        stream.set_write_timeout(None)?;
        Ok(Self(StreamOwned::new(connection, stream)))
    }

    /// The socket, for its addresses and timeouts.
    pub fn get_ref(&self) -> &TcpStream {
        &self.0.sock
    }

    /// The TLS session, for its server name, ALPN protocol and client certificates.
    pub fn session(&self) -> &ServerConnection {
        &self.0.conn
    }
}

impl Read for TlsConnection {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for TlsConnection {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Drop for TlsConnection {
    fn drop(&mut self) {
        let StreamOwned {
            conn: connection,
            sock: stream,
        } = &mut self.0;
        if !thread::panicking() {
            connection.send_close_notify();
            while connection.wants_write() && connection.write_tls(stream).is_ok_and(|len| len > 0)
            {
            }
        }
    }
}

/// Limits the total time of its calls, which a socket's own timeouts do not.
struct DeadlineStream<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl DeadlineStream<'_> {
    fn get_remaining_time(&self) -> io::Result<Duration> {
        let remaining = self.deadline.checked_duration_since(Instant::now());
        remaining
            .filter(|time| !time.is_zero())
            .ok_or(ErrorKind::TimedOut.into())
    }
}

impl Read for DeadlineStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream
            .set_read_timeout(Some(self.get_remaining_time()?))?;
        self.stream.read(buffer)
    }
}

impl Write for DeadlineStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream
            .set_write_timeout(Some(self.get_remaining_time()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
