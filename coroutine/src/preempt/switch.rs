//! Moving a job's thread state on and off the carrier around a context switch.
//!
//! All of it runs on the coroutine's own stack, inside a critical section, and only if one of the
//! job's flags is set. The signal mask and the alternate stack are swapped with the resumer's, and
//! the CPU counters are stopped and started.
//!
//! Two things cannot leave a thread: a blocked signal that is pending on it, and the ability to
//! receive a process signal that the scheduler's threads block. A job that has either locks the
//! thread instead of switching out.

use super::carrier::{self, Carrier};
use super::thread_lock::lock_carrier;
use crate::context::execution::ExecutionContext;
use crate::context::local::Local;
use crate::context::state::StopReason;
use crate::context::thread_state::{ThreadState, flag};
use crate::sys;
use std::sync::atomic::Ordering::Relaxed;

const ANY_FLAG: u32 = !0;

/// Switches to the resumer, and returns `true` when the coroutine is resumed. Returns `false`
/// immediately if the job has locked its thread.
///
/// # Safety
/// The caller runs on `context`, owns `local`, and is inside a critical section.
#[inline(always)]
pub(super) unsafe fn switch_out(
    local: &Local,
    context: &ExecutionContext,
    reason: StopReason,
) -> bool {
    if local.state.has_flag(ANY_FLAG) && !save_thread_state(local, context, reason) {
        return false;
    }
    // SAFETY: this function has the same requirements.
    unsafe { context.switch_out(reason) };
    if local.state.has_flag(ANY_FLAG) {
        restore_thread_state(local, context);
    }
    true
}

/// As [`switch_out`], for a preemption.
///
/// # Safety
/// As for [`switch_out`]; `carrier` is the caller's.
pub(super) unsafe fn preempt(local: &Local, context: &ExecutionContext, carrier: &Carrier) {
    let state = &local.state;
    if !state.has_flag(flag::CPU_CLOCK) {
        state
            .cpu_clock
            .add_estimate(carrier.observed_run_nanos.swap(0, Relaxed));
        if !state.has_flag(flag::CPU_ESTIMATE) {
            state.set_flags(flag::CPU_ESTIMATE);
        }
    }
    // SAFETY: this function has the same requirements.
    unsafe { switch_out(local, context, StopReason::Preempted) };
}

/// Returns `false`, with the state still installed, if the job has locked its thread.
#[cold]
#[inline(never)]
fn save_thread_state(local: &Local, context: &ExecutionContext, reason: StopReason) -> bool {
    let state = &local.state;
    let Some(carrier) = carrier::get_current(local) else {
        return true;
    };
    if state.has_flag(flag::SIGNAL_MASK) && !state.has_flag(flag::LOCKED) {
        // Read back, since `siglongjmp` and `sigreturn` change the mask without a hook.
        let mask = sys::change_signal_mask(libc::SIG_BLOCK, 0);
        state.signal_mask.store(mask, Relaxed);
        if get_resumer_mask(context, carrier) & !mask != 0 || sys::read_pending_signals() != 0 {
            lock_carrier(context, carrier);
        }
    }
    if state.has_flag(flag::LOCKED) {
        return false;
    }
    remove_signal_state(context, carrier);
    if state.has_flag(flag::CPU_CLOCK) {
        state.cpu_clock.stop();
    }
    if state.has_flag(flag::RESOURCE_USAGE) {
        state.resource_usage.stop(reason == StopReason::Suspended);
    }
    true
}

#[cold]
#[inline(never)]
fn restore_thread_state(local: &Local, context: &ExecutionContext) {
    let state = &local.state;
    let Some(carrier) = carrier::get_current(local) else {
        return;
    };
    if state.has_flag(flag::SIGNAL_STACK) {
        swap_signal_stack(state);
    }
    if state.has_flag(flag::SIGNAL_MASK) {
        state
            .resumer_signal_mask
            .set(carrier.signal_mask.load(Relaxed));
        carrier.install_signal_mask(state.signal_mask.load(Relaxed));
    }
    if state.has_flag(flag::CPU_CLOCK) {
        state.cpu_clock.start(carrier.thread_id());
    }
    if state.has_flag(flag::RESOURCE_USAGE) {
        state.resource_usage.start();
    }
    serve_requests(local, context, carrier);
}

/// Acts on what other threads have asked of the job. The caller holds none of the scheduler's locks.
pub(crate) fn serve_requests(local: &Local, context: &ExecutionContext, carrier: &'static Carrier) {
    let state = &local.state;
    if state.has_flag(flag::LOCK_REQUESTED) {
        lock_carrier(context, carrier);
    }
    if state.take_flags(flag::PENDING_SIGNALS) {
        state.forward_signals(carrier.thread_id());
        lock_if_signal_is_pending(context, carrier);
    }
    // The callback may unwind the stack, which is impossible while a return address is diverted.
    if local.diverted_return_address.get() == 0 && state.take_flags(flag::RESUME_CALLBACK) {
        context.run_resume_callback();
    }
}

fn lock_if_signal_is_pending(context: &ExecutionContext, carrier: &'static Carrier) {
    if sys::read_pending_signals() != 0 {
        lock_carrier(context, carrier);
    }
}

/// Discards the state of the job that has just ended on `context`. The caller runs on `context`,
/// inside a critical section.
#[cold]
#[inline(never)]
pub(super) fn reset_thread_state(local: &Local, context: &ExecutionContext) {
    let state = &local.state;
    if state.has_flag(flag::FORKED) {
        // SAFETY: the child's only thread has returned, which ends the process in glibc too.
        unsafe { libc::exit(0) };
    }
    let Some(carrier) = carrier::get_current(local) else {
        return;
    };
    if state.has_flag(flag::SIGNAL_MASK) {
        // Its pending signals must be discarded with the thread, not delivered by unblocking them.
        lock_if_signal_is_pending(context, carrier);
    }
    if state.has_flag(flag::LOCKED) {
        state.detach_thread();
        carrier.install_signal_mask(sys::BLOCKABLE_SIGNALS);
        state.take_flags(flag::SIGNAL_MASK);
    }
    remove_signal_state(context, carrier);
    state.take_flags(!flag::RESUME_CALLBACK);
    state.pending_signals.drain(|_, _| {});
    state.cpu_clock.reset();
}

fn remove_signal_state(context: &ExecutionContext, carrier: &Carrier) {
    let state = context.state();
    if state.has_flag(flag::SIGNAL_MASK) {
        carrier.install_signal_mask(get_resumer_mask(context, carrier));
    }
    if state.has_flag(flag::SIGNAL_STACK) {
        swap_signal_stack(state);
    }
}

fn get_resumer_mask(context: &ExecutionContext, carrier: &Carrier) -> u64 {
    match context.is_outermost() && carrier.belongs_to_scheduler() {
        true => carrier.get_scheduler_mask(),
        false => context.state().resumer_signal_mask.get(),
    }
}

fn swap_signal_stack(state: &ThreadState) {
    // SAFETY: the job's own stack was accepted from it, and the resumer's came from the kernel.
    if let Ok(previous) = unsafe { sys::replace_signal_stack(Some(&state.signal_stack.get())) } {
        state.signal_stack.set(previous);
    }
}
