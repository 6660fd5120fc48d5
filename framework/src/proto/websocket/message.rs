//! WebSocket messages and close codes.

use std::str::{self, Utf8Error};

use bytes::Bytes;
pub use tungstenite::Utf8Bytes;

/// A WebSocket message. Clones share their bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// Text.
    Text(Utf8Bytes),
    /// Bytes.
    Binary(Bytes),
    /// Up to 125 bytes. A ping that is received has been answered already.
    Ping(Bytes),
    /// Up to 125 bytes: the answer to a ping.
    Pong(Bytes),
    /// The closing handshake. A close that is received has been answered already.
    Close(Option<CloseFrame>),
}

/// Why a WebSocket is being closed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloseFrame {
    /// One of [`close_code`], or from 3000 to 4999.
    pub code: CloseCode,
    /// Text, which is truncated to 123 bytes when it is sent.
    pub reason: Utf8Bytes,
}

/// A number from RFC 6455, section 7.4.
pub type CloseCode = u16;

pub mod close_code {
    //! The close codes that may be sent.

    /// The connection has fulfilled its purpose.
    pub const NORMAL: u16 = 1000;
    /// The server is shutting down, or the browser has left the page.
    pub const AWAY: u16 = 1001;
    /// The peer violated the protocol.
    pub const PROTOCOL: u16 = 1002;
    /// That kind of message is not accepted.
    pub const UNSUPPORTED: u16 = 1003;
    /// A payload is invalid for its message type, as with text that is not UTF-8.
    pub const INVALID: u16 = 1007;
    /// A message violates the application's policy.
    pub const POLICY: u16 = 1008;
    /// A message is too large.
    pub const SIZE: u16 = 1009;
    /// The client needs an extension that the server lacks.
    pub const EXTENSION: u16 = 1010;
    /// The server failed.
    pub const ERROR: u16 = 1011;
    /// The server is restarting.
    pub const RESTART: u16 = 1012;
    /// The server is overloaded.
    pub const AGAIN: u16 = 1013;
}

impl Message {
    /// A text message.
    pub fn text(text: impl Into<Utf8Bytes>) -> Self {
        Self::Text(text.into())
    }

    /// A binary message.
    pub fn binary(bytes: impl Into<Bytes>) -> Self {
        Self::Binary(bytes.into())
    }

    /// A close with a code and a reason.
    pub fn close(code: CloseCode, reason: impl Into<Utf8Bytes>) -> Self {
        let reason = reason.into();
        Self::Close(Some(CloseFrame { code, reason }))
    }

    /// Its bytes; for a close, those of the reason.
    pub fn into_data(self) -> Bytes {
        match self {
            Self::Text(text) | Self::Close(Some(CloseFrame { reason: text, .. })) => text.into(),
            Self::Binary(bytes) | Self::Ping(bytes) | Self::Pong(bytes) => bytes,
            Self::Close(None) => Bytes::new(),
        }
    }

    /// Its bytes as text.
    pub fn into_text(self) -> Result<Utf8Bytes, Utf8Error> {
        match self {
            Self::Text(text) => Ok(text),
            other => other.into_data().try_into(),
        }
    }

    /// Its bytes as text, borrowed.
    pub fn to_text(&self) -> Result<&str, Utf8Error> {
        match self {
            Self::Text(text) | Self::Close(Some(CloseFrame { reason: text, .. })) => Ok(text),
            Self::Binary(bytes) | Self::Ping(bytes) | Self::Pong(bytes) => str::from_utf8(bytes),
            Self::Close(None) => Ok(""),
        }
    }
}

macro_rules! message_from {
    ($($type:ty => |$value:ident| $message:expr;)+) => {$(
        impl From<$type> for Message {
            fn from($value: $type) -> Self {
                $message
            }
        }
    )+};
}

message_from! {
    &str => |text| Self::text(text);
    String => |text| Self::text(text);
    Utf8Bytes => |text| Self::Text(text);
    &[u8] => |bytes| Self::binary(bytes.to_vec());
    Vec<u8> => |bytes| Self::binary(bytes);
    Bytes => |bytes| Self::Binary(bytes);
}

/// Whether `code` may appear in a frame.
pub(super) fn is_valid_close_code(code: CloseCode) -> bool {
    matches!(code, 1000..=1003 | 1007..=1014 | 3000..=4999)
}
