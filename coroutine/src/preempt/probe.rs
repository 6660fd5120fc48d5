//! Calling a function on the stack of each running coroutine, for backtraces and profiles.
//!
//! The *probe* runs in the handler of the preemption signal, after which the coroutine continues.
//! For a suspended coroutine, `Fiber::set_resume_callback` serves the same purpose.

use super::monitor::MONITORED_CARRIERS;
use super::{carrier, interrupt, safepoint, thread_status};
use crate::arch;
use crate::context::execution;
use crate::context::local::Local;
use std::sync::atomic::Ordering::*;
use std::{mem, ptr};

/// Receives the interrupted address, and whether the stack can be unwound from there.
type Probe = fn(usize, bool);

/// Makes each running coroutine call `probe`, inside a critical section.
///
/// # Safety
/// `probe` is async-signal-safe: it can interrupt any instruction.
pub unsafe fn probe_running_coroutines(probe: Probe) {
    for record in MONITORED_CARRIERS.iter() {
        let carrier = &record.carrier;
        // A blocked system call would fail with `EINTR`.
        if carrier.run_state.load().is_in_user_code()
            && thread_status::is_blocked(carrier.thread_id()) == Some(false)
        {
            carrier.pending_probe.store(probe as *mut (), Release);
            interrupt::interrupt_carrier(carrier);
        }
    }
}

/// Called by the handler of the preemption signal, with its own `frame`.
pub(super) fn run_pending_probe(local: &Local, frame: &libc::ucontext_t) {
    let (Some(carrier), Some(context)) =
        (carrier::get_current(local), execution::get_current(local))
    else {
        return;
    };
    let probe = carrier.pending_probe.swap(ptr::null_mut(), Acquire);
    if probe.is_null() {
        return;
    }
    let address = arch::program_counter(frame);
    // A critical section may be in the middle of a switch, the return trampoline hides a return
    // address, and the unwinder is not reentrant.
    let can_unwind = local.section_depth.get() == 0
        && local.diverted_return_address.get() == 0
        && context
            .stack()
            .usable_range()
            .contains(&arch::stack_pointer(frame))
        && !safepoint::is_in_unwinder(address);
    local.section_depth.increment();
    // SAFETY: `probe_running_coroutines` stored it.
    unsafe { mem::transmute::<*mut (), Probe>(probe)(address, can_unwind) };
    local.section_depth.decrement();
}
