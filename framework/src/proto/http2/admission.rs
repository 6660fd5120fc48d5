//! A new stream's way through admission control. While it waits it holds no coroutine: it is either
//! a job in the scheduler's queue, or suspended in its connection.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Waker};

use bytes::Bytes;
use h2::server::SendResponse;

use http::header::CONNECTION;
use tambour_reactor::{QueueOptions, get_cached_time, spawn_queued};

use super::connection::StreamGuard;
use super::exchange::{AcceptedRequest, serve_stream};

use crate::proto::common::Reply;
use crate::proto::common::admission::{AdmissionStep, QueuedRequest};
use crate::refusal::{RefusalReason, count_refusal};
use crate::timed_out::collect_timed_out;

pub(super) struct NewStream {
    request: AcceptedRequest,
    respond: SendResponse<Bytes>,
    queued: Option<Box<dyn QueuedRequest>>,
    guard: StreamGuard,
}

impl NewStream {
    pub(super) fn start(
        request: AcceptedRequest,
        respond: SendResponse<Bytes>,
        guard: StreamGuard,
    ) {
        Self {
            request,
            respond,
            queued: None,
            guard,
        }
        .spawn_unclassified();
    }

    /// The deadline has passed already, so the job is screened as soon as it would have to wait.
    fn spawn_unclassified(self) {
        let deadline = get_cached_time();
        spawn_queued(
            QueueOptions {
                deadline,
                ..QueueOptions::default()
            },
            move || self.run(),
        );
    }

    fn is_reset(&mut self) -> bool {
        let context = &mut Context::from_waker(Waker::noop());
        self.respond.poll_reset(context).is_ready()
    }

    fn run(mut self) {
        let state = &self.guard.0;
        if self.queued.is_none() && state.context.admission.is_active() {
            let (method, path) = (&self.request.head.method, self.request.head.uri.path());
            self.queued = state
                .context
                .admission
                .admit(method, path, &|| state.clone().into());
        }
        if self.queued.is_some() && self.is_reset() {
            return count_refusal(RefusalReason::ClientGone);
        }
        match self.queued.as_mut().map(|queued| queued.poll(false)) {
            None | Some(AdmissionStep::Start) => self.serve(None),
            Some(AdmissionStep::Refuse(reply)) => self.serve(Some(reply)),
            Some(AdmissionStep::Enqueue(options)) => spawn_queued(options, move || self.run()),
            Some(AdmissionStep::Suspend) => {
                let state = self.guard.0.clone();
                let rejected = match &mut *state.suspended_streams.lock() {
                    Some(streams) => {
                        streams.push(self);
                        None
                    }
                    None => Some(self),
                };
                drop(rejected);
                // The wake or the reset may have come before the stream was in the list.
                state.socket.wake_session();
            }
        }
    }

    fn serve(self, refusal: Option<Reply>) {
        let state = &self.guard.0;
        let refusal_headers = refusal.as_ref().and_then(Reply::headers);
        if refusal_headers.is_some_and(|headers| headers.contains_key(CONNECTION)) {
            state.is_close_requested.store(true, Relaxed);
        }
        let ((), timed_out) =
            collect_timed_out(|| serve_stream(state, self.request, self.respond, refusal));
        drop(self.queued);
        timed_out.drop_after_handlers(self.guard);
    }
}

/// The streams of one connection that wait for admission. `None` once the connection has ended.
pub(super) struct SuspendedStreams(Mutex<Option<Vec<NewStream>>>);

impl SuspendedStreams {
    pub(super) fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    fn lock(&self) -> MutexGuard<'_, Option<Vec<NewStream>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives a job to each stream whose wait has ended, or that the client has reset.
    pub(super) fn resume_ready(&self) {
        let is_ready = |stream: &mut NewStream| {
            !stream
                .queued
                .as_ref()
                .is_some_and(|queued| queued.is_suspended())
                || stream.is_reset()
        };
        let ready: Vec<_> = match &mut *self.lock() {
            Some(streams) => streams.extract_if(.., is_ready).collect(),
            None => return,
        };
        ready.into_iter().for_each(NewStream::spawn_unclassified);
    }

    /// Drops the streams, each of which keeps its connection's state alive.
    pub(super) fn close(&self) {
        let streams = self.lock().take();
        for _stream in streams.into_iter().flatten() {
            count_refusal(RefusalReason::ClientGone);
        }
    }
}
