//! A server for any protocol over TCP: a blocking closure for each connection.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::mem::DropGuard;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use slab::Slab;
use tambour_reactor::{
    CancellationToken, Cancelled, get_shutdown_token, shut_down_connection, spawn_capped,
};

use super::acceptor::start_connection_acceptor;
use super::connection_limit::ConnectionKind;
use super::lifecycle::{Drain, Lifecycle};
use super::listener::Listener;
use super::settings::{define_lifecycle_methods, define_listener_methods};
use crate::log::{self, ErrorChain};
use crate::observe::Observer;
use crate::refusal::{RefusalReason, count_refusal};
#[cfg(feature = "tls")]
use crate::transport::tls::{Tls, TlsConnection};

/// Runs a blocking closure for each TCP connection, in a coroutine of its own.
///
/// A panic or an error ends only its connection, and is logged. At shutdown the server stops
/// accepting, cancels the closures and waits for them. Cancellation does not interrupt a read,
/// unless the closure wraps it in [`abort_io_on_cancel`](crate::abort_io_on_cancel).
///
/// ```
/// use std::{io, net::TcpStream};
///
/// let server = tambour::TcpServer::bind("127.0.0.1:0")?.max_connections(10_000);
/// # server.handle().shutdown();
/// server.serve(|stream: TcpStream| io::copy(&mut &stream, &mut &stream).map(drop))?;
/// # io::Result::Ok(())
/// ```
#[must_use = "a server does nothing until `serve` is called"]
pub struct TcpServer {
    listeners: Vec<Listener>,
    lifecycle: Lifecycle,
}

impl TcpServer {
    fn new() -> io::Result<Self> {
        Ok(Self {
            listeners: Vec::new(),
            lifecycle: Lifecycle::new()?,
        })
    }

    define_listener_methods!();
    define_lifecycle_methods!();

    /// The most open connections. Default: a little under the limit on open files. A further
    /// connection is closed at once.
    pub fn max_connections(mut self, count: usize) -> Self {
        self.lifecycle.max_connections = Some(count);
        self
    }

    /// How many closures may run at once. Default: 100,000. Further connections wait.
    pub fn max_coroutines(mut self, count: usize) -> Self {
        self.lifecycle.runtime = self.lifecycle.runtime.max_coroutines(count);
        self
    }

    /// Keeps metrics of this server in `observer`, whose detectors watch it.
    pub fn observer(mut self, observer: &Observer) -> Self {
        self.lifecycle.runtime = self.lifecycle.runtime.observer(observer);
        observer.count_connections_of(&self.lifecycle.state.connection_count);
        self
    }

    /// Calls `handler` for each connection, until SIGTERM, SIGINT or
    /// [`ServerHandle::shutdown`](crate::ServerHandle::shutdown). The stream is blocking, has
    /// `TCP_NODELAY`, and has no timeouts.
    ///
    /// # Errors
    ///
    /// If a setting is out of range, a listener is not TCP, or the runtime cannot start.
    pub fn serve(
        self,
        handler: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<()> {
        if self
            .listeners
            .iter()
            .any(|listener| listener.address.is_none())
        {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "a TcpServer was given a listener that is not TCP",
            ));
        }
        let (handler, open_connections) = (Arc::new(handler), Arc::new(OpenConnections::default()));
        self.lifecycle.run(|server| {
            for listener in self.listeners {
                let (handler, open_connections) = (handler.clone(), open_connections.clone());
                let shutdown = get_shutdown_token(server.runtime).clone();
                start_connection_acceptor(listener, server, move |connection| {
                    let (ConnectionKind::Regular, Some(peer_addr)) =
                        (connection.kind, connection.peer_addr)
                    else {
                        count_refusal(RefusalReason::MaxConnections);
                        return Ok(());
                    };
                    connection.socket.set_nonblocking(false)?;
                    let stream = TcpStream::from(connection.socket);
                    let guards = (open_connections.clone().track(&stream), connection.guard);
                    let (handler, shutdown) = (handler.clone(), shutdown.clone());
                    spawn_capped(move || {
                        run_handler(&shutdown, peer_addr, || handler(stream));
                        drop(guards);
                    });
                    Ok(())
                })?;
            }
            Ok(open_connections)
        })
    }

    /// As [`serve`](Self::serve), over TLS. `handler` runs after the handshake, which must finish
    /// within 10 s.
    #[cfg(feature = "tls")]
    pub fn serve_tls(
        self,
        tls: Tls,
        handler: impl Fn(TlsConnection) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<()> {
        self.serve(move |stream| match TlsConnection::accept(&tls, stream) {
            Ok(connection) => handler(connection),
            Err(error) => {
                tracing::debug!(target: "tambour", "a TLS handshake failed: {error}");
                Ok(())
            }
        })
    }
}

impl Debug for TcpServer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("TcpServer")
            .field("addresses", &self.local_addrs())
            .finish_non_exhaustive()
    }
}

/// Runs `handler` so that `shutdown` cancels it, and logs its failure. An error that any client can
/// cause is logged at debug level.
pub(super) fn run_handler(
    shutdown: &CancellationToken,
    peer_addr: SocketAddr,
    handler: impl FnOnce() -> io::Result<()>,
) {
    use ErrorKind::{
        BrokenPipe, ConnectionAborted, ConnectionReset, InvalidData, NotConnected, TimedOut,
        UnexpectedEof, WouldBlock,
    };
    match catch_unwind(AssertUnwindSafe(|| shutdown.run(handler))) {
        Ok(Ok(())) => {}
        Ok(Err(error)) if Cancelled::is_cause_of(&error) => {}
        Ok(Err(error)) => match error.kind() {
            BrokenPipe | ConnectionAborted | ConnectionReset | InvalidData | NotConnected
            | TimedOut | UnexpectedEof | WouldBlock => {
                tracing::debug!(target: "tambour", "the handler for {peer_addr} failed: {}", ErrorChain(&error));
            }
            _ => log::error!("the handler for {peer_addr} failed: {}", ErrorChain(&error)),
        },
        Err(panic) => log::error!(
            "the handler for {peer_addr} {}",
            log::describe_panic(&*panic)
        ),
    }
}

/// The descriptor and the peer of each connection. The handler owns the descriptor and may have
/// closed it, so the peer identifies the connection.
#[derive(Default)]
struct OpenConnections(Mutex<Slab<(RawFd, Option<SocketAddr>)>>);

impl OpenConnections {
    fn track(self: Arc<Self>, stream: &TcpStream) -> impl Drop + Send + use<> {
        let entry = (stream.as_raw_fd(), stream.peer_addr().ok());
        let key = self.lock().insert(entry);
        DropGuard::new(self, move |connections| _ = connections.lock().remove(key))
    }

    fn lock(&self) -> MutexGuard<'_, Slab<(RawFd, Option<SocketAddr>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drain for Arc<OpenConnections> {
    fn start_drain(&self, _: Duration) {}

    fn abort_connections(&self) {
        for (_, &(fd, peer_addr)) in &*self.lock() {
            if let Some(peer_addr) = peer_addr {
                shut_down_connection(fd, peer_addr);
            }
        }
    }
}
