//! Servers: their listeners, the admission of connections and requests, and shutdown.
//!
//! `http`, `tcp` and `udp` are the three public servers, and only `http` knows HTTP. They share the
//! rest: `listener` opens sockets, `acceptor` accepts their connections, `admission` decides when
//! requests start, and `lifecycle` runs them until the [`ServerHandle`] or a signal starts shutdown.

mod acceptor;
mod admission;
mod companion;
mod connection_limit;
mod handle;
mod http;
mod lifecycle;
mod listener;
mod proxy_protocol;
mod settings;
mod systemd;
mod tcp;
mod udp;

pub use self::http::Server;
pub use handle::ServerHandle;
pub use tcp::TcpServer;
pub use udp::UdpServer;
