//! Locks whose owner must be a thread that the kernel knows.
//!
//! The kernel boosts the owner of a priority-inheriting mutex, and releases a robust one when its
//! owner exits. An owner-checked lock in shared memory needs ids that are unique across processes. A
//! coroutine's synthetic id serves none of these, so the task locks its OS thread, and makes each
//! call on such a lock with that thread's control block.

use libc::{EBUSY, c_int};
use tambour_reactor::coroutine::{lock_os_thread, run_as_os_thread};
use tambour_reactor::run_blocking;

/// Makes a call that does not wait, and does not make the caller an owner.
#[cold]
pub fn call_as_thread(original: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: `original` is one libc call.
    unsafe { run_as_os_thread(original) }
}

/// Makes a call that does not wait, and may make the caller an owner.
#[cold]
pub fn try_acquire_as_thread(original: impl FnOnce() -> c_int) -> c_int {
    lock_os_thread();
    call_as_thread(original)
}

/// Makes `original`, which may wait, unless `try_acquire` is enough.
#[cold]
pub fn wait_as_thread(
    name: &'static str,
    try_acquire: impl FnOnce() -> c_int,
    original: impl FnOnce() -> c_int,
) -> c_int {
    match call_as_thread(try_acquire) {
        EBUSY => run_blocking(name, || call_as_thread(original)),
        status => status,
    }
}
