//! A server's life, for any protocol: start the runtime, accept, wait for shutdown, and drain.
//!
//! Shutdown starts `drain_delay` after it is requested. It has one deadline, `shutdown_timeout` later,
//! and every wait ends by then:
//!
//! 1. Set the drain flags, cancel the runtime's shutdown token and wake every session. Acceptors close
//!    their listeners, connections close once idle, and background tasks and event streams end.
//! 2. Wait until no listener, connection or task is left.
//! 3. Close the remaining connections, and wait for the coroutines' thread-local destructors.
//! 4. Log what was abandoned. The log's own thread writes it, so a blocked sink cannot stop the exit.
//!
//! These steps run on the thread that called `serve`, and none of them needs a new thread or coroutine.

use std::io;
use std::mem::DropGuard;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use tambour_reactor::{
    Builder, Handle, Runtime, TerminationSignals, build_runtime_with_id, count_unfinished_tasks,
    get_shutdown_token, shut_down_runtime, wake_all_sessions,
};

use super::ServerHandle;
use super::admission::{Controller, DEFAULT_QUEUE_TIMEOUT};
use super::companion::Companion;
use super::connection_limit::ConnectionLimit;
use super::systemd::notify_systemd;
use crate::log;

const DRAIN_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Replaces a longer `shutdown_timeout`, which `Instant` could not represent.
const MAX_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// How long `serve` waits for the log to be written, even past the deadline.
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(150);

/// A protocol's part in shutdown.
pub(super) trait Drain {
    /// Makes each connection close once it is idle, well within `shutdown_timeout`. Every session
    /// runs once more after this.
    fn start_drain(&self, shutdown_timeout: Duration);

    /// Called when `shutdown_timeout` expires, before the remaining connections are closed.
    fn abort_connections(&self);
}

/// The state that a server shares with its acceptors.
#[derive(Default)]
pub(super) struct ServerState {
    pub(super) connection_count: Arc<AtomicUsize>,
    pub(super) listener_count: AtomicUsize,
    is_draining: AtomicBool,
}

impl ServerState {
    pub(super) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Acquire)
    }
}

/// What a protocol needs in order to start accepting.
pub(super) struct RunningServer<'a> {
    pub(super) state: &'a Arc<ServerState>,
    pub(super) runtime: &'a Handle,
    pub(super) controller: Arc<Controller>,
    pub(super) connection_limit: ConnectionLimit,
}

/// The settings that every kind of server has.
pub(super) struct Lifecycle {
    pub(super) runtime: Builder,
    pub(super) handle: DropGuard<ServerHandle, fn(ServerHandle)>,
    pub(super) handles_signals: bool,
    pub(super) drain_delay: Duration,
    pub(super) companions: Vec<Companion>,
    pub(super) shutdown_timeout: Duration,
    pub(super) queue_timeout: Duration,
    pub(super) max_connections: Option<usize>,
    pub(super) state: Arc<ServerState>,
}

impl Lifecycle {
    pub(super) fn new() -> io::Result<Self> {
        raise_descriptor_limit();
        Ok(Self {
            runtime: Runtime::builder(),
            // A server that never serves must not leave its pending tasks' joiners waiting.
            handle: DropGuard::new(ServerHandle::new()?, |handle| handle.mark_stopped()),
            handles_signals: true,
            drain_delay: Duration::ZERO,
            companions: Vec::new(),
            shutdown_timeout: Duration::from_secs(30),
            queue_timeout: DEFAULT_QUEUE_TIMEOUT,
            max_connections: None,
            state: Arc::default(),
        })
    }

