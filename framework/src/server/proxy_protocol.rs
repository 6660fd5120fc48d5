//! HAProxy's PROXY protocol, versions 1 and 2: a header before a connection's own bytes, which
//! carries the address of the proxy's client.
//!
//! The session peeks, and consumes only the header, so the inner session reads the socket as if the
//! connection started after it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tambour_reactor::{
    Interest, MonotonicTime, NextAction, SchedulingClass, Session, Socket, get_cached_time,
};

use super::acceptor::to_canonical_address;
use super::lifecycle::ServerState;

const V1_PREFIX: &[u8] = b"PROXY ";
const MAX_V1_LEN: usize = 107;
const V2_SIGNATURE: &[u8] = b"\r\n\r\n\0\r\nQUIT\n";
const V2_FIXED_LEN: usize = 16;
/// Leaves room for the extensions that cloud balancers add.
const MAX_V2_LEN: usize = 4096;

/// While draining, how long a connection has to finish its header.
const DRAIN_HEADER_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, PartialEq)]
enum Header {
    Partial,
    Invalid,
    /// The client's address is `None` for a proxy's own connection, such as a health check.
    Complete {
        len: usize,
        client_addr: Option<SocketAddr>,
    },
}

fn parse_header(input: &[u8]) -> Header {
    let may_start_with = |prefix: &[u8]| input.starts_with(prefix) || prefix.starts_with(input);
    let header = if may_start_with(V1_PREFIX) {
        parse_v1(input)
    } else if may_start_with(V2_SIGNATURE) {
        parse_v2(input)
    } else {
        None
    };
    header.unwrap_or(Header::Invalid)
}

fn parse_v1(input: &[u8]) -> Option<Header> {
    let Some(end) = input
        .iter()
        .take(MAX_V1_LEN)
        .position(|&byte| byte == b'\n')
    else {
        return (input.len() < MAX_V1_LEN).then_some(Header::Partial);
    };
    let line = str::from_utf8(input[..end].strip_suffix(b"\r")?).ok()?;
    let client_addr = match line.split(' ').collect::<Vec<_>>()[..] {
        [_, "UNKNOWN", ..] => None,
        [
            _,
            family @ ("TCP4" | "TCP6"),
            source,
            destination,
            source_port,
            destination_port,
        ] => {
            let parse_address = |ip: &str, port: &str| {
                let address = SocketAddr::new(ip.parse().ok()?, port.parse().ok()?);
                (address.is_ipv4() == (family == "TCP4")).then_some(address)
            };
            parse_address(destination, destination_port)?;
            Some(parse_address(source, source_port)?)
        }
        _ => return None,
    };
    Some(Header::Complete {
        len: end + 1,
        client_addr,
    })
}

fn parse_v2(input: &[u8]) -> Option<Header> {
    let Some(&[.., version_command, family, len_high, len_low]) =
        input.first_chunk::<V2_FIXED_LEN>()
    else {
        return Some(Header::Partial);
    };
    let len = V2_FIXED_LEN + usize::from(u16::from_be_bytes([len_high, len_low]));
    if len > MAX_V2_LEN || !matches!(version_command, 0x20 | 0x21) {
        return None;
    }
    let Some(addresses) = input.get(V2_FIXED_LEN..len) else {
        return Some(Header::Partial);
    };
    let client_addr = match (version_command, family) {
        // The PROXY command, with TCP over IPv4 or IPv6.
        (0x21, 0x11) => Some(parse_v2_source::<4>(addresses)?),
        (0x21, 0x21) => Some(parse_v2_source::<16>(addresses)?),
        _ => None,
    };
    Some(Header::Complete { len, client_addr })
}

/// `addresses` holds the source and destination IP addresses, then their ports.
fn parse_v2_source<const IP_LEN: usize>(addresses: &[u8]) -> Option<SocketAddr>
where
    IpAddr: From<[u8; IP_LEN]>,
{
    let &[high, low, _, _] = addresses.get(2 * IP_LEN..)?.first_chunk()?;
    Some(SocketAddr::new(
        (*addresses.first_chunk()?).into(),
        u16::from_be_bytes([high, low]),
    ))
}

/// Reads the header, and then is the session that `create_inner` makes from the client's address.
pub(super) enum ProxiedSession<F, S> {
    ReadingHeader {
        create_inner: F,
        server: Arc<ServerState>,
        consumed: Vec<u8>,
        deadline: MonotonicTime,
    },
    Established(S),
}

impl<F, S> ProxiedSession<F, S> {
    /// Also returns when it must first run.
    pub(super) fn new(
        create_inner: F,
        server: Arc<ServerState>,
        timeout: Duration,
    ) -> (Self, MonotonicTime) {
        let timeout = if server.is_draining() {
            DRAIN_HEADER_TIMEOUT
        } else {
            timeout
        };
        let deadline = get_cached_time() + timeout;
        (
            Self::ReadingHeader {
                create_inner,
                server,
                consumed: Vec::new(),
                deadline,
            },
            deadline,
        )
    }
}

/// Moves the header's bytes from `socket` to `consumed`, and returns the client's address once it
/// is complete.
#[inline(never)]
fn read_header(socket: &Socket, consumed: &mut Vec<u8>) -> io::Result<Option<SocketAddr>> {
    loop {
        let start = consumed.len();
        let mut peeked = [0; 256];
        let peeked_len =
            socket.try_io(Interest::Read, |_| socket.recv(&mut peeked, libc::MSG_PEEK))?;
        if peeked_len == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        consumed.extend_from_slice(&peeked[..peeked_len]);
        match parse_header(consumed) {
            Header::Partial => _ = socket.recv(&mut peeked[..peeked_len], 0)?,
            Header::Invalid => {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "it is malformed or absent",
                ));
            }
            Header::Complete { len, client_addr } => {
                socket.recv(&mut peeked[..len - start], 0)?;
                return Ok(client_addr.map(to_canonical_address));
            }
        }
    }
}

impl<F: Fn(Option<SocketAddr>) -> S + Send + 'static, S: Session> Session for ProxiedSession<F, S> {
    fn run(&mut self, socket: &Socket) -> NextAction {
        let (create_inner, server, consumed, deadline) = match self {
            Self::Established(session) => return session.run(socket),
            Self::ReadingHeader {
                create_inner,
                server,
                consumed,
                deadline,
            } => (create_inner, server, consumed, deadline),
        };
        let now = get_cached_time();
        if server.is_draining() {
            *deadline = (now + DRAIN_HEADER_TIMEOUT).min(*deadline);
        }
        match read_header(socket, consumed) {
            Ok(client_addr) => {
                *self = Self::Established(create_inner(client_addr));
                // Yield, so that the inner session is scheduled in its own class.
                NextAction::Yield
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock && now < *deadline => {
                NextAction::Wait(Interest::Read, *deadline)
            }
            Err(error) => {
                tracing::debug!(target: "tambour", "cannot read a PROXY protocol header: {error}");
                NextAction::Close
            }
        }
    }

    fn scheduling_class(&self) -> SchedulingClass {
        match self {
            Self::ReadingHeader { .. } => SchedulingClass::Control,
            Self::Established(session) => session.scheduling_class(),
        }
    }
}
