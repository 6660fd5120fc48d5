//! The reading half of a WebSocket. While it waits it holds no buffer.

use std::io::{self, ErrorKind};
use std::time::Duration;
use std::{mem, thread};

use bytes::Bytes;
use tambour_reactor::{Interest, MonotonicTime, get_cached_time};

use super::decode::{Decoder, ProtocolError};
use super::message::{Message, close_code};
use super::sender::{WebSocketSender, create_shutdown_close};
use crate::body::CHUNK_SIZE;
use crate::proto::common::DRAIN_IDLE_TIMEOUT;

const MIN_READ_SIZE: usize = 4096;

/// The payload of the server's own pings, whose pongs the handler does not see.
const KEEP_ALIVE_PAYLOAD: &[u8] = b"tambour";

/// The reading half of a [`WebSocket`](super::WebSocket), and an iterator over its messages.
#[derive(Debug)]
pub struct WebSocketReceiver {
    pub(super) sender: WebSocketSender,
    decoder: Decoder,
    input: Vec<u8>,
    offset: usize,
    /// When to ping a silent client, or to abort if it has been pinged.
    idle_deadline: Option<MonotonicTime>,
    /// Whether the client has been pinged since its last input.
    is_ping_sent: bool,
    /// When the client's answer to our close is overdue.
    close_deadline: MonotonicTime,
    is_finished: bool,
}

impl WebSocketReceiver {
    pub(super) fn new(sender: WebSocketSender, buffered: Vec<u8>, max_message_size: usize) -> Self {
        Self {
            sender,
            decoder: Decoder::new(max_message_size),
            input: buffered,
            offset: 0,
            idle_deadline: None,
            is_ping_sent: false,
            close_deadline: MonotonicTime::NEVER,
            is_finished: false,
        }
    }

    /// Waits for the next message. After a [`Message::Close`] or an error, it returns `None`.
    ///
    /// Pings and closes are answered here, so keep receiving even if you only mean to send.
    ///
    /// # Errors
    ///
    /// `FileTooLarge` for a message over the limit, `InvalidData` if the client violated the protocol,
    /// `UnexpectedEof` if it disconnected without a close, and `ConnectionAborted` if it stopped answering.
    pub fn recv(&mut self) -> Option<io::Result<Message>> {
        self.receive(MonotonicTime::NEVER)
    }

    /// As [`recv`](Self::recv), but fails with `TimedOut` after `timeout`. That error loses nothing,
    /// and the WebSocket stays open.
    pub fn recv_timeout(&mut self, timeout: Duration) -> Option<io::Result<Message>> {
        self.receive(MonotonicTime::now() + timeout)
    }

    fn receive(&mut self, deadline: MonotonicTime) -> Option<io::Result<Message>> {
        while !self.is_finished {
            let mut rest = &self.input[self.offset..];
            let decoded = self.decoder.decode(&mut rest);
            self.offset = self.input.len() - rest.len();
            let state = &self.sender.0;
            match decoded {
                Ok(Some(Message::Pong(payload))) if payload == KEEP_ALIVE_PAYLOAD => {}
                Ok(Some(message)) => {
                    match &message {
                        Message::Ping(payload) => {
                            state.queue_control_frame(Message::Pong(payload.clone()))
                        }
                        Message::Close(_) => self.finish(message.clone()),
                        _ => {}
                    }
                    return Some(Ok(message));
                }
                Ok(None) => {
                    if let Err(error) = self.refill(deadline) {
                        return Some(Err(error));
                    }
                }
                Err(ProtocolError(code, reason)) => {
                    self.finish(Message::close(code, reason));
                    let kind = match code {
                        close_code::SIZE => ErrorKind::FileTooLarge,
                        _ => ErrorKind::InvalidData,
                    };
                    return Some(Err(io::Error::new(kind, reason)));
                }
            }
        }
        None
    }

    fn finish(&mut self, close: Message) {
        self.is_finished = true;
        self.sender.0.close(close);
        self.sender.0.finish();
    }

    fn abort(&mut self, error: io::Error) -> io::Error {
        self.is_finished = true;
        self.sender.0.abort();
        error
    }

    fn refill(&mut self, deadline: MonotonicTime) -> io::Result<()> {
        self.input.drain(..mem::take(&mut self.offset));
        // Checked here too, or a client that keeps sending could keep a closing connection open.
        self.check_close_deadline()?;
        loop {
            let capacity = self
                .decoder
                .remaining_frame_len()
                .clamp(MIN_READ_SIZE, CHUNK_SIZE);
            self.input.reserve_exact(capacity - self.input.len());
            let transport = &self.sender.0.connection.transport;
            match transport.try_read_spare(&mut self.input) {
                Ok(0) => {
                    let cause = "the client disconnected without a close frame";
                    return Err(self.abort(io::Error::new(ErrorKind::UnexpectedEof, cause)));
                }
                Ok(_) => {
                    (self.idle_deadline, self.is_ping_sent) = (None, false);
                    return Ok(());
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.input.shrink_to_fit();
                    self.wait_for_input(deadline)?;
                }
                Err(error) => return Err(self.abort(error)),
            }
        }
    }

    fn check_close_deadline(&mut self) -> io::Result<()> {
        let state = &self.sender.0;
        let context = &state.connection.context;
        let timeout = if context.is_draining() {
            state.close(create_shutdown_close());
            DRAIN_IDLE_TIMEOUT
        } else if state.is_closed() {
            context.limits.stall_timeout
        } else {
            return Ok(());
        };
        let now = MonotonicTime::now();
        self.close_deadline = self.close_deadline.min(now + timeout);
        if now >= self.close_deadline {
            return Err(self.abort_unresponsive("timed out waiting for the client's close frame"));
        }
        Ok(())
    }

    /// A client that is silent for the idle timeout is pinged, and has the stall timeout to answer.
    fn wait_for_input(&mut self, deadline: MonotonicTime) -> io::Result<()> {
        self.check_close_deadline()?;
        let (state, now) = (&self.sender.0, get_cached_time());
        let limits = &state.connection.context.limits;
        let idle_deadline = self.idle_deadline.get_or_insert(now + limits.idle_timeout);
        if now >= *idle_deadline {
            if mem::replace(&mut self.is_ping_sent, true) {
                return Err(self.abort_unresponsive(
                    "the client did not answer a ping within `stall_timeout`",
                ));
            }
            *idle_deadline = now + limits.stall_timeout;
            state.queue_control_frame(Message::Ping(Bytes::from_static(KEEP_ALIVE_PAYLOAD)));
        }
        let wake_at = deadline.min(*idle_deadline).min(self.close_deadline);
        match state
            .connection
            .transport
            .socket()
            .wait_until_ready(Interest::Read, wake_at)
        {
            Err(error) if error.kind() == ErrorKind::TimedOut && wake_at < deadline => Ok(()),
            result => result,
        }
    }

    fn abort_unresponsive(&mut self, cause: &str) -> io::Error {
        self.abort(io::Error::new(ErrorKind::ConnectionAborted, cause))
    }
}

impl Iterator for WebSocketReceiver {
    type Item = io::Result<Message>;

    fn next(&mut self) -> Option<io::Result<Message>> {
        self.recv()
    }
}

impl Drop for WebSocketReceiver {
    fn drop(&mut self) {
        // Senders elsewhere would keep open a connection that no task reads.
        if thread::panicking() {
            self.finish(Message::close(close_code::ERROR, ""));
        }
    }
}
