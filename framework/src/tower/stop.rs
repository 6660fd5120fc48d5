//! When a request's future or response body is dropped before it completes.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;

use tambour_reactor::{
    CancellationToken, Handle, MonotonicTime, Wait, WaitOutcome, get_cached_time,
    get_shutdown_token, is_cancelled,
};

use crate::proto::common::ClientProbe;
use crate::tokio::{Parker, block_on_with};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum StopReason {
    Cancelled,
    Disconnected,
    Draining,
    DeadlineExceeded,
}

impl From<StopReason> for io::Error {
    fn from(reason: StopReason) -> Self {
        match reason {
            StopReason::Cancelled => tambour_reactor::Cancelled.into(),
            StopReason::DeadlineExceeded => ErrorKind::TimedOut.into(),
            StopReason::Disconnected | StopReason::Draining => ErrorKind::BrokenPipe.into(),
        }
    }
}

/// The events that stop a pending future. Cancellation of the calling task always does.
#[derive(Clone, Default)]
pub(super) struct StopConditions {
    /// The connection or stream of the request, if it has one.
    pub(super) probe: Option<Arc<dyn ClientProbe>>,
    pub(super) on_disconnect: bool,
    /// Set for work that has no end of its own, which shutdown must not wait for.
    pub(super) shutdown_token: Option<CancellationToken>,
    pub(super) deadline: Option<MonotonicTime>,
}

impl StopConditions {
    /// Also stops when the caller's server starts to shut down.
    pub(super) fn with_shutdown(mut self) -> Self {
        let token = Handle::current().map(|runtime| get_shutdown_token(&runtime).clone());
        self.shutdown_token = Some(token.unwrap_or_default());
        self
    }

    #[inline]
    pub(super) fn block_on<F: Future>(&self, future: Pin<&mut F>) -> Result<F::Output, StopReason> {
        block_on_with(future, |parker| match &self.shutdown_token {
            Some(token) => token.run(|| self.park(parker)),
            None => self.park(parker),
        })
    }

    fn park(&self, parker: &Parker) -> Result<(), StopReason> {
        // Checked first, since a future that keeps waking itself never reaches the wait.
        self.check()?;
        let wait = Wait::new("block_on").cancellable();
        let wait = wait.until(self.deadline.unwrap_or(MonotonicTime::NEVER));
        let probe = self.probe.as_ref().filter(|_| self.on_disconnect);
        let probe_key = probe.map(|probe| probe.get_wait_key());
        match parker.park(wait, probe_key, || self.check().is_ok()) {
            WaitOutcome::TimedOut => Err(StopReason::DeadlineExceeded),
            _ => Ok(()),
        }
    }

    pub(super) fn check(&self) -> Result<(), StopReason> {
        let is_overdue = |deadline| get_cached_time() >= deadline;
        let shutdown_token = self.shutdown_token.as_ref();
        Err(match &self.probe {
            _ if shutdown_token.is_some_and(CancellationToken::is_cancelled) => {
                StopReason::Draining
            }
            _ if is_cancelled() => StopReason::Cancelled,
            _ if self.deadline.is_some_and(is_overdue) => StopReason::DeadlineExceeded,
            Some(probe) if self.on_disconnect && probe.is_disconnected() => {
                StopReason::Disconnected
            }
            _ => return Ok(()),
        })
    }
}
