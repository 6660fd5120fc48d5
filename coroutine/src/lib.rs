//! Stackful coroutines that behave like threads.
//!
//! Each has a guarded stack and its own thread-locals, and a monitor thread preempts one that runs
//! for a whole time slice. There is no I/O here.
//!
//! They need dynamically linked glibc on Linux. Elsewhere the crate still builds, and creating one
//! fails with [`Unsupported`](std::io::ErrorKind::Unsupported) and the reason.
//!
//! ```
//! use tambour_coroutine::{Coroutine, State};
//!
//! let mut spinner = Coroutine::new(|| loop { std::hint::spin_loop() })?;
//! assert!(matches!(spinner.resume(), State::Suspended { .. }));
//! # Ok::<(), std::io::Error>(())
//! ```

#[cfg(native)]
mod arch;
mod context;
mod coroutine;
#[cfg(native)]
mod emulation;
#[cfg(native)]
mod glibc;
mod preempt;
#[doc(hidden)]
pub mod sys;
#[cfg(not(native))]
mod unsupported;

pub use context::local::in_coroutine;
pub use context::state::{Change, Label, Listener, Stall, State};
pub use coroutine::{Coroutine, DEFAULT_SLICE, DEFAULT_STACK_SIZE, yield_now};
#[cfg(native)]
pub use preempt::fiber::set_label;
pub use preempt::section::{PreemptionGuard, hold_preemption};
#[cfg(not(native))]
pub use unsupported::set_label;

// The interface for Tambour's other crates. It may change in any release.
#[cfg(not(native))]
#[doc(hidden)]
pub use unsupported::*;
#[cfg(native)]
#[doc(hidden)]
pub use {
    context::directory::find_synthetic_tid,
    emulation::current::{
        change_job_signal_mask, deliver_pending_signals, get_job_signal_mask, get_synthetic_tid,
        has_job_thread_state, prepare_self_signal, read_job_cpu_time, read_job_resource_usage,
        replace_job_signal_stack, serve_pending_requests,
    },
    emulation::scheduler_mask::{get_extra_blocked_signals, set_extra_blocked_signals},
    emulation::target::{
        find_carrier_pthread, get_visible_tid, read_coroutine_cpu_time, request_thread_lock,
        signal_coroutine,
    },
    glibc::control_block::is_synthetic_tid,
    preempt::carrier::{Carrier, HandOffHandler, holds_core},
    preempt::fiber::{Fiber, FiberTeardown, block_locked_thread, suspend},
    preempt::handler::replace_sigurg_handler,
    preempt::monitor::get_tick_count,
    preempt::probe::probe_running_coroutines,
    preempt::registration::CarrierRegistration,
    preempt::setup::{has_coroutines, register_fork_handler},
    preempt::signal::without_preemption_signal,
    preempt::thread_identity::{run_as_os_thread, run_credential_change, with_kernel_tid},
    preempt::thread_lock::{is_os_thread_locked, lock_os_thread, wait_for_child_processes},
    sys::allocator::LibcAllocator,
};
#[doc(hidden)]
pub use {
    context::state::StopReason,
    preempt::os_thread::spawn_thread,
    preempt::section::{CriticalSection, in_critical_section},
};
