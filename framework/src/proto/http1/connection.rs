//! An HTTP/1 connection between requests.
//!
//! Each [`Connection::run`] borrows the coroutine's buffers, reads once, serves every complete
//! request in the input, writes all responses at once, and releases the buffers. Between runs the
//! connection holds no coroutine, and no buffer except a partial head.
//!
//! One deadline covers both waits: `idle_timeout` from the last response while the input is empty,
//! and `head_timeout` from the first byte of a head. Only a served request resets it, so neither
//! blank lines nor a slowly sent head keep a connection open.
//!
//! The frame of `run` lies under every handler, and a parked request's memory is counted in pages.
//! So what is done once a run, or rarely, is kept out of line.

use std::cell::OnceCell;
use std::io::{self, ErrorKind};
use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use http::StatusCode;
use tambour_reactor::{Interest, MonotonicTime, NextAction, Socket, get_cached_time};

use super::admission::{AdmissionResult, AdmissionState};
use super::buffers::{Buffers, INPUT_BUFFER_SIZE, Output};
use super::decode::{Framing, HeadDecoder, find_syntax_error};
use super::encode::{BodyLength, Persistence};
use super::exchange::{ConnectionAction, Exchange};
use crate::proto::common::error::RequestError;
use crate::proto::common::report::report_refusal;
use crate::proto::common::{ClientConnection, ClientProbe, ProtocolContext};
use crate::proto::upgrade::run_upgrade_callback;
use crate::transport::{BlockingWriter, CertificateChain, Transport};

/// A partial head up to this length is copied out of the borrowed buffer; a longer one keeps it.
const MAX_COPY_LEN: usize = 512;

/// The part of HTTP/2's preface that the HTTP/1 parser reads before it fails.
const HTTP2_PREFACE_START: &[u8] = b"PRI * HTTP/2";

/// What the owner of a [`Connection`] does after a run.
pub(crate) enum Transition {
    /// Stay in HTTP/1, and give this to the scheduler.
    Stay(NextAction),
    /// Start a lingering close.
    Linger,
    /// The input starts with HTTP/2's preface. [`Connection::take_input`] returns it.
    Http2,
}

pub(crate) struct Connection {
    peer_addr: Option<SocketAddr>,
    deadline: MonotonicTime,
    /// Whether `deadline` comes from `head_timeout`, not from `idle_timeout`.
    is_reading_head: bool,
    has_served_request: bool,
    partial_input: Vec<u8>,
    decoder: HeadDecoder,
    admission: AdmissionState,
    probe: OnceCell<Arc<SocketProbe>>,
}

struct SocketProbe {
    /// Emptied when the connection ends, so that a request that a handler keeps holds no descriptor.
    socket: Mutex<Option<Socket>>,
    client_certificates: Option<CertificateChain>,
}

struct Client<'a> {
    connection: &'a Connection,
    context: &'a ProtocolContext,
    socket: &'a Socket,
}

impl Connection {
    pub(crate) fn new(context: &ProtocolContext, peer_addr: Option<SocketAddr>) -> Self {
        let deadline = get_cached_time() + context.limits.idle_timeout;
        Self {
            peer_addr,
            deadline: if context.is_draining() {
                context.get_keep_alive_deadline(deadline)
            } else {
                deadline
            },
            is_reading_head: false,
            has_served_request: false,
            partial_input: Vec::new(),
            decoder: HeadDecoder::default(),
            admission: AdmissionState::default(),
            probe: OnceCell::new(),
        }
    }

    /// When to run next if no input arrives.
    /// Gives the client's certificates to every later request. They are in the probe, so that a
    /// connection without any pays nothing.
    #[cfg(feature = "tls")]
    pub(crate) fn record_client_certificates(&mut self, transport: &impl Transport) {
        if let Some(chain) = transport.get_client_certificates() {
            self.probe = SocketProbe::new(transport.socket(), Some(chain)).into();
        }
    }

    pub(crate) fn deadline(&self) -> MonotonicTime {
        self.deadline
    }

