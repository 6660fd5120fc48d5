//! The thread that writes log messages.
//!
//! Any sink can block forever: standard error may be a pipe that nobody reads, and a subscriber may
//! write to one. So only this thread calls the sink, and everything else queues a [`Record`] with
//! its subscriber and its current span.
//!
//! The caller then waits for its record to be written, so that with a working sink messages are in
//! order with the caller's other output and precede a crash. It stops waiting once the oldest
//! unwritten record is [`MAX_WRITE_WAIT`] old. A blocked sink therefore delays callers once, and
//! later ones not at all. The queue holds [`MAX_QUEUED_BYTES`]; further messages are counted, and
//! the count is logged when the sink works again.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{mem, process, thread};

use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Span, dispatcher};

use super::Severity;

const MAX_WRITE_WAIT: Duration = Duration::from_millis(100);
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// An estimate of what a queued record keeps alive besides its text: itself, a channel and a span.
const RECORD_OVERHEAD_BYTES: usize = 1024;

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    records: VecDeque::new(),
    queued_bytes: 0,
    dropped_count: 0,
    current_queued_at: None,
    writer_process_id: None,
});
static RECORD_QUEUED: Condvar = Condvar::new();

struct Queue {
    records: VecDeque<Record>,
    queued_bytes: usize,
    dropped_count: u64,
    /// The `queued_at` of the record that the thread is writing.
    current_queued_at: Option<Instant>,
    /// The process in which the thread runs. A forked child has to start its own.
    writer_process_id: Option<u32>,
}

struct Record {
    /// `None` for the marker that [`flush`] waits for.
    message: Option<Message>,
    queued_at: Instant,
    /// Dropped with the record, which wakes the caller.
    _completion: mpsc::SyncSender<()>,
}

struct Message {
    severity: Severity,
    text: String,
    dispatch: Dispatch,
    span: Span,
}

/// Starts the thread if it is not running. A server calls this at start-up, because it may later
/// have to log that no thread can be started.
pub fn start_writer() -> io::Result<()> {
    lock_queue().start_writer()
}

/// Waits until every message so far is written, or until `deadline`.
pub fn flush(deadline: Instant) {
    let queue = lock_queue();
    if queue.get_oldest_queued_at().is_some() {
        enqueue_and_wait(queue, None, deadline);
    }
}

/// Logs `text`, which is already escaped.
pub(super) fn submit(severity: Severity, text: String) {
    let message = Message {
        severity,
        text,
        dispatch: dispatcher::get_default(Dispatch::clone),
        span: Span::current(),
    };
    let mut queue = lock_queue();
    if queue.start_writer().is_err() {
        // Not in a server, which has started the thread.
        drop(queue);
        return message.write();
    }
    if queue.queued_bytes + message.get_size() > MAX_QUEUED_BYTES {
        queue.dropped_count += 1;
        return;
    }
    queue.queued_bytes += message.get_size();
    let deadline = queue.get_oldest_queued_at().unwrap_or_else(Instant::now) + MAX_WRITE_WAIT;
    enqueue_and_wait(queue, Some(message), deadline);
}

fn lock_queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn enqueue_and_wait(mut queue: MutexGuard<'_, Queue>, message: Option<Message>, deadline: Instant) {
    let (sender, receiver) = mpsc::sync_channel(0);
    queue.records.push_back(Record {
        message,
        queued_at: Instant::now(),
        _completion: sender,
    });
    drop(queue);
    RECORD_QUEUED.notify_one();
    let _ = receiver.recv_timeout(deadline.saturating_duration_since(Instant::now()));
}

impl Queue {
    fn start_writer(&mut self) -> io::Result<()> {
        let process_id = Some(process::id());
        if self.writer_process_id != process_id {
            thread::Builder::new()
                .name("tambour-log".to_owned())
                .spawn(run_writer)?;
            self.writer_process_id = process_id;
        }
        Ok(())
    }

    fn get_oldest_queued_at(&self) -> Option<Instant> {
        self.current_queued_at
            .or_else(|| Some(self.records.front()?.queued_at))
    }
}

fn run_writer() {
    tambour_coroutine::sys::block_all_signals();
    loop {
        let mut queue = lock_queue();
        queue.current_queued_at = None;
        let Some(mut record) = queue.records.pop_front() else {
            queue.records.shrink_to_fit();
            drop(RECORD_QUEUED.wait(queue));
            continue;
        };
        let Some(message) = record.message.take() else {
            continue;
        };
        queue.current_queued_at = Some(record.queued_at);
        queue.queued_bytes -= message.get_size();
        let dropped_count = mem::take(&mut queue.dropped_count);
        drop(queue);

        let notice = (dropped_count > 0).then(|| Message {
            severity: Severity::Warning,
            text: format!("dropped {dropped_count} log messages while the log's sink was blocked"),
            dispatch: message.dispatch.clone(),
            span: Span::none(),
        });
        for message in [message].into_iter().chain(notice) {
            // A subscriber's panic has been printed, and must not end this thread.
            let _ = catch_unwind(AssertUnwindSafe(|| message.write()));
        }
    }
}

impl Message {
    fn get_size(&self) -> usize {
        self.text.len() + RECORD_OVERHEAD_BYTES
    }

    fn write(self) {
        let text = &self.text;
        if self.dispatch.is::<NoSubscriber>() {
            // Unlike `eprintln!`, this does not panic when standard error is closed.
            let _ = io::stderr().write_all(format!("tambour: {text}\n").as_bytes());
            return;
        }
        let _default = dispatcher::set_default(&self.dispatch);
        // Moved, so that the span closes while its subscriber is still the default.
        let _entered = self.span.entered();
        match self.severity {
            Severity::Warning => tracing::warn!(target: "tambour", "{text}"),
            Severity::Error => tracing::error!(target: "tambour", "{text}"),
        }
    }
}
