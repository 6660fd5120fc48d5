//! The routes of a real service: the usual middleware, and calls to another service.

use std::sync::LazyLock;
use tambour::http::Uri;
use tambour::middleware::{CompressionLayer, CorsLayer, RequestIdLayer, TimeoutLayer, TraceLayer};
use tambour::routing::get;
use tambour::{BoxError, Json, Router};
use ureq::Agent;
use work::service;

/// Four for each of the load's connections.
const MAX_IDLE_CONNECTIONS: usize = 256;

fn fetch_upstream() -> Result<String, BoxError> {
    static AGENT: LazyLock<Agent> = LazyLock::new(|| {
        let config = Agent::config_builder()
            .proxy(None)
            .max_idle_connections(MAX_IDLE_CONNECTIONS)
            .max_idle_connections_per_host(MAX_IDLE_CONNECTIONS)
            .input_buffer_size(8192)
            .output_buffer_size(8192);
        config.build().into()
    });
    static URL: LazyLock<Uri> = LazyLock::new(|| work::get_upstream_url().parse().expect("a URL"));
    Ok(AGENT.get(&*URL).call()?.into_body().read_to_string()?)
}

fn fetch_upstream_concurrently() -> Result<String, BoxError> {
    tambour::scope(|scope| {
        let calls = [(); 4].map(|()| scope.spawn(fetch_upstream));
        calls.into_iter().map(|call| call.join().unwrap()).collect()
    })
}

pub fn build_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    service::start_logging();
    let timeout = TimeoutLayer::new(service::TIMEOUT);
    let list_orders = get(|| Json(service::get_orders()))
        .layer(timeout)
        .layer(CompressionLayer::new())
        .layer(CorsLayer::permissive())
        .layer(TraceLayer::new_for_http())
        .layer(RequestIdLayer::new());
    Router::new()
        .route("/timeout", get(|| work::HELLO).layer(timeout))
        .route("/orders", list_orders)
        .route("/upstream", get(fetch_upstream))
        .route("/upstream-4", get(fetch_upstream_concurrently))
}
