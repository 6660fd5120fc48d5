//! One request and its response.
//!
//! A request whose body is already buffered takes [`Exchange::serve_buffered`], which allocates
//! nothing and only appends to the output buffer. Any other takes [`Exchange::serve_streaming`],
//! which moves the read side into the request's `Body`, and afterwards decides from the unread part
//! whether the connection can be reused. Both return a [`ConnectionAction`].

use std::any::Any;
use std::io::IoSlice;
use std::iter;
use std::panic::{AssertUnwindSafe, catch_unwind};

use http::{HeaderMap, StatusCode, Version};

use super::buffers::{OUTPUT_BUFFER_SIZE, Output};
use super::decode::{DecodedRequest, Framing};
use super::encode::{BodyLength, Persistence, encode_trailers, has_connection_close};
use super::request_body::{BodyReader, ReaderSlot};
use super::response_body::send_body;
use crate::body::{Body, BodyOutcome};
use crate::proto::common::current_client::set_current_client;
use crate::proto::common::reply_rules::{
    BodyWriteError, ReplyFraming, is_body_sent, select_framing,
};
use crate::proto::common::report::ErrorReporter;
use crate::proto::common::syntax::split_list;
use crate::proto::common::{ClientConnection, Incoming, ProtocolContext, Reply};
use crate::proto::upgrade::{OnUpgrade, UpgradeCallback};
use crate::transport::{BlockingWriter, Transport, reset_connection};

/// An unread body up to this length is discarded to keep the connection; a longer one closes it.
const MAX_DISCARD_LEN: u64 = 256 * 1024;

/// The same once a response has promised to keep the connection. A chunked body may turn out to be
/// longer than it seemed at that time, or endless.
const MAX_DISCARD_LEN_AFTER_RESPONSE: u64 = 4 * MAX_DISCARD_LEN;

/// What to do with the connection after a response.
pub(super) enum ConnectionAction {
    Reuse,
    /// The client will send nothing more.
    Close,
    /// The client may still be sending, so the close must linger.
    Linger,
    /// Nothing more can be sent.
    Abort,
    Upgrade(UpgradeCallback),
}

pub(super) struct Exchange<'a, T> {
    pub(super) context: &'a ProtocolContext,
    pub(super) client: &'a dyn ClientConnection,
    pub(super) writer: BlockingWriter<'a, T>,
    pub(super) request: &'a DecodedRequest<'a>,
    pub(super) output: &'a mut Output,
}

impl<'a, T: Transport + Clone> Exchange<'a, T> {
    /// Serves a request whose whole `body` has arrived.
    #[inline]
    pub(super) fn serve_buffered(&mut self, body: &[u8], has_more_input: bool) -> ConnectionAction {
        // One `catch_unwind` around both steps lets the reply be encoded without being moved.
        let mut has_handler_returned = false;
        let result = catch_unwind(AssertUnwindSafe(|| {
            let mut reply = self.call_handler(body, Body::empty());
            has_handler_returned = true;
            self.respond(&mut reply, has_more_input || !self.context.is_draining())
        }));
        let action =
            result.unwrap_or_else(|panic| self.handle_panic(&*panic, has_handler_returned));
        self.skip_needless_linger(action, has_more_input)
    }

    #[cold]
    #[inline(never)]
    fn handle_panic(
        &mut self,
        panic: &(dyn Any + Send),
        has_handler_returned: bool,
    ) -> ConnectionAction {
        let mut reply = self.reporter().report_panic(panic);
        if has_handler_returned {
            // Part of a response may have been written.
            ConnectionAction::Linger
        } else {
            self.respond_out_of_line(&mut reply, true)
        }
    }

