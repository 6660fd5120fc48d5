//! `pthread_once`.

use crate::support::real;
use libc::{c_int, pthread_once_t};
use tambour_reactor::hold_preemption;

/// Disables preemption during `initialize`, because every caller that waits for it sleeps inside
/// glibc and occupies a thread.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_once(
    once: *mut pthread_once_t,
    initialize: Option<unsafe extern "C-unwind" fn()>,
) -> c_int {
    let _preemption_guard = hold_preemption();
    // SAFETY: forwards the caller's arguments.
    unsafe { real::pthread_once()(once, initialize) }
}
