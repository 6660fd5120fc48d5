//! The receiving half of each stream whose request has a body.
//!
//! `h2` spends about 256 bytes on each DATA frame that it buffers, however small, so a window of
//! small frames would take many times its size. Instead the connection moves all data into one byte
//! queue for each stream, in every run. The window reopens as the handler reads from that queue, so
//! the queue never exceeds the window.
//!
//! If the reader is dropped before the end of the body, the connection discards the rest, as the
//! lingering close of HTTP/1 does. `h2` would reset the stream at once, which RFC 9113, 8.1 allows,
//! but curl then reports an error in place of the response. A successful response also waits for
//! that discard; see [`UploadMonitor::wait_until_discarded`].

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use h2::RecvStream;
use http::HeaderMap;
use http::header::{CONTENT_LENGTH, EXPECT};
use tambour_reactor::MonotonicTime;

use super::flow_control::get_progress_share;
use super::upload_timer::{UploadLimits, UploadTimer};
use crate::body::BodyError;
use crate::proto::common::linger::LingerTimer;
use crate::proto::common::{Limits, ProtocolContext};
use crate::refusal::{RefusalReason, count_refusal};

/// How long a successful response waits for an unread upload that may never end by itself.
const OPEN_ENDED_DISCARD_TIMEOUT: Duration = Duration::from_millis(200);

struct Upload {
    frames: RecvStream,
    queue: VecDeque<u8>,
    /// Set once `frames` has no more data.
    result: Option<Result<(), Arc<h2::Error>>>,
    reader_waker: Option<Waker>,
    has_reader: bool,
    /// Counts it in [`UploadSet::count_buffers`].
    _buffer_token: Arc<()>,
    /// The bytes that the connection's current run has received.
    new_len: u64,
    /// `None` once the reader's wait has timed out.
    timer: Option<UploadTimer>,
    linger_timer: Option<LingerTimer>,
    /// Dropped with the upload, which wakes an [`UploadMonitor`].
    end_notifier: Option<Sender<()>>,
}

fn lock(upload: &Mutex<Upload>) -> MutexGuard<'_, Upload> {
    upload.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Upload {
    /// Moves the data that `h2` has buffered into `queue`, and returns its length.
    fn receive_frames(&mut self) -> u64 {
        // No waker is needed: only the connection, which is the caller, makes `frames` ready.
        let context = &mut Context::from_waker(Waker::noop());
        let initial_len = self.queue.len();
        while self.result.is_none()
            && let Poll::Ready(frame) = self.frames.poll_data(context)
        {
            match frame {
                Some(Ok(data)) => {
                    // Growth by doubling from an odd size could take twice the window.
                    let capacity = (self.queue.len() + data.len()).next_power_of_two();
                    self.queue.reserve_exact(capacity - self.queue.len());
                    self.queue.extend(&data[..]);
                }
                Some(Err(error)) => self.result = Some(Err(Arc::new(error))),
                None => self.result = Some(Ok(())),
            }
        }
        self.new_len = (self.queue.len() - initial_len) as u64;
        if self.new_len > 0 || self.result.is_some() {
            self.wake_reader();
        }
        self.new_len
    }

    fn wake_reader(&mut self) {
        if let Some(waker) = self.reader_waker.take() {
            waker.wake();
        }
    }

    /// Returns when to call again.
    fn update_timer(&mut self, shared_len: u64, limits: &Limits) -> MonotonicTime {
        let Some(timer) = &mut self.timer else {
            return MonotonicTime::NEVER;
        };
        timer
            .update(self.new_len, shared_len, limits)
            .unwrap_or_else(|| {
                count_refusal(RefusalReason::SlowClient);
                self.timer = None;
                self.wake_reader();
                MonotonicTime::NEVER
            })
    }

    /// Removes `len` bytes from `queue`, and lets the client send as many more.
    fn consume(&mut self, len: usize) {
        self.queue.drain(..len);
        let _ = self.frames.flow_control().release_capacity(len);
    }
}

/// The uploads of one connection that have not ended.
#[derive(Default)]
pub(super) struct UploadSet {
    uploads: Vec<Arc<Mutex<Upload>>>,
    buffer_token: Arc<()>,
}

impl UploadSet {
    /// Returns `None` if the request has no body.
    pub(super) fn insert(
        &mut self,
        frames: RecvStream,
        connection_waker: &Waker,
        limits: &Limits,
    ) -> Option<UploadReader> {
        if frames.is_end_stream() {
            return None;
        }
        let upload = Arc::new(Mutex::new(Upload {
            frames,
            queue: VecDeque::new(),
            result: None,
            reader_waker: None,
            has_reader: true,
            _buffer_token: self.buffer_token.clone(),
            new_len: 0,
            timer: Some(UploadTimer::new(limits)),
            linger_timer: None,
            end_notifier: None,
        }));
        self.uploads.push(upload.clone());
        Some(UploadReader {
            upload,
            connection_waker: connection_waker.clone(),
        })
    }