    /// Sends `reply` in place of calling the handler, and returns how much of `input` was the body.
    #[cold]
    #[inline(never)]
    pub(super) fn refuse(
        &mut self,
        mut reply: Box<Reply>,
        input: &[u8],
    ) -> (ConnectionAction, usize) {
        let body_len = match self.request.framing {
            Framing::Length(length) if length <= input.len() as u64 => Some(length as usize),
            _ => None,
        };
        let is_reusable = body_len.is_some() && !self.context.is_draining();
        (
            self.respond_out_of_line(&mut reply, is_reusable),
            body_len.unwrap_or(0),
        )
    }

    /// A client that requested the close, and whose input has all been read, will send nothing more.
    #[inline]
    fn skip_needless_linger(
        &self,
        action: ConnectionAction,
        has_more_input: bool,
    ) -> ConnectionAction {
        match action {
            ConnectionAction::Linger if !self.request.keep_alive && !has_more_input => {
                ConnectionAction::Close
            }
            action => action,
        }
    }

    /// Serves a request whose body starts with `buffered_body`. Also returns the input that was read
    /// after the end of the body.
    #[inline(never)]
    pub(super) fn serve_streaming(&mut self, buffered_body: &[u8]) -> (ConnectionAction, Vec<u8>) {
        // Flush earlier responses first: the body may wait for the client, or send `100 Continue`,
        // from any thread.
        if self.writer.flush(&mut self.output.bytes).is_err() {
            return (ConnectionAction::Abort, Vec::new());
        }
        let transport = self.writer.transport.clone();
        let (slot, body) =
            ReaderSlot::new(transport, self.request, buffered_body, &self.context.limits);
        let result = catch_unwind(AssertUnwindSafe(|| self.call_handler(&[], body)));
        let reply = result.unwrap_or_else(|panic| self.reporter().report_panic(&*panic));
        self.finish_streaming(&slot, reply)
    }

    /// Responds, and consumes the part of the request body that the handler did not read.
    #[inline(never)]
    fn finish_streaming(
        &mut self,
        slot: &ReaderSlot<T>,
        mut reply: Reply,
    ) -> (ConnectionAction, Vec<u8>) {
        let mut reader = slot.try_take_reader();
        let is_reusable = match &mut reader {
            // A client that never got `100 Continue` may or may not send the body.
            Some(reader) => self.check_unread_body(reader, !slot.is_continue_pending(), &mut reply),
            None => {
                if slot.send_continue(&self.writer).is_err() {
                    return (ConnectionAction::Abort, Vec::new());
                }
                // A streamed reply probably owns the request body, and returns the reader when it
                // ends. Any other owner would delay the client's next request.
                reply.body.as_bytes().is_none()
            }
        };
        self.writer.discards_input = reader.is_some() && !is_reusable;
        let action =
            self.respond_out_of_line(&mut reply, is_reusable && !self.context.is_draining());
        drop(reply);
        if matches!(action, ConnectionAction::Abort)
            || self.writer.flush(&mut self.output.bytes).is_err()
        {
            return (ConnectionAction::Abort, Vec::new());
        }
        let Some(mut reader) = reader.or_else(|| self.wait_for_reader(slot, &action)) else {
            reset_connection(self.writer.transport.socket());
            return (ConnectionAction::Abort, Vec::new());
        };
        if matches!(
            action,
            ConnectionAction::Reuse | ConnectionAction::Upgrade(_)
        ) {
            reader.discard(MAX_DISCARD_LEN_AFTER_RESPONSE);
        }
        if !reader.is_done() {
            return (ConnectionAction::Linger, Vec::new());
        }
        let trailing_input = reader.into_trailing_input();
        (
            self.skip_needless_linger(action, !trailing_input.is_empty()),
            trailing_input,
        )
    }

