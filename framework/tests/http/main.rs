//! The server, tested over real sockets.

mod admission;
mod app;
mod blocking;
mod children;
mod clients;
mod data_rate;
mod exit;
mod fragmentation;
mod framing;
mod lifecycle;
mod limits;
mod listeners;
mod process;
mod programs;
mod proxy_protocol;
mod requests;
mod responses;
mod shutdown;
mod support;
mod tcp_udp;
mod thread_state;
mod uploads;
