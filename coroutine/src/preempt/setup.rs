//! Process-wide initialization, before the first coroutine and again after a `fork`.

use super::{handler, monitor, safepoint, thread_identity};
use crate::arch;
use crate::context::thread_state::flag;
use crate::context::{directory, execution, local, overflow, stack};
use crate::glibc::{control_block, loader, setxid, version};
use crate::sys::features;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Mutex, PoisonError};
use std::{io, ptr};

static IS_MONITOR_RUNNING: AtomicBool = AtomicBool::new(false);

/// Installs the signal handlers and starts the monitor, unless that is already done.
pub(super) fn initialize_process() -> io::Result<()> {
    /// Handlers survive a `fork`; the monitor does not.
    static HAS_HANDLERS: Mutex<bool> = Mutex::new(false);
    if IS_MONITOR_RUNNING.load(Acquire) {
        return Ok(());
    }
    let mut has_handlers = HAS_HANDLERS.lock().unwrap_or_else(PoisonError::into_inner);
    if !IS_MONITOR_RUNNING.load(Acquire) {
        version::check_version()?;
        stack::detect_guard_markers()?;
        monitor::start_monitor()?;
        if !*has_handlers {
            arch::detect_features(features::is_disabled);
            control_block::detect_rseq();
            safepoint::load_object_map();
            loader::locate_loader_state();
            handler::install_handler();
            overflow::install_handler();
            setxid::wrap_handler(thread_identity::handle_setxid);
            register_fork_handler();
            *has_handlers = true;
        }
        IS_MONITOR_RUNNING.store(true, Release);
    }
    Ok(())
}

/// Registers the handler that resets this crate in a forked child, unless that is already done.
pub fn register_fork_handler() {
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: the handler only stores to atomics and thread-locals.
        unsafe { libc::pthread_atfork(None, None, Some(reset_after_fork)) };
    }
}

/// Whether a coroutine has been created in this process.
#[inline]
pub fn has_coroutines() -> bool {
    IS_MONITOR_RUNNING.load(Relaxed)
}

/// The child has one thread, which is a real thread even if a coroutine called `fork`.
unsafe extern "C" fn reset_after_fork() {
    if !has_coroutines() {
        return;
    }
    local::with(|local| {
        if let Some(context) = execution::get_current(local) {
            context.find_outermost().state().set_flags(flag::FORKED);
        }
        local.state.carrier.store(ptr::null_mut(), Relaxed);
        local.state.synthetic_tid.store(0, Relaxed);
        local.context.set(ptr::null());
    });
    directory::clear();
    monitor::unregister_all_carriers();
    // SAFETY: this is the only thread, and nothing forks while it holds the lock.
    unsafe { control_block::reset_donor_lock() };
    IS_MONITOR_RUNNING.store(false, Relaxed);
}
