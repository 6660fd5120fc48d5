//! Process-wide state that is created on first use, with no lock and no allocator, so that a hook
//! may create it from a signal handler or from inside `malloc`.

use std::alloc::{Layout, handle_alloc_error};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::*};

/// A `T` in an anonymous mapping of its own, which costs memory only where it is touched and is
/// never unmapped. All zero bytes are an unmapped `LazyMapping`.
pub(crate) struct LazyMapping<T>(AtomicPtr<T>);

impl<T: Sync> LazyMapping<T> {
    pub(crate) const fn new() -> LazyMapping<T> {
        LazyMapping(AtomicPtr::new(ptr::null_mut()))
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&'static T> {
        // SAFETY: a published mapping is initialized and never unmapped.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Racing callers may each run `initialize`; one result is kept and the others are leaked
    /// without being dropped.
    ///
    /// # Safety
    /// `initialize` turns zeroed memory into a valid `T`.
    #[inline]
    pub(crate) unsafe fn get_or_map(&self, initialize: impl FnOnce(*mut T)) -> &'static T {
        self.get().unwrap_or_else(|| {
            std::hint::cold_path();
            // SAFETY: the caller's contract.
            unsafe { self.map(initialize) }
        })
    }

    #[inline(never)]
    unsafe fn map(&self, initialize: impl FnOnce(*mut T)) -> &'static T {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: the mapping is private to this call until it is published, and is unmapped only
        // if it is not.
        unsafe {
            let mapping = libc::mmap(ptr::null_mut(), size_of::<T>(), protection, flags, -1, 0);
            if mapping == libc::MAP_FAILED {
                handle_alloc_error(Layout::new::<T>());
            }
            initialize(mapping.cast());
            match (self.0).compare_exchange(ptr::null_mut(), mapping.cast(), SeqCst, SeqCst) {
                Ok(_) => &*mapping.cast(),
                Err(published) => {
                    libc::munmap(mapping, size_of::<T>());
                    &*published
                }
            }
        }
    }

    /// Leaks the current value, so that the next use creates another.
    pub(crate) fn reset(&self) {
        self.0.store(ptr::null_mut(), Relaxed);
    }
}
