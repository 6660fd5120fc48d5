//! Preempting a coroutine from a signal handler.
//!
//! The monitor sets a request in the run state and sends the carrier SIGURG. The handler runs on the
//! coroutine's own stack, where the kernel has just saved every register, and switches out. When the
//! coroutine is resumed, on this thread or another, the handler returns and the kernel restores the
//! registers.
//!
//! If the handler cannot preempt, the request stays set, and the end of the critical section or a
//! later signal serves it. In `malloc` and similar functions, the handler replaces the return
//! address with the return trampoline, which serves the request as the function returns.
//!
//! The signal frame has to move between threads with the coroutine, so it cannot be on the thread's
//! alternate stack. But an application whose own SIGURG handler has `SA_ONSTACK`, such as a Go
//! library, runs on stacks that are too small for a frame. Then the handler runs on the alternate
//! stack too, and at a safepoint it sends a *relay* signal, which arrives at the same instruction
//! on the coroutine's stack.

use super::safepoint::{self, SafepointKind};
use super::section::CriticalSection;
use super::signal::{self, PREEMPTION_SIGNAL, PREEMPTION_SIGNAL_BIT};
use super::{carrier, interrupt, probe, switch};
use crate::arch::{self, ReturnHandler};
use crate::context::execution;
use crate::context::local::{self, Local};
use crate::sys;
use crate::sys::sigaction::{call_handler, get_action, set_handler};
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, AtomicUsize, Ordering::*};
use std::{mem, ptr};

/// Linux never generates this signal.
const RELAY_SIGNAL: i32 = libc::SIGSTKFLT;

static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
/// The application's own SIGURG handler, with its `sa_flags` and `sa_mask`.
static CHAINED_HANDLER: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);
static CHAINED_FLAGS: AtomicI32 = AtomicI32::new(0);
static CHAINED_MASK: AtomicU64 = AtomicU64::new(0);

pub(super) fn install_handler() {
    IS_INSTALLED.store(true, Release);
    // SAFETY: the action came from `sigaction`.
    unsafe { replace_sigurg_handler(Some(&get_action(PREEMPTION_SIGNAL))) };
}

/// Emulates `sigaction(SIGURG)`: stores the application's handler, which then receives every SIGURG
/// that is not the runtime's, and returns the previous one. Returns `None` until the runtime has
/// installed its own handler; the caller should then make the real call.
///
/// # Safety
/// `new` is a valid argument for `sigaction`: its handler is async-signal-safe.
pub unsafe fn replace_sigurg_handler(new: Option<&libc::sigaction>) -> Option<libc::sigaction> {
    if !IS_INSTALLED.load(Acquire) {
        return None;
    }
    // SAFETY: zero is a valid `sigaction`.
    let mut old: libc::sigaction = unsafe { mem::zeroed() };
    (old.sa_sigaction, old.sa_flags) = (CHAINED_HANDLER.load(Acquire), CHAINED_FLAGS.load(Relaxed));
    sys::write_mask(&mut old.sa_mask, CHAINED_MASK.load(Relaxed));
    if let Some(new) = new {
        let (stack_flag, mask) = (
            new.sa_flags & libc::SA_ONSTACK,
            sys::read_mask(&new.sa_mask),
        );
        if stack_flag != 0 {
            set_handler(
                RELAY_SIGNAL,
                Some(handle_relay_signal),
                libc::SA_RESTART,
                PREEMPTION_SIGNAL_BIT,
            );
        }
        old.sa_sigaction = CHAINED_HANDLER.swap(new.sa_sigaction, AcqRel);
        CHAINED_FLAGS.store(new.sa_flags, Relaxed);
        CHAINED_MASK.store(mask, Relaxed);
        // Never SA_NODEFER: a flood of signals would overflow the stack.
        let (flags, mask) = (
            libc::SA_RESTART | stack_flag,
            mask | sys::signal_bit(RELAY_SIGNAL),
        );
        set_handler(PREEMPTION_SIGNAL, Some(handle_signal), flags, mask);
    }
    Some(old)
}

