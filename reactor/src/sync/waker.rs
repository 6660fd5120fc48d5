//! What the wait table and the timers call to resume a waiter, whatever that is.
//!
//! A waiter is registered until its waker *releases* the registration, and may be gone immediately
//! afterwards. The variants differ in which side of the release their work is on.

use std::sync::atomic::{AtomicU32, Ordering::Release};
use tambour_coroutine::sys;

/// How much of a `Borrowed` target is read when it is woken.
const PREFETCH_LEN: usize = 320;

/// A type-erased wake function and its argument.
pub(crate) type WakeFn = unsafe fn(*const ());

#[derive(Clone, Copy)]
pub(crate) enum Waker {
    /// The target is valid only until the release, so it is woken first.
    Borrowed(WakeFn, *const ()),
    /// The target is never freed. It is woken last, so that it can register again at once.
    Static(WakeFn, *const ()),
    /// An OS thread that sleeps on this futex word. The system call comes last: a thread that woke
    /// before the release would block again on the lock that its waker holds.
    Thread(*const AtomicU32),
}

impl Waker {
    /// Wakes the target, and calls `release` once.
    ///
    /// # Safety
    /// The target is valid until `release` is called.
    #[inline]
    pub(crate) unsafe fn wake(self, release: impl FnOnce()) {
        // SAFETY: the caller's contract. `futex_wake` does not read the word.
        unsafe {
            match self {
                Waker::Borrowed(wake, target) => {
                    wake(target);
                    release();
                }
                Waker::Static(wake, target) => {
                    release();
                    wake(target);
                }
                Waker::Thread(word) => {
                    (*word).fetch_add(1, Release);
                    release();
                    sys::futex_wake(word);
                }
            }
        }
    }

    /// Starts loading the target into the cache.
    #[inline]
    pub(crate) fn prefetch(self) {
        if let Waker::Borrowed(_, target) = self {
            sys::prefetch(target.addr()..target.addr() + PREFETCH_LEN);
        }
    }
}
