//! A span and an access-log line for each request.

#[cfg(feature = "opentelemetry")]
pub(super) mod context;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Method, StatusCode};
use tracing::level_filters::LevelFilter;
use tracing::{Level, Span, field};

use super::{Layer, RequestId};
use crate::Reply;
use crate::body::BodyOutcome;
use crate::extract::Request;
use crate::routing::{Route, Routed, Service};

/// Runs each request and its response body in a `tracing` span, and logs one line when the body ends.
///
/// The span is `request`, with `method`, `path` and, under a
/// [`RequestIdLayer`](super::RequestIdLayer), `id`. The query string is omitted, since it often holds
/// secrets. The line has the target `tambour::access`, and the level `INFO`, or `ERROR` for a 5xx:
///
/// | field | value |
/// |---|---|
/// | `status` | the response's status, or 500 if its body failed |
/// | `latency`, `latency_ms` | the time until the body ended, as text and as a number |
/// | `route` | the matched pattern, such as `/users/{id}` |
/// | `peer` | the client's address |
/// | `error` | why the body failed, if it did |
/// | `disconnected` | `true` if the client left before the body ended |
///
/// ```
/// use tambour::{Router, middleware::TraceLayer, routing::get};
///
/// tracing_subscriber::fmt().init();
/// let app: Router = Router::new().route("/", get(|| "logged")).layer(TraceLayer::new_for_http());
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct TraceLayer {
    make_span: Option<Arc<SpanFactory>>,
    on_complete: Option<Arc<CompletionCallback>>,
    propagates_context: bool,
}

type SpanFactory = dyn Fn(&Request) -> Span + Send + Sync;
type CompletionCallback = dyn Fn(&CompletedRequest) + Send + Sync;

/// A request whose response body has ended. See [`TraceLayer::on_complete`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompletedRequest {
    /// The method.
    pub method: Method,
    /// The path as the client sent it, without the query.
    pub path: String,
    /// The matched pattern, such as `/users/{id}`.
    pub route: Option<&'static str>,
    /// The id from a [`RequestIdLayer`](super::RequestIdLayer) outside this layer.
    pub request_id: Option<RequestId>,
    /// The client's address; `None` on a Unix socket.
    pub peer_addr: Option<SocketAddr>,
    /// The response's status, or 500 if its body failed.
    pub status: StatusCode,
    /// The time from the request's arrival at this layer until the body ended.
    pub latency: Duration,
    /// Why the body failed, if it did.
    pub body_error: Option<String>,
    /// Whether the client disconnected or stalled before the body ended.
    pub is_disconnected: bool,
}

impl TraceLayer {
    /// The span and line described above.
    pub fn new_for_http() -> Self {
        Self::default()
    }

    /// Uses the span that `make_span` returns.
    pub fn make_span_with(
        mut self,
        make_span: impl Fn(&Request) -> Span + Send + Sync + 'static,
    ) -> Self {
        self.make_span = Some(Arc::new(make_span));
        self
    }

    /// Also calls `callback` for each request, in its span, when its response body has ended. It
    /// needs no subscriber.
    ///
    /// ```
    /// use tambour::middleware::TraceLayer;
    ///
    /// let layer = TraceLayer::new_for_http().on_complete(|request| {
    ///     if request.latency.as_secs() >= 1 {
    ///         tracing::warn!(route = request.route, "slow request");
    ///     }
    /// });
    /// ```
    pub fn on_complete(
        mut self,
        callback: impl Fn(&CompletedRequest) + Send + Sync + 'static,
    ) -> Self {
        self.on_complete = Some(Arc::new(callback));
        self
    }

    /// Makes each request's span a child of the span in its W3C `traceparent` header, and gives it
    /// the name, kind and attributes of an OpenTelemetry server span. It needs a
    /// `tracing-opentelemetry` layer and a global propagator. To pass the trace on, send
    /// [`get_trace_headers`](super::get_trace_headers).
    ///
    /// The client then decides the trace's id and, by default, whether it is sampled.
    #[cfg(feature = "opentelemetry")]
    pub fn propagate_trace_context(mut self) -> Self {
        self.propagates_context = true;
        self
    }

