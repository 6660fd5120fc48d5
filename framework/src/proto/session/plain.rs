//! HTTP directly on a TCP or Unix socket.

use std::net::SocketAddr;
use std::sync::Arc;

use libc::MSG_PEEK;
use tambour_reactor::{MonotonicTime, NextAction, SchedulingClass, Session, Socket};

use super::HttpConnection;
use crate::proto::common::ProtocolContext;
use crate::transport::ResettableUnixStream;

pub(crate) struct PlainSession {
    connection: HttpConnection<Socket>,
    read_mode: ReadMode,
}

enum ReadMode {
    Direct,
    /// A Unix socket that has sent nothing yet.
    Undecided,
    /// HTTP/1.0 on a Unix socket, which is what nginx speaks to an upstream by default. Only a reset
    /// can tell it that a streamed response failed.
    Resettable(Box<ResettableUnixStream>),
}

impl PlainSession {
    /// Also returns when it must first run. `peer_addr` is `None` on a Unix socket.
    pub(crate) fn new(
        context: Arc<ProtocolContext>,
        peer_addr: Option<SocketAddr>,
    ) -> (Self, MonotonicTime) {
        let (connection, deadline) = HttpConnection::new(context, peer_addr);
        let read_mode = if peer_addr.is_some() {
            ReadMode::Direct
        } else {
            ReadMode::Undecided
        };
        (
            Self {
                connection,
                read_mode,
            },
            deadline,
        )
    }

    /// Returns `None` if the socket can be read directly.
    #[inline(never)]
    fn run_resettable(&mut self, socket: &Socket) -> Option<NextAction> {
        if let ReadMode::Resettable(stream) = &self.read_mode {
            return Some(self.connection.run_with(socket, &**stream));
        }
        if !may_be_http_1_0(socket) {
            self.read_mode = ReadMode::Direct;
            return None;
        }
        let stream = ResettableUnixStream::new(socket.clone());
        let action = self.connection.run_with(socket, &stream);
        if stream.has_retained_byte() {
            self.read_mode = ReadMode::Resettable(Box::new(stream));
        }
        Some(action)
    }
}

impl Session for PlainSession {
    fn run(&mut self, socket: &Socket) -> NextAction {
        if !matches!(self.read_mode, ReadMode::Direct)
            && let Some(action) = self.run_resettable(socket)
        {
            return action;
        }
        self.connection.run(socket)
    }

    fn scheduling_class(&self) -> SchedulingClass {
        self.connection.scheduling_class()
    }
}

/// A resettable stream is correct for HTTP/1.1 too, only slower, so a partial line counts as 1.0.
fn may_be_http_1_0(socket: &Socket) -> bool {
    let mut input = vec![0; 1024];
    let len = socket.recv(&mut input, MSG_PEEK).unwrap_or(0);
    let mut lines = input[..len]
        .trim_ascii_start()
        .split_inclusive(|&byte| byte == b'\n');
    lines
        .next()
        .is_none_or(|line| !line.ends_with(b" HTTP/1.1\r\n") && !line.starts_with(b"PRI "))
}
