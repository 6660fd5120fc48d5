//! The scheduler's sessions for HTTP: one for plain sockets and one for TLS.
//!
//! Both drive an [`HttpConnection`], which starts in HTTP/1, switches to HTTP/2 on its preface or by
//! ALPN, and ends in a lingering close.

mod plain;
#[cfg(feature = "tls")]
mod tls;

use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::Arc;

pub(crate) use plain::PlainSession;
use tambour_reactor::{MonotonicTime, NextAction, SchedulingClass};
#[cfg(feature = "tls")]
pub(crate) use tls::TlsSession;

use super::common::ProtocolContext;
use super::common::linger::LingeringClose;
use super::http1::{self, Transition};
#[cfg(feature = "http2")]
use super::http2;
use crate::transport::Transport;

struct HttpConnection<T: Transport> {
    context: Arc<ProtocolContext>,
    state: State<T>,
}

enum State<T: Transport> {
    Http1(http1::Connection, PhantomData<T>),
    #[cfg(feature = "http2")]
    Http2(Box<http2::Connection<T>>),
    Closing(LingeringClose),
}

impl<T: Transport + Clone + Unpin> HttpConnection<T> {
    /// Also returns when it must first run if no input arrives.
    fn new(context: Arc<ProtocolContext>, peer_addr: Option<SocketAddr>) -> (Self, MonotonicTime) {
        let connection = http1::Connection::new(&context, peer_addr);
        let deadline = connection.deadline();
        let state = State::Http1(connection, PhantomData);
        (Self { context, state }, deadline)
    }

    #[inline]
    fn run(&mut self, transport: &T) -> NextAction {
        self.run_with(transport, transport)
    }

    /// As [`Self::run`], with HTTP/1 on `http1_transport`, another view of the same socket.
    #[inline]
    fn run_with(
        &mut self,
        transport: &T,
        http1_transport: &(impl Transport + Clone),
    ) -> NextAction {
        match &mut self.state {
            State::Http1(connection, _) => match connection.run(&self.context, http1_transport) {
                Transition::Stay(action) => action,
                Transition::Linger => self.start_close(http1_transport),
                Transition::Http2 => {
                    self.switch_to_http2(transport);
                    NextAction::Yield
                }
            },
            #[cfg(feature = "http2")]
            State::Http2(connection) => connection
                .run()
                .unwrap_or_else(|| self.start_close(transport)),
            State::Closing(close) => close.run(transport.socket(), &self.context),
        }
    }

    #[inline]
    fn scheduling_class(&self) -> SchedulingClass {
        match self.state {
            // Its streams' handlers hold coroutines while they wait for it.
            #[cfg(feature = "http2")]
            State::Http2(_) => SchedulingClass::Control,
            State::Http1(..) => SchedulingClass::Screened,
            State::Closing(_) => SchedulingClass::Control,
        }
    }

    #[inline(never)]
    fn start_close(&mut self, transport: &impl Transport) -> NextAction {
        self.context.extend_keep_alive_drain();
        let close = LingeringClose::start(transport, &self.context);
        let action = close.next_action();
        self.state = State::Closing(close);
        action
    }

    /// Does nothing without the `http2` feature.
    #[inline(never)]
    #[cfg_attr(not(feature = "http2"), expect(unused_variables))]
    fn switch_to_http2(&mut self, transport: &T) {
        #[cfg(feature = "http2")]
        if let State::Http1(http1, _) = &mut self.state {
            let (input, peer_addr) = (http1.take_input(), http1.peer_addr());
            let http2 = http2::Connection::new(transport.clone(), input, &self.context, peer_addr);
            self.state = State::Http2(Box::new(http2));
        }
    }
}
