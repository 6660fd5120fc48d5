//! One call of a tower service from a request's coroutine.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use axum::extract::ConnectInfo;
use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, Request, StatusCode};
use tower::Service;
use tower::load_shed::error::Overloaded;
use tower::timeout::error::Elapsed;

use super::blocking_body::to_blocking_body;
use super::stop::{StopConditions, StopReason};
use super::{AsyncBody, grpc};
use crate::BoxError;
use crate::proto::common::{ClientProbe, RequestContext};
use crate::response::{HttpError, HttpErrorKind, IntoResponse, Response};

/// A tower service that Tambour can call: one that takes a `Request<AsyncBody>`, returns a
/// `Response` whose body yields `Bytes`, and is `Clone + Send + Sync`.
///
/// Each request calls a clone. To share a service that is not `Clone`, such as tower's `RateLimit`,
/// put a `BufferLayer` around it.
pub trait HttpService:
    Service<
        Request<AsyncBody>,
        Response = http::Response<Self::ResponseBody>,
        Error: Into<BoxError>,
    > + Clone
    + Send
    + Sync
    + 'static
{
    /// The body of its responses.
    type ResponseBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static;
}

impl<S, B> HttpService for S
where
    S: Service<Request<AsyncBody>, Response = http::Response<B>, Error: Into<BoxError>>,
    S: Clone + Send + Sync + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type ResponseBody = B;
}

/// nginx's status for a request whose client left. Only logs and a half-closed client see it.
const CLIENT_CLOSED_REQUEST: u16 = 499;

/// Adds axum's `ConnectInfo` to `parts`, and returns the probe of the request's connection.
#[inline]
pub(super) fn add_connect_info(parts: &mut Parts) -> Option<Arc<dyn ClientProbe>> {
    let context: &RequestContext = parts.extensions.get()?;
    let probe = context.probe.clone();
    if let Some(peer_addr) = context.peer_addr {
        parts.extensions.get_or_insert(ConnectInfo(peer_addr));
    }
    probe
}

/// Waits until `service` is ready, calls it, and drops its future at any of `stop_conditions`.
#[inline]
pub(super) fn call_service(
    service: &impl HttpService,
    request: Request<AsyncBody>,
    stop_conditions: &StopConditions,
) -> Response {
    let call = pin!(async {
        let mut service = service.clone();
        let ready = poll_fn(|context| service.poll_ready(context));
        ready.await.map_err(Into::into)?;
        let response = service.call(request).await.map_err(Into::into)?;
        Ok(convert_response(response.map(AsyncBody::new), stop_conditions).await)
    });
    match stop_conditions.block_on(call) {
        Ok(result) => result.unwrap_or_else(create_error_response),
        Err(reason) => create_stop_response(reason),
    }
}

async fn convert_response(
    response: http::Response<AsyncBody>,
    request_conditions: &StopConditions,
) -> Response {
    let (parts, mut body) = response.into_parts();
    let get_stop_conditions = || {
        let mut conditions = request_conditions.clone();
        conditions.deadline = None;
        // An event stream has no end of its own, and its client reconnects.
        if is_event_stream(&parts.headers) {
            conditions.on_disconnect = true;
            conditions = conditions.with_shutdown();
        }
        conditions
    };
    let body = poll_fn(|context| {
        let body = std::mem::take(&mut body);
        Poll::Ready(to_blocking_body(body, context, get_stop_conditions))
    });
    let body = body.await;
    Response::from_parts(parts, body)
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    let content_type = headers.get(CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
}

#[cold]
fn create_error_response(error: BoxError) -> Response {
    let mut causes = std::iter::successors(Some(&*error as &dyn std::error::Error), |cause| {
        cause.source()
    });
    let known = causes.find_map(|cause| match cause {
        _ if cause.is::<Elapsed>() => Some((StatusCode::GATEWAY_TIMEOUT, HttpErrorKind::Timeout)),
        _ if cause.is::<Overloaded>() => {
            Some((StatusCode::SERVICE_UNAVAILABLE, HttpErrorKind::Overloaded))
        }
        _ => None,
    });
    match known {
        Some((status, kind)) => HttpError::new(status, kind, error.to_string()).into_response(),
        None => error.into_response(),
    }
}

#[cold]
fn create_stop_response(reason: StopReason) -> Response {
    match reason {
        StopReason::DeadlineExceeded => grpc::create_deadline_response(),
        StopReason::Disconnected => {
            let status = StatusCode::from_u16(CLIENT_CLOSED_REQUEST).expect("499 has three digits");
            (status, [(CONNECTION, "close")]).into_response()
        }
        StopReason::Cancelled | StopReason::Draining => {
            StatusCode::SERVICE_UNAVAILABLE.into_response()
        }
    }
}
