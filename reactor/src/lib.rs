//! The scheduler: one core per CPU, each with its run queues, poller, timers and pool of coroutines.
//!
//! ```
//! let runtime = tambour_reactor::Runtime::builder().workers(1).build()?;
//! let task = runtime.spawn(|| tambour_reactor::spawn(|| 6 * 7).join().unwrap());
//! assert_eq!(task.join().unwrap(), 42);
//! # Ok::<(), std::io::Error>(())
//! ```

// Imports run one way: {`util`, `diagnostics`} ← `sync` ← {`time`, `io`} ← {`task`, `scheduler`, `metrics`} ←
// `runtime` ← `builder`. Only `task`, `scheduler` and `metrics` import each other.
mod builder;
mod diagnostics;
mod io;
#[doc(hidden)]
pub mod metrics;
mod runtime;
mod scheduler;
mod sync;
pub mod task;
mod time;
mod util;

pub use builder::Builder;
pub use runtime::{Handle, Runtime};
pub use tambour_coroutine::{PreemptionGuard, hold_preemption};
pub use task::cancellation::{Cancelled, abort_io_on_cancel, is_cancelled};
pub use task::context::yield_now;
pub use task::join::{JoinHandle, ScopedJoinHandle, wait_any};
pub use task::priority::Priority;
pub use task::scope::{Scope, scope};
pub use task::sleep::sleep;
pub use task::spawn::spawn;
pub use task::thread_state::lock_os_thread;

// The interface to `tambour-hook` and `tambour`, which may change in any release.
#[doc(hidden)]
pub use {
    builder::build_runtime_with_id,
    diagnostics::log,
    io::event::Interest,
    io::fd_state::{FdHints, FdState},
    runtime::register_fork_handlers,
    runtime::{
        count_jobs, count_unfinished_tasks, get_shutdown_token, register_session,
        shut_down_runtime, start_prepared_task, wake_all_sessions,
    },
    scheduler::admission::{
        CoreLoad, QueueOptions, get_core_load, get_queue_delay, is_core_loaded, is_screening,
        spawn_capped, spawn_queued,
    },
    scheduler::job::set_job_start_callback,
    scheduler::load_group::{count_computing_tasks, may_have_computing_tasks, set_load_group},
    scheduler::session::{NextAction, SchedulingClass, Session},
    scheduler::socket::Socket,
    scheduler::thread_backend::register_hook_check,
    tambour_coroutine as coroutine,
    task::blocking::{run_blocking, run_uninterrupted},
    task::cancellation::{
        CancellationListener, CancellationToken, is_io_abortable, run_uncancellable,
    },
    task::context::{can_park, get_cached_time, get_worker_id},
    task::prepared::PreparedTask,
    task::priority::set_priority,
    task::signals::record_signal,
    task::spawn::{spawn_child, spawn_daemon, spawn_worker_service},
    task::thread_state::{
        change_thread_signal_mask, reset_thread_state, update_worker_signal_mask,
    },
    task::wait::{FdWatch, Wait, WaitOutcome, wake_waiters},
    util::foreign_socket::shut_down_connection,
    util::monotonic_time::MonotonicTime,
    util::runtime_id::RuntimeId,
    util::termination::TerminationSignals,
};
