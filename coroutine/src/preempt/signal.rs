//! Sending, recognizing and blocking the preemption signal.
//!
//! The signal is SIGURG, queued with a value that no other sender uses. That distinguishes it from
//! the application's own SIGURG.

use super::section::CriticalSection;
use crate::sys;
use std::mem::{self, DropGuard};
use std::sync::atomic::{AtomicBool, Ordering::*};

pub(super) const PREEMPTION_SIGNAL: i32 = libc::SIGURG;
pub(crate) const PREEMPTION_SIGNAL_BIT: u64 = sys::signal_bit(PREEMPTION_SIGNAL);

/// Set while the monitor is between requesting a preemption and sending its signal. Its address is
/// also the value that marks the runtime's signals.
pub(super) static IS_SIGNAL_IN_FLIGHT: AtomicBool = AtomicBool::new(false);

fn get_marker() -> usize {
    &raw const IS_SIGNAL_IN_FLIGHT as usize
}

pub(super) fn is_runtime_signal(info: &libc::siginfo_t) -> bool {
    // SAFETY: both codes have a value, at the same offset.
    matches!(info.si_code, libc::SI_QUEUE | libc::SI_TIMER)
        && unsafe { info.si_value() }.sival_ptr as usize == get_marker()
}

pub(crate) fn send_preemption_signal(tid: i32) {
    send_runtime_signal(tid, PREEMPTION_SIGNAL);
}

pub(super) fn send_runtime_signal(tid: i32, signal: i32) {
    let _ = sys::send_thread_signal(tid, signal, Some(get_marker()));
}

/// Creates a timer on the CPU clock of thread `tid` that sends it the preemption signal.
pub(super) fn create_preemption_timer(tid: i32) -> Option<usize> {
    // SAFETY: `sigevent` is plain data, and the kernel writes one integer to `timer`.
    unsafe {
        let (mut event, mut timer) = (mem::zeroed::<libc::sigevent>(), 0i32);
        event.sigev_value.sival_ptr = get_marker() as _;
        event.sigev_signo = PREEMPTION_SIGNAL;
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_notify_thread_id = tid;
        let clock = sys::to_thread_clock_id(tid) as usize;
        sys::syscall(
            libc::SYS_timer_create,
            [clock, &raw const event as usize, &raw mut timer as usize],
        )
        .ok()?;
        Some(timer as usize)
    }
}

/// Returns once a signal for the caller's previous run can no longer arrive.
pub(super) fn wait_for_signal_in_flight() {
    while IS_SIGNAL_IN_FLIGHT.load(SeqCst) {
        sys::yield_thread();
    }
    // A pending signal is delivered on return from any system call.
    sys::gettid();
}

/// Calls `f` with the preemption signal blocked, so that the runtime never causes an `EINTR` in it.
/// `errno` is left as `f` set it.
pub fn without_preemption_signal<R>(f: impl FnOnce() -> R) -> R {
    let _section = CriticalSection::enter();
    let previous_mask = sys::change_signal_mask(libc::SIG_BLOCK, PREEMPTION_SIGNAL_BIT);
    let _unblock = DropGuard::new(previous_mask, |previous_mask| {
        if previous_mask & PREEMPTION_SIGNAL_BIT == 0 {
            sys::change_signal_mask(libc::SIG_UNBLOCK, PREEMPTION_SIGNAL_BIT);
        }
    });
    f()
}
