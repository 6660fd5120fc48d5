//! Writing an event stream.
//!
//! The source may block indefinitely, so a daemon task iterates it and queues its events. The
//! request's own coroutine writes them, and otherwise waits for the first of: a queued event, the
//! keep-alive interval, the client's disconnect, shutdown, and its own cancellation.

use std::any::Any;
use std::io::{self, Write};
use std::mem::DropGuard;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError, sync_channel};
use std::task::{Wake, Waker};
use std::time::Duration;

use tambour_reactor::{
    Cancelled, Handle, MonotonicTime, Wait, WaitOutcome, get_shutdown_token, is_cancelled,
    spawn_daemon, wake_waiters,
};

use super::abandoned::SourceGuard;
use super::{IntoEvent, KeepAlive};
use crate::proto::common::current_client::get_current_client;

/// The number of events that a source may produce before the client has read them.
const MAX_QUEUED_EVENTS: usize = 64;

/// How often a blocked `mpsc::Receiver` checks whether its stream has ended.
const RECEIVER_POLL_INTERVAL: Duration = Duration::from_secs(15);

/// Wakes the writer.
#[derive(Default)]
struct Notification(AtomicBool);

impl Notification {
    fn get_wait_key(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

impl Wake for Notification {
    fn wake(self: Arc<Self>) {
        if !self.0.swap(true, SeqCst) {
            wake_waiters(self.get_wait_key(), !0, 1);
        }
    }
}

pub(super) fn write_events<I>(
    events: I,
    keep_alive: &KeepAlive,
    writer: &mut dyn Write,
) -> io::Result<()>
where
    I: IntoIterator<Item: IntoEvent> + Send + 'static,
{
    // Send the response head before the first event.
    writer.flush()?;
    let notification = Arc::new(Notification::default());
    let (sender, queue) = sync_channel(MAX_QUEUED_EVENTS);
    let (waker, span) = (Waker::from(notification.clone()), tracing::Span::current());
    let source_guard = Arc::new(SourceGuard);
    let _end_stream = DropGuard::new(source_guard.clone(), |guard| guard.end_stream());
    let source_task = spawn_daemon(move || {
        let _source_guard = source_guard;
        // Declared before `sender`, so the last wake follows its drop, also in a panic.
        let waker = DropGuard::new(waker, Waker::wake);
        let sender = sender;
        // `None` marks the end, which tells it from a panic.
        span.in_scope(|| {
            iterate_source(events, |event| {
                let is_sent = sender.send(Some(event)).is_ok();
                waker.wake_by_ref();
                is_sent
            })
        });
        let _ = sender.send(None);
    });
    let _cancel_source = DropGuard::new(source_task, |task| task.cancel());
    forward_events(&queue, &notification, keep_alive, writer)
}

/// Passes each item to `send`, until that returns `false` or the calling task is cancelled.
fn iterate_source<I: IntoIterator<Item: 'static> + 'static>(
    events: I,
    mut send: impl FnMut(I::Item) -> bool,
) {
    // A channel can be waited on with a timeout, so it is dropped even if nothing more is sent.
    let Some(receiver) = (&events as &dyn Any).downcast_ref::<Receiver<I::Item>>() else {
        events.into_iter().all(send);
        return;
    };
    while !is_cancelled() {
        match receiver.recv_timeout(RECEIVER_POLL_INTERVAL).map(&mut send) {
            Ok(true) | Err(RecvTimeoutError::Timeout) => {}
            Ok(false) | Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

fn forward_events(
    queue: &Receiver<Option<impl IntoEvent>>,
    notification: &Arc<Notification>,
    keep_alive: &KeepAlive,
    writer: &mut dyn Write,
) -> io::Result<()> {
    let shutdown = Handle::current()
        .map(|runtime| get_shutdown_token(&runtime).clone())
        .unwrap_or_default();
    let _listener = shutdown.register_waker(&notification.clone().into());
    let client = get_current_client();
    let client_key = client.as_ref().map(|client| client.get_wait_key());
    let wait_keys: Vec<usize> = [notification.get_wait_key()]
        .into_iter()
        .chain(client_key)
        .collect();
    // A client that closed only its sending side may still be reading. A write tells: one that has
    // left answers with a reset.
    let mut is_half_close_tested = false;
    let mut keep_alive_at = MonotonicTime::now() + keep_alive.interval;
    loop {
        notification.0.store(false, SeqCst);
        // Read before the queue, so that every event that precedes shutdown is sent.
        let is_shutting_down = shutdown.is_cancelled();
        // Events that are already queued share one write.
        let mut event_count = 0;
        while event_count <= MAX_QUEUED_EVENTS {
            match queue
                .try_recv()
                .map(|event| event.map(IntoEvent::into_event))
            {
                Ok(Some(Ok(event))) => event.write_to(writer)?,
                Ok(Some(Err(cause))) => return writer.flush().and(Err(io::Error::other(cause))),
                Ok(None) => return Ok(()),
                Err(TryRecvError::Disconnected) => {
                    return writer
                        .flush()
                        .and(Err(io::Error::other("the event source panicked")));
                }
                Err(TryRecvError::Empty) => break,
            }
            event_count += 1;
        }
        if is_shutting_down {
            return Ok(());
        }
        if event_count == 0 {
            let needs_write = || {
                client.as_ref().is_some_and(|client| {
                    client.is_reset() || (!is_half_close_tested && client.is_disconnected())
                })
            };
            let wait = Wait::new("recv").until(keep_alive_at).cancellable();
            match wait.wait_for_notification(&wait_keys, || {
                !notification.0.load(SeqCst) && !needs_write()
            }) {
                WaitOutcome::Cancelled => return Err(Cancelled.into()),
                WaitOutcome::TimedOut => {}
                _ if needs_write() => is_half_close_tested = true,
                _ => continue,
            }
            // If the client has left, this fails, which also tells the protocol.
            keep_alive.event.write_to(writer)?;
        }
        writer.flush()?;
        keep_alive_at = MonotonicTime::now() + keep_alive.interval;
    }
}
