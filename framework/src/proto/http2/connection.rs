//! An HTTP/2 connection. Each run reads frames, starts a task for each new stream, and writes what
//! the tasks have queued.
//!
//! A stream counts against `max_streams` until its task ends, even if the client has reset it, so
//! resetting streams cannot start more handlers. Streams that the client opens in their place wait in
//! `pending_streams`.
//!
//! No timeout runs while a task does. Otherwise the connection ends after `stall_timeout` if `h2`
//! still has streams, and after `idle_timeout` if it has none. Separately, a socket that accepts no
//! output for `stall_timeout` ends it at any time.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::task::{Context, Poll, Wake, Waker};

use bytes::Bytes;
use h2::Reason;
use h2::server::{self, SendResponse};
use tambour_reactor::{Interest, MonotonicTime, NextAction, Socket, get_cached_time};

use super::admission::{NewStream, SuspendedStreams};
use super::exchange::AcceptedRequest;
use super::flow_control::{
    INITIAL_CONNECTION_WINDOW_SIZE, LARGE_WINDOW_SIZE, MAX_LARGE_WINDOW_COUNT, SMALL_WINDOW_SIZE,
    get_final_connection_window_size,
};
use super::io::TransportIo;
use super::stream::MIN_PROGRESS_BYTES;
use super::upload::UploadSet;
use crate::proto::common::{DRAIN_IDLE_TIMEOUT, ProtocolContext};
use crate::transport::{CertificateChain, Transport};

/// How many bytes of a response body may be buffered for the socket.
pub(super) const SEND_BUFFER_SIZE: usize = 128 * 1024;

/// What a connection shares with its streams' tasks, which may outlive it.
pub(super) struct ConnectionState {
    pub(super) context: Arc<ProtocolContext>,
    pub(super) peer_addr: Option<SocketAddr>,
    pub(super) client_certificates: Option<CertificateChain>,
    pub(super) socket: Socket,
    pub(super) suspended_streams: SuspendedStreams,
    /// Set by a refusal that ends the connection.
    pub(super) is_close_requested: AtomicBool,
    /// Tasks that have not ended, even if their streams have.
    pub(super) task_count: AtomicUsize,
    /// The bytes of responses that have been sent, estimated from below.
    pub(super) sent_data_len: AtomicU64,
}

impl Wake for ConnectionState {
    fn wake(self: Arc<Self>) {
        self.socket.wake_session();
    }
}

/// Counts as one task of a connection.
pub(super) struct StreamGuard(pub(super) Arc<ConnectionState>);

impl Drop for StreamGuard {
    fn drop(&mut self) {
        self.0.task_count.fetch_sub(1, Release);
        self.0.socket.wake_session();
    }
}

enum Phase<T: Transport> {
    Preface(Box<server::Handshake<TransportIo<T>>>),
    Open(Box<server::Connection<TransportIo<T>, Bytes>>),
    /// Only buffered output remains.
    Closed,
}

pub(crate) struct Connection<T: Transport> {
    phase: Phase<T>,
    /// Declared after `phase`, which must be dropped first.
    uploads: UploadSet,
    stream_window_size: u32,
    io: TransportIo<T>,
    state: Arc<ConnectionState>,
    waker: Waker,
    /// Streams opened in place of reset ones whose handlers still run.
    pending_streams: VecDeque<(AcceptedRequest, SendResponse<Bytes>)>,
    /// Whether any task had not ended after the last run.
    was_busy: bool,
    /// When a stream last needed the connection. Pings and settings do not count.
    last_activity: MonotonicTime,
    /// Since when the socket has accepted none of the pending output.
    write_blocked_since: Option<MonotonicTime>,
    is_goaway_sent: bool,
}

