//! glibc's handler of `SIGSETXID`, the signal by which `setuid` and its relatives reach every thread.
//!
//! The handler finds its own thread through the thread pointer, so it has to be wrapped to run with
//! the OS thread's pointer and not a coroutine's.

use crate::sys::sigaction::{SignalHandler, call_handler};
use crate::sys::syscall;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SIGSETXID: usize = 33;

static GLIBC_HANDLER: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

/// Installs `wrapper` in place of glibc's handler. A thread must have been created before, since
/// that is when glibc installs it.
pub(crate) fn wrap_handler(wrapper: SignalHandler) {
    // The kernel's `struct sigaction`: the handler comes first, and the rest is preserved.
    let mut action = [0usize; 8];
    // SAFETY: `action` is larger than the kernel's structure. glibc's `sigaction` rejects this signal.
    unsafe {
        let _ = syscall(
            libc::SYS_rt_sigaction,
            [SIGSETXID, 0, action.as_mut_ptr() as usize, 8],
        );
        if action[0] != libc::SIG_DFL && action[0] != libc::SIG_IGN {
            GLIBC_HANDLER.store(action[0], Relaxed);
            action[0] = wrapper as usize;
            let _ = syscall(
                libc::SYS_rt_sigaction,
                [SIGSETXID, action.as_ptr() as usize, 0, 8],
            );
        }
    }
}

/// # Safety
/// The arguments are those that the kernel passed to the wrapper.
pub(crate) unsafe fn call_glibc_handler(
    signal: i32,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    // SAFETY: the address came from `rt_sigaction`, and the caller guarantees the rest.
    unsafe { call_handler(GLIBC_HANDLER.load(Relaxed), signal, info, context) };
}
