//! Controlling a server from outside `serve`: stopping it, and giving it background work.

use std::io::{self, Read, Write};
use std::mem;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use tambour_reactor::{
    Handle, JoinHandle, PreparedTask, RuntimeId, TerminationSignals, get_shutdown_token,
    start_prepared_task,
};

/// Stops a [`Server`](crate::Server), or starts background work on it, from any thread or handler.
#[derive(Clone, Debug)]
pub struct ServerHandle(Arc<HandleState>);

#[derive(Debug)]
struct HandleState {
    /// `shutdown` writes a byte here, so that `serve` can wait for it and for signals at once.
    sender: UnixStream,
    receiver: UnixStream,
    /// Set when shutdown is requested, and when `serve` returns.
    shutdown_event: OnceLock<()>,
    stop_event: OnceLock<()>,
    phase: Mutex<Phase>,
    runtime_id: RuntimeId,
}

#[derive(Debug)]
enum Phase {
    /// `serve` has not started the runtime yet.
    Pending(Vec<PreparedTask>),
    Serving(Handle),
    Stopped,
}

impl ServerHandle {
    pub(super) fn new() -> io::Result<Self> {
        let (sender, receiver) = UnixStream::pair()?;
        Ok(Self(Arc::new(HandleState {
            sender,
            receiver,
            shutdown_event: OnceLock::new(),
            stop_event: OnceLock::new(),
            runtime_id: RuntimeId::generate(),
            phase: Mutex::new(Phase::Pending(Vec::new())),
        })))
    }

    /// Starts a graceful shutdown and returns at once; `serve` returns when it is over. If `serve`
    /// has not been called yet, it will shut down as soon as it starts.
    pub fn shutdown(&self) {
        if self.0.shutdown_event.set(()).is_ok() {
            let _ = (&self.0.sender).write(&[0]);
        }
    }

    /// Whether shutdown has begun, by a signal or from code. An infinite stream can end on this.
    pub fn is_shutting_down(&self) -> bool {
        self.0.shutdown_event.get().is_some()
    }

    /// Blocks until [`is_shutting_down`](Self::is_shutting_down) is true.
    pub fn wait_for_shutdown(&self) {
        self.0.shutdown_event.wait();
    }

    /// Blocks until shutdown is complete, or the server was dropped without serving. Do not call it
    /// from the server's own handlers or tasks, which shutdown waits for.
    pub fn wait(&self) {
        self.0.stop_event.wait();
    }

    /// Runs `f` as a task on the server's own runtime. Shutdown cancels it, and `serve` then waits
    /// for it until `shutdown_timeout`.
    ///
    /// A task that is spawned before `serve` starts when `serve` does. If the server has stopped, or
    /// is dropped without serving, `f` never runs and [`JoinHandle::join`] returns an error.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tambour::{Router, Server};
    ///
    /// let server = Server::bind("127.0.0.1:0")?;
    /// server.handle().spawn(|| {
    ///     while tambour::sleep(Duration::from_secs(60)).is_ok() {
    ///         // Periodic work.
    ///     }
    ///     // Cleanup, which finishes before `serve` returns.
    /// });
    /// # server.handle().shutdown();
    /// server.serve(Router::new())?;
    /// # std::io::Result::Ok(())
    /// ```
    pub fn spawn<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let (task, join_handle) = PreparedTask::new(|| {
            let runtime = Handle::current().expect("a task runs in a runtime");
            get_shutdown_token(&runtime).run(f)
        });
        match &mut *self.lock_phase() {
            Phase::Pending(tasks) => tasks.push(task),
            Phase::Serving(runtime) => start_prepared_task(runtime, task),
            Phase::Stopped => {}
        }
        join_handle
    }

    /// Starts the pending tasks on `runtime`, and later ones too.
    pub(super) fn attach_runtime(&self, runtime: &Handle) {
        if let Phase::Pending(tasks) = self.replace_phase(Phase::Serving(runtime.clone())) {
            tasks
                .into_iter()
                .for_each(|task| start_prepared_task(runtime, task));
        }
    }

    /// No task starts through this handle afterwards.
    pub(super) fn detach_runtime(&self) {
        self.replace_phase(Phase::Stopped);
    }

    pub(super) fn mark_stopped(&self) {
        self.detach_runtime();
        let _ = self.0.shutdown_event.set(());
        let _ = self.0.stop_event.set(());
    }

    /// Waits for [`shutdown`](Self::shutdown) or for one of `signals`.
    pub(super) fn wait_for_request(&self, signals: Option<&TerminationSignals>) -> io::Result<()> {
        match signals {
            Some(signals) => signals.wait(self.0.receiver.as_fd())?,
            None => (&self.0.receiver).read_exact(&mut [0])?,
        }
        let _ = self.0.shutdown_event.set(());
        Ok(())
    }

    /// The old phase is dropped by the caller, outside the lock, since its tasks hold users' values.
    fn replace_phase(&self, phase: Phase) -> Phase {
        mem::replace(&mut *self.lock_phase(), phase)
    }

    fn lock_phase(&self) -> MutexGuard<'_, Phase> {
        self.0.phase.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[doc(hidden)]
impl From<&ServerHandle> for RuntimeId {
    fn from(handle: &ServerHandle) -> Self {
        handle.0.runtime_id
    }
}
