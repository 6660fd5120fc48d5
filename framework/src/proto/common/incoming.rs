//! A request as the router first sees it: parsed in place, with nothing allocated until asked for.

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, iter, mem};

use http::request::Parts;
use http::{HeaderValue, Method, Request, Version};

use super::head::{CopiedHead, RequestHead};
use super::limits::DEFAULT_MAX_BODY_SIZE;
use crate::body::{Body, BodyError};
use crate::transport::CertificateChain;

/// The state of a request's connection or stream, readable from any thread after the handler ends.
pub trait ClientProbe: Send + Sync {
    /// Whether nothing more can be sent. Unlike `is_disconnected`, it is false after a half-close.
    fn is_reset(&self) -> bool;

    /// Whether the client has closed its side of the connection, or reset the stream.
    fn is_disconnected(&self) -> bool;

    /// A key of the wait table that is woken when `is_disconnected` changes from false, and at
    /// other times too.
    fn get_wait_key(&self) -> usize;

    /// The certificates with which the client authenticated in the TLS handshake.
    fn get_client_certificates(&self) -> Option<CertificateChain>;
}

/// The connection's metadata for one request. It is stored in the request's extensions.
#[derive(Clone)]
pub struct RequestContext {
    /// The client's address; `None` on a Unix socket.
    pub peer_addr: Option<SocketAddr>,
    /// The most bytes that an extractor may buffer.
    pub body_limit: usize,
    /// `None` if the request has no connection, as in a test.
    pub probe: Option<Arc<dyn ClientProbe>>,
}

impl RequestContext {
    /// Whether the client has closed its side of the connection.
    pub fn is_client_disconnected(&self) -> bool {
        self.probe
            .as_ref()
            .is_some_and(|probe| probe.is_disconnected())
    }
}

impl Default for RequestContext {
    fn default() -> Self {
        Self {
            peer_addr: None,
            body_limit: DEFAULT_MAX_BODY_SIZE,
            probe: None,
        }
    }
}

impl fmt::Debug for RequestContext {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("RequestContext")
            .field("peer_addr", &self.peer_addr)
            .finish_non_exhaustive()
    }
}

/// The source of a [`RequestContext`], queried only when a handler needs one.
pub(crate) trait ClientConnection {
    fn peer_addr(&self) -> Option<SocketAddr>;
    fn body_limit(&self) -> usize;
    fn is_disconnected(&self) -> bool;
    fn get_probe(&self) -> Arc<dyn ClientProbe>;
}

/// A request before extraction.
pub struct Incoming<'a> {
    view: HeadView<'a>,
    /// The body, if all of it is in the connection's input buffer; `body` is then empty.
    buffered_body: &'a [u8],
    body: Body,
}

