//! The runtime's mutex. It is held briefly, inside a critical section, and blocks the OS thread;
//! std's would re-enter the runtime through the futex hook.
//!
//! A signal handler that interrupts a holder cannot take any of these locks. It leaves its wake
//! with [`defer_wake`], and the holder makes that wake as it releases its last lock.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::*, compiler_fence};
use std::time::Duration;
use tambour_coroutine::{CriticalSection, sys};

const UNLOCKED: u32 = 0;
const LOCKED: u32 = 1;
const CONTENDED: u32 = 2;
const SPIN_COUNT: u32 = 64;
/// Unlocking is a load and a store, which costs far less than a swap. A holder that loses the CPU
/// between the two can miss a new waiter, so no waiter sleeps longer than this.
const MAX_SLEEP: Duration = Duration::from_millis(1);

/// Stands for the keys of several deferred wakes.
pub(crate) const ALL_KEYS: usize = usize::MAX;

/// A wake function, and the key to call it with.
type DeferredWake = (fn(usize), usize);

thread_local! {
    static HELD_LOCK_COUNT: Cell<u32> = const { Cell::new(0) };
    static DEFERRED_CALLBACK: Cell<Option<fn()>> = const { Cell::new(None) };
    static DEFERRED_WAKE: Cell<Option<DeferredWake>> = const { Cell::new(None) };
}

/// All zero bytes are an unlocked mutex, if they are a valid `T`.
#[derive(Default)]
pub(crate) struct Mutex<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: `state` lets one thread at a time access the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    _section: CriticalSection,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Mutex<T> {
        Mutex {
            state: AtomicU32::new(UNLOCKED),
            value: UnsafeCell::new(value),
        }
    }

    /// If this returns `false`, the last holder's writes are visible to the caller.
    #[inline]
    pub(crate) fn is_locked(&self) -> bool {
        self.state.load(Acquire) != UNLOCKED
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        let section = CriticalSection::enter();
        HELD_LOCK_COUNT.set(HELD_LOCK_COUNT.get() + 1);
        compiler_fence(SeqCst);
        if !try_acquire(&self.state) {
            acquire_contended(&self.state);
        }
        MutexGuard {
            mutex: self,
            _section: section,
        }
    }
}

#[inline]
fn try_acquire(state: &AtomicU32) -> bool {
    state
        .compare_exchange(UNLOCKED, LOCKED, Acquire, Relaxed)
        .is_ok()
}

#[cold]
fn acquire_contended(state: &AtomicU32) {
    for _ in 0..SPIN_COUNT {
        if state.load(Relaxed) == UNLOCKED && try_acquire(state) {
            return;
        }
        std::hint::spin_loop();
    }
    while state.swap(CONTENDED, Acquire) != UNLOCKED {
        sys::futex_wait(state, CONTENDED, Some(MAX_SLEEP));
    }
}

#[cold]
fn wake_contender(state: &AtomicU32) {
    sys::futex_wake(state);
}

impl<T> Drop for MutexGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        let is_contended = self.mutex.state.load(Relaxed) == CONTENDED;
        self.mutex.state.store(UNLOCKED, Release);
        if is_contended {
            wake_contender(&self.mutex.state);
        }
        compiler_fence(SeqCst);
        HELD_LOCK_COUNT.set(HELD_LOCK_COUNT.get() - 1);
        compiler_fence(SeqCst);
        if DEFERRED_WAKE.get().is_some() {
            run_deferred_wake();
        }
    }
}

/// If the calling thread holds a lock, arranges for `wake(key)` to run once it holds none, and
/// returns `true`. Different keys are merged into [`ALL_KEYS`].
#[inline]
pub(crate) fn defer_wake(wake: fn(usize), key: usize) -> bool {
    let holds_lock = HELD_LOCK_COUNT.get() != 0;
    if holds_lock {
        let key = match DEFERRED_WAKE.get() {
            Some((_, earlier_key)) if earlier_key != key => ALL_KEYS,
            _ => key,
        };
        DEFERRED_WAKE.set(Some((wake, key)));
    }
    holds_lock
}

/// As [`defer_wake`], for one function that takes no key.
pub(crate) fn defer_callback(callback: fn()) -> bool {
    let holds_lock = HELD_LOCK_COUNT.get() != 0;
    if holds_lock {
        DEFERRED_CALLBACK.set(Some(callback));
        // An unlock checks only this cell.
        DEFERRED_WAKE.update(|wake| wake.or(Some((|_| {}, ALL_KEYS))));
    }
    holds_lock
}

#[cold]
fn run_deferred_wake() {
    if HELD_LOCK_COUNT.get() == 0
        && let Some((wake, key)) = DEFERRED_WAKE.take()
    {
        wake(key);
        if let Some(callback) = DEFERRED_CALLBACK.take() {
            callback();
        }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*self.mutex.value.get() }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock.
        unsafe { &mut *self.mutex.value.get() }
    }
}
