//! An axum service in the middle of its move: one route is converted, and the unmodified axum router
//! answers the others. A tower layer covers both.
//!
//! `cargo run -p tambour-ecosystem --example from_axum`

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tambour::tower::{wrap_layer, wrap_service};
use tower_http::cors::CorsLayer;

type VisitCount = Arc<AtomicU64>;

/// The service as it was written for `axum::serve`.
mod unconverted {
    use axum::extract::{Path, State};
    use axum::routing::get;

    use super::{Relaxed, VisitCount};

    async fn greet(State(visit_count): State<VisitCount>, Path(name): Path<String>) -> String {
        visit_count.fetch_add(1, Relaxed);
        format!("Hello, {name}!")
    }

    /// On tokio this would stop a worker. Here it parks one request.
    async fn sleep(Path(milliseconds): Path<u64>) -> String {
        std::thread::sleep(std::time::Duration::from_millis(milliseconds));
        format!("slept {milliseconds} ms")
    }

    pub fn create_router(visit_count: VisitCount) -> axum::Router {
        axum::Router::new()
            .route("/hello/{name}", get(greet))
            .route("/sleep/{milliseconds}", get(sleep))
            .with_state(visit_count)
    }
}

/// Converted: `axum` became `tambour`, and `async` is gone.
fn get_visit_count(visit_count: tambour::extract::State<VisitCount>) -> String {
    visit_count.load(Relaxed).to_string()
}

fn main() -> std::io::Result<()> {
    let visit_count = VisitCount::default();
    let app = tambour::Router::new()
        .route("/visits", tambour::routing::get(get_visit_count))
        .fallback_service(wrap_service(unconverted::create_router(
            visit_count.clone(),
        )))
        .layer(wrap_layer(CorsLayer::permissive()))
        .with_state(visit_count);
    tambour_examples::serve(app)
}
