//! TLS as axum's own example has it, on the same crypto provider as Tambour, and WebSocket echo.

use axum::Router;
use axum::extract::ws::{Message, WebSocketUpgrade};
use axum::response::Response;
use axum_server::accept::NoDelayAcceptor;
use axum_server::tls_rustls::{RustlsAcceptor, RustlsConfig};
use std::io;
use tokio::net::TcpListener;

pub async fn echo(upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async |mut socket| {
        while let Some(Ok(message @ Message::Text(_))) = socket.recv().await {
            if socket.send(message).await.is_err() {
                break;
            }
        }
    })
}

pub async fn serve_tls(listener: TcpListener, pem: String, app: Router) -> io::Result<()> {
    #[allow(deprecated, reason = "the same provider as Tambour")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let config = RustlsConfig::from_pem(pem.clone().into(), pem.into()).await?;
    axum_server::from_tcp(listener.into_std()?)?
        .acceptor(RustlsAcceptor::new(config).acceptor(NoDelayAcceptor::new()))
        .serve(app.into_make_service())
        .await
}
