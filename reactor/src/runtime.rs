//! A running scheduler, and the handle through which work is given to it.

use crate::io::fd_state;
use crate::scheduler::config::Settings;
use crate::scheduler::session::{self, Session};
use crate::scheduler::{self, Scheduler, socket_slot};
use crate::sync::wait_table;
use crate::task::cancellation::CancellationToken;
use crate::task::join::JoinHandle;
use crate::task::prepared::PreparedTask;
use crate::task::thread_state;
use crate::task::wait::Wait;
use crate::task::{self, cancellation, context, registry, spawn};
use crate::util::monotonic_time::MonotonicTime;
use crate::util::runtime_id::RuntimeId;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fmt, io, ptr};

/// How long dropping a runtime waits for work that is about to finish.
const STOP_TIMEOUT: Duration = Duration::from_millis(100);

/// The wait table and the descriptor states are used by hooks before any runtime exists, so the
/// handler is registered when the program starts.
#[used]
#[cfg_attr(
    target_vendor = "apple",
    unsafe(link_section = "__DATA,__mod_init_func")
)]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static REGISTER_FORK_HANDLERS: extern "C" fn() = register_fork_handlers;

/// Registers the handlers that reset the runtime in a forked child, unless that is already done.
pub extern "C" fn register_fork_handlers() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        tambour_coroutine::register_fork_handler();
        // SAFETY: the handler only stores to atomics and thread-locals.
        unsafe { libc::pthread_atfork(None, None, Some(reset_after_fork)) };
    }
}

/// A forked child starts with none of the parent's process-wide state.
extern "C" fn reset_after_fork() {
    wait_table::reset_after_fork();
    fd_state::reset_after_fork();
    socket_slot::reset_after_fork();
    registry::reset_after_fork();
    context::reset_after_fork();
    cancellation::reset_after_fork();
    thread_state::reset_after_fork();
    scheduler::reset_after_fork();
}

/// A set of workers that run coroutines.
///
/// Dropping it closes its connections. If no task is left, it then waits for the coroutines'
/// thread-local destructors and frees their stacks. Unfinished tasks continue, like detached threads,
/// and the last one to finish cleans up: no stack is ever freed or abandoned under running code.
#[derive(Debug)]
pub struct Runtime {
    handle: Handle,
    /// When `drop` stops waiting.
    drop_deadline: MonotonicTime,
}

/// Gives work to a [`Runtime`] from any thread.
#[derive(Clone)]
pub struct Handle(Arc<Scheduler>);

impl Runtime {
    /// Starts a runtime with the default settings.
    pub fn new() -> io::Result<Runtime> {
        Runtime::start(Settings::default())
    }

    pub(crate) fn start(settings: Settings) -> io::Result<Runtime> {
        Ok(Runtime {
            handle: Handle(Scheduler::start(settings)?),
            drop_deadline: MonotonicTime::NEVER,
        })
    }

    /// A handle that can outlive this borrow.
    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }
}

impl Deref for Runtime {
    type Target = Handle;
    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl From<&Handle> for RuntimeId {
    fn from(handle: &Handle) -> RuntimeId {
        handle.0.config.id
    }
}

impl From<&Runtime> for RuntimeId {
    fn from(runtime: &Runtime) -> RuntimeId {
        RuntimeId::from(&runtime.handle)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let scheduler = &*self.handle.0;
        // Its threads and its tasks exist only in the parent.
        if scheduler.is_inherited_by_fork() {
            return;
        }
        scheduler.close();
        // A job of this runtime would wait for itself.
        if context::get_core().is_some_and(|core| ptr::eq(core.scheduler(), scheduler)) {
            return;
        }
        let wait_until = |deadline: MonotonicTime, is_done: &dyn Fn() -> bool| {
            while !is_done() && MonotonicTime::now() < deadline {
                let wait = Wait::new("join").until(deadline);
                wait.wait_for_notification(&[scheduler.get_stop_key()], || !is_done());
            }
        };
        let stop_deadline = self.drop_deadline.min(MonotonicTime::now() + STOP_TIMEOUT);
        wait_until(stop_deadline, &|| scheduler.has_stopped());
        if scheduler.has_stopped() {
            wait_until(self.drop_deadline, &|| scheduler.coroutine_pool.is_closed());
        }
    }
}

impl Handle {
    /// The runtime that the caller runs in.
    pub fn current() -> Option<Handle> {
        context::get_core().map(|core| Handle(core.scheduler().to_arc()))
    }

    /// How many workers it has.
    pub fn workers(&self) -> usize {
        self.0.cores.len()
    }

    /// Whether its jobs run on coroutines, and not on the OS threads of the thread back end.
    pub fn uses_coroutines(&self) -> bool {
        self.0.config.uses_coroutines
    }

    /// Runs `f` in a coroutine of this runtime; see [`spawn`](crate::spawn). If the runtime has
    /// stopped, the default one runs it.
    pub fn spawn<F, T>(&self, f: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        spawn::spawn_on(Some(&self.0), f)
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle")
            .field("workers", &self.workers())
            .finish_non_exhaustive()
    }
}

impl task::Builder {
    /// As [`Handle::spawn`]. Fails if a stack of the requested size cannot be created.
    pub fn spawn_on<F, T>(self, handle: &Handle, f: F) -> io::Result<JoinHandle<T>>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.spawn_on_scheduler(Some(&handle.0), f)
    }
}

/// Runs `session` whenever `socket`, which is non-blocking, needs it: first when it is readable or
/// at `deadline`. The socket goes to the worker that has the fewest.
pub fn register_session(
    handle: &Handle,
    socket: OwnedFd,
    session: Box<dyn Session>,
    deadline: MonotonicTime,
) -> io::Result<()> {
    session::register(&handle.0, socket, session, deadline)
}

/// Makes every session of the runtime run once more, and ends every wait for input on its sockets.
pub fn wake_all_sessions(handle: &Handle) {
    socket_slot::wake_sessions_and_readers(&handle.0);
}

/// The runtime's spawned closures that are queued or running, other than daemons.
pub fn count_unfinished_tasks(handle: &Handle) -> usize {
    handle.0.count_unfinished_tasks()
}

/// The runtime's started and unfinished jobs that `max_coroutines` counts.
pub fn count_jobs(handle: &Handle) -> usize {
    handle.0.count_jobs()
}

/// The token that the runtime's owner cancels when it starts to shut down.
pub fn get_shutdown_token(handle: &Handle) -> &CancellationToken {
    &handle.0.shutdown_token
}

/// Queues `task` on the runtime, as [`Handle::spawn`] does.
pub fn start_prepared_task(handle: &Handle, task: PreparedTask) {
    task.submit(&handle.0);
}

/// Drops `runtime`, but waits for nothing past `deadline`.
pub fn shut_down_runtime(mut runtime: Runtime, deadline: Instant) {
    runtime.drop_deadline =
        MonotonicTime::now() + deadline.saturating_duration_since(Instant::now());
}
