//! W3C trace context, in and out, through `tracing-opentelemetry` and the global propagator.

use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry::Context;
use opentelemetry::global::get_text_map_propagator;
use opentelemetry::propagation::{Extractor, Injector};
use opentelemetry::trace::Status;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::CompletedRequest;
use crate::Incoming;

/// The headers that continue the current span's trace in another service, such as `traceparent`.
/// There are none without an OpenTelemetry layer and a global propagator.
///
/// ```
/// let mut request = tambour::http::Request::get("http://stock.internal/items").body(())?;
/// request.headers_mut().extend(tambour::middleware::get_trace_headers());
/// # tambour::http::Result::Ok(())
/// ```
pub fn get_trace_headers() -> HeaderMap {
    let (context, mut injector) = (Span::current().context(), HeaderInjector(HeaderMap::new()));
    get_text_map_propagator(|propagator| propagator.inject_context(&context, &mut injector));
    injector.0
}

/// The context that the client sent. An absent or malformed one starts a new trace.
pub(super) fn extract_remote_context(incoming: &Incoming<'_>) -> Context {
    get_text_map_propagator(|propagator| {
        // Several lines of one field are one list, which matters for `tracestate` and `baggage`.
        let join_lines = |name: &str| {
            let lines: Vec<&[u8]> = incoming.header_values(name).collect();
            let value = String::from_utf8(lines.join(&b',')).ok()?;
            (!value.is_empty()).then(|| (name.to_owned(), value))
        };
        let fields = FieldExtractor(propagator.fields().filter_map(join_lines).collect());
        propagator.extract_with_context(&Context::new(), &fields)
    })
}

/// Must precede the first entry of `span`, which starts it.
pub(super) fn set_remote_parent(span: &Span, parent: Context) {
    // It fails only if the span is disabled or there is no OpenTelemetry layer.
    let _ = span.set_parent(parent);
}

/// Sets the attributes of OpenTelemetry's conventions for an HTTP server span.
pub(super) fn record_attributes(span: &Span, request: &CompletedRequest) {
    span.set_attribute("http.request.method", request.method.to_string());
    span.set_attribute("url.path", request.path.clone());
    span.set_attribute(
        "http.response.status_code",
        i64::from(request.status.as_u16()),
    );
    if let Some(route) = request.route {
        span.set_attribute("http.route", route);
    }
    if request.status.is_server_error() {
        span.set_status(Status::error(
            request.body_error.clone().unwrap_or_default(),
        ));
    }
}

struct FieldExtractor(Vec<(String, String)>);

impl Extractor for FieldExtractor {
    fn get(&self, key: &str) -> Option<&str> {
        let mut fields = self.0.iter();
        Some(&fields.find(|(name, _)| name.eq_ignore_ascii_case(key))?.1)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.iter().map(|(name, _)| name.as_str()).collect()
    }
}

struct HeaderInjector(HeaderMap);

impl Injector for HeaderInjector {
    fn set(&mut self, key: &str, value: String) {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(key), HeaderValue::try_from(value))
            && !value.is_empty()
        {
            self.0.insert(name, value);
        }
    }
}
