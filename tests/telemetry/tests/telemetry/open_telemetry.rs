use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use opentelemetry::trace::{SpanId, SpanKind, Status, TraceId, TracerProvider};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tambour::extract::{Extension, Request};
use tambour::http::StatusCode;
use tambour::middleware::{TraceLayer, get_trace_headers};
use tambour::routing::{Route, get};
use tambour::test::TestClient;
use tambour::{Body, Router, Service};
use tambour_services::{Latch, run_on_both_backends};
use tracing_subscriber::prelude::*;

use crate::run_burst;

#[derive(Clone, Debug, Default)]
struct MemoryExporter(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for MemoryExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

fn init_subscriber() -> MemoryExporter {
    let exporter = MemoryExporter::default();
    let provider = SdkTracerProvider::builder()
        .with_simple_exporter(exporter.clone())
        .build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing_subscriber::registry().with(layer).init();
    opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    exporter
}

#[test]
fn each_request_of_a_burst_continues_its_clients_trace() {
    const REQUEST_COUNT: usize = 4500;
    run_on_both_backends(|| {
        let exporter = init_subscriber();
        let handler = |Extension(latch): Extension<Latch>| {
            latch.wait();
            tracing::info_span!("call").in_scope(get_trace_headers)
        };
        let layer = TraceLayer::new_for_http().propagate_trace_context();
        let app = Route::new(
            Router::new()
                .route("/users/{id}", get(handler))
                .layer(layer),
        );
        let outgoing_headers = Mutex::new(HashMap::new());
        run_burst(REQUEST_COUNT, |index, latch| {
            let request = Request::builder()
                .uri("/users/7")
                .header(
                    "traceparent",
                    format!("00-{:032x}-00000000000000aa-01", index + 1),
                )
                .header("tracestate", "a=1")
                .header("tracestate", "b=2")
                .extension(latch.clone());
            let response = app.call(request.body(Body::empty()).unwrap());
            outgoing_headers
                .lock()
                .unwrap()
                .insert(index, response.headers().clone());
        });

        let spans = exporter.0.lock().unwrap();
        let get_key = |span: &SpanData| (span.span_context.trace_id(), span.name.to_string());
        let spans: HashMap<_, _> = spans.iter().map(|span| (get_key(span), span)).collect();
        assert_eq!(spans.len(), 2 * REQUEST_COUNT);
        for (index, headers) in outgoing_headers.into_inner().unwrap() {
            let trace_id = TraceId::from(index as u128 + 1);
            let [server, call] =
                ["GET /users/{id}", "call"].map(|name| spans[&(trace_id, name.into())]);
            assert_eq!(
                (server.parent_span_id, &server.span_kind),
                (SpanId::from(0xaa), &SpanKind::Server)
            );
            assert_eq!(call.parent_span_id, server.span_context.span_id());
            assert_eq!(
                headers["traceparent"],
                format!("00-{trace_id}-{}-01", call.span_context.span_id())
            );
            assert_eq!(headers["tracestate"], "a=1,b=2");
        }
    });
}

#[test]
fn a_missing_or_malformed_context_starts_a_trace_and_a_5xx_marks_the_span() {
    run_on_both_backends(|| {
        let exporter = init_subscriber();
        let app = Router::new()
            .route("/", get(|| StatusCode::BAD_GATEWAY))
            .layer(TraceLayer::new_for_http().propagate_trace_context());
        let client = TestClient::new(app);
        client.get("/").send();
        client
            .get("/absent")
            .header("traceparent", "00-zz-01")
            .send();
        let spans = exporter.0.lock().unwrap();
        let summarize = |span: &SpanData| {
            assert!(span.span_context.is_valid() && span.parent_span_id == SpanId::INVALID);
            let mut attributes = span.attributes.iter();
            let status_code =
                attributes.find(|pair| pair.key.as_str() == "http.response.status_code");
            let is_error = matches!(span.status, Status::Error { .. });
            format!("{} {} {is_error}", span.name, status_code.unwrap().value)
        };
        assert_eq!(
            Vec::from_iter(spans.iter().map(summarize)),
            ["GET / 502 true", "GET 404 false"]
        );
    });
}