enum HeadView<'a> {
    Borrowed(&'a RequestHead<'a>, &'a dyn ClientConnection),
    /// With a client, the parts lack their [`RequestContext`], which costs four allocations.
    Parts(Box<Parts>, Option<&'a dyn ClientConnection>),
}

enum DetachedHead {
    Copied(CopiedHead, DetachedClient),
    Parts(Box<Parts>),
}

struct DetachedClient {
    peer_addr: Option<SocketAddr>,
    body_limit: usize,
    probe: Arc<dyn ClientProbe>,
}

impl ClientConnection for DetachedClient {
    fn peer_addr(&self) -> Option<SocketAddr> {
        self.peer_addr
    }

    fn body_limit(&self) -> usize {
        self.body_limit
    }

    fn is_disconnected(&self) -> bool {
        self.probe.is_disconnected()
    }

    fn get_probe(&self) -> Arc<dyn ClientProbe> {
        self.probe.clone()
    }
}

impl<'a> Incoming<'a> {
    #[inline]
    pub(crate) fn new(
        head: &'a RequestHead<'a>,
        client: &'a dyn ClientConnection,
        buffered_body: &'a [u8],
        body: Body,
    ) -> Self {
        let view = if head.is_absolute() {
            HeadView::Parts(build_boxed_parts(head, client), None)
        } else {
            HeadView::Borrowed(head, client)
        };
        Self {
            view,
            buffered_body,
            body,
        }
    }

    /// A request whose protocol has built `parts` already.
    #[cfg(feature = "http2")]
    pub(crate) fn from_parts(
        parts: Box<Parts>,
        client: &'a dyn ClientConnection,
        body: Body,
    ) -> Self {
        Self {
            view: HeadView::Parts(parts, Some(client)),
            buffered_body: &[],
            body,
        }
    }

    fn insert_pending_context(&mut self) {
        if let HeadView::Parts(parts, client) = &mut self.view
            && let Some(client) = client.take()
        {
            insert_context(parts, client);
        }
    }

    /// The request's method.
    #[inline]
    pub fn method(&self) -> &Method {
        match &self.view {
            HeadView::Borrowed(head, _) => &head.method,
            HeadView::Parts(parts, _) => &parts.method,
        }
    }

    /// The target's path, not percent-decoded.
    #[inline]
    pub fn path(&self) -> &str {
        match &self.view {
            HeadView::Borrowed(head, _) => &head.target[..head.path_len],
            HeadView::Parts(parts, _) => parts.uri.path(),
        }
    }

    /// The path, borrowed from the connection rather than from `self`; `None` once the parts exist.
    #[inline]
    pub fn borrowed_path(&self) -> Option<&'a str> {
        match self.view {
            HeadView::Borrowed(head, _) => Some(&head.target[..head.path_len]),
            HeadView::Parts(..) => None,
        }
    }

    /// What follows the `?` in the target.
    #[inline]
    pub fn query(&self) -> Option<&str> {
        match &self.view {
            HeadView::Borrowed(head, _) => head.target.get(head.path_len + 1..),
            HeadView::Parts(parts, _) => parts.uri.query(),
        }
    }

    /// The request's HTTP version.
    pub fn version(&self) -> Version {
        match &self.view {
            HeadView::Borrowed(head, _) => head.version,
            HeadView::Parts(parts, _) => parts.version,
        }
    }

    /// The first value of the field `name`, in any letter case.
    pub fn header(&self, name: impl AsRef<str>) -> Option<&[u8]> {
        match &self.view {
            HeadView::Borrowed(head, _) => head.field_lines().find_value(name.as_ref()),
            HeadView::Parts(parts, _) => {
                parts.headers.get(name.as_ref()).map(HeaderValue::as_bytes)
            }
        }
    }

    /// Every value of the field `name`, in order.
    pub fn header_values<'s>(&'s self, name: &'s str) -> impl Iterator<Item = &'s [u8]> {
        let (mut field_lines, mut values) = match &self.view {
            HeadView::Borrowed(head, _) => (Some(head.field_lines()), None),
            HeadView::Parts(parts, _) => (None, Some(parts.headers.get_all(name).into_iter())),
        };
        iter::from_fn(move || match &mut field_lines {
            Some(field_lines) => field_lines.find_value(name),
            None => values.as_mut()?.next().map(HeaderValue::as_bytes),
        })
    }

    /// The client's address; `None` on a Unix socket.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        match &self.view {
            HeadView::Borrowed(_, client) | HeadView::Parts(_, Some(client)) => client.peer_addr(),
            HeadView::Parts(parts, _) => parts.extensions.get::<RequestContext>()?.peer_addr,
        }
    }

    /// The most bytes that an extractor may buffer.
    pub fn body_limit(&self) -> usize {
        match &self.view {
            HeadView::Borrowed(_, client) | HeadView::Parts(_, Some(client)) => client.body_limit(),
            HeadView::Parts(parts, _) => {
                let context = parts.extensions.get::<RequestContext>();
                context.map_or(DEFAULT_MAX_BODY_SIZE, |context| context.body_limit)
            }
        }
    }

    /// Whether the client has closed its side of the connection.
    pub fn is_client_disconnected(&self) -> bool {
        match &self.view {
            HeadView::Borrowed(_, client) | HeadView::Parts(_, Some(client)) => {
                client.is_disconnected()
            }
            HeadView::Parts(parts, _) => parts
                .extensions
                .get()
                .is_some_and(RequestContext::is_client_disconnected),
        }
    }

    /// A handle to the client's state that outlives this borrow; `None` without a connection.
    pub(crate) fn get_probe(&self) -> Option<Arc<dyn ClientProbe>> {
        match &self.view {
            HeadView::Borrowed(_, client) | HeadView::Parts(_, Some(client)) => {
                Some(client.get_probe())
            }
            HeadView::Parts(parts, _) => parts.extensions.get::<RequestContext>()?.probe.clone(),
        }
    }

    /// Takes the body, leaving an empty one.
    pub fn take_body(&mut self) -> Body {
        match mem::take(&mut self.buffered_body) {
            [] => mem::take(&mut self.body),
            buffered_body => buffered_body.to_vec().into(),
        }
    }

    /// Takes the whole body, up to `limit` bytes, with no copy if it is in the input buffer.
    pub fn collect_body(&mut self, limit: usize) -> Result<std::borrow::Cow<'a, [u8]>, BodyError> {
        match mem::take(&mut self.buffered_body) {
            [] => mem::take(&mut self.body).into_vec(limit).map(Into::into),
            buffered_body if buffered_body.len() <= limit => Ok(buffered_body.into()),
            _ => Err(BodyError::TooLarge { limit }),
        }
    }

    /// The parts, if they have been built with their extensions.
    #[inline]
    pub fn parts(&self) -> Option<&Parts> {
        match &self.view {
            HeadView::Parts(parts, None) => Some(parts),
            _ => None,
        }
    }

    /// The parts, built on first use. From then on every other method answers from them.
    pub fn parts_mut(&mut self) -> &mut Parts {
        if let HeadView::Borrowed(head, client) = self.view {
            self.view = HeadView::Parts(build_boxed_parts(head, client), None);
        }
        self.insert_pending_context();
        match &mut self.view {
            HeadView::Parts(parts, _) => parts,
            HeadView::Borrowed(..) => unreachable!("the parts were just built"),
        }
    }

    /// Takes the whole request, with a [`RequestContext`] in its extensions, leaving an empty one.
    pub fn take_request(&mut self) -> Request<Body> {
        self.insert_pending_context();
        let parts = match &mut self.view {
            HeadView::Borrowed(head, client) => build_parts(head, *client),
            HeadView::Parts(parts, _) => {
                mem::replace(&mut **parts, Request::new(()).into_parts().0)
            }
        };
        Request::from_parts(parts, self.take_body())
    }

    /// Takes the request into a closure that calls `serve` with it, on any thread. A head that is
    /// still in the input buffer is copied as bytes, which is cheaper than building its parts.
    pub(crate) fn detach<T, F>(&mut self, serve: F) -> impl FnOnce() -> T + Send + use<T, F>
    where
        F: FnOnce(&mut Incoming<'_>) -> T + Send,
    {
        self.insert_pending_context();
        let head = match &mut self.view {
            HeadView::Borrowed(head, client) => DetachedHead::Copied(
                head.copy_with_suffix(mem::take(&mut self.buffered_body)),
                DetachedClient {
                    peer_addr: client.peer_addr(),
                    body_limit: client.body_limit(),
                    probe: client.get_probe(),
                },
            ),
            HeadView::Parts(parts, _) => DetachedHead::Parts(mem::replace(
                parts,
                Box::new(Request::new(()).into_parts().0),
            )),
        };
        let body = self.take_body();
        move || match head {
            DetachedHead::Copied(copy, client) => {
                let (head, buffered_body) = copy.split_head();
                serve(&mut Incoming::new(&head, &client, buffered_body, body))
            }
            DetachedHead::Parts(parts) => serve(&mut Incoming {
                view: HeadView::Parts(parts, None),
                buffered_body: &[],
                body,
            }),
        }
    }

    /// The whole request, with a [`RequestContext`] in its extensions.
    pub fn into_request(mut self) -> Request<Body> {
        self.take_request()
    }
}

#[inline(never)]
fn build_boxed_parts(head: &RequestHead<'_>, client: &dyn ClientConnection) -> Box<Parts> {
    Box::new(build_parts(head, client))
}

fn build_parts(head: &RequestHead<'_>, client: &dyn ClientConnection) -> Parts {
    let mut parts = head.to_parts();
    insert_context(&mut parts, client);
    parts
}

fn insert_context(parts: &mut Parts, client: &dyn ClientConnection) {
    parts.extensions.insert(RequestContext {
        peer_addr: client.peer_addr(),
        body_limit: client.body_limit(),
        probe: Some(client.get_probe()),
    });
}

impl From<Request<Body>> for Incoming<'_> {
    fn from(request: Request<Body>) -> Self {
        let (parts, body) = request.into_parts();
        Self {
            view: HeadView::Parts(Box::new(parts), None),
            buffered_body: &[],
            body,
        }
    }
}
