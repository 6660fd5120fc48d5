//! From bytes to messages, with no socket.
//!
//! tungstenite parses each frame's header. Its own reader is not used, because that keeps a buffer
//! as large as the largest message for as long as the connection lasts; this holds nothing between
//! messages.

use std::io::Cursor;
use std::mem;

use bytes::Bytes;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

use super::message::{CloseCode, Message, Utf8Bytes, close_code, is_valid_close_code};

pub(super) const MAX_CONTROL_PAYLOAD_LEN: usize = 125;

/// A declared length is allocated up to this multiple of the bytes that have arrived.
const MAX_PREALLOCATION_FACTOR: usize = 16;

/// The code and the reason to close with.
#[derive(Debug, PartialEq)]
pub(super) struct ProtocolError(pub(super) CloseCode, pub(super) &'static str);

fn fail_with_protocol_error<T>(reason: &'static str) -> Result<T, ProtocolError> {
    Err(ProtocolError(close_code::PROTOCOL, reason))
}

#[derive(Debug)]
pub(super) struct Decoder {
    max_message_size: usize,
    frame: Option<Frame>,
    /// The kind of the message that has begun.
    kind: Option<Data>,
    data: Vec<u8>,
    /// A control frame may come between the frames of a message.
    control: Vec<u8>,
}

#[derive(Debug)]
struct Frame {
    control: Option<Control>,
    is_final: bool,
    /// Rotated so that its first byte belongs to the next byte of the payload.
    mask: [u8; 4],
    remaining: usize,
}

impl Decoder {
    pub(super) fn new(max_message_size: usize) -> Self {
        Self {
            max_message_size,
            frame: None,
            kind: None,
            data: Vec::new(),
            control: Vec::new(),
        }
    }

    /// The payload bytes of the current frame that have not arrived.
    pub(super) fn remaining_frame_len(&self) -> usize {
        self.frame.as_ref().map_or(0, |frame| frame.remaining)
    }

    /// Consumes `input` to the end of the next message. Without one, at most part of a header is left.
    pub(super) fn decode(&mut self, input: &mut &[u8]) -> Result<Option<Message>, ProtocolError> {
        loop {
            let mut frame = match self.frame.take() {
                Some(frame) => frame,
                None => match self.begin_frame(input)? {
                    Some(frame) => frame,
                    None => return Ok(None),
                },
            };
            let payload = match frame.control {
                Some(_) => &mut self.control,
                None => &mut self.data,
            };
            let (chunk, rest) = input.split_at(frame.remaining.min(input.len()));
            let start = payload.len();
            payload.extend_from_slice(chunk);
            unmask(&mut payload[start..], &mut frame.mask);
            (*input, frame.remaining) = (rest, frame.remaining - chunk.len());
            if frame.remaining > 0 {
                self.frame = Some(frame);
                return Ok(None);
            }
            if frame.is_final {
                let payload = Bytes::from(mem::take(payload));
                return Ok(Some(match frame.control {
                    Some(Control::Ping) => Message::Ping(payload),
                    Some(Control::Pong) => Message::Pong(payload),
                    Some(_) => decode_close(payload)?,
                    None if self.kind.take() == Some(Data::Text) => {
                        Message::Text(decode_text(payload)?)
                    }
                    None => Message::Binary(payload),
                }));
            }
        }
    }

    fn begin_frame(&mut self, input: &mut &[u8]) -> Result<Option<Frame>, ProtocolError> {
        let mut cursor = Cursor::new(*input);
        let (header, length) = match FrameHeader::parse(&mut cursor) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return Ok(None),
            Err(_) => return fail_with_protocol_error("a frame has an unknown opcode"),
        };
        *input = &input[cursor.position() as usize..];
        let remaining = usize::try_from(length).unwrap_or(usize::MAX);
        if header.rsv1 || header.rsv2 || header.rsv3 {
            return fail_with_protocol_error("a frame uses an extension that was not negotiated");
        }
        let Some(mask) = header.mask else {
            return fail_with_protocol_error("a client must mask its frames");
        };
        let control = match header.opcode {
            OpCode::Control(_) if !header.is_final || remaining > MAX_CONTROL_PAYLOAD_LEN => {
                return fail_with_protocol_error(
                    "a control frame must be unfragmented and at most 125 bytes",
                );
            }
            OpCode::Control(control) => Some(control),
            OpCode::Data(kind) => {
                if (kind == Data::Continue) != self.kind.is_some() {
                    return fail_with_protocol_error("the frames of a message are out of order");
                }
                if remaining > self.max_message_size - self.data.len() {
                    return Err(ProtocolError(
                        close_code::SIZE,
                        "the message exceeds `max_message_size`",
                    ));
                }
                if self.kind.is_none() {
                    self.kind = Some(kind);
                    self.data
                        .reserve_exact(remaining.min(input.len() * MAX_PREALLOCATION_FACTOR));
                }
                None
            }
        };
        Ok(Some(Frame {
            control,
            is_final: header.is_final,
            mask,
            remaining,
        }))
    }
}

fn unmask(payload: &mut [u8], mask: &mut [u8; 4]) {
    let (words, rest) = payload.as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(*mask)).to_ne_bytes();
    }
    rest.iter_mut()
        .zip(*mask)
        .for_each(|(byte, key)| *byte ^= key);
    mask.rotate_left(rest.len());
}

fn decode_text(payload: Bytes) -> Result<Utf8Bytes, ProtocolError> {
    let invalid = |_| ProtocolError(close_code::INVALID, "text must be UTF-8");
    payload.try_into().map_err(invalid)
}

fn decode_close(payload: Bytes) -> Result<Message, ProtocolError> {
    match payload.first_chunk().copied().map(u16::from_be_bytes) {
        None if payload.is_empty() => Ok(Message::Close(None)),
        Some(code) if is_valid_close_code(code) => {
            Ok(Message::close(code, decode_text(payload.slice(2..))?))
        }
        _ => fail_with_protocol_error("a close frame has no valid code"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_follows_the_bytes_received() {
        let header = [&[0x82, 0xff][..], &(1_u64 << 20).to_be_bytes(), &[0; 4]].concat();
        let mut decoder = Decoder::new(1 << 20);
        let input = [&header[..], b"x"].concat();
        assert_eq!(decoder.decode(&mut &input[..]), Ok(None));
        assert!(decoder.data.capacity() < 64);
    }
}
