//! The HTTP server: its settings, and its sessions for the shared acceptor.

mod admission;
mod contexts;

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tambour_reactor::{MonotonicTime, Session};

use self::contexts::Contexts;

use super::acceptor::start_acceptor;
use super::companion::Companion;
use super::connection_limit::ConnectionKind;
use super::lifecycle::{Lifecycle, RunningServer};
use super::listener::{self, Listener};
use super::proxy_protocol::ProxiedSession;
use super::settings::{define_lifecycle_methods, define_listener_methods};
use crate::extract::TrustedProxy;
use crate::observe::Observer;
use crate::proto::common::Limits;
use crate::proto::session::PlainSession;
use crate::routing::Router;
use crate::transport::MinDataRate;
#[cfg(feature = "tls")]
use crate::{proto::session::TlsSession, transport::tls::Tls};

/// Serves a [`Router`] on one or more sockets. Its defaults are safe for a public address.
///
/// ```
/// use tambour::{Router, Server, routing::get};
///
/// let server = Server::bind("127.0.0.1:0")?;
/// println!("listening on {}", server.local_addr()?);
/// let handle = server.handle();
/// std::thread::spawn(move || handle.shutdown());
/// server.serve(Router::new().route("/", get(|| "Hello, World!")))?;
/// # std::io::Result::Ok(())
/// ```
#[must_use = "a server does nothing until `serve` is called"]
pub struct Server {
    listeners: Vec<Listener>,
    /// The TLS settings of the first `tls.len()` listeners.
    #[cfg(feature = "tls")]
    tls: Vec<Tls>,
    /// How many of the first listeners expect a PROXY protocol header.
    proxied_listener_count: usize,
    limits: Limits,
    trusted_proxies: Vec<TrustedProxy>,
    lifecycle: Lifecycle,
    observer: Option<Observer>,
}

impl Server {
    fn new() -> io::Result<Self> {
        Ok(Self {
            listeners: Vec::new(),
            #[cfg(feature = "tls")]
            tls: Vec::new(),
            proxied_listener_count: 0,
            limits: Limits::default(),
            trusted_proxies: Vec::new(),
            lifecycle: Lifecycle::new()?,
            observer: None,
        })
    }

    define_listener_methods!();
    define_lifecycle_methods!();

    /// Listens on a Unix socket, replacing a file that a dead server left and removing it at the
    /// end. On Linux, a `path` that starts with `\0` is an abstract name.
    pub fn bind_unix(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::new()?.also_bind_unix(path)
    }

    /// Adds a listener, as [`Server::bind_unix`] makes one.
    pub fn also_bind_unix(mut self, path: impl AsRef<Path>) -> io::Result<Self> {
        self.listeners.push(listener::bind_unix(path.as_ref())?);
        Ok(self)
    }

    /// Requires a PROXY protocol header, version 1 or 2, at the start of each connection to the
    /// listeners added so far. The address in it becomes the peer's, for `ConnectInfo` and `ClientIp`.
    ///
    /// Whoever can connect to such a listener can claim any address, so only the proxy may reach it.
    pub fn proxy_protocol(mut self) -> Self {
        self.proxied_listener_count = self.listeners.len();
        self
    }