    /// Call after polling `h2`. Returns the length of the new data, and when to call again if no
    /// input arrives.
    pub(super) fn receive_frames(
        &mut self,
        context: &ProtocolContext,
        window_size: u32,
    ) -> (u64, MonotonicTime) {
        let total_len = self
            .uploads
            .iter()
            .map(|upload| lock(upload).receive_frames())
            .sum();
        let shared_len = get_progress_share(total_len, self.uploads.len());
        let mut earliest_deadline = MonotonicTime::NEVER;
        self.uploads.retain(|upload| {
            let upload = &mut *lock(upload);
            if upload.has_reader && upload.result.is_none() {
                upload
                    .queue
                    .shrink_to((window_size as usize).next_power_of_two());
                earliest_deadline =
                    earliest_deadline.min(upload.update_timer(shared_len, &context.limits));
            } else if !upload.has_reader {
                upload.consume(upload.queue.len());
                let timer = upload
                    .linger_timer
                    .get_or_insert_with(|| LingerTimer::start(context));
                match timer.update(upload.new_len > 0, context) {
                    Some(deadline) => earliest_deadline = earliest_deadline.min(deadline),
                    // Dropping `frames` makes `h2` reset the stream, after the response.
                    None => return false,
                }
            }
            upload.result.is_none()
        });
        (total_len, earliest_deadline)
    }

    /// How many uploads may hold data, including those that have ended and still have a reader.
    pub(super) fn count_buffers(&self) -> usize {
        Arc::strong_count(&self.buffer_token) - 1
    }
}

impl Drop for UploadSet {
    /// The `h2` connection must be dropped first, so that each reader gets its error.
    fn drop(&mut self) {
        for upload in &self.uploads {
            lock(upload).receive_frames();
        }
    }
}

pub(super) struct UploadReader {
    upload: Arc<Mutex<Upload>>,
    connection_waker: Waker,
}

impl UploadReader {
    /// Takes the trailers, once all data has been read.
    pub(super) fn take_trailers(&self) -> Option<HeaderMap> {
        let upload = &mut *lock(&self.upload);
        if upload.result.is_none() || !upload.queue.is_empty() {
            return None;
        }
        let context = &mut Context::from_waker(Waker::noop());
        match upload.frames.poll_trailers(context) {
            Poll::Ready(Ok(trailers)) => trailers,
            _ => None,
        }
    }

    pub(super) fn create_monitor(&self, headers: &HeaderMap) -> UploadMonitor {
        // Without a length, or with `Expect`, the client may itself be waiting for the response.
        let is_finite = headers.contains_key(CONTENT_LENGTH) && !headers.contains_key(EXPECT);
        UploadMonitor {
            upload: Arc::downgrade(&self.upload),
            timeout: if is_finite {
                Duration::MAX
            } else {
                OPEN_ENDED_DISCARD_TIMEOUT
            },
        }
    }

    pub(super) fn set_limits(&self, limits: UploadLimits) {
        if let Some(timer) = &mut lock(&self.upload).timer {
            timer.limits = limits;
        }
    }

    /// Passes 1 to `max_len` bytes to `copy`, and returns their count, or 0 at the end of the body.
    pub(super) fn poll_read(
        &self,
        context: &Context<'_>,
        max_len: usize,
        copy: impl FnOnce(&[u8]),
    ) -> Poll<Result<usize, BodyError>> {
        let upload = &mut *lock(&self.upload);
        let Some(timer) = &mut upload.timer else {
            return Poll::Ready(Err(BodyError::TimedOut));
        };
        if let (data @ [_, ..], _) = upload.queue.as_slices() {
            let len = data.len().min(max_len);
            copy(&data[..len]);
            upload.consume(len);
            return Poll::Ready(Ok(len));
        }
        match &upload.result {
            Some(Ok(())) => Poll::Ready(Ok(0)),
            Some(Err(cause)) => Poll::Ready(Err(BodyError::Malformed(io::Error::new(
                ErrorKind::UnexpectedEof,
                cause.clone(),
            )))),
            None => {
                timer.start_wait();
                upload.reader_waker = Some(context.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl Drop for UploadReader {
    fn drop(&mut self) {
        let mut upload = lock(&self.upload);
        upload.has_reader = false;
        if upload.result.is_none() {
            self.connection_waker.wake_by_ref();
        }
    }
}

/// The view of an upload that its stream's task keeps after the handler has taken the reader.
pub(super) struct UploadMonitor {
    upload: Weak<Mutex<Upload>>,
    timeout: Duration,
}

impl UploadMonitor {
    /// If the reader has been dropped, waits until the connection stops discarding the body.
    ///
    /// After a complete 2xx response curl continues its upload but reads no more `WINDOW_UPDATE`
    /// frames, so it would wait forever. After any other status it stops the upload.
    pub(super) fn wait_until_discarded(self) {
        let receiver = match self.upload.upgrade().as_deref().map(lock) {
            Some(mut upload) if !upload.has_reader && upload.result.is_none() => {
                let (sender, receiver) = mpsc::channel();
                upload.end_notifier = Some(sender);
                receiver
            }
            _ => return,
        };
        if receiver.recv_timeout(self.timeout) == Err(RecvTimeoutError::Timeout)
            && let Some(upload) = self.upload.upgrade()
        {
            // Stop discarding, so that a reset follows the response.
            lock(&upload).result = Some(Ok(()));
        }
    }
}
