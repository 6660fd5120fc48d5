//! The server's admission control, as the protocols call it before each handler.

use std::task::Waker;

use http::Method;
use tambour_reactor::QueueOptions;

use super::Reply;

/// Decides when each request of a server starts.
pub(crate) trait Admission: Send + Sync + 'static {
    /// False while every request starts at once. It only loads from memory that is rarely written.
    fn is_active(&self) -> bool;

    /// `None` if the handler may start now. The waker is woken when a suspension ends.
    fn admit(
        &self,
        method: &Method,
        path: &str,
        create_waker: &dyn Fn() -> Waker,
    ) -> Option<Box<dyn QueuedRequest>>;
}

/// A request's state in admission control. Drop it when the response has ended or the client has
/// disconnected, so that its capacity passes to the next request.
pub(crate) trait QueuedRequest: Send {
    /// Call it from the job that would run the handler, until it returns `Start` or `Refuse`.
    fn poll(&mut self, is_peer_closed: bool) -> AdmissionStep;

    /// Whether `poll` would return `Suspend` again.
    #[cfg(feature = "http2")]
    fn is_suspended(&self) -> bool;
}

pub(crate) enum AdmissionStep {
    Start,
    /// Release the coroutine, and poll again after a wake or when the peer closes.
    Suspend,
    /// Release the coroutine, and poll again from a job with these options.
    Enqueue(QueueOptions),
    /// Send this reply. If it has `Connection: close`, end the connection.
    Refuse(Reply),
}