    /// Speaks TLS on the listeners added so far that do not yet. One added afterwards stays plain,
    /// as in `Server::bind(https)?.tls(tls).also_bind(http)?`.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, tls: Tls) -> Self {
        self.tls.resize(self.listeners.len(), tls);
        self
    }

    /// How many handlers and tasks may be in progress at once. Default: 100,000. Further
    /// requests wait, for up to [`queue_timeout`](Self::queue_timeout).
    pub fn max_coroutines(mut self, count: usize) -> Self {
        self.lifecycle.runtime = self.lifecycle.runtime.max_coroutines(count);
        self
    }

    /// How long a request may wait to start, for a coroutine or behind others of its route that
    /// compute. Default: 30 s. Past it: 503 with `Retry-After`, unless its route has high priority.
    pub fn queue_timeout(mut self, timeout: Duration) -> Self {
        self.lifecycle.queue_timeout = timeout;
        self
    }

    /// The most open connections. Default: a little under the limit on open files, and at most
    /// 1,000,000. On a further connection, routes of high priority are served and others get 503.
    pub fn max_connections(mut self, count: usize) -> Self {
        self.lifecycle.max_connections = Some(count);
        self
    }

    /// Keeps accounts and metrics of this server in `observer`, whose detectors watch it.
    pub fn observer(mut self, observer: &Observer) -> Self {
        self.lifecycle.runtime = self.lifecycle.runtime.observer(observer);
        observer.count_connections_of(&self.lifecycle.state.connection_count);
        self.observer = Some(observer.clone());
        self
    }

    /// The largest request head. Default: 64 KiB. Past it: 431, or 414 for the target.
    pub fn max_head_size(mut self, bytes: usize) -> Self {
        self.limits.max_head_size = bytes;
        self
    }

    /// The most fields in a request head, up to 16,384. Default: 256. Past it: 431.
    pub fn max_header_fields(mut self, count: usize) -> Self {
        self.limits.max_header_fields = count;
        self
    }

    /// The largest body that `Bytes`, `String`, `Json` or `Form` will buffer. Default: 2 MiB. Past
    /// it: 413. A [`Body`](crate::Body) that the handler reads itself has no limit.
    pub fn max_body_size(mut self, bytes: usize) -> Self {
        self.limits.max_body_size = bytes;
        self
    }

    /// Adds reverse proxies whose `X-Forwarded-For` header [`ClientIp`](crate::extract::ClientIp)
    /// trusts. Default: none.
    ///
    /// ```
    /// let server = tambour::Server::bind("127.0.0.1:0")?.trusted_proxies(["10.0.0.0/8".parse()?]);
    /// # std::io::Result::Ok(())
    /// ```
    pub fn trusted_proxies(mut self, proxies: impl IntoIterator<Item = TrustedProxy>) -> Self {
        self.trusted_proxies.extend(proxies);
        self
    }

    /// The most requests in progress on one HTTP/2 connection. Default: 128. A request that the
    /// client cancels counts until its handler ends.
    #[cfg(feature = "http2")]
    pub fn max_streams(mut self, count: u32) -> Self {
        self.limits.max_streams = count;
        self
    }

    /// The time for a request head, from its first byte. Default: 10 s. Past it: 408 and close.
    pub fn head_timeout(mut self, timeout: Duration) -> Self {
        self.limits.head_timeout = timeout;
        self
    }

    /// How long a body or a reply may wait for a client that transfers no bytes. Default: 30 s.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.limits.stall_timeout = timeout;
        self
    }

    /// The slowest that a client may send a request body or accept a response, over the time in which
    /// the server waits for it. A body may fall behind that rate by `grace_period` at first, and by up
    /// to `stall_timeout` once it has been ahead. Default: 240 bytes a second and 5 s; a rate of 0 is
    /// no minimum. Past it: 408, or the response is cut off.
    ///
    /// WebSockets, streamed gRPC requests and [`Body::without_min_data_rate`](crate::Body::without_min_data_rate)
    /// are exempt.
    pub fn min_data_rate(mut self, bytes_per_second: u32, grace_period: Duration) -> Self {
        self.limits.min_data_rate = MinDataRate {
            bytes_per_second,
            grace_period,
        };
        self
    }

    /// How long a connection may wait for a request. Default: 75 s.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.limits.idle_timeout = timeout;
        self
    }

    /// Serves `router` until SIGTERM, SIGINT or [`ServerHandle::shutdown`](crate::ServerHandle::shutdown). Then it stops
    /// accepting, cancels the tasks of [`ServerHandle::spawn`](crate::ServerHandle::spawn), and returns when every request and task has
    /// finished or [`shutdown_timeout`](Self::shutdown_timeout) has expired.
    ///
    /// # Errors
    ///
    /// If a setting is out of range or the runtime cannot start.
    pub fn serve(self, router: impl Into<Router>) -> io::Result<()> {
        self.limits.validate()?;
        let mut app = router.into().into_app();
        app.trusted_proxies = self.trusted_proxies;
        if let Some(observer) = &self.observer {
            observer.register_routes(&app);
        }
        #[cfg(feature = "tls")]
        let mut tls_settings = self.tls.into_iter();
        self.lifecycle.run(|server| {
            let contexts = Contexts::new(Arc::new(app), self.limits, server);
            for (index, listener) in self.listeners.into_iter().enumerate() {
                let header_timeout =
                    (index < self.proxied_listener_count).then_some(self.limits.head_timeout);
                let contexts = contexts.clone();
                #[cfg(feature = "tls")]
                if let Some(tls) = tls_settings.next() {
                    start_http_acceptor(
                        listener,
                        server,
                        header_timeout,
                        move |peer_addr, kind| {
                            TlsSession::new(contexts.get(kind), peer_addr, tls.clone())
                        },
                    )?;
                    continue;
                }
                start_http_acceptor(listener, server, header_timeout, move |peer_addr, kind| {
                    PlainSession::new(contexts.get(kind), peer_addr)
                })?;
            }
            Ok(contexts)
        })
    }
}

impl Server {
    pub(super) fn into_companion(self, router: Router) -> Companion {
        // The main server's `shutdown_timeout` has been spent by the time this one stops.
        let server = self
            .workers(1)
            .handle_signals(false)
            .shutdown_timeout(Duration::from_millis(100));
        Companion::new(server.handle(), move || server.serve(router))
    }
}

/// With `header_timeout`, each connection must send a PROXY protocol header within that time.
fn start_http_acceptor<S: Session>(
    listener: Listener,
    server: &RunningServer<'_>,
    header_timeout: Option<Duration>,
    create_session: impl Fn(Option<SocketAddr>, ConnectionKind) -> (S, MonotonicTime)
    + Clone
    + Send
    + 'static,
) -> io::Result<()> {
    let Some(timeout) = header_timeout else {
        return start_acceptor(listener, server, create_session);
    };
    let state = server.state.clone();
    start_acceptor(listener, server, move |proxy_addr, kind| {
        let create_session = create_session.clone();
        let create_inner = move |client_addr: Option<SocketAddr>| {
            create_session(client_addr.or(proxy_addr), kind).0
        };
        ProxiedSession::new(create_inner, state.clone(), timeout)
    })
}

impl Debug for Server {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Server");
        fields
            .field("addresses", &self.local_addrs())
            .field("limits", &self.limits);
        fields.finish_non_exhaustive()
    }
}
