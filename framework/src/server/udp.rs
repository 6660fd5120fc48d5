//! A server for any protocol over UDP: a blocking closure for each datagram.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_PEEK};
use socket2::SockRef;
use tambour_reactor::{
    CancellationToken, Interest, MonotonicTime, NextAction, SchedulingClass, Session, Socket,
    get_shutdown_token, register_session, spawn_capped,
};

use super::acceptor::ConnectionGuard;
use super::lifecycle::{Drain, Lifecycle, ServerState};
use super::listener::describe_error;
use super::settings::define_lifecycle_methods;
use super::tcp::run_handler;
use crate::observe::Observer;
use crate::refusal::{RefusalReason, count_refusal};

const MAX_DATAGRAM_LEN: usize = 64 * 1024;
/// The most datagrams that one run receives, so that their handlers get to run.
const RECEIVE_BATCH_SIZE: usize = 64;

/// Runs a blocking closure for each UDP datagram, in a coroutine of its own.
///
/// A panic or an error affects only its datagram, and is logged. At shutdown the server stops
/// receiving, cancels the closures and waits for them.
///
/// ```
/// let server = tambour::UdpServer::bind("127.0.0.1:0")?;
/// # server.handle().shutdown();
/// server.serve(|socket, datagram, peer| socket.send_to(datagram, peer).map(drop))?;
/// # std::io::Result::Ok(())
/// ```
#[must_use = "a server does nothing until `serve` is called"]
pub struct UdpServer {
    socket: UdpSocket,
    max_datagrams: usize,
    lifecycle: Lifecycle,
}

impl UdpServer {
    /// Binds the first address of `address` that is available. The error names the address.
    pub fn bind(address: impl ToSocketAddrs + Debug) -> io::Result<Self> {
        let socket = UdpSocket::bind(&address);
        Self::from_socket(
            socket.map_err(|error| describe_error(format_args!("UDP {address:?}"), error, ""))?,
        )
    }

    /// Uses a socket that is already bound, as for multicast or socket activation.
    pub fn from_socket(socket: UdpSocket) -> io::Result<Self> {
        socket.set_nonblocking(false)?;
        Ok(Self {
            socket,
            max_datagrams: 4096,
            lifecycle: Lifecycle::new()?,
        })
    }

    /// The socket's address, which gives the port after binding port 0.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    define_lifecycle_methods!();

    /// The most datagrams whose closures have not finished. Default: 4,096. A further datagram is
    /// dropped.
    pub fn max_datagrams(mut self, count: usize) -> Self {
        self.max_datagrams = count;
        self
    }

    /// Keeps metrics of this server in `observer`, whose detectors watch it.
    pub fn observer(mut self, observer: &Observer) -> Self {
        self.lifecycle.runtime = self.lifecycle.runtime.observer(observer);
        self
    }

    /// Calls `handler` with the socket, each datagram and its sender, until SIGTERM, SIGINT or
    /// [`ServerHandle::shutdown`](crate::ServerHandle::shutdown). Closures run concurrently, so in no
    /// fixed order. They may send on the socket, but must not receive from it.
    ///
    /// # Errors
    ///
    /// If a setting is out of range or the runtime cannot start.
    pub fn serve(
        self,
        handler: impl Fn(&UdpSocket, &[u8], SocketAddr) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<()> {
        if self.max_datagrams == 0 {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "max_datagrams is zero, so no datagram could be served",
            ));
        }
        self.lifecycle.run(|server| {
            let polled_socket = self.socket.try_clone()?;
            let shutdown = get_shutdown_token(server.runtime).clone();
            server.state.listener_count.fetch_add(1, Ordering::Relaxed);
            let receiver = Receiver {
                service: Arc::new(Service {
                    socket: self.socket,
                    handler,
                    shutdown,
                }),
                state: server.state.clone(),
                max_datagrams: self.max_datagrams,
                buffer: vec![0; MAX_DATAGRAM_LEN],
            };
            register_session(
                server.runtime,
                polled_socket.into(),
                Box::new(receiver),
                MonotonicTime::NEVER,
            )?;
            Ok(NoConnections)
        })
    }
}

impl Debug for UdpServer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("UdpServer")
            .field("socket", &self.socket)
            .finish_non_exhaustive()
    }
}

struct NoConnections;

impl Drain for NoConnections {
    fn start_drain(&self, _: Duration) {}

    fn abort_connections(&self) {}
}

struct Service<H> {
    socket: UdpSocket,
    handler: H,
    shutdown: CancellationToken,
}

struct Receiver<H> {
    service: Arc<Service<H>>,
    state: Arc<ServerState>,
    max_datagrams: usize,
    buffer: Vec<u8>,
}

impl<H: Fn(&UdpSocket, &[u8], SocketAddr) -> io::Result<()> + Send + Sync + 'static> Receiver<H> {
    /// The socket stays blocking for the handlers' sends, so each call here passes `MSG_DONTWAIT`.
    fn receive_datagram(&mut self, socket: &Socket) -> io::Result<()> {
        let peek_sender =
            || SockRef::from(socket).recv_from_with_flags(&mut [], MSG_PEEK | MSG_DONTWAIT);
        let (_, sender) = socket.try_io(Interest::Read, |_| peek_sender())?;
        let len = socket.recv(&mut self.buffer, MSG_DONTWAIT)?;
        let peer_addr = sender.as_socket().ok_or(ErrorKind::InvalidData)?;
        let (guard, unfinished_count) = ConnectionGuard::new(&self.state);
        if unfinished_count >= self.max_datagrams {
            count_refusal(RefusalReason::MaxConnections);
            return Ok(());
        }
        let (service, datagram) = (self.service.clone(), self.buffer[..len].to_vec());
        spawn_capped(move || {
            run_handler(&service.shutdown, peer_addr, || {
                (service.handler)(&service.socket, &datagram, peer_addr)
            });
            drop(guard);
        });
        Ok(())
    }
}

impl<H: Fn(&UdpSocket, &[u8], SocketAddr) -> io::Result<()> + Send + Sync + 'static> Session
    for Receiver<H>
{
    fn run(&mut self, socket: &Socket) -> NextAction {
        if self.state.is_draining() {
            return NextAction::Close;
        }
        for _ in 0..RECEIVE_BATCH_SIZE {
            // Any other error reports an earlier send, such as one to a closed port.
            if self
                .receive_datagram(socket)
                .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            {
                return NextAction::Wait(Interest::Read, MonotonicTime::NEVER);
            }
        }
        NextAction::Yield
    }

    fn scheduling_class(&self) -> SchedulingClass {
        SchedulingClass::Control
    }
}

impl<H> Drop for Receiver<H> {
    fn drop(&mut self) {
        self.state.listener_count.fetch_sub(1, Ordering::Release);
    }
}
