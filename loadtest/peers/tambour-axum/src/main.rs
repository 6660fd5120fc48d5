//! The async peer's axum service, unmodified, served by Tambour.

use std::io;
use tambour::Server;
use tambour::tower::wrap_service;

fn main() -> io::Result<()> {
    Server::bind(work::address())?.serve(wrap_service(peer_axum_async::build_router()))
}
