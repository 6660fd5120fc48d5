//! The writing half of a WebSocket, and the end of the connection.

use std::io::{self, ErrorKind, IoSlice};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::{fmt, mem, thread};

use bytes::Bytes;
use tambour_reactor::run_uncancellable;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::decode::MAX_CONTROL_PAYLOAD_LEN;
use super::message::{CloseFrame, Message, close_code, is_valid_close_code};
use crate::proto::upgrade::Upgraded;
use crate::transport::{BlockingWriter, reset_connection};

/// A payload up to this size is copied after its header, which is cheaper than a vectored write.
const MAX_COPY_LEN: usize = 1024;

/// The writing half of a [`WebSocket`](super::WebSocket). Clones send whole messages, one at a time.
#[derive(Clone)]
pub struct WebSocketSender(pub(super) Arc<ConnectionState>);

pub(super) struct ConnectionState {
    pub(super) connection: Upgraded,
    /// Held for the whole of a frame.
    write_lock: Mutex<()>,
    /// A ping or pong from the receiver, which the holder of `write_lock` sends.
    pending_control_frame: Mutex<Option<Message>>,
    /// Whether a close has been sent, or can no longer be.
    is_closed: AtomicBool,
    /// Set when the connection can be closed.
    finished: Arc<OnceLock<()>>,
}

impl WebSocketSender {
    pub(super) fn new(connection: Upgraded, finished: Arc<OnceLock<()>>) -> Self {
        Self(Arc::new(ConnectionState {
            connection,
            write_lock: Mutex::new(()),
            pending_control_frame: Mutex::new(None),
            is_closed: AtomicBool::new(false),
            finished,
        }))
    }

    /// Sends a message, blocking while the client is slow. After a [`Message::Close`], receive until
    /// `None` to see the client's answer.
    ///
    /// # Errors
    ///
    /// `BrokenPipe` once the WebSocket is closing, `TimedOut` if the client reads nothing for the
    /// server's stall timeout, and `InvalidInput` for a ping or pong over 125 bytes or for an invalid
    /// close code, in whose place 1011 is sent.
    pub fn send(&self, message: impl Into<Message>) -> io::Result<()> {
        let state = &*self.0;
        let guard = lock(&state.write_lock);
        let result = state.write_message(message.into());
        if state.connection.context.is_draining() {
            let _ = state.write_message(create_shutdown_close());
        }
        drop(guard);
        state.flush_control_frame();
        result
    }
}

pub(super) fn create_shutdown_close() -> Message {
    Message::close(close_code::AWAY, "the server is shutting down")
}

/// The code, and as many whole characters of the reason as fit in a control frame.
fn encode_close_payload(CloseFrame { code, reason }: CloseFrame) -> Bytes {
    let code = code.to_be_bytes();
    let reason_len = reason.floor_char_boundary(MAX_CONTROL_PAYLOAD_LEN - code.len());
    [&code[..], &reason.as_bytes()[..reason_len]]
        .concat()
        .into()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ConnectionState {
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }

    /// Sends a ping or a pong without waiting for a sender, which may itself be waiting for the
    /// client to be read from. RFC 6455, 5.5.3 lets a later pong replace an unsent one.
    pub(super) fn queue_control_frame(&self, message: Message) {
        *lock(&self.pending_control_frame) = Some(message);
        self.flush_control_frame();
    }

    fn flush_control_frame(&self) {
        while lock(&self.pending_control_frame).is_some() {
            let write_lock = self.write_lock.try_lock();
            if matches!(write_lock, Err(TryLockError::WouldBlock)) {
                return;
            }
            let pending_control_frame = lock(&self.pending_control_frame).take();
            let _ = pending_control_frame.map(|message| self.write_message(message));
        }
    }

    /// Sends `close` unless one has been sent.
    pub(super) fn close(&self, close: Message) {
        let _guard = lock(&self.write_lock);
        let _ = self.write_message(close);
    }

    /// Releases the connection for closing, even if senders remain.
    pub(super) fn finish(&self) {
        self.is_closed.store(true, Release);
        let _ = self.finished.set(());
    }

    /// Resets a connection that has failed, which also wakes its waiters.
    pub(super) fn abort(&self) {
        reset_connection(self.connection.transport.socket());
        self.finish();
    }

    /// The caller holds `write_lock`.
    fn write_message(&self, message: Message) -> io::Result<()> {
        if self.is_closed() {
            return Err(io::Error::new(
                ErrorKind::BrokenPipe,
                "the WebSocket is closed",
            ));
        }
        let (opcode, payload) = match message {
            Message::Text(text) => (OpCode::Data(Data::Text), text.into()),
            Message::Binary(bytes) => (OpCode::Data(Data::Binary), bytes),
            Message::Ping(bytes) | Message::Pong(bytes)
                if bytes.len() > MAX_CONTROL_PAYLOAD_LEN =>
            {
                let cause = format!(
                    "a ping or pong of {} bytes exceeds the limit of {MAX_CONTROL_PAYLOAD_LEN}",
                    bytes.len()
                );
                return Err(io::Error::new(ErrorKind::InvalidInput, cause));
            }
            Message::Ping(bytes) => (OpCode::Control(Control::Ping), bytes),
            Message::Pong(bytes) => (OpCode::Control(Control::Pong), bytes),
            Message::Close(Some(CloseFrame { code, reason })) if !is_valid_close_code(code) => {
                // Otherwise dropping the socket would report a normal close.
                self.write_message(Message::close(close_code::ERROR, reason))?;
                let cause = format!(
                    "{code} is not a close code, so 1011 was sent; use 3000 to 4999 for your own"
                );
                return Err(io::Error::new(ErrorKind::InvalidInput, cause));
            }
            Message::Close(frame) => (
                OpCode::Control(Control::Close),
                frame.map(encode_close_payload).unwrap_or_default(),
            ),
        };
        if opcode == OpCode::Control(Control::Close) {
            self.is_closed.store(true, Release);
        }
        // Part of the frame may have been sent, so nothing can follow a failure.
        // The caller's cancellation must not cause one, because the socket may be another user's.
        run_uncancellable(|| self.write_frame(opcode, &payload)).inspect_err(|_| self.abort())
    }

    fn write_frame(&self, opcode: OpCode, mut payload: &[u8]) -> io::Result<()> {
        let header = FrameHeader {
            opcode,
            ..FrameHeader::default()
        };
        let length = payload.len();
        let copied = if length <= MAX_COPY_LEN {
            mem::take(&mut payload)
        } else {
            &[]
        };
        let mut prefix = Vec::with_capacity(header.len(length as u64) + copied.len());
        header
            .format(length as u64, &mut prefix)
            .map_err(io::Error::other)?;
        prefix.extend_from_slice(copied);
        let mut slices = [IoSlice::new(&prefix), IoSlice::new(payload)];
        let Upgraded {
            transport, context, ..
        } = &self.connection;
        BlockingWriter::new(&**transport, context.limits.stall_timeout)
            .write_all(&mut slices[..1 + usize::from(!payload.is_empty())])
    }
}

impl Drop for ConnectionState {
    fn drop(&mut self) {
        let code = match thread::panicking() {
            true => close_code::ERROR,
            false => close_code::NORMAL,
        };
        self.close(Message::close(code, ""));
        self.finish();
    }
}

impl fmt::Debug for WebSocketSender {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("WebSocketSender");
        fields.field("closed", &self.0.is_closed()).finish()
    }
}
