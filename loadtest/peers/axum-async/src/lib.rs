//! An axum service with async drivers and tower-http. `axum::serve` and Tambour both serve it.

pub mod drivers;

use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use std::time::Duration;
use tower::ServiceBuilder;
use tower_http::ServiceBuilderExt;
use tower_http::cors::CorsLayer;
use tower_http::request_id::MakeRequestUuid;
use tower_http::timeout::TimeoutLayer;
use tower_http::trace::{DefaultOnResponse, TraceLayer};
use tracing::{Level, Span};
use work::{hog, service};

async fn sleep(Path(milliseconds): Path<u64>) -> &'static str {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
    "slept"
}

/// The fields of Tambour's access log.
fn create_span(request: &Request) -> Span {
    let id = request.headers().get("x-request-id");
    let id = id.and_then(|id| id.to_str().ok());
    tracing::info_span!("request", method = %request.method(), path = request.uri().path(), id)
}

pub fn build_router() -> Router {
    service::start_logging();
    let timeout = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, service::TIMEOUT);
    let access_log = TraceLayer::new_for_http()
        .make_span_with(create_span)
        .on_response(DefaultOnResponse::new().level(Level::INFO));
    let layers = ServiceBuilder::new()
        .set_x_request_id(MakeRequestUuid)
        .layer(access_log)
        .propagate_x_request_id()
        .layer(CorsLayer::permissive())
        .compression()
        .layer(timeout);
    let list_orders = get(async || Json(service::get_orders()));
    // The mistake that this route stands for: it computes on the runtime's own thread.
    let run_hog = async |Path((kind, steps)): Path<(String, u64)>| hog::run(&kind, steps);
    Router::new()
        .route("/plaintext", get(async || work::HELLO))
        .route("/timeout", get(async || work::HELLO).layer(timeout))
        .route("/orders", list_orders.layer(layers))
        .route("/sleep/{ms}", get(sleep))
        .route("/redis", get(drivers::query_redis))
        .route("/postgres", get(drivers::query_postgres_pooled))
        .route(
            "/postgres-pipelined",
            get(drivers::query_postgres_pipelined),
        )
        .route("/upstream", get(drivers::fetch_upstream))
        .route("/upstream-4", get(drivers::fetch_upstream_concurrently))
        .route("/hog/{kind}/{steps}", get(run_hog))
        .route("/progress", get(async || hog::progress()))
}
