//! A blocking body as an async one.
//!
//! A poll must not block: its future may be inside a `select!`, or on a driver. So a body that is
//! not in memory is read by a task, which starts at the first poll and runs one chunk ahead. The task
//! reads as a handler would, under the server's timeouts.

use std::io::{self, ErrorKind, Write};
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tambour_reactor::{Handle, JoinHandle};
use tokio::sync::mpsc;

use super::AsyncBody;
use crate::body::{Body, BodyKind, CHUNK_SIZE, PollableSource, to_bytes};

/// `Ok(None)` marks the end. A channel that closes without it means that the task panicked.
type Message = io::Result<Option<Frame<Bytes>>>;

pub(super) fn to_async_body(body: Body) -> AsyncBody {
    match body.as_bytes() {
        Some([]) => AsyncBody::empty(),
        Some(_) => to_bytes(body, usize::MAX).unwrap_or_default().into(),
        None => AsyncBody::new(TaskBody {
            remaining_len: body.exact_len(),
            state: State::Unread(body, Handle::current()),
        }),
    }
}

/// As [`to_async_body`], but an HTTP/2 request body is polled directly and has no timeout, since a
/// gRPC stream may be silent for as long as its deadline allows.
pub(super) fn to_grpc_body(mut body: Body) -> AsyncBody {
    match get_pollable_source(&mut body) {
        Some(_) => AsyncBody::new(PolledBody(body)),
        None => to_async_body(body.without_min_data_rate()),
    }
}

fn get_pollable_source(body: &mut Body) -> Option<&mut dyn PollableSource> {
    match &mut body.0 {
        BodyKind::Source(source) => source.as_pollable(),
        _ => None,
    }
}

struct PolledBody(Body);

impl http_body::Body for PolledBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let source = get_pollable_source(&mut self.0).expect("checked by `to_grpc_body`");
        Poll::Ready(match ready!(source.poll_chunk(context))? {
            Some(chunk) => Some(Ok(Frame::data(chunk))),
            None => self.0.take_trailers().map(Frame::trailers).map(Ok),
        })
    }
}

struct TaskBody {
    remaining_len: Option<u64>,
    state: State,
}

enum State {
    /// With the runtime of the request, since the first poll may come from any thread.
    Unread(Body, Option<Handle>),
    Reading(mpsc::Receiver<Message>, JoinHandle<()>),
    Finished,
}

impl State {
    fn start_reading(self) -> Self {
        let Self::Unread(body, runtime) = self else {
            return self;
        };
        let (sender, receiver) = mpsc::channel(1);
        let writer = FrameWriter {
            sender,
            buffer: Vec::new(),
        };
        let span = tracing::Span::current();
        let send_body = move || span.in_scope(|| writer.send_body(body));
        let task = match runtime {
            Some(runtime) => runtime.spawn(send_body),
            None => tambour_reactor::spawn(send_body),
        };
        Self::Reading(receiver, task)
    }
}

impl http_body::Body for TaskBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.state = mem::replace(&mut self.state, State::Finished).start_reading();
        let State::Reading(receiver, _) = &mut self.state else {
            return Poll::Ready(None);
        };
        let message = ready!(receiver.poll_recv(context))
            .unwrap_or_else(|| Err(io::Error::other("the body's producer panicked")));
        match message
            .as_ref()
            .ok()
            .and_then(|frame| frame.as_ref()?.data_ref())
        {
            Some(data) => {
                let subtract = |len: u64| len.saturating_sub(data.len() as u64);
                self.remaining_len = self.remaining_len.map(subtract);
            }
            None => self.state = State::Finished,
        }
        Poll::Ready(message.transpose())
    }

    fn is_end_stream(&self) -> bool {
        matches!(self.state, State::Finished)
    }

    fn size_hint(&self) -> SizeHint {
        (self.remaining_len).map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

impl Drop for TaskBody {
    fn drop(&mut self) {
        if let State::Reading(_, task) = &self.state {
            task.cancel();
        }
    }
}

struct FrameWriter {
    sender: mpsc::Sender<Message>,
    buffer: Vec<u8>,
}

impl FrameWriter {
    fn send_body(mut self, body: Body) {
        let result = body.write_with_trailers(&mut self);
        let last_message = result.map(|trailers| trailers.map(Frame::trailers));
        // An error here means that the receiver is gone, and nobody is left to tell.
        let _ = self.flush().and_then(|()| self.send(last_message));
    }

    fn send(&self, message: Message) -> io::Result<()> {
        let result = self.sender.blocking_send(message);
        result.map_err(|_| ErrorKind::BrokenPipe.into())
    }
}

impl Write for FrameWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(CHUNK_SIZE);
        self.buffer.extend_from_slice(&bytes[..len]);
        if self.buffer.len() >= CHUNK_SIZE {
            self.flush()?;
        }
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.buffer.is_empty() {
            let data = mem::take(&mut self.buffer).into();
            self.send(Ok(Some(Frame::data(data))))
        } else if self.sender.is_closed() {
            Err(ErrorKind::BrokenPipe.into())
        } else {
            Ok(())
        }
    }
}
