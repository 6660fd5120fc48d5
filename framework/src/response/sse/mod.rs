//! Server-sent events.

mod abandoned;
mod event;
mod pump;

use std::time::Duration;

pub use event::Event;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, StatusCode};

use super::{HttpError, HttpErrorKind, into_response_by_reply};
use crate::refusal::{RefusalReason, count_refusal};
use crate::{Body, BoxError};

/// A stream of events, from an iterator or the receiving end of a channel.
///
/// Each event is sent as soon as it is produced, and a comment after every 15 idle seconds. The source
/// runs in a task of its own.
///
/// When the client disconnects or the server shuts down, the response ends at once, even if the
/// source is blocked. The source's task is then cancelled, and the source is dropped when its `next`
/// returns. Until then it does not count against `max_coroutines`, and shutdown does not wait for it.
/// While 65,536 such sources are blocked, a new stream gets 503.
///
/// ```
/// use std::{thread, time::Duration};
/// use tambour::response::sse::{Event, Sse};
/// use tambour::{Router, routing::get, test::TestClient};
///
/// let countdown = || {
///     Sse::new((1..=2).rev().map(|count| {
///         thread::sleep(Duration::from_millis(10));
///         Event::default().data(count.to_string())
///     }))
/// };
/// let client = TestClient::new(Router::new().route("/", get(countdown)));
/// assert_eq!(client.get("/").send().text(), "data: 2\n\ndata: 1\n\n");
/// ```
#[derive(Debug)]
#[must_use]
pub struct Sse<I> {
    events: I,
    keep_alive: KeepAlive,
}

impl<I: IntoIterator<Item: IntoEvent> + Send + 'static> Sse<I> {
    /// Sends `events`, which are [`Event`]s or `Result`s of them. An error aborts the stream.
    pub fn new(events: I) -> Self {
        Self {
            events,
            keep_alive: KeepAlive::new(),
        }
    }

    /// Sets what is sent while the stream is idle.
    pub fn keep_alive(self, keep_alive: KeepAlive) -> Self {
        Self { keep_alive, ..self }
    }
}

into_response_by_reply!([I: IntoIterator<Item: IntoEvent> + Send + 'static] Sse<I>, |sse| {
    if abandoned::is_limit_reached() {
        count_refusal(RefusalReason::ResourceShortage);
        let message = "too many event sources are still blocked after their clients disconnected";
        let error = HttpError::new(StatusCode::SERVICE_UNAVAILABLE, HttpErrorKind::Overloaded, message);
        return ([(RETRY_AFTER, 1)], error).into_reply();
    }
    let headers = [
        (CONTENT_TYPE, HeaderValue::from_static("text/event-stream")),
        (CACHE_CONTROL, HeaderValue::from_static("no-cache")),
        // nginx would otherwise buffer events until its buffer fills.
        (HeaderName::from_static("x-accel-buffering"), HeaderValue::from_static("no")),
    ];
    (headers, Body::stream(move |writer| pump::write_events(sse.events, &sse.keep_alive, writer))).into_reply()
});

/// An item of an [`Sse`] stream: an [`Event`], or a `Result` of one.
pub trait IntoEvent: Send + 'static {
    /// The event, or the error that ends the stream.
    fn into_event(self) -> Result<Event, BoxError>;
}

impl IntoEvent for Event {
    fn into_event(self) -> Result<Event, BoxError> {
        Ok(self)
    }
}

impl<E: Into<BoxError> + Send + 'static> IntoEvent for Result<Event, E> {
    fn into_event(self) -> Result<Event, BoxError> {
        self.map_err(Into::into)
    }
}

/// What an idle stream sends, so that proxies keep it open and a disconnect is detected.
#[derive(Clone, Debug)]
#[must_use]
pub struct KeepAlive {
    interval: Duration,
    event: Event,
}

impl KeepAlive {
    /// An empty comment every 15 seconds.
    pub fn new() -> Self {
        Self {
            interval: Duration::from_secs(15),
            event: Event::default().comment(""),
        }
    }

    /// Sets the idle time after which a keep-alive is sent.
    pub fn interval(self, interval: Duration) -> Self {
        Self { interval, ..self }
    }

    /// Sets the text of the comment.
    pub fn text(self, text: impl AsRef<str>) -> Self {
        self.event(Event::default().comment(text))
    }

    /// Sends `event` instead of a comment.
    pub fn event(self, event: Event) -> Self {
        Self { event, ..self }
    }
}

impl Default for KeepAlive {
    fn default() -> Self {
        Self::new()
    }
}
