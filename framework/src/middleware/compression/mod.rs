//! Response compression: which responses are compressed, and how their headers change.

mod encoder;

use std::mem;

use http::header::{
    ACCEPT_RANGES, CACHE_CONTROL, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, ETAG, IF_RANGE,
    RANGE, VARY,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};

use super::Layer;
use crate::extract::Request;
use crate::request::accept_encoding::{Coding, CodingSet};
use crate::request::media_type::{MediaType, split_list};
use crate::response::report_internal_error;
use crate::routing::{Route, Routed, Service};
use crate::{Body, Reply};
use encoder::{encode_buffer, encode_stream};

/// For a shorter body, the framing of a coding is larger than what it saves.
const MIN_BODY_LEN: u64 = 32;

/// Compresses responses with zstd, brotli or gzip, whichever the client prefers. Needs the
/// `compression` feature.
///
/// A streamed body stays streamed, and each flush still reaches the client. These are not
/// compressed: bodies under 32 bytes, ranges, event streams, images other than SVG, audio, video,
/// archives, and responses that are already encoded or are marked `no-transform`.
///
/// ```
/// use tambour::{Router, middleware::CompressionLayer, routing::get, test::TestClient};
///
/// let app = Router::new().route("/", get(|| "la".repeat(500))).layer(CompressionLayer::new());
/// let response = TestClient::new(app).get("/").header("accept-encoding", "gzip").send();
/// assert_eq!(response.headers()["content-encoding"], "gzip");
/// assert!(response.bytes().len() < 100);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CompressionLayer {
    codings: CodingSet,
    level: CompressionLevel,
}

/// The trade-off between time and size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CompressionLevel {
    /// gzip 1, brotli 1, zstd 1.
    Fastest,
    /// gzip 6, brotli 4, zstd 3.
    #[default]
    Default,
    /// gzip 9, brotli 11, zstd 19: the smallest output, and far slower.
    Best,
}

impl CompressionLayer {
    /// All three codings, at the default level.
    pub fn new() -> Self {
        Self {
            codings: CodingSet::default(),
            level: CompressionLevel::Default,
        }
        .gzip(true)
        .br(true)
        .zstd(true)
    }

    /// Whether to enable gzip.
    pub fn gzip(self, is_enabled: bool) -> Self {
        Self {
            codings: self.codings.with(Coding::Gzip, is_enabled),
            ..self
        }
    }

    /// Whether to enable brotli.
    pub fn br(self, is_enabled: bool) -> Self {
        Self {
            codings: self.codings.with(Coding::Brotli, is_enabled),
            ..self
        }
    }

    /// Whether to enable zstd.
    pub fn zstd(self, is_enabled: bool) -> Self {
        Self {
            codings: self.codings.with(Coding::Zstd, is_enabled),
            ..self
        }
    }

    /// Sets the level.
    pub fn quality(self, level: CompressionLevel) -> Self {
        Self { level, ..self }
    }
}

impl Default for CompressionLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl Layer for CompressionLayer {
    fn layer(&self, inner: Route) -> Route {
        let Self { codings, level } = *self;
        Route::in_place(move |routed| {
            let coding = codings.negotiate(routed.incoming);
            let mut reply = if has_if_range_date(routed) {
                serve_dated_range(routed, &inner)
            } else {
                inner.serve(routed)
            };
            let is_compressible = is_compressible(&reply);
            // A 304 must have the `Vary` of the response that it validates.
            if (is_compressible || reply.status == StatusCode::NOT_MODIFIED)
                && !contains_token(reply.headers_mut(), VARY, "accept-encoding")
            {
                reply
                    .headers_mut()
                    .append(VARY, HeaderValue::from_static("accept-encoding"));
            }
            if let Some(coding) = coding.filter(|_| is_compressible) {
                compress_reply(&mut reply, coding, level);
            }
            reply
        })
    }
}

