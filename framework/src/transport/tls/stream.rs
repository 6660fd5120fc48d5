//! The decrypted byte stream of a connection. No call blocks with the lock held, so a reader and a
//! writer can share it.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, Read};
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustls::ServerConfig;
use tambour_reactor::{Interest, Socket};

use super::records::{Outbound, RecordLayer, remove_prefix};
use crate::transport::{BlockingWriter, CertificateChain, Transport};

/// The size of the read buffer: two complete records.
const READ_SIZE: usize = 33 * 1024;
/// The most plaintext that one write accepts, which also bounds the output buffered for a slow client.
const MAX_WRITE_LEN: usize = 64 * 1024;
/// The most plaintext in a record.
const MAX_RECORD_LEN: usize = 16 * 1024;

/// The result of [`TlsStream::drive_handshake`].
pub(crate) enum HandshakeState {
    Pending(Interest),
    Complete { is_http2: bool },
}

#[derive(Clone)]
pub(crate) struct TlsStream(Arc<Inner>);

struct Inner {
    socket: Socket,
    stall_timeout: Duration,
    state: Mutex<State>,
}

struct State {
    records: RecordLayer,
    /// Decrypted input that did not fit the caller's buffer.
    plaintext: VecDeque<u8>,
    /// Whether the last read left input here, for which the poller will report no event.
    has_buffered_input: bool,
    is_close_notify_sent: bool,
}

/// Ciphertext in a deferred write. Its unsent part returns to the stream even if a handler panics.
struct DeferredCiphertext<'a> {
    stream: &'a TlsStream,
    bytes: Vec<u8>,
}

impl Drop for DeferredCiphertext<'_> {
    fn drop(&mut self) {
        if !self.bytes.is_empty() {
            let outgoing = &mut self.stream.lock().records.outgoing;
            self.bytes.append(outgoing);
            *outgoing = mem::take(&mut self.bytes);
        }
    }
}

