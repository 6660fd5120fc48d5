//! A request that is served in a task of its own, so that the caller can stop waiting for it.
//!
//! A handler cannot be interrupted, and the outer layers' frames are below it on the stack. For
//! those layers to return while it runs, it needs another stack and other thread-locals.

use std::panic::resume_unwind;
use std::time::Duration;

use tambour_reactor::metrics::begin_operation;
use tambour_reactor::{Cancelled, JoinHandle, MonotonicTime, is_cancelled, spawn_child};
use tracing::Span;

use crate::Reply;
use crate::request::Routed;
use crate::response::IntoResponse;
use crate::timed_out::{TimedOutEntry, TimedOutSet, collect_timed_out};

/// The task inherits the caller's route label, span, priority and cancellation.
pub(crate) struct HandlerTask {
    /// It also returns the handlers that timed out inside it.
    task: JoinHandle<(Reply, TimedOutSet)>,
    route_name: &'static str,
    start_time: MonotonicTime,
}

impl HandlerTask {
    /// Moves the request out of `routed`. If the task is cancelled before it starts, `serve` is
    /// never called.
    pub(crate) fn spawn(
        routed: &mut Routed<'_, '_>,
        serve: impl FnOnce(&mut Routed<'_, '_>) -> Reply + Send + 'static,
    ) -> Self {
        let (pattern, span) = (routed.get_pattern(), Span::current());
        let (serve, start_time) = (routed.detach(serve), MonotonicTime::now());
        let task = spawn_child(move || {
            if is_cancelled() {
                return (Cancelled.into_reply(), TimedOutSet::default());
            }
            if let Some(pattern) = pattern {
                begin_operation(&pattern.route);
            }
            span.in_scope(|| collect_timed_out(serve))
        });
        Self {
            task,
            route_name: pattern.map_or("", |pattern| pattern.text),
            start_time,
        }
    }

    /// Returns the reply, or `timeout` after the spawn abandons the task and returns `None`.
    pub(crate) fn join_or_abandon(self, timeout: Duration) -> Option<Reply> {
        let result = match self.task.is_finished() {
            true => Ok(self.task.join()),
            false => self
                .task
                .join_timeout(self.start_time + timeout - MonotonicTime::now()),
        };
        match result {
            Ok(result) => {
                let (reply, nested_handlers) = result.unwrap_or_else(|panic| resume_unwind(panic));
                nested_handlers.report_to_caller();
                Some(reply)
            }
            Err(task) => {
                Self { task, ..self }.abandon(timeout);
                None
            }
        }
    }

    /// Cancels the task, which has run for `timeout`. Until it ends, it is listed as timed out and
    /// counts against the caller's limits.
    #[cold]
    pub(crate) fn abandon(self, timeout: Duration) {
        self.task.cancel();
        let entry = TimedOutEntry::new(self.route_name, self.task.get_coroutine_id(), timeout);
        self.task.on_finish(move |result| {
            let nested_handlers = result.map(|(_, handlers)| handlers).unwrap_or_default();
            nested_handlers.drop_after_handlers(entry.finish());
        });
    }
}
