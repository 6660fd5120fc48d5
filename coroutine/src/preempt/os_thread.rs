//! Starting the runtime's own threads.

use super::section::CriticalSection;
use crate::sys::ThreadStack;
use crate::sys::thread::{ThreadMain, create_thread};
use std::ffi::c_void;
use std::io;

/// Starts a detached thread with all signals blocked. Unlike `std::thread::spawn`, it does not use
/// the global allocator, whose locks a preempted coroutine may hold.
///
/// # Safety
/// `main` may use `argument` from the new thread, and a provided stack outlives that thread.
pub unsafe fn spawn_thread(
    stack: ThreadStack,
    main: ThreadMain,
    argument: *mut c_void,
) -> io::Result<libc::pthread_t> {
    let _section = CriticalSection::enter();
    // SAFETY: the critical section is open, and the caller guarantees the rest.
    unsafe { create_thread(stack, main, argument) }
}
