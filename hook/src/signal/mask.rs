//! The signal mask and the alternate signal stack, which a coroutine carries from thread to thread.

use crate::support::errno::{Errno, preserve_errno};
use crate::support::symbol::declare_real_functions;
use libc::{c_int, sigset_t, stack_t};
use tambour_reactor::coroutine::sys::{read_mask, write_mask};
use tambour_reactor::coroutine::{
    change_job_signal_mask, deliver_pending_signals, has_coroutines, in_critical_section,
    lock_os_thread, replace_job_signal_stack,
};
use tambour_reactor::{change_thread_signal_mask, update_worker_signal_mask};

pub mod real {
    use super::*;
    declare_real_functions! {
        pthread_sigmask(c_int, *const sigset_t, *mut sigset_t) -> c_int;
        sigaltstack(*const stack_t, *mut stack_t) -> c_int;
        sigpending(*mut sigset_t) -> c_int;
    }
}

/// Applies `signals`, if given, to the caller's mask, and returns the previous mask. Returns `None`
/// if the runtime has no part in the call.
pub fn change_mask(how: c_int, signals: Option<u64>) -> Option<u64> {
    let (how, signals) = signals.map_or((libc::SIG_BLOCK, 0), |signals| (how, signals));
    let is_valid = matches!(how, libc::SIG_BLOCK | libc::SIG_UNBLOCK | libc::SIG_SETMASK);
    if !is_valid || !has_coroutines() || in_critical_section() {
        return None;
    }
    preserve_errno(|| match change_job_signal_mask(how, signals) {
        Some(previous_mask) => {
            update_worker_signal_mask();
            Some(previous_mask)
        }
        None => Some(change_thread_signal_mask(how, signals)),
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_sigmask(
    how: c_int,
    set: *const sigset_t,
    previous_set: *mut sigset_t,
) -> c_int {
    // SAFETY: both pointers are null or valid. `set`, which may alias `previous_set`, is read first.
    unsafe {
        let Some(previous_mask) = change_mask(how, set.as_ref().map(read_mask)) else {
            return real::pthread_sigmask()(how, set, previous_set);
        };
        if let Some(previous_set) = previous_set.as_mut() {
            write_mask(previous_set, previous_mask);
        }
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sigprocmask(
    how: c_int,
    set: *const sigset_t,
    previous_set: *mut sigset_t,
) -> c_int {
    // SAFETY: the two functions differ only in how they report an error.
    match unsafe { pthread_sigmask(how, set, previous_set) } {
        0 => 0,
        error_code => {
            Errno(error_code).store();
            -1
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sigpending(set: *mut sigset_t) -> c_int {
    deliver_pending_signals();
    // SAFETY: forwards the caller's argument.
    unsafe { real::sigpending()(set) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn sigaltstack(
    stack: *const stack_t,
    previous_stack: *mut stack_t,
) -> c_int {
    // SAFETY: both pointers are null or valid, and the caller keeps the stack's memory valid.
    unsafe {
        match stack.as_ref().map(|stack| replace_job_signal_stack(stack)) {
            Some(Some(Ok(previous))) => {
                if let Some(previous_stack) = previous_stack.as_mut() {
                    *previous_stack = previous;
                }
                return 0;
            }
            Some(Some(Err(error))) => {
                Errno(error.raw_os_error().unwrap_or(libc::EINVAL)).store();
                return -1;
            }
            // A thread of the thread back end must not pass the stack on to another job.
            Some(None) => lock_os_thread(),
            None => {}
        }
        real::sigaltstack()(stack, previous_stack)
    }
}