impl TlsStream {
    /// `received` holds the bytes that have already been read from `socket`.
    pub(crate) fn new(
        socket: Socket,
        config: Arc<ServerConfig>,
        received: Vec<u8>,
        stall_timeout: Duration,
    ) -> io::Result<Self> {
        let mut records = RecordLayer::new(config)?;
        records.incoming = received;
        let state = Mutex::new(State {
            records,
            plaintext: VecDeque::new(),
            has_buffered_input: false,
            is_close_notify_sent: false,
        });
        Ok(Self(Arc::new(Inner {
            socket,
            stall_timeout,
            state,
        })))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Advances the handshake until it is complete or the socket would block.
    pub(crate) fn drive_handshake(&self) -> io::Result<HandshakeState> {
        let (mut state, socket) = (self.lock(), self.socket());
        loop {
            state.process_records(socket, Outbound::Nothing, |_| 0)?;
            let connection = &state.records.connection;
            if !connection.is_handshaking() {
                let is_http2 = connection.alpn_protocol() == Some(b"h2");
                return Ok(HandshakeState::Complete { is_http2 });
            }
            match state.flush(socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(HandshakeState::Pending(Interest::Write));
                }
                result => result?,
            }
            match state.receive(socket) {
                Ok(true) => {}
                Ok(false) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(HandshakeState::Pending(Interest::Read));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Call before waiting for input. Sends the handshake's last flight if no response has included
    /// it, and returns whether a read since the last call left input buffered.
    pub(crate) fn flush_and_check_input(&self) -> bool {
        let mut state = self.lock();
        let _ = state.flush(self.socket());
        mem::take(&mut state.has_buffered_input)
    }

    /// `fill` copies a prefix of its argument, and returns the length of that prefix.
    fn read(&self, mut fill: impl FnMut(&[u8]) -> usize) -> io::Result<usize> {
        let (mut state, socket) = (self.lock(), self.socket());
        let mut count = fill(state.plaintext.as_slices().0);
        if count > 0 {
            state.plaintext.drain(..count);
            if state.plaintext.is_empty() {
                state.plaintext = VecDeque::new();
            }
        }
        // HTTP frames its own messages, so an end of stream without `close_notify` is no error.
        while count == 0 && state.plaintext.is_empty() && state.receive(socket)? {
            state.process_records(socket, Outbound::Nothing, |data| {
                let copied_len = fill(data);
                count += copied_len;
                copied_len
            })?;
        }
        state.has_buffered_input =
            count > 0 && (!state.plaintext.is_empty() || state.records.is_peer_closed);
        Ok(count)
    }

    /// Encrypts and empties `deferred`, and takes all pending ciphertext.
    #[inline(never)]
    fn take_ciphertext(&self, deferred: &mut Vec<u8>) -> Vec<u8> {
        if self.lock().records.outgoing.len() > MAX_RECORD_LEN {
            // The client pipelines without reading, so block until the pending ciphertext is sent.
            let writer = BlockingWriter::new(self, self.0.stall_timeout);
            if writer.write_all(&mut []).is_err() {
                crate::transport::reset_connection(self.socket());
                return Vec::new();
            }
        }
        let mut state = self.lock();
        if state.encrypt(self.socket(), deferred).is_ok() {
            deferred.clear();
        }
        mem::take(&mut state.records.outgoing)
    }
}

impl State {
    /// Reads from the socket once; `false` at the end of input.
    fn receive(&mut self, socket: &Socket) -> io::Result<bool> {
        if self.records.is_peer_closed {
            return Ok(false);
        }
        // Check readiness first, so that an idle connection allocates no buffer.
        socket.try_io(Interest::Read, |_| Ok(()))?;
        let incoming = &mut self.records.incoming;
        incoming.reserve_exact(READ_SIZE.saturating_sub(incoming.len()).max(MAX_RECORD_LEN));
        let result = socket.try_read_spare(incoming);
        remove_prefix(incoming, 0);
        Ok(result? > 0)
    }

    fn process_records(
        &mut self,
        socket: &Socket,
        outbound: Outbound<'_>,
        mut fill: impl FnMut(&[u8]) -> usize,
    ) -> io::Result<()> {
        let plaintext = &mut self.plaintext;
        let result = self.records.process_records(outbound, |data| {
            let copied_len = if plaintext.is_empty() { fill(data) } else { 0 };
            plaintext.extend(&data[copied_len..]);
        });
        result.inspect_err(|_| drop(self.flush(socket)))
    }

    fn encrypt(&mut self, socket: &Socket, data: &[u8]) -> io::Result<()> {
        if self.is_close_notify_sent {
            return Err(ErrorKind::BrokenPipe.into());
        }
        self.process_records(socket, Outbound::Data(data), |_| 0)
    }

    fn flush(&mut self, socket: &Socket) -> io::Result<()> {
        let outgoing = &mut self.records.outgoing;
        while !outgoing.is_empty() {
            let sent = socket.try_write(outgoing)?;
            remove_prefix(outgoing, sent);
        }
        Ok(())
    }
}

impl Transport for TlsStream {
    fn get_client_certificates(&self) -> Option<CertificateChain> {
        let state = self.lock();
        let chain = state.records.connection.peer_certificates()?;
        (!chain.is_empty()).then(|| chain.iter().map(|der| Box::from(&**der)).collect())
    }

    fn is_plain(&self) -> bool {
        false
    }

    fn socket(&self) -> &Socket {
        &self.0.socket
    }

    fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut offset = 0;
        self.read(|mut data| {
            let copied_len = data.read(&mut buffer[offset..]).unwrap_or(0);
            offset += copied_len;
            copied_len
        })
    }

    fn try_read_spare(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        self.read(|data| {
            let copied_len = data.len().min(buffer.capacity() - buffer.len());
            buffer.extend_from_slice(&data[..copied_len]);
            copied_len
        })
    }

    fn try_write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut state, socket) = (self.lock(), self.socket());
        if state.records.outgoing.len() >= MAX_RECORD_LEN {
            state.flush(socket)?;
        }
        let mut joined = Vec::new();
        let data = match slices {
            [first, rest @ ..] if rest.is_empty() || first.len() >= MAX_WRITE_LEN => {
                &first[..first.len().min(MAX_WRITE_LEN)]
            }
            _ => {
                let total: usize = slices.iter().map(|slice| slice.len()).sum();
                joined.reserve_exact(total.min(MAX_WRITE_LEN));
                for slice in slices {
                    joined
                        .extend_from_slice(&slice[..slice.len().min(MAX_WRITE_LEN - joined.len())]);
                }
                &joined
            }
        };
        state.encrypt(socket, data)?;
        Ok(data.len())
    }

    fn try_flush(&self) -> io::Result<()> {
        self.lock().flush(self.socket())
    }

    fn defer_write<R>(&self, deferred: &mut Vec<u8>, call: impl FnOnce() -> R) -> R {
        let bytes = match deferred.is_empty() {
            true => Vec::new(),
            false => self.take_ciphertext(deferred),
        };
        let mut ciphertext = DeferredCiphertext {
            stream: self,
            bytes,
        };
        self.socket().defer_write(&mut ciphertext.bytes, call)
    }

    fn prepare_close(&self) {
        let (mut state, socket) = (self.lock(), self.socket());
        if !mem::replace(&mut state.is_close_notify_sent, true) {
            let _ = state.process_records(socket, Outbound::CloseNotify, |_| 0);
        }
        let _ = state.flush(socket);
    }
}