unsafe extern "C" fn handle_signal(signal: i32, info: *mut libc::siginfo_t, frame: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` and `ucontext_t`.
    unsafe {
        if !signal::is_runtime_signal(&*info) {
            call_handler(CHAINED_HANDLER.load(Acquire), signal, info, frame);
            return;
        }
        let frame = &mut *frame.cast();
        local::with(|local| {
            probe::run_pending_probe(local, frame);
            // An `EINTR` belongs to the application's signal, if one is delivered.
            if !deliver_pending_signals(local, frame) && local.is_in_user_code() {
                interrupt::restart_interrupted_call(frame);
            }
            try_preempt(local, frame);
        });
    }
}

unsafe extern "C" fn handle_relay_signal(_: i32, _: *mut libc::siginfo_t, frame: *mut c_void) {
    // SAFETY: the kernel passes a valid `ucontext_t`.
    local::with(|local| unsafe { try_preempt(local, &mut *frame.cast()) });
}

/// Runs the handlers of the signals that other threads sent to the interrupted coroutine. Blocked
/// ones wait for the next switch, since only a safepoint allows locking the thread.
fn deliver_pending_signals(local: &Local, frame: &libc::ucontext_t) -> bool {
    let (signals, mask) = (
        local.state.pending_signals.get_mask(),
        sys::read_mask(&frame.uc_sigmask),
    );
    if signals == 0 || signals & (mask | PREEMPTION_SIGNAL_BIT) != 0 || !local.is_in_user_code() {
        return false;
    }
    sys::change_signal_mask(
        libc::SIG_SETMASK,
        mask | PREEMPTION_SIGNAL_BIT | sys::signal_bit(RELAY_SIGNAL),
    );
    local.state.forward_signals(sys::gettid());
    true
}

/// # Safety
/// `frame` is the signal frame of the running handler, and `local` is the caller's.
unsafe fn try_preempt(local: &Local, frame: &mut libc::ucontext_t) {
    // In a critical section the runtime's state is inconsistent; a guard is the user's request.
    if !local.is_preemptible() {
        return;
    }
    let (Some(carrier), Some(context)) =
        (carrier::get_current(local), execution::get_current(local))
    else {
        return;
    };
    // The signal is late: the run that it was sent for has ended.
    if !carrier.is_preemption_requested() {
        return;
    }
    let interrupted_mask = sys::read_mask(&frame.uc_sigmask);
    // A different mask means a user's signal handler, or code that will restore this thread's mask.
    if interrupted_mask != carrier.signal_mask.load(Relaxed) {
        return;
    }
    // The code has switched stacks, possibly to this thread's alternate signal stack.
    let stack = context.stack().usable_range();
    if !stack.contains(&arch::stack_pointer(frame)) {
        return;
    }
    // While it is suspended no thread could start, including one to resume it.
    if context.holds_loader_lock() {
        return;
    }
    match safepoint::classify_safepoint(frame, stack) {
        SafepointKind::Immediate => {}
        SafepointKind::OnReturn(slot) if local.diverted_return_address.get() == 0 => {
            let trampoline = arch::return_trampoline::<PreemptOnReturn> as *const () as usize
                + arch::RETURN_TRAMPOLINE_OFFSET;
            // SAFETY: `slot` holds a return address that has not been used yet.
            let return_address = unsafe { slot.replace(trampoline) };
            return local.diverted_return_address.set(return_address);
        }
        SafepointKind::OnReturn(_) | SafepointKind::Unsafe => return,
    }
    if !context
        .stack()
        .usable_range()
        .contains(&ptr::from_ref(frame).addr())
    {
        if interrupted_mask & sys::signal_bit(RELAY_SIGNAL) == 0 {
            signal::send_runtime_signal(carrier.thread_id(), RELAY_SIGNAL);
        }
        return;
    }
    local.section_depth.increment();
    // The kernel blocked the signal for this handler, and the resumer must not inherit that.
    sys::change_signal_mask(libc::SIG_SETMASK, interrupted_mask);
    // SAFETY: `context` is the caller's own, and the critical section is open.
    unsafe { switch::preempt(local, context, carrier) };
    if let Some(new_carrier) = carrier::get_current(local) {
        // `sigreturn` installs the frame's mask and alternate stack, which must be those of the new
        // thread. Blocking the signal until then prevents a second migration.
        sys::change_signal_mask(libc::SIG_BLOCK, PREEMPTION_SIGNAL_BIT);
        sys::write_mask(&mut frame.uc_sigmask, new_carrier.signal_mask.load(Relaxed));
        // SAFETY: no stack is installed.
        if let Ok(stack) = unsafe { sys::replace_signal_stack(None) } {
            frame.uc_stack = stack;
        }
    }
    local.section_depth.decrement();
}

struct PreemptOnReturn;

impl ReturnHandler for PreemptOnReturn {
    /// Restores the return address, then performs the deferred preemption as `_section` ends.
    extern "C" fn on_return(return_address: &mut usize) {
        let _section = CriticalSection::enter();
        *return_address = local::with(|local| local.diverted_return_address.take());
    }
}