impl<T: Transport> Connection<T> {
    pub(crate) fn new(
        transport: T,
        buffered: Vec<u8>,
        context: &Arc<ProtocolContext>,
        peer_addr: Option<SocketAddr>,
    ) -> Self {
        let state = Arc::new(ConnectionState {
            context: context.clone(),
            peer_addr,
            client_certificates: transport.get_client_certificates(),
            socket: transport.socket().clone(),
            suspended_streams: SuspendedStreams::new(),
            is_close_requested: AtomicBool::new(false),
            task_count: AtomicUsize::new(0),
            sent_data_len: AtomicU64::new(0),
        });
        let (io, limits) = (TransportIo::new(transport, buffered), &context.limits);
        let preface = server::Builder::new()
            .max_concurrent_streams(limits.max_streams)
            .max_header_list_size(limits.max_head_size.try_into().unwrap_or(u32::MAX))
            // A browser that leaves a page cancels all its streams in one packet.
            .max_pending_accept_reset_streams(limits.max_streams as usize)
            .initial_window_size(LARGE_WINDOW_SIZE)
            .initial_connection_window_size(INITIAL_CONNECTION_WINDOW_SIZE)
            // Each run empties `h2`'s buffer of DATA frames, so the size of one run bounds it.
            .data_frame_budget(usize::MAX)
            .max_send_buffer_size(SEND_BUFFER_SIZE)
            .handshake(io.clone_handle());
        Self {
            phase: Phase::Preface(Box::new(preface)),
            uploads: UploadSet::default(),
            stream_window_size: LARGE_WINDOW_SIZE,
            io,
            waker: state.clone().into(),
            state,
            pending_streams: VecDeque::new(),
            was_busy: false,
            last_activity: get_cached_time(),
            write_blocked_since: None,
            is_goaway_sent: false,
        }
    }

