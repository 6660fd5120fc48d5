//! The async service under `axum::serve`, on tokio's default runtime.

use axum::serve::ListenerExt;
use std::io;
use tokio::net::TcpSocket;

#[tokio::main]
async fn main() -> io::Result<()> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(work::address().parse().map_err(io::Error::other)?)?;
    let listener = socket.listen(work::BACKLOG)?.tap_io(|stream| {
        let _ = stream.set_nodelay(true);
    });
    let router = peer_axum_async::build_router();
    axum::serve(listener, router.into_make_service()).await
}
