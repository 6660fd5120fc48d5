//! A task that has a [`JoinHandle`] before its runtime exists.

use super::join::{self, JoinHandle};
use super::priority::Priority;
use crate::diagnostics::panic::run_logging_panic;
use crate::scheduler::job::{JobOptions, box_closure};
use crate::scheduler::{Scheduler, retain_or_default};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fmt, panic};
use tambour_coroutine::State;

/// A task that has not been given to a runtime. If it is dropped, its closure never runs and
/// [`JoinHandle::join`] fails.
pub struct PreparedTask {
    body: Option<Box<dyn FnOnce() -> State + Send>>,
    is_started: Arc<AtomicBool>,
}

impl PreparedTask {
    /// Wraps `f`, and returns the task with its handle.
    pub fn new<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> (Self, JoinHandle<T>) {
        let is_started = Arc::new(AtomicBool::new(false));
        let should_run = is_started.clone();
        let run_if_started = move || match should_run.load(Relaxed) {
            true => f(),
            false => panic::resume_unwind(Box::new(
                "the task's server stopped before the task started",
            )),
        };
        let (body, handle) = join::create_task(|| run_logging_panic(run_if_started), None);
        (
            Self {
                body: Some(Box::new(body)),
                is_started,
            },
            handle,
        )
    }

    pub(crate) fn submit(mut self, scheduler: &Scheduler) {
        self.is_started.store(true, Relaxed);
        let body = self
            .body
            .take()
            .expect("only `submit` and `drop` take the body");
        let job = box_closure(JobOptions::new(Priority::Normal.to_class()), body);
        retain_or_default(Some(scheduler), &job.options).submit(job);
    }
}

impl Drop for PreparedTask {
    fn drop(&mut self) {
        if let Some(body) = self.body.take() {
            body();
        }
    }
}

impl fmt::Debug for PreparedTask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreparedTask").finish_non_exhaustive()
    }
}
