//! Tambour's own routes on the async peer's drivers, through `block_on`.

use peer_axum_async::drivers::{self, QueryReply};
use std::io;
use tambour::routing::{MethodRouter, get};
use tambour::{Router, Server, block_on};

fn route_to<F: Future<Output = QueryReply> + 'static>(query: fn() -> F) -> MethodRouter {
    get(move || block_on(query()))
}

fn main() -> io::Result<()> {
    let router = Router::new()
        .route("/redis", route_to(drivers::query_redis))
        .route("/postgres", route_to(drivers::query_postgres_pooled))
        .route(
            "/postgres-pipelined",
            route_to(drivers::query_postgres_pipelined),
        )
        .route("/upstream", route_to(drivers::fetch_upstream))
        .route(
            "/upstream-4",
            route_to(drivers::fetch_upstream_concurrently),
        );
    Server::bind(work::address())?.serve(router)
}
