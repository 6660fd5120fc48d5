//! Adapts a body that a producer writes to the `Read` interface.
//!
//! The producer runs as a task and appends to a shared buffer, blocking while that holds a full
//! chunk. The reader takes the whole buffer at once, so many small writes cost one wake-up.
//!
//! The producer is cancelled with the task that first reads, and both sides' waits are cancellable.

use std::io::{self, ErrorKind, Read, Write};
use std::mem::{self, DropGuard};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use tambour_reactor::{CancellationToken, Cancelled, is_cancelled, spawn_child};

use super::{BodySource, CHUNK_SIZE};

pub(crate) type Producer = Box<dyn FnOnce(&mut dyn Write) -> io::Result<()> + Send>;

/// Runs a producer as a task of its own, at most two chunks ahead of the reader.
pub(super) struct Pipe {
    channel: Arc<Channel>,
    current: io::Cursor<Vec<u8>>,
}

#[derive(Default)]
struct Channel {
    state: Mutex<ChannelState>,
    /// The reader waits while the buffer is empty and the writer while it is full, never both.
    changed: Condvar,
}

#[derive(Default)]
struct ChannelState {
    buffer: Vec<u8>,
    /// The producer's result, once it has ended.
    result: Option<io::Result<()>>,
    is_reader_dropped: bool,
}

impl Channel {
    fn lock_state(&self) -> MutexGuard<'_, ChannelState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait_while(
        self: &Arc<Self>,
        is_blocked: impl Fn(&ChannelState) -> bool,
    ) -> Result<MutexGuard<'_, ChannelState>, Cancelled> {
        let state = self.lock_state();
        if !is_blocked(&state) {
            return Ok(state);
        }
        // The waker takes the lock, and may run during its registration.
        drop(state);
        let _listener = CancellationToken::current()
            .map(|token| token.register_waker(&Waker::from(self.clone())));
        let state = (self.changed).wait_while(self.lock_state(), |state| {
            is_blocked(state) && !is_cancelled()
        });
        let state = state.unwrap_or_else(PoisonError::into_inner);
        if is_blocked(&state) {
            Err(Cancelled)
        } else {
            Ok(state)
        }
    }

    /// Records the producer's result, unless it already has one.
    fn finish(&self, get_result: impl FnOnce() -> io::Result<()>) {
        self.lock_state().result.get_or_insert_with(get_result);
        self.changed.notify_one();
    }
}

impl Wake for Channel {
    fn wake(self: Arc<Self>) {
        // A waiter holds the lock from its check of `is_cancelled` until it sleeps.
        drop(self.lock_state());
        self.changed.notify_all();
    }
}

impl Pipe {
    pub(super) fn start(producer: Producer) -> Self {
        let channel = Arc::new(Channel::default());
        let writer = DropGuard::new(channel.clone(), |channel| {
            channel.finish(|| Err(io::Error::other("the body's producer panicked")));
        });
        let span = tracing::Span::current();
        spawn_child(move || {
            let result = span.in_scope(|| producer(&mut PipeWriter(&writer)));
            writer.finish(|| result);
        });
        Self {
            channel,
            current: io::Cursor::default(),
        }
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            let mut state = self
                .channel
                .wait_while(|state| state.buffer.is_empty() && state.result.is_none())?;
            if state.buffer.is_empty()
                && let Some(Err(error)) = &mut state.result
            {
                // Later reads fail too, so that a truncated body never looks complete.
                let repeated = io::Error::new(error.kind(), error.to_string());
                return Err(mem::replace(error, repeated));
            }
            self.current.get_mut().clear();
            self.current.set_position(0);
            mem::swap(self.current.get_mut(), &mut state.buffer);
            drop(state);
            if self.current.get_ref().len() == CHUNK_SIZE {
                self.channel.changed.notify_one();
            }
        }
        self.current.read(buffer)
    }
}

impl BodySource for Pipe {}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.channel.lock_state().is_reader_dropped = true;
        self.channel.changed.notify_one();
    }
}

struct PipeWriter<'a>(&'a Arc<Channel>);

impl Write for PipeWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut state = self
            .0
            .wait_while(|state| state.buffer.len() == CHUNK_SIZE && !state.is_reader_dropped)?;
        if state.is_reader_dropped {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let buffered_len = state.buffer.len();
        let count = bytes.len().min(CHUNK_SIZE - buffered_len);
        state.buffer.extend_from_slice(&bytes[..count]);
        drop(state);
        if buffered_len == 0 {
            self.0.changed.notify_one();
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
