//! WebSocket framing and the two halves of an open connection (RFC 6455).

mod decode;
mod message;
mod receiver;
mod sender;

use std::io;
use std::mem;
use std::sync::{Arc, OnceLock, PoisonError};
use std::time::Duration;

pub use message::{CloseCode, CloseFrame, Message, Utf8Bytes, close_code};
pub use receiver::WebSocketReceiver;
pub use sender::WebSocketSender;

use http::HeaderValue;

use super::upgrade::Upgraded;

/// An open WebSocket. Dropping it closes the connection gracefully.
#[derive(Debug)]
pub struct WebSocket {
    receiver: WebSocketReceiver,
    protocol: Option<HeaderValue>,
}

impl WebSocket {
    /// See [`WebSocketReceiver::recv`].
    pub fn recv(&mut self) -> Option<io::Result<Message>> {
        self.receiver.recv()
    }

    /// See [`WebSocketReceiver::recv_timeout`].
    pub fn recv_timeout(&mut self, timeout: Duration) -> Option<io::Result<Message>> {
        self.receiver.recv_timeout(timeout)
    }

    /// See [`WebSocketSender::send`].
    pub fn send(&self, message: impl Into<Message>) -> io::Result<()> {
        self.receiver.sender.send(message)
    }

    /// The subprotocol that `WebSocketUpgrade::protocols` chose.
    pub fn protocol(&self) -> Option<&HeaderValue> {
        self.protocol.as_ref()
    }

    /// Separates the two directions, for use on different coroutines or threads.
    pub fn split(self) -> (WebSocketSender, WebSocketReceiver) {
        (self.receiver.sender.clone(), self.receiver)
    }
}

/// Runs `callback` on a WebSocket over `connection`, and returns when that WebSocket has ended.
pub(crate) fn run_websocket(
    mut connection: Upgraded,
    protocol: Option<HeaderValue>,
    max_message_size: usize,
    callback: impl FnOnce(WebSocket),
) {
    let buffered = connection.buffered.get_mut();
    let buffered = mem::take(buffered.unwrap_or_else(PoisonError::into_inner));
    let finished = Arc::new(OnceLock::new());
    let sender = WebSocketSender::new(connection, finished.clone());
    let receiver = WebSocketReceiver::new(sender, buffered.into(), max_message_size);
    callback(WebSocket { receiver, protocol });
    // The callback may have moved the socket to another task.
    finished.wait();
}
