//! The client's address behind reverse proxies.
//!
//! Each proxy appends the address of its peer to `X-Forwarded-For`, and a client can put anything
//! before that. So the list is read from the right, and only while the current hop is trusted.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::{fmt, io};

use http::request::Parts;
use ipnet::IpNet;

use super::media_type::split_list;
use crate::RequestContext;

/// The client's IP address.
///
/// It is the peer's address, unless the peer is one of the
/// [`trusted_proxies`](crate::Server::trusted_proxies). Then it is the rightmost address in
/// `X-Forwarded-For` that is not a trusted proxy. If the list ends, or has an entry that is not an
/// address, it is the last trusted hop. An IPv4-mapped IPv6 address is given as IPv4.
///
/// ```
/// use tambour::extract::ClientIp;
///
/// fn whoami(ClientIp(ip): ClientIp) -> String {
///     ip.to_string()
/// }
/// # let _: tambour::routing::MethodRouter = tambour::routing::get(whoami);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClientIp(pub IpAddr);

impl ClientIp {
    /// Stores the address in the extensions, before any middleware can change the headers.
    pub(crate) fn record(parts: &mut Parts, proxies: &[TrustedProxy]) {
        let mut hop = find_peer_ip(&parts.extensions);
        let values = parts.headers.get_all("x-forwarded-for").into_iter();
        let entries = values
            .rev()
            .flat_map(|value| value.as_bytes().rsplit(|&byte| byte == b','));
        for entry in split_list(entries) {
            match parse_forwarded_address(entry) {
                Some(address) if proxies.iter().any(|proxy| proxy.contains(hop)) => {
                    hop = Some(address)
                }
                _ => break,
            }
        }
        if let Some(address) = hop {
            parts.extensions.insert(Self(address));
        }
    }

    /// The address of the request that has `extensions`; `None` on a Unix socket with no trusted
    /// proxy.
    pub fn from_extensions(extensions: &http::Extensions) -> Option<Self> {
        extensions
            .get()
            .copied()
            .or_else(|| find_peer_ip(extensions).map(Self))
    }
}

fn find_peer_ip(extensions: &http::Extensions) -> Option<IpAddr> {
    Some(
        extensions
            .get::<RequestContext>()?
            .peer_addr?
            .ip()
            .to_canonical(),
    )
}

/// Parses an address. Some load balancers add a port, or brackets around IPv6.
fn parse_forwarded_address(entry: &[u8]) -> Option<IpAddr> {
    let entry = str::from_utf8(entry).ok()?;
    let address = match entry.parse::<SocketAddr>() {
        Ok(address) => address.ip(),
        Err(_) => entry
            .strip_circumfix('[', ']')
            .unwrap_or(entry)
            .parse()
            .ok()?,
    };
    Some(address.to_canonical())
}

impl fmt::Display for ClientIp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The addresses of a reverse proxy whose `X-Forwarded-For` is trusted.
///
/// Parse it from a network (`10.0.0.0/8`), one address (`::1`), or `unix` for every peer of a Unix
/// socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrustedProxy(Option<IpNet>);

impl TrustedProxy {
    /// `address` is `None` for the peer of a Unix socket.
    fn contains(self, address: Option<IpAddr>) -> bool {
        match (self.0, address) {
            (Some(network), Some(address)) => network.contains(&address),
            (network, address) => network.is_none() && address.is_none(),
        }
    }
}

impl From<IpAddr> for TrustedProxy {
    fn from(address: IpAddr) -> Self {
        Self(Some(address.to_canonical().into()))
    }
}

impl From<IpNet> for TrustedProxy {
    fn from(network: IpNet) -> Self {
        Self(Some(network))
    }
}

/// The error is an `io::Error`, so that `?` works in a `main` that returns `io::Result`.
impl FromStr for TrustedProxy {
    type Err = io::Error;

    fn from_str(text: &str) -> io::Result<Self> {
        let text = text.trim();
        if text == "unix" {
            return Ok(Self(None));
        }
        let network = text.parse::<IpNet>().map(Self::from);
        network.or_else(|_| text.parse::<IpAddr>().map(Self::from)).map_err(|_| {
            let message = format!("invalid trusted proxy `{text}`: expected a network such as `10.0.0.0/8`, an IP address or `unix`");
            io::Error::new(io::ErrorKind::InvalidInput, message)
        })
    }
}