    /// Returns whether the connection is reusable. Replaces `reply` if the request body is invalid.
    fn check_unread_body(
        &self,
        reader: &mut BodyReader<T>,
        is_body_expected: bool,
        reply: &mut Reply,
    ) -> bool {
        // Success is not reported for a request whose chunk framing may still prove invalid.
        let needs_validation =
            self.request.framing == Framing::Chunked && reply.status.as_u16() < 400;
        // A large response could deadlock with a client that reads only after its upload.
        let is_large = reply
            .body
            .exact_len()
            .is_none_or(|len| len > OUTPUT_BUFFER_SIZE as u64);
        if is_body_expected && (needs_validation || is_large) {
            reader.discard(MAX_DISCARD_LEN);
        }
        if let Some(error) = reader.failure {
            if reply.status != error.status {
                *reply = Reply::text(error.status, error.reason);
            }
            return false;
        }
        reader.is_done() || (is_body_expected && reader.estimate_unread_len() <= MAX_DISCARD_LEN)
    }

    fn wait_for_reader(
        &self,
        slot: &ReaderSlot<T>,
        action: &ConnectionAction,
    ) -> Option<BodyReader<T>> {
        if matches!(action, ConnectionAction::Linger) {
            self.writer.transport.shutdown_write();
        }
        slot.wait_for_reader(self.context.limits.stall_timeout)
    }

    #[inline(always)]
    fn call_handler(&mut self, buffered_body: &[u8], body: Body) -> Reply {
        let mut incoming = Incoming::new(&self.request.head, self.client, buffered_body, body);
        let dispatch = || self.context.dispatcher.dispatch(&mut incoming);
        self.writer
            .transport
            .defer_write(&mut self.output.bytes, dispatch)
    }

    #[cold]
    #[inline(never)]
    fn report_caught_panic(&self, reply: &mut Reply) {
        self.reporter().report_caught_panic(reply);
    }

    /// [`Self::respond`] for the slow paths, so that only one copy of it is inlined.
    #[inline(never)]
    fn respond_out_of_line(&mut self, reply: &mut Reply, is_reusable: bool) -> ConnectionAction {
        self.respond(reply, is_reusable)
    }

    /// Encodes `reply` into the output buffer, or sends it if it does not fit.
    #[inline(always)]
    fn respond(&mut self, reply: &mut Reply, is_reusable: bool) -> ConnectionAction {
        if reply.status == StatusCode::INTERNAL_SERVER_ERROR {
            self.report_caught_panic(reply);
        }
        let is_reusable = is_reusable && self.request.keep_alive && !has_connection_close(reply);
        let has_body = is_body_sent(reply.status, &self.request.head.method);
        let Some(bytes) = reply.body.as_bytes().filter(|_| has_body) else {
            return self.respond_without_buffered_body(reply, is_reusable);
        };
        let action = self.encode_head(reply, BodyLength::Exact(bytes.len() as u64), is_reusable);
        let output = &mut self.output.bytes;
        if output.len() + bytes.len() <= OUTPUT_BUFFER_SIZE {
            output.extend_from_slice(bytes);
            return action;
        }
        self.send_large_body(reply, action)
    }

    /// Sends the output buffer, followed by `reply`'s buffered body, which does not fit in it.
    #[inline(never)]
    fn send_large_body(&mut self, reply: &mut Reply, action: ConnectionAction) -> ConnectionAction {
        let (output, bytes) = (
            &mut self.output.bytes,
            reply.body.as_bytes().unwrap_or_default(),
        );
        let result = self
            .writer
            .write_all(&mut [IoSlice::new(output), IoSlice::new(bytes)]);
        output.clear();
        if result.is_ok() {
            return action;
        }
        let (_, mut lifetime) = std::mem::take(&mut reply.body).split_lifetime();
        lifetime.end(BodyOutcome::Disconnected);
        ConnectionAction::Abort
    }

    #[inline(always)]
    fn encode_head(
        &mut self,
        reply: &Reply,
        length: BodyLength,
        is_reusable: bool,
    ) -> ConnectionAction {
        let (persistence, action) = match (is_reusable, self.request.head.version) {
            (true, Version::HTTP_11) => (Persistence::Implied, ConnectionAction::Reuse),
            (true, _) => (Persistence::KeepAlive, ConnectionAction::Reuse),
            (false, _) => (Persistence::Close, ConnectionAction::Linger),
        };
        self.output.write_head(reply, length, persistence);
        action
    }

