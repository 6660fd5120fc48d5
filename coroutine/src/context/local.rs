//! The runtime's own thread-locals.
//!
//! Every coroutine has its own copy, and only `state` is accessed by other threads. The compiler fences
//! order accesses against a signal handler on the same thread.

#[cfg(native)]
use super::thread_state::ThreadState;
use std::cell::Cell;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

/// In declaration order, so that the fields that every switch reads are adjacent.
#[repr(C)]
pub(crate) struct Local {
    /// Open critical sections. A suspended coroutine is always inside one.
    pub(crate) section_depth: NestingCount,
    /// Live preemption guards.
    pub(crate) guard_depth: NestingCount,
    /// The return address that the return trampoline replaced, or zero.
    #[cfg(native)]
    pub(crate) diverted_return_address: Cell<usize>,
    /// The coroutine's `ExecutionContext`; null on a real thread.
    pub(crate) context: Cell<*const ()>,
    /// Meaningful on a real thread.
    pub(crate) thread_lock: Cell<ThreadLock>,
    #[cfg(native)]
    pub(crate) state: ThreadState,
}

/// Whether a job has locked an OS thread, which must then exit when the job ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ThreadLock {
    Unlocked,
    Locked,
    /// Locked while processes that earlier jobs started from this thread were running.
    #[cfg(native)]
    LockedAfterOtherChildren,
}

thread_local! {
    static LOCAL: Local = const {
        Local {
            section_depth: NestingCount(Cell::new(0)),
            guard_depth: NestingCount(Cell::new(0)),
            #[cfg(native)]
            diverted_return_address: Cell::new(0),
            context: Cell::new(std::ptr::null()),
            thread_lock: Cell::new(ThreadLock::Unlocked),
            #[cfg(native)]
            state: ThreadState::new(),
        }
    };
}

#[inline(always)]
pub(crate) fn with<R>(f: impl FnOnce(&Local) -> R) -> R {
    LOCAL.with(f)
}

#[cfg(native)]
impl Local {
    /// Whether this is a coroutine, outside any critical section.
    pub(crate) fn is_in_user_code(&self) -> bool {
        self.section_depth.get() == 0 && !self.context.get().is_null()
    }

    #[inline(always)]
    pub(crate) fn is_preemptible(&self) -> bool {
        self.section_depth.get() | self.guard_depth.get() == 0 && !self.context.get().is_null()
    }
}

/// The depth of a nested region. The compiler cannot move an access out of the region.
pub(crate) struct NestingCount(Cell<u32>);

impl NestingCount {
    #[inline(always)]
    pub(crate) fn get(&self) -> u32 {
        self.0.get()
    }

    #[inline(always)]
    pub(crate) fn increment(&self) {
        self.0.set(self.0.get() + 1);
        compiler_fence(SeqCst);
    }

    #[inline(always)]
    pub(crate) fn decrement(&self) {
        compiler_fence(SeqCst);
        self.0.set(self.0.get() - 1);
    }

    #[cfg(native)]
    pub(crate) fn replace(&self, depth: u32) -> u32 {
        self.0.replace(depth)
    }
}

/// Whether the caller runs in a coroutine, bare or in a runtime.
#[inline]
pub fn in_coroutine() -> bool {
    with(|local| !local.context.get().is_null())
}
