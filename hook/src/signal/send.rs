//! Signals sent to one thread, which may be a coroutine. For a real thread these hooks add two
//! loads, and take no lock.

use crate::support::errno::Errno;
use crate::support::real::syscall as real_syscall;
use crate::support::symbol::declare_real_functions;
use libc::{c_int, pid_t, pthread_t, sigval};
use tambour_reactor::coroutine::{
    find_synthetic_tid, is_synthetic_tid, prepare_self_signal, signal_coroutine,
};

pub mod real {
    use super::*;
    declare_real_functions! {
        pthread_kill(pthread_t, c_int) -> c_int;
        pthread_sigqueue(pthread_t, c_int, sigval) -> c_int;
        raise(c_int) -> c_int;
    }
}

/// Returns an error number, or `None` if `tid` is not a coroutine's.
fn send_to_coroutine(tid: pid_t, signal: c_int, value: Option<usize>) -> Option<c_int> {
    // glibc reserves these two.
    if matches!(signal, 32 | 33) {
        return Some(libc::EINVAL);
    }
    let result = signal_coroutine(tid, signal, value)?;
    Some(result.map_or_else(|error| error.raw_os_error().unwrap_or(libc::EINVAL), |()| 0))
}

/// The result of a system call that signals thread `tid`, or `None` if that is not a coroutine.
pub fn send_by_tid(tid: pid_t, signal: c_int, value: Option<usize>) -> Option<c_int> {
    match is_synthetic_tid(tid).then(|| send_to_coroutine(tid, signal, value))?? {
        0 => Some(0),
        error_code => {
            Errno(error_code).store();
            Some(-1)
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_kill(thread: pthread_t, signal: c_int) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        find_synthetic_tid(thread)
            .and_then(|tid| send_to_coroutine(tid, signal, None))
            .unwrap_or_else(|| real::pthread_kill()(thread, signal))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_sigqueue(
    thread: pthread_t,
    signal: c_int,
    value: sigval,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe {
        find_synthetic_tid(thread)
            .and_then(|tid| send_to_coroutine(tid, signal, Some(value.sival_ptr as usize)))
            .unwrap_or_else(|| real::pthread_sigqueue()(thread, signal, value))
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn tgkill(pid: pid_t, tid: pid_t, signal: c_int) -> c_int {
    (pid as u32 == std::process::id())
        .then(|| send_by_tid(tid, signal, None))
        .flatten()
        // SAFETY: the call takes integers. glibc has a wrapper only since 2.30.
        .unwrap_or_else(|| unsafe { real_syscall()(libc::SYS_tgkill, pid, tid, signal) as c_int })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn raise(signal: c_int) -> c_int {
    prepare_self_signal(signal);
    // SAFETY: forwards the caller's argument.
    unsafe { real::raise()(signal) }
}