    #[inline(never)]
    fn respond_without_buffered_body(
        &mut self,
        reply: &mut Reply,
        is_reusable: bool,
    ) -> ConnectionAction {
        if reply.status.is_informational() {
            return self.switch_protocols(reply, is_reusable);
        }
        let length = match select_framing(reply, &self.request.head.method) {
            ReplyFraming::HeadOnly(length) => {
                length.map_or(BodyLength::Unspecified, BodyLength::Exact)
            }
            ReplyFraming::WithBody(length) => return self.stream_body(reply, length, is_reusable),
        };
        let action = self.encode_head(reply, length, is_reusable);
        self.flush_if_full(action)
    }

    /// Bounds the output buffer of a client that pipelines and never reads.
    fn flush_if_full(&mut self, action: ConnectionAction) -> ConnectionAction {
        let output = &mut self.output.bytes;
        if output.len() > OUTPUT_BUFFER_SIZE && self.writer.flush(output).is_err() {
            return ConnectionAction::Abort;
        }
        action
    }

    fn stream_body(
        &mut self,
        reply: &mut Reply,
        length: Option<u64>,
        is_reusable: bool,
    ) -> ConnectionAction {
        let length = match (length, self.request.head.version) {
            (Some(length), _) => BodyLength::Exact(length),
            (None, Version::HTTP_11) => BodyLength::Chunked,
            (None, _) => BodyLength::Unspecified,
        };
        let is_close_delimited = length == BodyLength::Unspecified;
        let action = self.encode_head(reply, length, is_reusable && !is_close_delimited);
        let socket = self.writer.transport.socket();

        let _client = (!matches!(length, BodyLength::Exact(_)))
            .then(|| set_current_client(self.client.get_probe()));
        let _tracked = is_close_delimited.then(|| self.context.track_close_delimited(socket));
        let (body, mut lifetime) = std::mem::take(&mut reply.body).split_lifetime();
        let _entered = lifetime.enter_span();
        let head = &self.request.head;
        let encode_accepted_trailers = |trailers: HeaderMap| {
            let mut lines = head.field_lines();
            let mut codings = iter::from_fn(|| lines.find_value("te")).flat_map(split_list);
            let is_accepted = codings.any(|coding| coding.eq_ignore_ascii_case(b"trailers"));
            let headers = reply.headers().filter(|_| is_accepted);
            headers.map_or_else(Vec::new, |headers| encode_trailers(&trailers, headers))
        };
        let Err(error) = send_body(
            &self.writer,
            &mut self.output.bytes,
            body,
            length,
            &mut lifetime,
            encode_accepted_trailers,
        ) else {
            return self.flush_if_full(action);
        };
        self.reporter().report_body_error(&error, &mut lifetime);
        if is_close_delimited || matches!(error, BodyWriteError::Client) {
            reset_connection(socket);
            return ConnectionAction::Abort;
        }
        ConnectionAction::Linger
    }

    #[cold]
    fn switch_protocols(&mut self, reply: &Reply, is_reusable: bool) -> ConnectionAction {
        let upgrade = reply
            .extensions()
            .and_then(|extensions| extensions.get::<OnUpgrade>());
        match upgrade.and_then(OnUpgrade::take_callback) {
            Some(callback) if reply.status == StatusCode::SWITCHING_PROTOCOLS => {
                self.output
                    .write_head(reply, BodyLength::Unspecified, Persistence::Implied);
                ConnectionAction::Upgrade(callback)
            }
            _ => {
                let cause = "a 1xx status is not a final response, except 101 with an OnUpgrade";
                self.respond_out_of_line(
                    &mut self.reporter().report_internal_error(cause),
                    is_reusable,
                )
            }
        }
    }

    fn reporter(&self) -> ErrorReporter<'a> {
        let head = &self.request.head;
        ErrorReporter {
            method: &head.method,
            path: &head.target[..head.path_len],
        }
    }
}
