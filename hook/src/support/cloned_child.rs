//! Child processes that start without the `pthread_atfork` handlers: `vfork`, `clone` and `_Fork`.
//!
//! Such a child has its parent's thread-locals, and after `vfork` its parent's memory too, but its
//! own descriptors and signal actions. So its hooks must neither park nor update the tables.

use std::cell::Cell;
use std::mem;
use tambour_reactor::coroutine::{CriticalSection, in_coroutine};

thread_local! {
    /// The id of the process in which a [`CloneGuard`] is live; otherwise zero.
    static PARENT_PID: Cell<u32> = const { Cell::new(0) };
}

/// Held by the parent while it creates the child, which never drops it.
pub struct CloneGuard {
    previous_pid: u32,
    _section: CriticalSection,
}

impl CloneGuard {
    pub fn new() -> CloneGuard {
        let section = CriticalSection::enter();
        let previous_pid = PARENT_PID.get();
        if previous_pid == 0 {
            PARENT_PID.set(std::process::id());
        }
        CloneGuard {
            previous_pid,
            _section: section,
        }
    }
}

impl Drop for CloneGuard {
    fn drop(&mut self) {
        PARENT_PID.set(self.previous_pid);
    }
}

#[inline]
pub fn is_cloned_child() -> bool {
    let parent_pid = PARENT_PID.get();
    parent_pid != 0 && parent_pid != std::process::id()
}

/// Makes a call that returns a second time in a child that has a copy of the caller's memory.
pub fn run_bare_fork<R>(fork: impl FnOnce() -> R) -> R {
    let guard = in_coroutine().then(CloneGuard::new);
    let result = fork();
    if is_cloned_child() {
        mem::forget(guard);
    }
    result
}
