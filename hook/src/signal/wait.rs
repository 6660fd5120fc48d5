//! Calls that wait for a signal. They are handed off: only a thread can make them, and during a
//! handed-off call the signals that are sent to the coroutine go to its thread.

use crate::support::symbol::declare_real_functions;
use libc::{c_int, siginfo_t, sigset_t, timespec};
use tambour_reactor::coroutine::in_coroutine;
use tambour_reactor::run_blocking;

pub mod real {
    use super::*;
    declare_real_functions! {
        sigsuspend(*const sigset_t) -> c_int;
        sigwait(*const sigset_t, *mut c_int) -> c_int;
        sigwaitinfo(*const sigset_t, *mut siginfo_t) -> c_int;
        sigtimedwait(*const sigset_t, *mut siginfo_t, *const timespec) -> c_int;
    }
}

/// Hands off `wait`, which receives `set` as changed by `exclude_signal`: in a coroutine, a
/// preemption signal that is already pending must not end the wait.
///
/// # Safety
/// `set` is null or readable.
pub unsafe fn wait_for_signal(
    name: &'static str,
    set: *const sigset_t,
    exclude_signal: unsafe extern "C" fn(*mut sigset_t, c_int) -> c_int,
    wait: impl FnOnce(*const sigset_t) -> c_int,
) -> c_int {
    // SAFETY: the caller guarantees that `set` is null or readable.
    let Some(mut set) = unsafe { set.as_ref() }.filter(|_| in_coroutine()).copied() else {
        return wait(set);
    };
    // SAFETY: `set` is initialized.
    unsafe { exclude_signal(&mut set, libc::SIGURG) };
    run_blocking(name, || wait(&set))
}

macro_rules! define_signal_wait_hooks {
    ($($exclude:ident fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(set: *const sigset_t, $($argument: $type),*) -> c_int {
            // SAFETY: forwards the caller's arguments.
            unsafe { wait_for_signal(stringify!($name), set, libc::$exclude, |set| real::$name()(set, $($argument),*)) }
        }
    )*};
}

define_signal_wait_hooks! {
    sigaddset fn sigsuspend();
    sigdelset fn sigwait(signal: *mut c_int);
    sigdelset fn sigwaitinfo(info: *mut siginfo_t);
    sigdelset fn sigtimedwait(info: *mut siginfo_t, timeout: *const timespec);
}
