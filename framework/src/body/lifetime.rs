//! What lasts until a response body ends: a layer's permit, span and log line, and the metrics.
//!
//! A layer returns before its response's body is produced, so it attaches a callback to the body,
//! in a [`BodyLifetime`]. The callbacks run exactly once, when the lifetime is dropped, so they
//! also run for a body that is replaced, never sent or interrupted by a panic. Whoever consumes the
//! body enters the span, and records why the body ended early.
//!
//! A protocol detaches the lifetime, sends the plain body by its fastest path, and records what
//! only it can see, such as a wrong `Content-Length`. Any other consumer goes through
//! [`TrackedBody`].

use std::io::{self, Read, Write};
use std::{mem, thread};

use http::HeaderMap;
use tracing::Span;
use tracing::span::EnteredSpan;

use super::{Body, BodyKind, BodySource, CHUNK_SIZE};
use crate::log::ErrorChain;

/// How a response body ended.
#[derive(Debug, Default)]
pub(crate) enum BodyOutcome {
    /// It was sent in full, or was not needed, as for `HEAD`.
    #[default]
    Complete,
    /// The client disconnected or stalled.
    Disconnected,
    /// Its producer failed, with this cause.
    Failed(String),
}

type EndCallback = Box<dyn FnOnce(&BodyOutcome) + Send>;

#[derive(Default)]
pub(crate) struct BodyLifetime {
    /// The innermost layer's first.
    callbacks: Vec<EndCallback>,
    outcome: BodyOutcome,
    /// The innermost layer's.
    span: Option<Span>,
}

/// `body` is declared first, so its resources are released before the callbacks run.
#[derive(Default)]
pub(crate) struct TrackedBody {
    body: Body,
    lifetime: BodyLifetime,
}

impl BodyLifetime {
    pub(crate) fn enter_span(&self) -> Option<EnteredSpan> {
        self.span.clone().map(Span::entered)
    }

    /// Runs the callbacks with `outcome`, unless they have run.
    pub(crate) fn end(&mut self, outcome: BodyOutcome) {
        mem::take(self).outcome = outcome;
    }
}

impl Drop for BodyLifetime {
    fn drop(&mut self) {
        if self.callbacks.is_empty() {
            return;
        }
        if thread::panicking() {
            self.outcome = BodyOutcome::Failed("panicked".to_owned());
        }
        for callback in self.callbacks.drain(..) {
            callback(&self.outcome);
        }
    }
}

impl Body {
    /// Calls `callback` when this response body ends. A body that fits in one write has ended
    /// already, so the common response needs no allocation.
    #[inline]
    pub(crate) fn call_on_end(&mut self, callback: impl FnOnce(&BodyOutcome) + Send + 'static) {
        if self.is_small() {
            callback(&BodyOutcome::Complete);
        } else {
            self.track_lifetime().callbacks.push(Box::new(callback));
        }
    }

    /// Produces this body in `span`, unless an inner layer has set one.
    pub(crate) fn set_span(&mut self, span: &Span) {
        if !self.is_small() && !span.is_disabled() {
            self.track_lifetime()
                .span
                .get_or_insert_with(|| span.clone());
        }
    }

    /// Separates the plain body from its lifetime, which is empty if no layer needs one.
    #[inline]
    pub(crate) fn split_lifetime(self) -> (Body, BodyLifetime) {
        match self.0 {
            BodyKind::Tracked(tracked) => (tracked.body, tracked.lifetime),
            kind => (Body(kind), BodyLifetime::default()),
        }
    }

    /// Replaces the body with what `wrap_body` makes of it, which inherits its lifetime.
    pub(crate) fn wrap_within_lifetime(self, wrap_body: impl FnOnce(Body) -> Body) -> Body {
        match self.0 {
            BodyKind::Tracked(mut tracked) => {
                tracked.body = wrap_body(mem::take(&mut tracked.body));
                Body(BodyKind::Tracked(tracked))
            }
            kind => wrap_body(Body(kind)),
        }
    }

    #[inline]
    fn is_small(&self) -> bool {
        self.as_bytes()
            .is_some_and(|bytes| bytes.len() <= CHUNK_SIZE)
    }

    fn track_lifetime(&mut self) -> &mut BodyLifetime {
        if !matches!(self.0, BodyKind::Tracked(_)) {
            let (body, lifetime) = (mem::take(self), BodyLifetime::default());
            self.0 = BodyKind::Tracked(Box::new(TrackedBody { body, lifetime }));
        }
        match &mut self.0 {
            BodyKind::Tracked(tracked) => &mut tracked.lifetime,
            _ => unreachable!("the body was just wrapped"),
        }
    }
}

impl TrackedBody {
    /// Not inlined, which would make `Body::as_bytes` recursive.
    #[inline(never)]
    pub(super) fn as_bytes(&self) -> Option<&[u8]> {
        self.body.as_bytes()
    }

    pub(super) fn write_with_trailers(
        mut self,
        output: &mut dyn Write,
    ) -> io::Result<Option<HeaderMap>> {
        let _entered = self.lifetime.enter_span();
        let mut output = ErrorTrackingWriter {
            inner: output,
            has_failed: false,
        };
        let result = mem::take(&mut self.body).write_with_trailers(&mut output);
        self.lifetime.end(match &result {
            _ if output.has_failed => BodyOutcome::Disconnected,
            Err(error) => BodyOutcome::Failed(ErrorChain(error).to_string()),
            Ok(_) => BodyOutcome::Complete,
        });
        result
    }

    /// A body of another kind that ends this one's lifetime as it is read.
    pub(super) fn into_readable(self: Box<Self>) -> BodyKind {
        match self.body.0 {
            // A producer runs as a task, which may outlive its reader.
            BodyKind::Stream(_) => {
                Body::stream(|output| self.write_with_trailers(output).map(drop)).0
            }
            _ => BodyKind::Source(self),
        }
    }
}

impl Read for TrackedBody {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let _entered = self.lifetime.enter_span();
        let result = self.body.read(buffer);
        match &result {
            Ok(0) if !buffer.is_empty() => self.lifetime.end(BodyOutcome::Complete),
            Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                let cause = ErrorChain(error).to_string();
                self.lifetime.end(BodyOutcome::Failed(cause));
            }
            _ => {}
        }
        result
    }
}

impl BodySource for TrackedBody {
    fn remaining(&self) -> Option<u64> {
        self.body.exact_len()
    }

    fn take_trailers(&mut self) -> Option<HeaderMap> {
        self.body.take_trailers()
    }
}

/// Tells a failure of the consumer from one of the producer.
struct ErrorTrackingWriter<'a> {
    inner: &'a mut dyn Write,
    has_failed: bool,
}

impl Write for ErrorTrackingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.inner
            .write(bytes)
            .inspect_err(|_| self.has_failed = true)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush().inspect_err(|_| self.has_failed = true)
    }
}
