//! Operations on any coroutine, which is named by its synthetic thread id. All are
//! async-signal-safe, and return `None` if no such coroutine exists.

use super::current::{get_synthetic_tid, prepare_self_signal, read_job_cpu_time};
use crate::context::directory;
use crate::context::thread_state::{ThreadState, flag};
use crate::preempt::carrier::Carrier;
use crate::preempt::monitor::MONITORED_CARRIERS;
use crate::preempt::section::{CriticalSection, hold_preemption};
use crate::preempt::signal::send_preemption_signal;
use crate::sys;
use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

fn with_target<R>(tid: i32, f: impl FnOnce(&ThreadState) -> R) -> Option<R> {
    let _section = CriticalSection::enter();
    directory::with_state(tid, f)
}

/// What `gettid` returns in the coroutine. The id is constant for a job: it is the kernel's if the
/// job locked its thread before the first query, and otherwise the synthetic one.
pub fn get_visible_tid(tid: i32) -> Option<i32> {
    with_target(tid, |state| {
        if state.has_flag(flag::LOCKED)
            && !state.has_flag(flag::SYNTHETIC_TID_OBSERVED)
            && let Some(kernel_tid) = state.with_attached_thread(|kernel_tid| kernel_tid)
        {
            return kernel_tid;
        }
        state.set_flags(flag::SYNTHETIC_TID_OBSERVED);
        tid
    })
}

/// The CPU time of the coroutine's current job.
pub fn read_coroutine_cpu_time(tid: i32) -> Option<Duration> {
    if get_synthetic_tid() == Some(tid) {
        return read_job_cpu_time();
    }
    with_target(tid, |state| {
        state.set_flags(flag::CPU_CLOCK);
        state.cpu_clock.read()
    })
}

/// Asks another coroutine to lock its OS thread. The inner value is that thread's id, once it has.
pub fn request_thread_lock(tid: i32) -> Option<Option<i32>> {
    with_target(tid, |state| {
        state.set_flags(flag::LOCK_REQUESTED);
        // A coroutine in a handed-off call locks the same thread when the call returns.
        let kernel_tid = state.with_attached_thread(|kernel_tid| kernel_tid);
        if kernel_tid.is_none() {
            wake_coroutine(state);
        }
        kernel_tid
    })
}

/// The `pthread_t` of the carrier whose kernel id is `kernel_tid`.
pub fn find_carrier_pthread(kernel_tid: i32) -> Option<libc::pthread_t> {
    let mut carriers = MONITORED_CARRIERS.iter().map(|record| &record.carrier);
    carriers
        .find(|carrier| carrier.thread_id() == kernel_tid)
        .map(Carrier::pthread_id)
}

/// `tgkill`, or with a `value`, `pthread_sigqueue`.
pub fn signal_coroutine(tid: i32, signal: i32, value: Option<usize>) -> Option<io::Result<()>> {
    if get_synthetic_tid() == Some(tid) {
        prepare_self_signal(signal);
        let _guard = hold_preemption();
        return Some(sys::send_thread_signal(sys::gettid(), signal, value));
    }
    with_target(tid, |state| match signal {
        0 => Ok(()),
        1..=64 if state.pending_signals.push(signal, value) => {
            notify_of_signal(state, signal);
            Ok(())
        }
        1..=64 => Err(io::Error::from_raw_os_error(libc::EAGAIN)),
        _ => Err(io::Error::from_raw_os_error(libc::EINVAL)),
    })
}

fn notify_of_signal(state: &ThreadState, signal: i32) {
    state.set_flags(flag::PENDING_SIGNALS);
    if state
        .with_attached_thread(|kernel_tid| state.forward_signals(kernel_tid))
        .is_some()
    {
        return;
    }
    // SAFETY: carrier records are never freed.
    let carrier = unsafe { state.carrier.load(SeqCst).cast::<Carrier>().as_ref() };
    // It is computing, or blocked in an unhooked call that the signal should interrupt.
    if let Some(carrier) = carrier
        && carrier.signal_mask.load(Relaxed) & sys::signal_bit(signal) == 0
    {
        send_preemption_signal(carrier.thread_id());
    }
    wake_coroutine(state);
}

fn wake_coroutine(state: &ThreadState) {
    if let Some((wake, argument)) = state.wake_callback.get() {
        // SAFETY: the callback is valid until the coroutine leaves the directory.
        unsafe { wake(argument) };
    }
}
