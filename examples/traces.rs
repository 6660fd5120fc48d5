//! Distributed traces: each request continues its client's trace, passes it on to the service that
//! it calls, and is exported over OTLP.
//!
//! `cargo run --example traces --features opentelemetry -- http://localhost:9001/`
//!
//! Spans go to `$OTEL_EXPORTER_OTLP_ENDPOINT`, by default a collector at `http://localhost:4318`.

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tambour::extract::{Path, State};
use tambour::middleware::{TraceLayer, get_trace_headers};
use tambour::routing::get;
use tambour::{BoxError, Router};
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

fn get_stock(State(stock_url): State<String>, Path(item): Path<u32>) -> Result<String, BoxError> {
    let _span = tracing::info_span!("query stock", item).entered();
    let mut request = ureq::http::Request::get(format!("{stock_url}{item}")).body(())?;
    request.headers_mut().extend(get_trace_headers());
    Ok(ureq::run(request)?.into_body().read_to_string()?)
}

fn main() -> Result<(), BoxError> {
    let stock_url = std::env::args()
        .nth(1)
        .ok_or("pass the URL of the stock service")?;
    let provider = SdkTracerProvider::builder()
        .with_resource(Resource::builder().with_service_name("shop").build())
        .with_batch_exporter(
            opentelemetry_otlp::SpanExporter::builder()
                .with_http()
                .build()?,
        )
        .build();
    opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    tracing_subscriber::registry()
        .with(LevelFilter::INFO)
        .with(tracing_subscriber::fmt::layer().with_writer(std::io::stderr))
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("shop")))
        .init();

    let app = Router::new()
        .route("/stock/{item}", get(get_stock))
        .layer(TraceLayer::new_for_http().propagate_trace_context())
        .with_state(stock_url);
    tambour_examples::serve(app)?;
    // Exports the spans that are still in the batch.
    Ok(provider.shutdown()?)
}
