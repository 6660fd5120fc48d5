use http::Uri;
use http::request::Parts;

use super::Request;
use super::client_ip::{ClientIp, TrustedProxy};
use super::matched::{Matched, OriginalUri};
use super::pattern::{Pattern, strip_segments};
use crate::Incoming;

/// A request between the router and its handler.
///
/// The route match, the client's address, the nesting prefix and the body limit belong in the
/// request's extensions, but building those costs more than a simple handler does. They stay in
/// `pending` until `parts` or `take_request` is called.
#[doc(hidden)]
pub struct Routed<'r, 'a> {
    /// While `pending.pattern` is set, `incoming.path()` is the path that matched it.
    pub(crate) incoming: &'r mut Incoming<'a>,
    pending: PendingExtensions<'r>,
}

/// The limit that a `DefaultBodyLimit` layer set, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct BodyLimit(pub(crate) usize);

#[derive(Default)]
struct PendingExtensions<'r> {
    trusted_proxies: &'r [TrustedProxy],
    pattern: Option<&'static Pattern>,
    /// The number of leading path segments that `nest` strips for the handler.
    prefix_segment_count: usize,
    body_limit: Option<BodyLimit>,
}

impl<'r, 'a> Routed<'r, 'a> {
    #[inline]
    pub(crate) fn new(
        incoming: &'r mut Incoming<'a>,
        pattern: Option<&'static Pattern>,
        trusted_proxies: &'r [TrustedProxy],
    ) -> Self {
        Self {
            incoming,
            pending: PendingExtensions {
                trusted_proxies,
                pattern,
                ..PendingExtensions::default()
            },
        }
    }

    /// The pattern and the path that matched it, unless the parts have been built, in which case an
    /// outer router or middleware may have changed them.
    #[inline]
    pub(crate) fn borrowed_match(&self) -> Option<(&'static Pattern, &'a str)> {
        self.pending.pattern.zip(self.incoming.borrowed_path())
    }

    /// The path without the prefixes that `nest` strips.
    #[cfg(feature = "fs")]
    pub(crate) fn path(&self) -> &str {
        strip_segments(self.incoming.path(), self.pending.prefix_segment_count)
    }

    /// The pattern of the innermost router that has matched so far.
    pub(crate) fn get_pattern(&self) -> Option<&'static Pattern> {
        let from_extensions = || Some(Matched::of(&self.incoming.parts()?.extensions)?.pattern);
        self.pending.pattern.or_else(from_extensions)
    }

    /// The path as the client sent it.
    pub(crate) fn original_path(&self) -> &str {
        let original = self
            .incoming
            .parts()
            .and_then(|parts| parts.extensions.get::<OriginalUri>());
        original.map_or_else(|| self.incoming.path(), |uri| uri.path())
    }

    pub(crate) fn strip_prefix_segments(&mut self, count: usize) {
        self.pending.prefix_segment_count += count;
    }

    pub(crate) fn set_body_limit(&mut self, limit: BodyLimit) {
        self.pending.body_limit = Some(limit);
    }

    /// The limit of the innermost `DefaultBodyLimit` layer, if any.
    pub(crate) fn layer_body_limit(&self) -> Option<usize> {
        let from_extensions = || self.incoming.parts()?.extensions.get().copied();
        self.pending
            .body_limit
            .or_else(from_extensions)
            .map(|limit| limit.0)
    }

    /// The maximum size of a buffered body: the layer's limit, or else the server's.
    pub(crate) fn body_limit(&self) -> usize {
        self.layer_body_limit()
            .unwrap_or_else(|| self.incoming.body_limit())
    }

    pub(crate) fn parts(&mut self) -> &mut Parts {
        let parts = self.incoming.parts_mut();
        self.pending.write_to(parts);
        parts
    }

    /// Takes the request into a closure that calls `serve` with it, on any thread.
    pub(crate) fn detach<T, F>(&mut self, serve: F) -> impl FnOnce() -> T + Send + use<T, F>
    where
        F: FnOnce(&mut Routed<'_, '_>) -> T + Send,
    {
        let trusted_proxies = self.pending.trusted_proxies.to_vec();
        let pending = PendingExtensions {
            trusted_proxies: &[],
            ..self.pending
        };
        self.incoming.detach(move |incoming| {
            let pending = PendingExtensions {
                trusted_proxies: &trusted_proxies,
                ..pending
            };
            serve(&mut Routed { incoming, pending })
        })
    }

    #[inline(never)]
    pub(crate) fn take_request(&mut self) -> Request {
        let (mut parts, body) = self.incoming.take_request().into_parts();
        self.pending.write_to(&mut parts);
        Request::from_parts(parts, body)
    }
}

impl PendingExtensions<'_> {
    #[inline(never)]
    fn write_to(&mut self, parts: &mut Parts) {
        let Self {
            trusted_proxies,
            pattern,
            prefix_segment_count,
            body_limit,
        } = std::mem::take(self);
        if !trusted_proxies.is_empty() {
            ClientIp::record(parts, trusted_proxies);
        }
        if let Some(pattern) = pattern {
            Matched::record(pattern, parts);
        }
        if let Some(limit) = body_limit {
            parts.extensions.insert(limit);
        }
        if prefix_segment_count > 0 {
            let path = strip_segments(parts.uri.path(), prefix_segment_count).to_owned();
            replace_path(parts, path);
        }
    }
}

/// Calls `serve` with a [`Routed`] view of `request`.
#[inline]
pub(crate) fn with_routed<T>(request: Request, serve: impl FnOnce(&mut Routed<'_, '_>) -> T) -> T {
    serve(&mut Routed::new(&mut Incoming::from(request), None, &[]))
}

/// Replaces the path of `parts.uri` with a shorter one, and records the first URI as
/// [`OriginalUri`].
pub(crate) fn replace_path(parts: &mut Parts, mut path: String) {
    if let Some(query) = parts.uri.query() {
        path.extend(["?", query]);
    }
    let original = std::mem::take(&mut parts.uri);
    let mut uri_parts = original.clone().into_parts();
    uri_parts.path_and_query = path.try_into().ok();
    parts.uri = Uri::from_parts(uri_parts).expect("a shortened path is valid");
    parts.extensions.get_or_insert(OriginalUri(original));
}
