//! The sending half of a stream, and how its task waits for `h2`.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU32, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use std::{mem, ptr};

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{Reason, SendStream};
use http::{HeaderMap, Response, StatusCode};
use tambour_reactor::{Cancelled, MonotonicTime, Wait, WaitOutcome, get_cached_time};

use super::connection::{ConnectionState, SEND_BUFFER_SIZE};
use super::flow_control::get_progress_share;
use crate::proto::common::ClientProbe;
use crate::proto::common::reply_rules::create_disconnect_error;
use crate::transport::{CertificateChain, MinDataRate};

/// Fewer bytes than this in one `stall_timeout` are not progress.
pub(super) const MIN_PROGRESS_BYTES: u64 = 1024;

/// The last bytes of a response, up to this length, are queued in `h2` even without window.
const MAX_UNWINDOWED_TAIL_LEN: usize = 16 * 1024;

/// It is its own waker, since `h2` keeps one for both the window and a reset.
pub(super) struct Stream {
    sender: Mutex<Sender>,
    wake_count: AtomicU32,
    timeout: Duration,
    min_rate: MinDataRate,
    send_deficit: Mutex<Duration>,
    client_certificates: Option<CertificateChain>,
    /// Weak, since a handler may keep its request indefinitely.
    state: Weak<ConnectionState>,
}

enum Sender {
    Head(SendResponse<Bytes>),
    Body(SendStream<Bytes>),
    Done,
}

impl Wake for Stream {
    fn wake(self: Arc<Self>) {
        self.wake_count.fetch_add(1, SeqCst);
        tambour_reactor::wake_waiters(self.wait_key(), !0, usize::MAX);
    }
}

impl Stream {
    pub(super) fn new(state: &Arc<ConnectionState>, respond: SendResponse<Bytes>) -> Arc<Self> {
        Arc::new(Self {
            sender: Mutex::new(Sender::Head(respond)),
            wake_count: AtomicU32::new(0),
            timeout: state.context.limits.stall_timeout,
            min_rate: state.context.limits.min_data_rate,
            send_deficit: Mutex::default(),
            client_certificates: state.client_certificates.clone(),
            state: Arc::downgrade(state),
        })
    }

