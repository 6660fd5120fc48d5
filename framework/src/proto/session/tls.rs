//! HTTP over TLS: the handshake, and then an [`HttpConnection`]. Neither holds a coroutine while it
//! waits.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::sync::Arc;

use tambour_reactor::{
    Interest, MonotonicTime, NextAction, SchedulingClass, Session, Socket, get_cached_time,
};

use super::{HttpConnection, State};
use crate::proto::common::{DRAIN_IDLE_TIMEOUT, ProtocolContext};
use crate::transport::tls::{HandshakeState, Tls, TlsStream};

const PLAIN_HTTP_RESPONSE: &[u8] = b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\n\
    connection: close\r\ncontent-length: 33\r\n\r\nThis port speaks TLS: use https.\n";

pub(crate) struct TlsSession {
    phase: Phase,
    handshake_deadline: MonotonicTime,
    connection: HttpConnection<TlsStream>,
}

enum Phase {
    /// No input has arrived, and no TLS state is allocated.
    Accepted(Tls),
    Handshake(TlsStream),
    Established(TlsStream),
}

impl TlsSession {
    /// Also returns when it must first run.
    pub(crate) fn new(
        context: Arc<ProtocolContext>,
        peer_addr: Option<SocketAddr>,
        tls: Tls,
    ) -> (Self, MonotonicTime) {
        let head_deadline = get_cached_time() + context.limits.head_timeout;
        let (connection, idle_deadline) = HttpConnection::new(context, peer_addr);
        let handshake_deadline = idle_deadline.min(head_deadline);
        (
            Self {
                phase: Phase::Accepted(tls),
                handshake_deadline,
                connection,
            },
            handshake_deadline,
        )
    }

    /// Returns the readiness to wait for, or `None` once the handshake is complete.
    fn drive_handshake(&mut self, socket: &Socket) -> io::Result<Option<Interest>> {
        if let Phase::Accepted(tls) = &self.phase {
            let mut input = Vec::with_capacity(4096);
            match socket.try_read_spare(&mut input) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Ok(Some(Interest::Read));
                }
                Err(error) => return Err(error),
            }
            // An HTTP method starts with a capital letter, which is no TLS record type.
            if input[0].is_ascii_uppercase() {
                socket.try_write(PLAIN_HTTP_RESPONSE)?;
                socket.shutdown(Shutdown::Write)?;
                return Err(io::Error::other("the client sent plain HTTP"));
            }
            let stall_timeout = self.connection.context.limits.stall_timeout;
            self.phase = Phase::Handshake(TlsStream::new(
                socket.clone(),
                tls.config(),
                input,
                stall_timeout,
            )?);
        }
        if let Phase::Handshake(stream) = &self.phase {
            match stream.drive_handshake()? {
                HandshakeState::Pending(interest) => return Ok(Some(interest)),
                HandshakeState::Complete { is_http2: true } => {
                    self.connection.switch_to_http2(stream)
                }
                HandshakeState::Complete { is_http2: false } => {
                    if let State::Http1(connection, _) = &mut self.connection.state {
                        connection.record_client_certificates(stream);
                    }
                }
            }
            self.phase = Phase::Established(stream.clone());
        }
        Ok(None)
    }

    #[inline(never)]
    fn run_handshake(&mut self, socket: &Socket) -> NextAction {
        let now = get_cached_time();
        if self.connection.context.is_draining() {
            self.handshake_deadline = self.handshake_deadline.min(now + DRAIN_IDLE_TIMEOUT);
        }
        // Checked first, so that no signature is computed for a client that expired in the queue.
        if now >= self.handshake_deadline {
            return NextAction::Close;
        }
        match self.drive_handshake(socket) {
            Ok(Some(interest)) => NextAction::Wait(interest, self.handshake_deadline),
            // Yield, so that the first request is scheduled as normal work.
            Ok(None) => NextAction::Yield,
            Err(error) => {
                tracing::debug!(target: "tambour", "a TLS handshake failed: {error}");
                NextAction::Close
            }
        }
    }
}

impl Session for TlsSession {
    fn run(&mut self, socket: &Socket) -> NextAction {
        let Phase::Established(stream) = &self.phase else {
            return self.run_handshake(socket);
        };
        match self.connection.run(stream) {
            NextAction::Wait(Interest::Read, _) if stream.flush_and_check_input() => {
                NextAction::Yield
            }
            action => action,
        }
    }

    fn scheduling_class(&self) -> SchedulingClass {
        match self.phase {
            Phase::Established(_) => self.connection.scheduling_class(),
            _ => SchedulingClass::CpuBound,
        }
    }
}
