//! A connection's part in admission control. A request that has to wait stays in the input, and is
//! decoded again in each later run.

use std::borrow::Cow;
use std::sync::Arc;
use std::task::{Wake, Waker};

use http::Uri;
use tambour_reactor::{NextAction, Socket};

use crate::proto::common::admission::{AdmissionStep, QueuedRequest};
use crate::proto::common::head::RequestHead;
use crate::proto::common::{ProtocolContext, Reply};
use crate::refusal::{RefusalReason, count_refusal};

/// What to do with a decoded request.
pub(super) enum AdmissionResult {
    Start,
    Refuse(Box<Reply>),
    /// End the run with [`AdmissionState::get_deferral`].
    Defer,
    /// The connection has been reset.
    Abort,
}

/// Empty unless a request has had to wait.
#[derive(Default)]
pub(super) struct AdmissionState(Option<Box<Delay>>);

struct Delay {
    request: Option<Box<dyn QueuedRequest>>,
    /// Set while the input starts with a request that has not started.
    deferral: Option<NextAction>,
}

impl AdmissionState {
    /// False if the next request can start without a call to [`Self::admit`].
    #[inline]
    pub(super) fn is_needed(&self, context: &ProtocolContext, socket: &Socket) -> bool {
        self.0.is_some() || socket.is_peer_closed() || context.admission.is_active()
    }

    /// How the connection waits, if its next request is deferred.
    #[inline]
    pub(super) fn get_deferral(&self) -> Option<NextAction> {
        self.0.as_ref()?.deferral
    }

    /// Passes on the capacity of the last request, unless that is still deferred.
    #[inline]
    pub(super) fn finish_run(&mut self) {
        self.0.take_if(|delay| delay.deferral.is_none());
    }

    #[inline(never)]
    pub(super) fn admit(
        &mut self,
        context: &ProtocolContext,
        socket: &Socket,
        head: &RequestHead<'_>,
    ) -> AdmissionResult {
        let request = match self.0.take() {
            _ if socket.is_connection_reset() => {
                count_refusal(RefusalReason::ClientGone);
                return AdmissionResult::Abort;
            }
            // This job was scheduled for the previous request, perhaps on reserved capacity.
            Some(delay) if delay.deferral.is_none() => {
                return self.set_state(None, Some(NextAction::Yield), AdmissionResult::Defer);
            }
            delay => delay.and_then(|delay| delay.request),
        };
        let create_waker = || Waker::from(Arc::new(SessionWaker(socket.clone())));
        let admit_new = || {
            context
                .admission
                .admit(&head.method, &get_path(head), &create_waker)
        };
        let Some(mut request) = request.or_else(admit_new) else {
            return AdmissionResult::Start;
        };
        let is_peer_closed = socket.is_peer_closed();
        let (deferral, result) = match request.poll(is_peer_closed) {
            AdmissionStep::Start => (None, AdmissionResult::Start),
            AdmissionStep::Refuse(reply) => (None, AdmissionResult::Refuse(Box::new(reply))),
            AdmissionStep::Suspend => (
                Some(NextAction::Suspend { is_peer_closed }),
                AdmissionResult::Defer,
            ),
            AdmissionStep::Enqueue(options) => {
                (Some(NextAction::Enqueue(options)), AdmissionResult::Defer)
            }
        };
        self.set_state(Some(request), deferral, result)
    }

    fn set_state(
        &mut self,
        request: Option<Box<dyn QueuedRequest>>,
        deferral: Option<NextAction>,
        result: AdmissionResult,
    ) -> AdmissionResult {
        self.0 = Some(Box::new(Delay { request, deferral }));
        result
    }
}

#[inline(never)]
fn get_path<'a>(head: &RequestHead<'a>) -> Cow<'a, str> {
    match head.is_absolute() {
        true => head
            .target
            .parse::<Uri>()
            .unwrap_or_default()
            .path()
            .to_owned()
            .into(),
        false => head.target[..head.path_len].into(),
    }
}

struct SessionWaker(Socket);

impl Wake for SessionWaker {
    fn wake(self: Arc<Self>) {
        self.0.wake_session();
    }
}