    fn wait_key(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    fn sender(&self) -> MutexGuard<'_, Sender> {
        self.sender.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The response bytes that the connection has sent, and its number of tasks.
    fn get_connection_progress(&self) -> (u64, usize) {
        let state = self.state.upgrade();
        state.map_or((0, 0), |state| {
            (
                state.sent_data_len.load(Relaxed),
                state.task_count.load(Relaxed),
            )
        })
    }

    /// Repeats `poll` until it is ready; `None` at `deadline`.
    fn poll_until<R>(
        self: &Arc<Self>,
        call: &'static str,
        deadline: MonotonicTime,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<R>,
    ) -> io::Result<Option<R>> {
        let waker = Waker::from(self.clone());
        loop {
            let last_wake_count = self.wake_count.load(SeqCst);
            if let Poll::Ready(result) = poll(&mut Context::from_waker(&waker)) {
                return Ok(Some(result));
            }
            let wait = Wait::new(call).until(deadline).cancellable();
            let is_unchanged = || self.wake_count.load(SeqCst) == last_wake_count;
            match wait.wait_on_key(self.wait_key(), !0, is_unchanged) {
                WaitOutcome::TimedOut => return Ok(None),
                WaitOutcome::Cancelled => return Err(Cancelled.into()),
                _ => {}
            }
        }
    }

    /// Waits for a read of the request body, whose timeouts the connection runs.
    pub(super) fn wait_for_input<R>(
        self: &Arc<Self>,
        poll: impl FnMut(&mut Context<'_>) -> Poll<R>,
    ) -> io::Result<R> {
        self.poll_until("recv", MonotonicTime::NEVER, poll)?
            .ok_or_else(|| ErrorKind::TimedOut.into())
    }

    /// Waits until up to `requested_len` bytes may be sent. A stream that is queued behind others has
    /// not stalled, so it counts a share of the connection's progress as its own.
    fn wait_for_capacity(self: &Arc<Self>, requested_len: usize) -> io::Result<usize> {
        let mut deficit = self
            .send_deficit
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        loop {
            let (started_at, (initial_len, _)) =
                (get_cached_time(), self.get_connection_progress());
            let timeout = self.min_rate.get_timeout(*deficit, self.timeout);
            let poll = |context: &mut Context<'_>| self.poll_send_capacity(context, requested_len);
            let outcome = self.poll_until("send", started_at + timeout, poll)?;
            let wait_time = get_cached_time() - started_at;
            if let Some(capacity) = outcome {
                let len = capacity
                    .ok_or_else(create_disconnect_error)?
                    .min(requested_len);
                *deficit = self
                    .min_rate
                    .update_deficit(*deficit, wait_time, len as u64);
                return Ok(len);
            }
            let (sent_len, task_count) = self.get_connection_progress();
            let progress_len = sent_len.saturating_sub(initial_len);
            if progress_len < MIN_PROGRESS_BYTES {
                return Err(ErrorKind::TimedOut.into());
            }
            let shared_len = get_progress_share(progress_len, task_count);
            *deficit = self
                .min_rate
                .update_deficit(*deficit, wait_time, shared_len);
        }
    }

    /// Whether the client has reset the stream or disconnected.
    pub(super) fn is_reset(self: &Arc<Self>) -> bool {
        let waker = Waker::from(self.clone());
        let context = &mut Context::from_waker(&waker);
        match &mut *self.sender() {
            Sender::Head(head) => head.poll_reset(context).is_ready(),
            Sender::Body(body) => body.poll_reset(context).is_ready(),
            Sender::Done => {
                (self.state.upgrade()).is_none_or(|state| state.socket.is_peer_closed())
            }
        }
    }

    pub(super) fn send_continue(&self) {
        if let Sender::Head(head) = &mut *self.sender() {
            let mut response = Response::new(());
            *response.status_mut() = StatusCode::CONTINUE;
            let _ = head.send_informational(response);
        }
    }

    pub(super) fn send_head(&self, head: Response<()>, is_last: bool) -> io::Result<()> {
        let mut sender = self.sender();
        let Sender::Head(respond) = &mut *sender else {
            return Err(create_disconnect_error());
        };
        *sender = Sender::Body(
            respond
                .send_response(head, is_last)
                .map_err(|_| create_disconnect_error())?,
        );
        Ok(())
    }

    /// Queues `data` as the client's window and the socket allow.
    pub(super) fn send_data(self: &Arc<Self>, mut data: Bytes, is_last: bool) -> io::Result<()> {
        loop {
            let chunk = match data.len() {
                ..=MAX_UNWINDOWED_TAIL_LEN if is_last => mem::take(&mut data),
                0 => {
                    return if self.is_reset() {
                        Err(create_disconnect_error())
                    } else {
                        Ok(())
                    };
                }
                requested_len => data.split_to(self.wait_for_capacity(requested_len)?),
            };
            let Sender::Body(body) = &mut *self.sender() else {
                return Err(create_disconnect_error());
            };
            let result = body.send_data(chunk, is_last && data.is_empty());
            if result.is_err() || data.is_empty() {
                return result.map_err(|_| create_disconnect_error());
            }
        }
    }

    pub(super) fn send_trailers(&self, trailers: HeaderMap) -> io::Result<()> {
        let Sender::Body(body) = &mut *self.sender() else {
            return Err(create_disconnect_error());
        };
        (body.send_trailers(trailers)).map_err(|_| create_disconnect_error())
    }

    fn poll_send_capacity(
        &self,
        context: &mut Context<'_>,
        requested_len: usize,
    ) -> Poll<Option<usize>> {
        let Sender::Body(body) = &mut *self.sender() else {
            return Poll::Ready(None);
        };
        body.reserve_capacity(requested_len.min(SEND_BUFFER_SIZE));
        match body.capacity() {
            0 => body.poll_capacity(context).map(|capacity| capacity?.ok()),
            capacity => Poll::Ready(Some(capacity)),
        }
    }

    pub(super) fn reset(&self, reason: Reason) {
        match &mut *self.sender() {
            Sender::Head(head) => head.send_reset(reason),
            Sender::Body(body) => body.send_reset(reason),
            Sender::Done => {}
        }
    }

    /// Drops the `h2` handle, which breaks a reference cycle: `h2` may hold this stream as a waker.
    pub(super) fn finish(&self) {
        *self.sender() = Sender::Done;
    }
}

/// A wrapper, because polling for a reset needs the `Arc` as a waker.
pub(super) struct StreamProbe(pub(super) Arc<Stream>);

impl ClientProbe for StreamProbe {
    fn get_client_certificates(&self) -> Option<CertificateChain> {
        self.0.client_certificates.clone()
    }

    fn is_reset(&self) -> bool {
        self.0.is_reset()
    }

    fn is_disconnected(&self) -> bool {
        self.0.is_reset()
    }

    /// `is_reset` registers the stream as the waker for a reset.
    fn get_wait_key(&self) -> usize {
        self.0.wait_key()
    }
}