    /// Starts the runtime, calls `start_acceptors`, and returns when shutdown is complete.
    pub(super) fn run<P: Drain>(
        self,
        start_acceptors: impl FnOnce(&RunningServer<'_>) -> io::Result<P>,
    ) -> io::Result<()> {
        #[cfg(feature = "tokio")]
        crate::tokio::check_caller_can_block("serve")?;
        if self.max_connections == Some(0) {
            let message = "max_connections is zero, so no request could be served";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let signals = self
            .handles_signals
            .then(TerminationSignals::install)
            .transpose()?;
        log::start_writer()?;
        let runtime = build_runtime_with_id(self.runtime, (&*self.handle).into())?;
        let (controller, _ticker) = Controller::start(runtime.workers(), self.queue_timeout)?;
        let file_limit = rlimit::Resource::NOFILE.get_soft().unwrap_or(u64::MAX);
        let protocol = start_acceptors(&RunningServer {
            state: &self.state,
            runtime: &runtime,
            controller,
            connection_limit: ConnectionLimit::new(self.max_connections, file_limit),
        })?;
        self.handle.attach_runtime(&runtime);
        let _companions = self
            .companions
            .into_iter()
            .map(Companion::start)
            .collect::<io::Result<Vec<_>>>()?;
        // Only the server that handles signals speaks for the process.
        let notify = |message| self.handles_signals.then(|| notify_systemd(message));
        notify("READY=1");
        self.handle.wait_for_request(signals.as_ref())?;
        notify("STOPPING=1");
        thread::sleep(self.drain_delay);
        shut_down(
            &self.state,
            &self.handle,
            &protocol,
            runtime,
            self.shutdown_timeout,
        );
        Ok(())
    }
}

fn shut_down(
    state: &ServerState,
    handle: &ServerHandle,
    protocol: &impl Drain,
    runtime: Runtime,
    timeout: Duration,
) {
    let deadline = Instant::now() + timeout.min(MAX_SHUTDOWN_TIMEOUT);
    protocol.start_drain(timeout);
    state.is_draining.store(true, Ordering::Release);
    get_shutdown_token(&runtime).cancel();
    wake_all_sessions(&runtime);

    // Each kind of work starts only later kinds, so in this order none is missed.
    let count_work = || {
        let listener_count = state.listener_count.load(Ordering::Acquire);
        let connection_count = state.connection_count.load(Ordering::Acquire);
        [
            listener_count,
            connection_count,
            count_unfinished_tasks(&runtime),
        ]
    };
    let wait_until_drained = || {
        while count_work() != [0; 3] && Instant::now() < deadline {
            thread::sleep(DRAIN_POLL_INTERVAL);
        }
    };
    wait_until_drained();
    handle.detach_runtime();
    // Another thread may have spawned a task just before the detach.
    wait_until_drained();

    let [_, connection_count, task_count] = count_work();
    protocol.abort_connections();
    let has_time_left = Instant::now() < deadline;
    shut_down_runtime(runtime, deadline);

    let mut losses = Vec::new();
    for (count, action, noun) in [
        (connection_count, "closing", "connection"),
        (task_count, "abandoning", "task"),
    ] {
        if count > 0 {
            losses.push(format!(
                "{action} {count} {noun}{}",
                if count == 1 { "" } else { "s" }
            ));
        }
    }
    if has_time_left && Instant::now() >= deadline {
        losses.push("abandoning thread-local destructors".to_owned());
    }
    if !losses.is_empty() {
        log::warning!(
            "shutdown_timeout ({timeout:?}) expired: {}",
            losses.join(", ")
        );
    }
    log::flush(Instant::now() + LOG_FLUSH_TIMEOUT);
}

/// The default soft limit of 1,024 exists for `select`, and would cap the connection count. Child
/// processes get the original limit back from the hooks.
fn raise_descriptor_limit() {
    let raise = || -> io::Result<()> {
        let (_original, _) = rlimit::Resource::NOFILE.get()?;
        let _raised = rlimit::increase_nofile_limit(u64::MAX)?;
        #[cfg(native)]
        tambour_hook::record_raised_open_file_limit(_original, _raised);
        Ok(())
    };
    if let Err(error) = raise() {
        tracing::debug!(target: "tambour", "the descriptor limit was not raised: {error}");
    }
}