fn has_if_range_date(routed: &Routed<'_, '_>) -> bool {
    let is_etag = |validator: &[u8]| validator.ends_with(b"\"");
    routed
        .incoming
        .header(IF_RANGE)
        .is_some_and(|validator| !is_etag(validator))
        && routed.incoming.method() == Method::GET
}

/// Serves a `GET` whose `If-Range` is a date.
///
/// The compressed and the plain response have the same date, so the client may hold compressed
/// bytes, to which it would append a plain range. Only the response shows whether its type is
/// compressed; if so, the request is repeated without its range.
#[cold]
fn serve_dated_range(routed: &mut Routed<'_, '_>, inner: &Route) -> Reply {
    let mut parts = routed.parts().clone();
    let reply = inner.serve(routed);
    let is_range = matches!(
        reply.status,
        StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE
    );
    if !(is_range && is_compressible_representation(&reply)) {
        return reply;
    }
    drop(reply);
    parts.headers.remove(RANGE);
    parts.headers.remove(IF_RANGE);
    inner.call(Request::from_parts(parts, Body::empty())).into()
}

fn contains_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    split_list(headers.get_all(name).into_iter().map(HeaderValue::as_bytes))
        .any(|element| element.eq_ignore_ascii_case(token.as_bytes()))
}

fn is_compressible(reply: &Reply) -> bool {
    reply.body.exact_len().is_none_or(|len| len >= MIN_BODY_LEN)
        && reply.status != StatusCode::PARTIAL_CONTENT
        && !reply
            .headers()
            .is_some_and(|headers| headers.contains_key(CONTENT_RANGE))
        && is_compressible_representation(reply)
}

/// Whether the media type and headers of `reply` allow compression, regardless of its length and
/// range.
fn is_compressible_representation(reply: &Reply) -> bool {
    const EXCLUDED_TYPE_PREFIXES: [&str; 10] = [
        "text/event-stream",
        "image/",
        "audio/",
        "video/",
        "font/woff",
        "application/zip",
        "application/gzip",
        "application/zstd",
        "application/x-gzip",
        "application/grpc",
    ];
    let media_type = MediaType::new(reply.content_type().map_or(&[], HeaderValue::as_bytes));
    let is_excluded_type = !media_type.has_essence("image/svg+xml")
        && EXCLUDED_TYPE_PREFIXES
            .iter()
            .any(|prefix| media_type.starts_with(prefix));
    let forbids_transform = |headers: &HeaderMap| {
        headers.contains_key(CONTENT_ENCODING)
            || contains_token(headers, CACHE_CONTROL, "no-transform")
    };
    !is_excluded_type && !reply.headers().is_some_and(forbids_transform)
}

#[inline(never)]
fn compress_reply(reply: &mut Reply, coding: Coding, level: CompressionLevel) {
    let body = mem::take(&mut reply.body);
    let headers = reply.headers_mut();
    let content_length = headers.remove(CONTENT_LENGTH);
    headers.insert(CONTENT_ENCODING, coding.header_value());
    headers.remove(ACCEPT_RANGES);
    // A strong `ETag` identifies the exact bytes of the uncompressed body.
    if let Some(etag) = headers
        .get_mut(ETAG)
        .filter(|etag| etag.as_bytes().starts_with(b"\""))
    {
        *etag = [b"W/", etag.as_bytes()]
            .concat()
            .try_into()
            .expect("`W/` keeps a header value valid");
    }

    // A buffered body is compressed now, so that the response has a `Content-Length`.
    match body
        .as_bytes()
        .map(|bytes| encode_buffer(bytes, coding, level))
    {
        Some(Ok(compressed)) => reply.body = body.wrap_within_lifetime(|_| compressed.into()),
        Some(Err(cause)) => *reply = report_internal_error(format!("compression failed: {cause}")),
        None => {
            let declared_len = content_length.and_then(|value| value.to_str().ok()?.parse().ok());
            let expected_len = body.exact_len().or(declared_len);
            reply.body = body.wrap_within_lifetime(|body| {
                body.transform_stream(move |body, writer| {
                    encode_stream(body, expected_len, coding, level, writer)
                })
            });
        }
    }
}
