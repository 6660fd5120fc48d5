//! The thread state of the calling coroutine.
//!
//! A function that returns an `Option` gives `None` where the kernel's answer is the right one: on
//! a real thread and, for a change, inside a critical section. That is runtime code or a signal
//! handler, which ends on the thread where it began.

use crate::context::execution::{self, ExecutionContext};
use crate::context::local::{self, Local, in_coroutine};
use crate::context::thread_state::flag;
use crate::preempt::carrier::{self, Carrier};
use crate::preempt::section::{CriticalSection, in_critical_section};
use crate::preempt::signal::PREEMPTION_SIGNAL_BIT;
use crate::preempt::switch::serve_requests;
use crate::preempt::thread_lock::lock_os_thread;
use crate::sys;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Calls `f` inside a critical section, if the caller is a coroutine.
fn with_current<R>(f: impl FnOnce(&Local, &ExecutionContext, &'static Carrier) -> R) -> Option<R> {
    let _section = in_coroutine().then(CriticalSection::enter)?;
    local::with(|local| {
        Some(f(
            local,
            execution::get_current(local)?,
            carrier::get_current(local)?,
        ))
    })
}

/// As [`with_current`], but `None` inside a critical section.
fn change_current<R>(
    f: impl FnOnce(&Local, &ExecutionContext, &'static Carrier) -> R,
) -> Option<R> {
    (!in_critical_section()).then(|| with_current(f))?
}

/// `sigprocmask` for the current job, with a valid `how`. Returns the previous mask.
pub fn change_job_signal_mask(how: i32, signals: u64) -> Option<u64> {
    change_current(|local, context, carrier| {
        let state = &local.state;
        let signals = signals & sys::BLOCKABLE_SIGNALS;
        let expected_mask = carrier.signal_mask.load(Relaxed);
        let kernel_mask = sys::change_signal_mask(how, signals & !PREEMPTION_SIGNAL_BIT);
        let previous_mask = match state.has_flag(flag::SIGURG_BLOCKED) {
            true => kernel_mask | PREEMPTION_SIGNAL_BIT,
            false => kernel_mask,
        };
        let mask = sys::compute_mask(how, previous_mask, signals);
        if mask != previous_mask {
            if !state.has_flag(flag::SIGNAL_MASK) {
                state.resumer_signal_mask.set(expected_mask);
            }
            state.take_flags(flag::SIGNAL_MASK | flag::SIGURG_BLOCKED);
            state
                .signal_mask
                .store(mask & !PREEMPTION_SIGNAL_BIT, Relaxed);
            // A job that has restored its mask switches at no cost again.
            if mask != state.resumer_signal_mask.get() {
                let is_sigurg_blocked = mask & PREEMPTION_SIGNAL_BIT != 0;
                state.set_flags(
                    flag::SIGNAL_MASK
                        | if is_sigurg_blocked {
                            flag::SIGURG_BLOCKED
                        } else {
                            0
                        },
                );
            }
            // An unexpected mask may be that of a fault handler, which must stay unpreemptible.
            if kernel_mask == expected_mask || mask == state.resumer_signal_mask.get() {
                carrier
                    .signal_mask
                    .store(mask & !PREEMPTION_SIGNAL_BIT, Relaxed);
            }
        }
        serve_requests(local, context, carrier);
        previous_mask
    })
}

/// The calling job's mask, if it has changed it.
#[inline]
pub fn get_job_signal_mask() -> Option<u64> {
    local::with(|local| local.state.has_flag(flag::SIGNAL_MASK))
        .then(|| change_job_signal_mask(libc::SIG_BLOCK, 0))?
}

/// `sigaltstack` for the current job. Returns the previous stack.
///
/// # Safety
/// `stack` is valid for `sigaltstack` until it is replaced or the job ends.
pub unsafe fn replace_job_signal_stack(stack: &libc::stack_t) -> Option<io::Result<libc::stack_t>> {
    change_current(|local, _, _| {
        // SAFETY: the caller guarantees that `stack` is valid.
        let previous = unsafe { sys::replace_signal_stack(Some(stack)) }?;
        if !local.state.has_flag(flag::SIGNAL_STACK) {
            local.state.signal_stack.set(previous);
            local.state.set_flags(flag::SIGNAL_STACK);
        }
        Ok(previous)
    })
}

/// Passes the signals that were sent to the calling coroutine to the kernel.
pub fn deliver_pending_signals() {
    change_current(serve_requests);
}

/// Called before a coroutine sends `signal` to itself. If the signal is blocked it will stay pending
/// on the OS thread, which is therefore locked.
pub fn prepare_self_signal(signal: i32) {
    if in_coroutine()
        && (1..=64).contains(&signal)
        && sys::change_signal_mask(libc::SIG_BLOCK, 0) & sys::signal_bit(signal) != 0
    {
        lock_os_thread();
    }
}

/// Whether the calling coroutine's job has any thread state.
#[inline]
pub fn has_job_thread_state() -> bool {
    local::with(|local| local.state.has_flag(!flag::RESUME_CALLBACK))
}

/// Called by a coroutine before it parks, with none of the scheduler's locks: acts on the signals
/// and requests that other threads have sent it.
#[inline]
pub fn serve_pending_requests(_section: &CriticalSection) {
    if local::with(|local| {
        local
            .state
            .has_flag(flag::PENDING_SIGNALS | flag::LOCK_REQUESTED)
    }) {
        std::hint::cold_path();
        with_current(serve_requests);
    }
}

/// The synthetic id of the calling coroutine.
#[inline]
pub fn get_synthetic_tid() -> Option<i32> {
    Some(local::with(|local| local.state.synthetic_tid.load(Relaxed))).filter(|&tid| tid != 0)
}

/// `CLOCK_THREAD_CPUTIME_ID` for the current job.
pub fn read_job_cpu_time() -> Option<Duration> {
    with_current(|local, _, carrier| start_and_read_cpu_clock(local, carrier))
}

/// `RUSAGE_THREAD` for the current job.
pub fn read_job_resource_usage() -> Option<libc::rusage> {
    with_current(|local, _, carrier| {
        // Reading the clock also brings the kernel's own totals up to date.
        let cpu_time = start_and_read_cpu_clock(local, carrier);
        if !local.state.has_flag(flag::RESOURCE_USAGE) {
            local.state.resource_usage.restart(cpu_time);
            local.state.set_flags(flag::RESOURCE_USAGE);
        }
        local.state.resource_usage.read()
    })
}

fn start_and_read_cpu_clock(local: &Local, carrier: &Carrier) -> Duration {
    local.state.cpu_clock.start(carrier.thread_id());
    local.state.set_flags(flag::CPU_CLOCK);
    local.state.cpu_clock.read()
}
