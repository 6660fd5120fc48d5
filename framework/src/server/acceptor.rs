//! Accepting connections, and registering a session for each with the runtime.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use socket2::{SockAddr, SockRef};
use tambour_reactor::{
    Interest, MonotonicTime, NextAction, SchedulingClass, Session, Socket, register_session,
};

use super::connection_limit::{ConnectionKind, ConnectionLimit};
use super::lifecycle::{RunningServer, ServerState};
use super::listener::{Endpoint, Listener};
use crate::log;
use crate::refusal::{RefusalReason, count_refusal};

/// The most accepts in one run. A busy worker runs the acceptor rarely, so a small batch would
/// starve new connections.
const ACCEPT_BATCH_SIZE: usize = 1024;

/// The pause after an accept fails for lack of descriptors or memory. Connections wait in the
/// backlog meanwhile.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(25);
/// At shutdown, how long TCP handshakes that are in progress get to reach the backlog.
const HANDSHAKE_DRAIN_TIMEOUT: Duration = Duration::from_millis(20);
const ERROR_LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Accepts from `listener` until shutdown. `create_session` takes the peer's address, which is
/// `None` on a Unix socket, and returns a session and the deadline of its first run.
pub(super) fn start_acceptor<S: Session>(
    listener: Listener,
    server: &RunningServer<'_>,
    create_session: impl Fn(Option<SocketAddr>, ConnectionKind) -> (S, MonotonicTime) + Send + 'static,
) -> io::Result<()> {
    let runtime = server.runtime.clone();
    start_connection_acceptor(listener, server, move |connection| {
        let (session, deadline) = create_session(connection.peer_addr, connection.kind);
        let session = CountedSession {
            session,
            _guard: connection.guard,
        };
        register_session(
            &runtime,
            connection.socket.into(),
            Box::new(session),
            deadline,
        )
    })
}

/// A connection that `max_connections` has admitted.
pub(super) struct AcceptedConnection {
    /// Non-blocking.
    pub(super) socket: socket2::Socket,
    pub(super) peer_addr: Option<SocketAddr>,
    pub(super) kind: ConnectionKind,
    pub(super) guard: ConnectionGuard,
}

/// Accepts from `listener` until shutdown. `start_connection` must not block.
pub(super) fn start_connection_acceptor(
    listener: Listener,
    server: &RunningServer<'_>,
    start_connection: impl Fn(AcceptedConnection) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let RunningServer { state, runtime, .. } = *server;
    state.listener_count.fetch_add(1, Ordering::Relaxed);
    let acceptor = Acceptor {
        start_connection,
        state: state.clone(),
        limit: server.connection_limit,
        next_log_at: MonotonicTime::now(),
        endpoint: Some(listener.endpoint),
        close_at: MonotonicTime::NEVER,
    };
    register_session(
        runtime,
        listener.socket.into(),
        Box::new(acceptor),
        MonotonicTime::NEVER,
    )
}

struct Acceptor<F> {
    start_connection: F,
    state: Arc<ServerState>,
    limit: ConnectionLimit,
    next_log_at: MonotonicTime,
    /// Taken at shutdown.
    endpoint: Option<Endpoint>,
    close_at: MonotonicTime,
}

impl<F: Fn(AcceptedConnection) -> io::Result<()>> Acceptor<F> {
    fn admit_connection(&self, listener: &Socket) -> io::Result<()> {
        let (socket, peer_addr) = listener.try_io(Interest::Read, accept_nonblocking)?;
        let (guard, open_count) = ConnectionGuard::new(&self.state);
        let Some(kind) = self.limit.classify_connection(open_count) else {
            count_refusal(RefusalReason::MaxConnections);
            return Ok(());
        };
        let peer_addr = peer_addr.as_socket().map(to_canonical_address);
        (self.start_connection)(AcceptedConnection {
            socket,
            peer_addr,
            kind,
            guard,
        })
    }

    #[cold]
    fn back_off(&mut self, error: &io::Error) {
        if MonotonicTime::now() >= self.next_log_at {
            self.next_log_at = MonotonicTime::now() + ERROR_LOG_INTERVAL;
            let advice = match error.raw_os_error() {
                Some(libc::EMFILE) => "; raise the hard limit on open files if this persists",
                _ => "",
            };
            log::error!("cannot accept connections, and will retry: {error}{advice}");
        }
        thread::sleep(ACCEPT_RETRY_DELAY);
    }
}

impl<F: Fn(AcceptedConnection) -> io::Result<()> + Send + 'static> Session for Acceptor<F> {
    fn run(&mut self, listener: &Socket) -> NextAction {
        if self.state.is_draining()
            && let Some(endpoint) = self.endpoint.take()
        {
            endpoint.refuse_new_connections(listener);
            self.close_at = MonotonicTime::now() + HANDSHAKE_DRAIN_TIMEOUT;
        }
        // Closing a listener resets the connections in its backlog, so the last run empties it.
        let is_last_run = MonotonicTime::now() >= self.close_at;
        let mut action = NextAction::Yield;
        for _ in 0..ACCEPT_BATCH_SIZE * if is_last_run { 64 } else { 1 } {
            match self.admit_connection(listener) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    action = NextAction::Wait(Interest::Read, self.close_at);
                    break;
                }
                Err(error) => {
                    self.back_off(&error);
                    break;
                }
            }
        }
        if is_last_run {
            NextAction::Close
        } else {
            action
        }
    }

    fn scheduling_class(&self) -> SchedulingClass {
        SchedulingClass::Control
    }
}

impl<F> Drop for Acceptor<F> {
    fn drop(&mut self) {
        // Remove the file before `serve` can return.
        self.endpoint = None;
        self.state.listener_count.fetch_sub(1, Ordering::Release);
    }
}

/// A dual-stack listener reports an IPv4 client as `::ffff:a.b.c.d`.
pub(super) fn to_canonical_address(address: SocketAddr) -> SocketAddr {
    match address.ip().to_canonical() {
        ip if ip.is_ipv4() => SocketAddr::new(ip, address.port()),
        _ => address,
    }
}

fn accept_nonblocking(listener: BorrowedFd<'_>) -> io::Result<(socket2::Socket, SockAddr)> {
    let listener = SockRef::from(&listener);
    cfg_select! {
        target_os = "linux" => listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC),
        _ => listener.accept().and_then(|accepted| accepted.0.set_nonblocking(true).map(|()| accepted)),
    }
}

/// Counts as one open connection, which shutdown waits for.
pub(super) struct ConnectionGuard(Arc<ServerState>);

impl ConnectionGuard {
    /// Also returns the number of other open connections.
    pub(super) fn new(state: &Arc<ServerState>) -> (Self, usize) {
        let open_count = state.connection_count.fetch_add(1, Ordering::Relaxed);
        (Self(state.clone()), open_count)
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.0.connection_count.fetch_sub(1, Ordering::Release);
    }
}

struct CountedSession<S> {
    session: S,
    _guard: ConnectionGuard,
}

impl<S: Session> Session for CountedSession<S> {
    #[inline]
    fn run(&mut self, socket: &Socket) -> NextAction {
        self.session.run(socket)
    }

    #[inline]
    fn scheduling_class(&self) -> SchedulingClass {
        self.session.scheduling_class()
    }
}
