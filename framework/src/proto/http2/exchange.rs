//! One request and its reply, on the stream's own task.

use std::cell::RefCell;
use std::mem;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::Bytes;
use h2::Reason;
use h2::server::SendResponse;
use http::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, DATE, HeaderName, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::uri::PathAndQuery;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};

use super::connection::ConnectionState;
use super::stream::{Stream, StreamProbe};
use super::upload::UploadReader;
use super::{request_body, request_head, response_body};
use crate::body::BodyLifetime;
use crate::proto::common::date::DateCache;

use crate::proto::common::reply_rules::{BodyWriteError, ReplyFraming, select_framing};
use crate::proto::common::report::{ErrorReporter, report_refusal};
use crate::proto::common::{ClientConnection, ClientProbe, Incoming, Reply};

/// RFC 9113, 8.2.2: these concern one HTTP/1.1 connection, and make an HTTP/2 message malformed.
static CONNECTION_SPECIFIC_FIELDS: [HeaderName; 6] = [
    CONNECTION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
];

struct Exchange {
    stream: Arc<Stream>,
    method: Method,
    target: Option<PathAndQuery>,
}

impl Drop for Exchange {
    fn drop(&mut self) {
        self.stream.finish();
    }
}

/// A request as its connection accepted it. The head is boxed, since it is moved a dozen times on the
/// way to its handler.
pub(super) struct AcceptedRequest {
    pub(super) head: Box<Parts>,
    pub(super) upload: Option<UploadReader>,
}

struct StreamClient<'a> {
    state: &'a ConnectionState,
    stream: &'a Arc<Stream>,
}

impl ClientConnection for StreamClient<'_> {
    fn peer_addr(&self) -> Option<SocketAddr> {
        self.state.peer_addr
    }

    fn body_limit(&self) -> usize {
        self.state.context.limits.max_body_size
    }

    fn is_disconnected(&self) -> bool {
        self.stream.is_reset()
    }

    fn get_probe(&self) -> Arc<dyn ClientProbe> {
        Arc::new(StreamProbe(self.stream.clone()))
    }
}

/// With a `refusal`, that is sent in place of calling the handler.
pub(super) fn serve_stream(
    state: &Arc<ConnectionState>,
    AcceptedRequest { mut head, upload }: AcceptedRequest,
    respond: SendResponse<Bytes>,
    refusal: Option<Reply>,
) {
    let exchange = Exchange {
        stream: Stream::new(state, respond),
        method: head.method.clone(),
        target: head.uri.path_and_query().cloned(),
    };
    let stream = &exchange.stream;
    // The client cancelled the request while it was queued.
    if stream.is_reset() {
        return;
    }
    let upload_monitor = upload
        .as_ref()
        .map(|reader| reader.create_monitor(&head.headers));
    let validation = request_head::validate_and_normalize(&mut head, &state.context.limits);
    let mut reply = match validation.err().map(report_refusal).or(refusal) {
        Some(refusal) => {
            drop(upload);
            refusal
        }
        None => {
            let body = request_body::create_body(upload, &head.headers, stream);
            let client = StreamClient { state, stream };
            let mut incoming = Incoming::from_parts(head, &client, body);
            let call = AssertUnwindSafe(|| state.context.dispatcher.dispatch(&mut incoming));
            catch_unwind(call).unwrap_or_else(|panic| exchange.reporter().report_panic(&*panic))
        }
    };
    if let Some(monitor) = upload_monitor.filter(|_| reply.status.is_success()) {
        monitor.wait_until_discarded();
    }
    if reply.status == StatusCode::INTERNAL_SERVER_ERROR {
        exchange.reporter().report_caught_panic(&mut reply);
    }
    let mut lifetime;
    (reply.body, lifetime) = reply.body.split_lifetime();
    let _entered = lifetime.enter_span();
    if let Err(error) = exchange.respond(reply, &mut lifetime) {
        exchange.reporter().report_body_error(&error, &mut lifetime);
        exchange.stream.reset(match error {
            BodyWriteError::Producer(_) => Reason::INTERNAL_ERROR,
            BodyWriteError::Client | BodyWriteError::RequestBody => Reason::CANCEL,
        });
    }
}

impl Exchange {
    #[inline(never)]
    fn respond(&self, mut reply: Reply, lifetime: &mut BodyLifetime) -> Result<(), BodyWriteError> {
        if reply.status.is_informational() {
            reply = self.reporter().report_internal_error(
                "a 1xx status is not a final response, and HTTP/2 has no upgrade",
            );
        }
        let (length, is_last) = match select_framing(&reply, &self.method) {
            ReplyFraming::HeadOnly(length) => (length, true),
            ReplyFraming::WithBody(length) => (length, matches!(reply.body.as_bytes(), Some([]))),
        };
        let body = mem::take(&mut reply.body);
        let result = self.stream.send_head(build_head(reply, length), is_last);
        result.map_err(|_| BodyWriteError::Client)?;
        if is_last {
            return Ok(());
        }
        response_body::send_body(&self.stream, body, length, lifetime)
    }

    fn reporter(&self) -> ErrorReporter<'_> {
        ErrorReporter {
            method: &self.method,
            path: self.target.as_ref().map_or("", PathAndQuery::path),
        }
    }
}

fn build_head(mut reply: Reply, length: Option<u64>) -> Response<()> {
    let mut head = Response::new(());
    *head.status_mut() = reply.status;
    let headers = head.headers_mut();
    if reply.headers().is_some() {
        *headers = mem::take(reply.headers_mut());
        for name in CONNECTION_SPECIFIC_FIELDS.iter().chain([&CONTENT_LENGTH]) {
            headers.remove(name);
        }
    } else if let Some(content_type) = reply.content_type() {
        headers.insert(CONTENT_TYPE, content_type.clone());
    }
    if let Some(length) = length {
        headers.insert(CONTENT_LENGTH, length.into());
    }
    add_date(headers);
    head
}

fn add_date(headers: &mut HeaderMap) {
    thread_local! {
        // Boxed, because thread-locals take room at the top of every coroutine's stack.
        static CACHE: RefCell<Option<Box<(DateCache, HeaderValue)>>> = const { RefCell::new(None) };
    }
    headers.entry(DATE).or_insert_with(|| {
        CACHE.with_borrow_mut(|cache| {
            let create_cache = || Box::new((DateCache::new(), HeaderValue::from_static("")));
            let (date, value) = &mut **cache.get_or_insert_with(create_cache);
            let text = date.get_line()["date:".len()..].trim_ascii();
            if value != text {
                *value = HeaderValue::from_bytes(text).expect("a date is a valid value");
            }
            value.clone()
        })
    });
}
