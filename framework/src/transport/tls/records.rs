//! rustls between byte buffers, with no socket. Its unbuffered interface lets every buffer be freed
//! as soon as it is empty, so an idle connection holds only keys.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncryptError, InsufficientSizeError, UnbufferedStatus,
};

/// The most bytes that a record adds to its plaintext, with the cipher suites of rustls.
const MAX_RECORD_OVERHEAD: usize = 29;

/// rustls keeps each record of a handshake message, with its padding, until the message is complete.
/// This is four times the largest message that it accepts.
const MAX_INCOMPLETE_MESSAGE_LEN: usize = 256 * 1024;

/// What to send after the input is processed.
#[derive(Clone, Copy)]
pub(super) enum Outbound<'a> {
    Nothing,
    Data(&'a [u8]),
    CloseNotify,
}

pub(super) struct RecordLayer {
    pub(super) connection: UnbufferedServerConnection,
    /// Received ciphertext. Between calls it holds no complete message.
    pub(super) incoming: Vec<u8>,
    /// Encrypted and not yet sent.
    pub(super) outgoing: Vec<u8>,
    /// Whether the peer has sent `close_notify`.
    pub(super) is_peer_closed: bool,
    failure: Option<rustls::Error>,
}

impl RecordLayer {
    pub(super) fn new(config: Arc<ServerConfig>) -> io::Result<Self> {
        Ok(Self {
            connection: UnbufferedServerConnection::new(config).map_err(io::Error::other)?,
            incoming: Vec::new(),
            outgoing: Vec::new(),
            is_peer_closed: false,
            failure: None,
        })
    }

    /// Decrypts all of `incoming` to `deliver`, and adds replies and then `outbound` to `outgoing`.
    /// After an error, `outgoing` ends with the alert that explains it.
    pub(super) fn process_records(
        &mut self,
        outbound: Outbound<'_>,
        mut deliver: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let mut offset = 0;
        let result = loop {
            // After a failure rustls may be asked for its alert, and for nothing more.
            if let Some(failure) = &self.failure
                && !self.connection.wants_write()
            {
                break Err(io::Error::new(ErrorKind::InvalidData, failure.clone()));
            }
            let UnbufferedStatus { discard, state } = self
                .connection
                .process_tls_records(&mut self.incoming[offset..]);
            offset += discard;
            match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(Ok(record)) = traffic.next_record() {
                        offset += record.discard;
                        deliver(record.payload);
                    }
                }
                Ok(ConnectionState::ReadEarlyData(mut early_data)) => {
                    while let Some(Ok(record)) = early_data.next_record() {
                        offset += record.discard;
                        deliver(record.payload);
                    }
                }
                Ok(ConnectionState::EncodeTlsData(mut message)) => {
                    append_encoded(&mut self.outgoing, 0, |capacity| {
                        match message.encode(capacity) {
                            Ok(size) => Ok(size),
                            Err(EncodeError::InsufficientSize(size)) => Err(Some(size)),
                            Err(EncodeError::AlreadyEncoded) => Err(None),
                        }
                    })?;
                }
                Ok(ConnectionState::TransmitTlsData(encoded)) => encoded.done(),
                Ok(ConnectionState::PeerClosed) => self.is_peer_closed = true,
                Ok(ConnectionState::WriteTraffic(mut traffic)) => {
                    let output = &mut self.outgoing;
                    let get_required_size = |error| match error {
                        EncryptError::InsufficientSize(size) => Some(size),
                        EncryptError::EncryptExhausted => None,
                    };
                    break match outbound {
                        Outbound::Nothing => Ok(()),
                        Outbound::Data(data) => {
                            let estimated_len =
                                data.len() + MAX_RECORD_OVERHEAD * data.len().div_ceil(16 * 1024);
                            append_encoded(output, estimated_len, |capacity| {
                                traffic.encrypt(data, capacity).map_err(get_required_size)
                            })
                        }
                        Outbound::CloseNotify => {
                            append_encoded(output, MAX_RECORD_OVERHEAD + 2, |capacity| {
                                traffic
                                    .queue_close_notify(capacity)
                                    .map_err(get_required_size)
                            })
                        }
                    };
                }
                Ok(_) if matches!(outbound, Outbound::Data(_)) => {
                    break Err(ErrorKind::BrokenPipe.into());
                }
                Ok(_) => break Ok(()),
                Err(error) => self.failure = Some(error),
            }
        };
        remove_prefix(&mut self.incoming, offset);
        if self.incoming.len() > MAX_INCOMPLETE_MESSAGE_LEN {
            let message =
                format!("the records of one TLS message exceed {MAX_INCOMPLETE_MESSAGE_LEN} bytes");
            return Err(io::Error::new(ErrorKind::InvalidData, message));
        }
        result
    }
}

/// Removes the first `count` bytes, and frees the buffer if that is all.
pub(super) fn remove_prefix(buffer: &mut Vec<u8>, count: usize) {
    if count >= buffer.len() {
        *buffer = Vec::new();
    } else {
        buffer.drain(..count);
    }
}

/// Appends the output of `write`, and retries with the size that it reports if `capacity` is too small.
fn append_encoded(
    output: &mut Vec<u8>,
    mut capacity: usize,
    mut write: impl FnMut(&mut [u8]) -> Result<usize, Option<InsufficientSizeError>>,
) -> io::Result<()> {
    let start = output.len();
    loop {
        output.resize(start + capacity, 0);
        let written = write(&mut output[start..]);
        output.truncate(start + written.as_ref().map_or(0, |size| *size));
        match written {
            Ok(_) => return Ok(()),
            Err(Some(error)) => capacity = error.required_size,
            Err(None) => {
                return Err(io::Error::other(
                    "the TLS traffic keys reached their encryption limit",
                ));
            }
        }
    }
}
