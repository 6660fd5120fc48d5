//! `hyper::upgrade::on`, and so axum's `WebSocketUpgrade`, for a mounted service.
//!
//! Only a hyper connection can create an `OnUpgrade`. So one is run over in-memory pipes, and is
//! given a stand-in request. If the service answers 101, hyper completes its upgrade and hands the
//! pipes to the service, and the connection's coroutine and one task copy bytes between them and
//! the socket. TLS and `stall_timeout` thus apply as they do to a blocking WebSocket.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::pin::{Pin, pin};
use std::task::{Context, Waker};

use http::header::UPGRADE;
use http::request::Parts;
use http::{StatusCode, Version};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::oneshot;

use super::AsyncBody;
use super::stop::StopConditions;
use crate::body::{CHUNK_SIZE, get_next_buffer_size};
use crate::response::Response;
use crate::upgrade::{OnUpgrade, Upgraded};

const STAND_IN_REQUEST: &[u8] = b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: any\r\n\r\n";
const MIN_BUFFER_SIZE: usize = 1024;

/// A hyper connection that waits for the service's decision. Dropping it fails the `OnUpgrade`.
pub(super) struct PendingUpgrade {
    connection: Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>,
    accept_sender: oneshot::Sender<()>,
    /// Carries the client's bytes. Reading it gives end of input once the service drops its side.
    input_pipe: DuplexStream,
    output_pipe: DuplexStream,
}

impl PendingUpgrade {
    /// If the request asks for an upgrade, adds hyper's `OnUpgrade` to `parts`.
    #[inline]
    pub(super) fn start(parts: &mut Parts) -> Option<Self> {
        let is_requested = parts.version == Version::HTTP_11 && parts.headers.contains_key(UPGRADE);
        is_requested.then(|| Self::start_connection(parts))?
    }

    #[inline(never)]
    fn start_connection(parts: &mut Parts) -> Option<Self> {
        let (mut input_pipe, service_input) = duplex(CHUNK_SIZE);
        let (output_pipe, service_output) = duplex(CHUNK_SIZE);
        let (upgrade_sender, mut upgrade_receiver) = oneshot::channel();
        let (accept_sender, accept_receiver) = oneshot::channel();
        let channels = Cell::new(Some((upgrade_sender, accept_receiver)));
        let service = hyper::service::service_fn(move |request| {
            let (upgrade_sender, accept_receiver) =
                channels.take().expect("hyper gets one request");
            let _ = upgrade_sender.send(hyper::upgrade::on(request));
            let mut response = http::Response::new(AsyncBody::empty());
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            async { accept_receiver.await.map(|()| response) }
        });
        let pipes = TokioIo::new(tokio::io::join(service_input, service_output));
        let connection = http1::Builder::new().serve_connection(pipes, service);
        let mut connection = Box::pin(connection.with_upgrades());

        // The pipe is empty, so the write completes, and hyper reads it and calls `service`.
        let context = &mut Context::from_waker(Waker::noop());
        let _ = Pin::new(&mut input_pipe).poll_write(context, STAND_IN_REQUEST);
        let _ = connection.as_mut().poll(context);
        parts.extensions.insert(upgrade_receiver.try_recv().ok()?);
        Some(Self {
            connection,
            accept_sender,
            input_pipe,
            output_pipe,
        })
    }

    /// Completes the upgrade after `response` is sent, if that accepts it.
    pub(super) fn attach_to(self, response: &mut Response) {
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            // As with `axum::serve`, shutdown does not wait for an upgraded connection.
            let stop_conditions = StopConditions::default().with_shutdown();
            // An error means that the client, the service or the server ended the connection.
            let callback = move |upgraded| drop(self.relay(&upgraded, &stop_conditions));
            let extensions = response.extensions_mut();
            extensions.get_or_insert_with(|| OnUpgrade::new(callback));
        }
    }

    fn relay(mut self, upgraded: &Upgraded, stop_conditions: &StopConditions) -> io::Result<()> {
        let _ = self.accept_sender.send(());
        stop_conditions.block_on(pin!(async {
            self.connection.await.map_err(io::Error::other)?;
            skip_response_head(&mut self.output_pipe).await
        }))??;

        let (mut drop_signal, input_pipe) = tokio::io::split(self.input_pipe);
        tambour_reactor::scope(|scope| {
            let input_task = scope.spawn(|| copy_input(upgraded, input_pipe));
            let _stop_input = std::mem::DropGuard::new(input_task, |task| task.cancel());
            copy_output(self.output_pipe, upgraded, stop_conditions)?;
            upgraded.transport.shutdown_write();
            // After a half-close the service may still be reading.
            stop_conditions
                .block_on(pin!(drop_signal.read(&mut [0])))?
                .map(drop)
        })
    }
}

/// Discards hyper's response to [`STAND_IN_REQUEST`].
async fn skip_response_head(pipe: &mut DuplexStream) -> io::Result<()> {
    let mut last_bytes = [0; 4];
    while last_bytes != *b"\r\n\r\n" {
        last_bytes.rotate_left(1);
        last_bytes[3] = pipe.read_u8().await?;
    }
    Ok(())
}

fn copy_input(mut upgraded: &Upgraded, mut pipe: impl AsyncWrite + Unpin) {
    let stop_conditions = StopConditions::default();
    // The service sees a failed connection as the end of its input.
    let _ = copy_chunks(
        |buffer| upgraded.read(buffer),
        |chunk| stop_conditions.block_on(pin!(pipe.write_all(chunk)))?,
    );
    let _ = stop_conditions.block_on(pin!(pipe.shutdown()));
}

fn copy_output(
    mut pipe: DuplexStream,
    mut upgraded: &Upgraded,
    stop_conditions: &StopConditions,
) -> io::Result<()> {
    copy_chunks(
        |buffer| stop_conditions.block_on(pin!(pipe.read(buffer)))?,
        |chunk| upgraded.write_all(chunk),
    )
}

/// As `io::copy`, with a buffer that grows only while `read` fills it: most connections are idle.
fn copy_chunks(
    mut read: impl FnMut(&mut [u8]) -> io::Result<usize>,
    mut write_all: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; MIN_BUFFER_SIZE];
    while let len @ 1.. = read(&mut buffer)? {
        write_all(&buffer[..len])?;
        if len == buffer.len() {
            buffer.resize(get_next_buffer_size(len, 0), 0);
        }
    }
    Ok(())
}
