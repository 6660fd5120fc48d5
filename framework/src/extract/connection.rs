//! Extractors for the client's connection.

use std::convert::Infallible;
use std::net::SocketAddr;

use http::request::Parts;

use super::rejection::MissingPeerAddress;
use super::traits::deref_to_inner;
use super::{ClientIp, FromRequestParts, OptionalFromRequestParts};
use crate::RequestContext;
use crate::request::Routed;

/// The peer address of the connection. Behind a proxy, it is the proxy's; see [`ClientIp`].
///
/// ```
/// use std::net::SocketAddr;
/// use tambour::extract::ConnectInfo;
///
/// fn whoami(ConnectInfo(peer): ConnectInfo<SocketAddr>) -> String {
///     peer.ip().to_string()
/// }
/// # let _: tambour::routing::MethodRouter = tambour::routing::get(whoami);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ConnectInfo<T>(pub T);

deref_to_inner!(ConnectInfo);

fn find_peer_address(parts: &Parts) -> Option<ConnectInfo<SocketAddr>> {
    parts
        .extensions
        .get::<RequestContext>()?
        .peer_addr
        .map(ConnectInfo)
}

impl<S> FromRequestParts<S> for ConnectInfo<SocketAddr> {
    type Rejection = MissingPeerAddress;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, MissingPeerAddress> {
        find_peer_address(parts).ok_or_else(|| MissingPeerAddress::new(parts.uri.path()))
    }

    fn from_routed_parts(routed: &mut Routed<'_, '_>, _: &S) -> Result<Self, MissingPeerAddress> {
        let incoming = &routed.incoming;
        incoming
            .peer_addr()
            .map(Self)
            .ok_or_else(|| MissingPeerAddress::new(incoming.path()))
    }
}

impl<S> OptionalFromRequestParts<S> for ConnectInfo<SocketAddr> {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(find_peer_address(parts))
    }
}

impl<S> FromRequestParts<S> for ClientIp {
    type Rejection = MissingPeerAddress;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, MissingPeerAddress> {
        Self::from_extensions(&parts.extensions)
            .ok_or_else(|| MissingPeerAddress::new(parts.uri.path()))
    }
}

impl<S> OptionalFromRequestParts<S> for ClientIp {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(Self::from_extensions(&parts.extensions))
    }
}

/// Reports whether the client has disconnected.
///
/// A disconnect never stops a handler: it runs to completion, as on a thread. To return early, it
/// polls [`is_gone`](Self::is_gone).
///
/// ```
/// use tambour::extract::Client;
///
/// fn count_primes(client: Client) -> String {
///     let candidates = (2..1_000_000_u32).take_while(|_| !client.is_gone());
///     candidates.filter(|n| (2..=n.isqrt()).all(|d| n % d != 0)).count().to_string()
/// }
/// # let _: tambour::routing::MethodRouter = tambour::routing::get(count_primes);
/// ```
#[derive(Clone, Debug)]
pub struct Client(RequestContext);

impl Client {
    /// Whether the client has closed its side of the connection. Cheap enough to call in a loop.
    pub fn is_gone(&self) -> bool {
        self.0.is_client_disconnected()
    }
}

impl<S> FromRequestParts<S> for Client {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(parts.extensions.get().cloned().unwrap_or_default()))
    }
}