    #[inline(never)]
    fn serve_traced(&self, routed: &mut Routed<'_, '_>, inner: &Route) -> Reply {
        let start = Instant::now();
        let parts = routed.incoming.parts();
        let mut request = CompletedRequest {
            method: routed.incoming.method().clone(),
            path: routed.original_path().to_owned(),
            route: routed.get_pattern().map(|pattern| pattern.text),
            request_id: parts.and_then(|parts| parts.extensions.get().cloned()),
            peer_addr: routed.incoming.peer_addr(),
            status: StatusCode::OK,
            latency: Duration::ZERO,
            body_error: None,
            is_disconnected: false,
        };
        #[cfg(feature = "opentelemetry")]
        let remote_context = self
            .propagates_context
            .then(|| context::extract_remote_context(routed.incoming));
        let (span, taken_request) = match &self.make_span {
            Some(make_span) => {
                let taken_request = routed.take_request();
                (make_span(&taken_request), Some(taken_request))
            }
            None => (self.create_request_span(&request, routed), None),
        };
        #[cfg(feature = "opentelemetry")]
        let records_attributes = remote_context.is_some();
        #[cfg(feature = "opentelemetry")]
        if let Some(parent) = remote_context {
            context::set_remote_parent(&span, parent);
        }
        let mut reply = span.in_scope(|| match taken_request {
            Some(taken_request) => inner.call(taken_request).into(),
            None => inner.serve(routed),
        });
        request.status = reply.status;
        let span_has_fields = self.make_span.is_none() && !span.is_disabled();
        let on_complete = self.on_complete.clone();
        reply.body.set_span(&span);
        reply.body.call_on_end(move |outcome| {
            request.latency = start.elapsed();
            request.is_disconnected = matches!(outcome, BodyOutcome::Disconnected);
            if let BodyOutcome::Failed(cause) = outcome {
                request.status = StatusCode::INTERNAL_SERVER_ERROR;
                request.body_error = Some(cause.clone());
            }
            #[cfg(feature = "opentelemetry")]
            if records_attributes {
                context::record_attributes(&span, &request);
            }
            let _entered = span.enter();
            log_request(&request, span_has_fields);
            if let Some(on_complete) = on_complete {
                on_complete(&request);
            }
        });
        reply
    }

    fn create_request_span(&self, request: &CompletedRequest, routed: &Routed<'_, '_>) -> Span {
        let exported_name = self.propagates_context.then(|| {
            match routed.get_pattern().filter(|pattern| !pattern.is_fallback) {
                Some(pattern) => format!("{} {}", request.method, pattern.text),
                None => request.method.to_string(),
            }
        });
        tracing::info_span!(
            target: "tambour::access",
            parent: None,
            "request",
            method = %request.method,
            path = request.path,
            id = request.request_id.as_ref().map(RequestId::as_str),
            otel.name = exported_name,
            otel.kind = self.propagates_context.then_some("server"),
        )
    }
}

impl fmt::Debug for TraceLayer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("TraceLayer").finish_non_exhaustive()
    }
}

impl Layer for TraceLayer {
    fn layer(&self, inner: Route) -> Route {
        let layer = self.clone();
        Route::in_place(move |routed| {
            if LevelFilter::current() == LevelFilter::OFF && layer.on_complete.is_none() {
                return inner.serve(routed);
            }
            layer.serve_traced(routed, &inner)
        })
    }
}

/// The line identifies the request itself, unless the span does.
fn log_request(request: &CompletedRequest, span_has_fields: bool) {
    let identity = (!span_has_fields).then_some(request);
    macro_rules! log_at {
        ($level:expr) => {
            tracing::event!(
                target: "tambour::access",
                $level,
                method = identity.map(|request| field::display(&request.method)),
                path = identity.map(|request| request.path.as_str()),
                id = identity.and_then(|request| Some(request.request_id.as_ref()?.as_str())),
                status = request.status.as_u16(),
                latency = ?request.latency,
                latency_ms = request.latency.as_micros() as f64 / 1000.0,
                route = request.route,
                peer = request.peer_addr.map(field::display),
                error = request.body_error,
                disconnected = request.is_disconnected.then_some(true),
                "answered"
            )
        };
    }
    if request.status.as_u16() < 500 {
        log_at!(Level::INFO)
    } else {
        log_at!(Level::ERROR)
    }
}