    /// `None` means that the last frame is sent, and the socket should be closed gracefully.
    #[inline(never)]
    pub(crate) fn run(&mut self) -> Option<NextAction> {
        self.io.lock().begin_run();
        let now = get_cached_time();
        if let Err(error) = self.poll_frames() {
            tracing::debug!(target: "tambour", "an HTTP/2 connection failed: {error}");
            self.phase = Phase::Closed;
        }
        let (upload_len, upload_deadline) = self
            .uploads
            .receive_frames(&self.state.context, self.stream_window_size);
        self.shrink_stream_windows();
        self.state.suspended_streams.resume_ready();
        let has_started_tasks = self.start_tasks();

        let mut io = self.io.lock();
        let flush_result = io.flush();
        let (received_len, sent_len, was_throttled) =
            (io.received_len, io.sent_len, io.was_throttled);
        drop(io);
        // The answer to a control frame is no longer than that frame, so a PING adds nothing to this.
        let sent_data_len = sent_len.saturating_sub(received_len.saturating_sub(upload_len));
        self.state.sent_data_len.fetch_add(sent_data_len, Relaxed);
        let is_busy = has_started_tasks || self.state.task_count.load(Acquire) > 0;
        if is_busy || self.was_busy {
            self.last_activity = now;
        }
        self.was_busy = is_busy;

        match flush_result {
            Ok(()) => self.write_blocked_since = None,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                return Some(self.wait_until_writable(now, sent_len > 0));
            }
            Err(_) => return Some(NextAction::Close),
        }
        if matches!(self.phase, Phase::Closed) {
            return None;
        }
        // Streams without tasks are the tails of responses that wait for the client's window, or
        // request bodies that a handler moved elsewhere. They stay open while bytes are transferred.
        if !is_busy && upload_len + sent_data_len >= MIN_PROGRESS_BYTES && self.has_streams() {
            self.last_activity = now;
        }
        let deadline = if is_busy {
            MonotonicTime::NEVER
        } else {
            self.deadline()
        };
        if now >= deadline {
            self.close_expired()
        } else if was_throttled {
            Some(NextAction::Yield)
        } else {
            Some(NextAction::Wait(
                Interest::Read,
                deadline.min(upload_deadline),
            ))
        }
    }

    fn poll_frames(&mut self) -> Result<(), h2::Error> {
        let poll_context = &mut Context::from_waker(&self.waker);
        if let Phase::Preface(preface) = &mut self.phase
            && let Poll::Ready(open) = Pin::new(preface).poll(poll_context)
        {
            self.phase = Phase::Open(Box::new(open?));
        }
        let Phase::Open(connection) = &mut self.phase else {
            return Ok(());
        };
        let context = &self.state.context;
        if (context.is_draining() || self.state.is_close_requested.load(Relaxed))
            && !self.is_goaway_sent
        {
            (self.is_goaway_sent, self.last_activity) = (true, get_cached_time());
            connection.graceful_shutdown();
        }
        while let Poll::Ready(next) = connection.poll_accept(poll_context) {
            let Some(stream) = next else {
                self.phase = Phase::Closed;
                break;
            };
            // `h2` bounds the streams that are open, so at least half of these have been reset.
            if self.pending_streams.len() >= 2 * context.limits.max_streams as usize {
                let noop_context = &mut Context::from_waker(Waker::noop());
                self.pending_streams
                    .retain_mut(|(_, respond)| respond.poll_reset(noop_context).is_pending());
            }
            let (request, respond) = stream?;
            let (head, frames) = request.into_parts();
            let request = AcceptedRequest {
                head: Box::new(head),
                upload: self.uploads.insert(frames, &self.waker, &context.limits),
            };
            self.pending_streams.push_back((request, respond));
        }
        Ok(())
    }

    fn shrink_stream_windows(&mut self) {
        // This fails until the client has acknowledged the first SETTINGS, which causes a run.
        if self.uploads.count_buffers() > MAX_LARGE_WINDOW_COUNT as usize
            && self.stream_window_size == LARGE_WINDOW_SIZE
            && let Phase::Open(connection) = &mut self.phase
            && connection
                .set_initial_window_size(SMALL_WINDOW_SIZE)
                .is_ok()
        {
            let max_streams = self.state.context.limits.max_streams;
            connection.set_target_window_size(get_final_connection_window_size(max_streams));
            self.stream_window_size = SMALL_WINDOW_SIZE;
            self.waker.wake_by_ref();
        }
    }

    /// Returns whether it started any task.
    fn start_tasks(&mut self) -> bool {
        if matches!(self.phase, Phase::Closed) {
            self.pending_streams.clear();
        }
        let capacity =
            self.state.context.limits.max_streams as usize - self.state.task_count.load(Acquire);
        let count = capacity.min(self.pending_streams.len());
        self.state.task_count.fetch_add(count, Relaxed);
        for (request, respond) in self.pending_streams.drain(..count) {
            let guard = StreamGuard(self.state.clone());
            NewStream::start(request, respond, guard);
        }
        if self.pending_streams.is_empty() {
            self.pending_streams = VecDeque::new();
        }
        count > 0
    }

    /// The kernel reports writability late, so this also retries periodically.
    fn wait_until_writable(&mut self, now: MonotonicTime, has_progressed: bool) -> NextAction {
        let stall_timeout = self.state.context.limits.stall_timeout;
        if has_progressed {
            (self.write_blocked_since, self.last_activity) = (None, now);
        }
        if now >= *self.write_blocked_since.get_or_insert(now) + stall_timeout {
            return NextAction::Close;
        }
        NextAction::Wait(Interest::Write, now + stall_timeout / 8)
    }

    fn has_streams(&self) -> bool {
        matches!(&self.phase, Phase::Open(connection) if connection.has_streams())
    }

    fn deadline(&self) -> MonotonicTime {
        let context = &self.state.context;
        let timeout = match self.phase {
            _ if self.has_streams() => context.limits.stall_timeout,
            _ if context.is_draining() => DRAIN_IDLE_TIMEOUT,
            Phase::Preface(_) => context.limits.head_timeout,
            _ => context.limits.idle_timeout,
        };
        self.last_activity + timeout
    }

    fn close_expired(&mut self) -> Option<NextAction> {
        let Phase::Open(connection) = &mut self.phase else {
            return None;
        };
        connection.abrupt_shutdown(Reason::NO_ERROR);
        let _ = connection.poll_closed(&mut Context::from_waker(&self.waker));
        self.phase = Phase::Closed;
        Some(NextAction::Yield)
    }
}

impl<T: Transport> Drop for Connection<T> {
    fn drop(&mut self) {
        self.state.suspended_streams.close();
        // Tasks that are still running keep the descriptor, but the client should not wait for them.
        if !matches!(self.phase, Phase::Closed) {
            crate::transport::reset_connection(&self.state.socket);
        }
    }
}
