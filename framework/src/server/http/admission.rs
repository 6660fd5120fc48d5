//! Admission control for HTTP: the class of each request, and the 503 of a refused one.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Waker;
use std::time::Duration;

use http::header::{CONNECTION, RETRY_AFTER};
use http::{HeaderValue, Method, StatusCode};
use tambour_reactor::{MonotonicTime, Priority, QueueOptions, is_screening};

use crate::proto::common::Reply;
use crate::proto::common::admission::{Admission, AdmissionStep, QueuedRequest};
use crate::refusal::{RefusalReason, count_refusal};
use crate::response::{HttpError, HttpErrorKind, IntoResponse};
use crate::routing::{App, ErrorMapper};
use crate::server::admission::{Controller, PendingRequest, RequestClass, Step};
use crate::server::connection_limit::ConnectionLimit;

/// How long a refusal waits for a coroutine to run `map_error` on. After that it is sent as text.
const ERROR_MAPPER_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct HttpAdmission {
    pub(super) app: Arc<App>,
    pub(super) controller: Arc<Controller>,
    /// For excess connections: the number of open connections, and its limit.
    pub(super) connections: Option<(Arc<AtomicUsize>, ConnectionLimit)>,
}

impl HttpAdmission {
    /// The count is read for each request, because a client that reconnects at the limit may be
    /// accepted before its previous connection's close is seen.
    #[inline]
    fn is_over_connection_limit(&self) -> bool {
        let connections = self.connections.as_ref();
        connections.is_some_and(|(count, limit)| limit.is_exceeded_by(count.load(Relaxed)))
    }
}

impl Admission for HttpAdmission {
    fn is_active(&self) -> bool {
        self.is_over_connection_limit() || self.controller.is_active()
    }

    fn admit(
        &self,
        method: &Method,
        path: &str,
        create_waker: &dyn Fn() -> Waker,
    ) -> Option<Box<dyn QueuedRequest>> {
        let (settings, load_group) = self.app.classify_request(method, path);
        let priority = settings.priority.unwrap_or_default();
        let class = RequestClass {
            priority,
            load_group,
        };
        let state = if self.is_over_connection_limit() && priority != Priority::High {
            State::Refused(RefusalReason::MaxConnections)
        } else if self.controller.can_run(class) {
            return None;
        } else {
            State::Pending(PendingRequest::new(&self.controller, class, create_waker()))
        };
        Some(Box::new(HttpRequest {
            state,
            error_mapper: settings.error_mapper.clone(),
        }))
    }
}

struct HttpRequest {
    state: State,
    error_mapper: Option<ErrorMapper>,
}

enum State {
    Pending(PendingRequest),
    Refused(RefusalReason),
    /// The refusal is counted, and has waited for a job that may run the error mapper.
    Formatting(RefusalReason),
}

impl QueuedRequest for HttpRequest {
    fn poll(&mut self, is_peer_closed: bool) -> AdmissionStep {
        let reason = match &mut self.state {
            State::Pending(request) => match request.poll(is_peer_closed) {
                Step::Start => return AdmissionStep::Start,
                Step::Suspend => return AdmissionStep::Suspend,
                Step::Enqueue(options) => return AdmissionStep::Enqueue(options),
                Step::Refuse(reason) => reason,
            },
            State::Refused(reason) => *reason,
            &mut State::Formatting(reason) => return self.refuse(reason),
        };
        count_refusal(reason);
        self.state = State::Formatting(reason);
        // A screening runs no user code, so the mapper borrows the reserved capacity.
        if self.error_mapper.is_some() && is_screening() {
            return AdmissionStep::Enqueue(QueueOptions {
                priority: Priority::High,
                deadline: MonotonicTime::now() + ERROR_MAPPER_TIMEOUT,
                ..QueueOptions::default()
            });
        }
        self.refuse(reason)
    }

    #[cfg(feature = "http2")]
    fn is_suspended(&self) -> bool {
        matches!(&self.state, State::Pending(request) if request.is_suspended())
    }
}

impl HttpRequest {
    #[inline(never)]
    fn refuse(&self, reason: RefusalReason) -> AdmissionStep {
        let mapper = self.error_mapper.as_ref().filter(|_| !is_screening());
        let mapped = mapper.and_then(|mapper| {
            catch_unwind(AssertUnwindSafe(|| {
                mapper.map_reply(create_refusal(reason))
            }))
            .ok()
        });
        AdmissionStep::Refuse(mapped.unwrap_or_else(|| create_refusal(reason)))
    }
}

fn create_refusal(reason: RefusalReason) -> Reply {
    let (message, closes_connection) = match reason {
        RefusalReason::MaxConnections => ("the server is at `max_connections`", true),
        RefusalReason::ResourceShortage => ("the server is short of memory or threads", true),
        RefusalReason::ClientGone => (
            "the server is overloaded, and the client has closed its side of the connection",
            true,
        ),
        RefusalReason::QueueFull => ("too many requests are waiting for this route", false),
        _ => ("the request could not start within `queue_timeout`", false),
    };
    let status = StatusCode::SERVICE_UNAVAILABLE;
    let mut reply = HttpError::new(status, HttpErrorKind::Overloaded, message).into_reply();
    let headers = reply.headers_mut();
    headers.insert(RETRY_AFTER, HeaderValue::from_static("1"));
    if closes_connection {
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    reply
}
