//! WebSockets and other upgrades of a mounted axum router.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};

use axum::Router;
use axum::extract::{Request, WebSocketUpgrade};
use axum::http::StatusCode;
use axum::routing::get;
use hyper_util::rt::TokioIo;
use tambour_services::{Latch, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tungstenite::{Message, WebSocket};

use crate::mounted::start_both;
use crate::support::*;

const UPGRADE_REQUEST: &str =
    "GET / HTTP/1.1\r\nhost: test\r\nconnection: upgrade\r\nupgrade: custom\r\n\r\n";

pub fn connect_websocket(address: SocketAddr) -> WebSocket<TcpStream> {
    let connection = tungstenite::client(format!("ws://{address}/"), send_raw(address, ""));
    connection.unwrap().0
}

/// Echoes messages until the text `drop` or the end of the connection, and then opens `ended`.
fn create_echo_router(ended: &Latch) -> Router {
    let ended = ended.clone();
    let handler = move |upgrade: WebSocketUpgrade| async {
        upgrade.on_upgrade(async move |mut socket| {
            while let Some(Ok(message)) = socket.recv().await
                && message != "drop".into()
            {
                let _ = socket.send(message).await;
            }
            ended.open();
        })
    };
    Router::new().route("/", get(handler))
}

#[test]
fn websocket_echoes_and_closes() {
    let (_server, addresses) = start_both(create_echo_router(&Latch::default()));
    for address in addresses {
        let mut socket = connect_websocket(address);
        for message in [Message::text("text"), Message::binary(vec![7; 1 << 20])] {
            socket.send(message.clone()).unwrap();
            assert_eq!(socket.read().unwrap(), message);
        }
        socket.close(None).unwrap();
        assert_eq!(socket.read().unwrap(), Message::Close(None));
        assert_eq!(socket.get_mut().read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn either_side_ends_a_websocket_by_dropping_it() {
    let ended = Latch::default();
    let (server, _) = start_both(create_echo_router(&ended));
    drop(connect_websocket(server.address));
    wait_until("the handler ends", || ended.is_open());

    let mut socket = connect_websocket(server.address);
    socket.send("drop".into()).unwrap();
    assert_eq!(socket.get_mut().read(&mut [0]).unwrap(), 0);
}

#[test]
fn open_websocket_does_not_delay_shutdown() {
    let ended = Latch::default();
    let (server, _) = start_both(create_echo_router(&ended));
    let mut socket = connect_websocket(server.address);
    socket.send("text".into()).unwrap();
    socket.read().unwrap();
    drop(server);
    socket.read().unwrap_err();
    wait_until("the handler ends", || ended.is_open());
}

#[test]
fn custom_upgrade_keeps_early_bytes_and_half_close() {
    let handler = async |request: Request| {
        tokio::spawn(async {
            let mut stream = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            let mut text = String::new();
            stream.read_to_string(&mut text).await.unwrap();
            stream.write_all(text.as_bytes()).await.unwrap();
        });
        let headers = [("connection", "upgrade"), ("upgrade", "custom")];
        (StatusCode::SWITCHING_PROTOCOLS, headers)
    };
    let (_server, addresses) = start_both(Router::new().route("/", get(handler)));
    for address in addresses {
        let mut stream = send_raw(address, &format!("{UPGRADE_REQUEST}early"));
        assert!(read_until(&mut stream, "\r\n\r\n").starts_with("HTTP/1.1 101"));
        stream.write_all(b", late").unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(std::io::read_to_string(stream).unwrap(), "early, late");
    }
}

#[test]
fn refused_upgrade_fails_its_future_and_keeps_the_connection() {
    let failed = Latch::default();
    let handler_failed = failed.clone();
    let handler = move |request: Request| async {
        tokio::spawn(async move {
            hyper::upgrade::on(request).await.unwrap_err();
            handler_failed.open();
        });
        "refused"
    };
    let (server, _) = start_both(Router::new().route("/", get(handler)));
    let mut stream = send_raw(server.address, &UPGRADE_REQUEST.repeat(2));
    read_until(&mut stream, "refused");
    read_until(&mut stream, "refused");
    wait_until("the upgrade fails", || failed.is_open());
}