    #[cfg(feature = "http2")]
    pub(crate) fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer_addr
    }

    /// Takes the bytes that were read and not consumed.
    pub(crate) fn take_input(&mut self) -> Vec<u8> {
        mem::take(&mut self.partial_input)
    }

    #[inline(never)]
    fn restore_input(&mut self, input: &mut Vec<u8>) {
        match self.partial_input.len() {
            ..=MAX_COPY_LEN => input.extend_from_slice(&self.take_input()),
            _ => *input = self.take_input(),
        }
    }

    /// Processes all input that has arrived.
    #[inline]
    pub(crate) fn run<T: Transport + Clone>(
        &mut self,
        context: &Arc<ProtocolContext>,
        transport: &T,
    ) -> Transition {
        let mut buffers = Buffers::acquire();
        let Buffers { input, output } = &mut *buffers;
        if !self.partial_input.is_empty() {
            self.restore_input(input);
        }
        let read_result = match self.admission.get_deferral() {
            Some(_) => Ok(input.len()),
            None => read_input(transport, input),
        };
        let action = match read_result {
            Ok(0) if input.is_empty() => ConnectionAction::Close,
            Ok(0) => refuse_partial_head(context, StatusCode::BAD_REQUEST, input, output),
            Err(error) if error.kind() != ErrorKind::WouldBlock => ConnectionAction::Abort,
            _ => match self.serve_requests(context, transport, input, output) {
                Some(action) => action,
                None => {
                    self.partial_input = mem::take(input);
                    return Transition::Http2;
                }
            },
        };
        self.finish_run(context, transport, buffers, action)
    }

    /// Serves each complete request, and leaves the rest in `input`. `None` means HTTP/2.
    #[inline]
    fn serve_requests<T: Transport + Clone>(
        &mut self,
        context: &ProtocolContext,
        transport: &T,
        input: &mut Vec<u8>,
        output: &mut Output,
    ) -> Option<ConnectionAction> {
        let mut offset = 0;
        let mut has_served_in_run = false;
        let mut action = ConnectionAction::Reuse;
        while matches!(action, ConnectionAction::Reuse) {
            offset += self.decoder.skip_blank_lines(&input[offset..]);
            if offset == input.len() {
                break;
            }
            let decoded = self.decoder.decode(&input[offset..], &context.limits);
            let request = match &decoded {
                Ok(Some(request)) => request,
                Ok(None) => break,
                Err(_) if self.is_http2_preface(input) => return None,
                Err(error) => return Some(refuse_request(*error, &input[offset..], output)),
            };
            if has_served_in_run {
                // Pipelined requests share a job, but not its credentials or signal mask.
                tambour_reactor::reset_thread_state();
            }
            let mut refusal = None;
            if self.admission.is_needed(context, transport.socket()) {
                std::hint::cold_path();
                match self
                    .admission
                    .admit(context, transport.socket(), &request.head)
                {
                    AdmissionResult::Start => {}
                    AdmissionResult::Refuse(reply) => refusal = Some(reply),
                    AdmissionResult::Abort => return Some(ConnectionAction::Abort),
                    AdmissionResult::Defer => {
                        drop(decoded);
                        input.drain(..offset);
                        return Some(ConnectionAction::Reuse);
                    }
                }
            }
            (has_served_in_run, self.has_served_request) = (true, true);
            offset += request.head.bytes.len();
            let mut exchange = Exchange {
                context,
                client: &Client {
                    connection: self,
                    context,
                    socket: transport.socket(),
                },
                writer: BlockingWriter::new(transport, context.limits.stall_timeout)
                    .with_min_rate(&context.limits.min_data_rate),
                request,
                output,
            };
            let rest = &input[offset..];
            match (request.framing, refusal) {
                (_, Some(reply)) => {
                    let body_len;
                    (action, body_len) = exchange.refuse(reply, rest);
                    offset += body_len;
                }
                (Framing::Length(length), None) if length <= rest.len() as u64 => {
                    let (body, next) = rest.split_at(length as usize);
                    action = exchange.serve_buffered(body, !next.is_empty());
                    offset += body.len();
                }
                _ => {
                    let trailing_input;
                    (action, trailing_input) = exchange.serve_streaming(rest);
                    drop(decoded);
                    input.clear();
                    input.extend_from_slice(&trailing_input);
                    offset = 0;
                }
            }
        }
        input.drain(..offset);
        if matches!(action, ConnectionAction::Reuse) {
            action = self.update_deadline(context, has_served_in_run, input, output);
        }
        Some(action)
    }

    /// Without the `http2` feature the preface is refused with 505, as any unknown version is.
    fn is_http2_preface(&self, input: &[u8]) -> bool {
        cfg!(feature = "http2")
            && !self.has_served_request
            && input.starts_with(HTTP2_PREFACE_START)
    }

    #[inline(always)]
    fn update_deadline(
        &mut self,
        context: &ProtocolContext,
        has_served_in_run: bool,
        input: &[u8],
        output: &mut Output,
    ) -> ConnectionAction {
        let (limits, now) = (&context.limits, get_cached_time());
        if has_served_in_run {
            (self.is_reading_head, self.deadline) = (false, now + limits.idle_timeout);
        }
        if !input.is_empty() {
            if !self.is_reading_head {
                (self.is_reading_head, self.deadline) = (true, now + limits.head_timeout);
            } else if now >= self.deadline {
                return refuse_partial_head(context, StatusCode::REQUEST_TIMEOUT, input, output);
            }
        } else {
            if context.is_draining() {
                self.deadline = context.get_keep_alive_deadline(self.deadline);
            }
            if now >= self.deadline {
                return ConnectionAction::Close;
            }
        }
        ConnectionAction::Reuse
    }

    /// Sends the responses, releases the buffers and performs `action`.
    #[inline(never)]
    fn finish_run<T: Transport + Clone>(
        &mut self,
        context: &Arc<ProtocolContext>,
        transport: &T,
        mut buffers: Box<Buffers>,
        mut action: ConnectionAction,
    ) -> Transition {
        self.admission.finish_run();
        let writer = BlockingWriter::new(transport, context.limits.stall_timeout);
        let output = &mut buffers.output.bytes;
        let result = match action {
            ConnectionAction::Abort => Ok(()),
            ConnectionAction::Close if !output.is_empty() => writer.flush_and_close(output),
            _ => writer.flush(output),
        };
        if result.is_err() {
            action = ConnectionAction::Abort;
        }
        match buffers.input.len() {
            0 => {}
            1..=MAX_COPY_LEN => self.partial_input = buffers.input.clone(),
            _ => self.partial_input = mem::take(&mut buffers.input),
        }
        buffers.release();
        match action {
            ConnectionAction::Reuse => {
                let wait = NextAction::Wait(Interest::Read, self.deadline);
                Transition::Stay(self.admission.get_deferral().unwrap_or(wait))
            }
            ConnectionAction::Abort => Transition::Stay(NextAction::Close),
            ConnectionAction::Close => {
                transport.prepare_close();
                Transition::Stay(NextAction::Close)
            }
            ConnectionAction::Linger => Transition::Linger,
            ConnectionAction::Upgrade(callback) => {
                run_upgrade_callback(
                    callback,
                    Box::new(transport.clone()),
                    self.take_input(),
                    context,
                );
                Transition::Linger
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if let Some(probe) = self.probe.get() {
            probe.lock().take();
        }
    }
}

/// Reads once, and again only if that filled a buffer which may still grow.
#[inline(never)]
fn read_input(transport: &impl Transport, input: &mut Vec<u8>) -> io::Result<usize> {
    let initial_len = input.len();
    loop {
        if input.len() == input.capacity() {
            input.reserve_exact(input.len());
        }
        let result = transport.try_read_spare(input);
        let is_full = matches!(result, Ok(1..)) && input.len() == input.capacity();
        if !is_full || input.len() >= INPUT_BUFFER_SIZE {
            return if input.len() > initial_len {
                Ok(input.len() - initial_len)
            } else {
                result
            };
        }
    }
}

/// Refuses a head that will never be completed: with its syntax error, or else with `status`.
#[cold]
#[inline(never)]
fn refuse_partial_head(
    context: &ProtocolContext,
    status: StatusCode,
    input: &[u8],
    output: &mut Output,
) -> ConnectionAction {
    let incomplete = RequestError::new(status, "the request head is incomplete");
    refuse_request(
        find_syntax_error(input, &context.limits).unwrap_or(incomplete),
        input,
        output,
    )
}

#[cold]
fn refuse_request(error: RequestError, input: &[u8], output: &mut Output) -> ConnectionAction {
    let length = BodyLength::Exact(error.reason.len() as u64);
    output.write_head(&report_refusal(error), length, Persistence::Close);
    if !input.starts_with(b"HEAD ") {
        output.bytes.extend_from_slice(error.reason.as_bytes());
    }
    ConnectionAction::Linger
}

impl SocketProbe {
    fn new(socket: &Socket, client_certificates: Option<CertificateChain>) -> Arc<Self> {
        Arc::new(Self {
            socket: Mutex::new(Some(socket.clone())),
            client_certificates,
        })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Socket>> {
        self.socket.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientProbe for SocketProbe {
    fn get_client_certificates(&self) -> Option<CertificateChain> {
        self.client_certificates.clone()
    }

    fn is_reset(&self) -> bool {
        self.lock().as_ref().is_none_or(Socket::is_connection_reset)
    }
    fn is_disconnected(&self) -> bool {
        self.lock().as_ref().is_none_or(Socket::is_peer_closed)
    }

    fn get_wait_key(&self) -> usize {
        self.lock().as_ref().map_or(0, Socket::get_wait_key)
    }
}

impl ClientConnection for Client<'_> {
    fn peer_addr(&self) -> Option<SocketAddr> {
        self.connection.peer_addr
    }

    fn body_limit(&self) -> usize {
        self.context.limits.max_body_size
    }

    fn is_disconnected(&self) -> bool {
        self.socket.is_peer_closed()
    }

    fn get_probe(&self) -> Arc<dyn ClientProbe> {
        let create_probe = || SocketProbe::new(self.socket, None);
        self.connection.probe.get_or_init(create_probe).clone()
    }
}
