//! The waker of a future that a coroutine or thread polls.

use std::cell::Cell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::*};
use std::task::{Wake, Waker};

use tambour_reactor::{Wait, WaitOutcome, wake_waiters, yield_now};

const POLLING: u8 = 0;
const PARKED: u8 = 1;
const NOTIFIED: u8 = 2;

/// Parks the caller of `block_on` until its waker is called.
#[derive(Default)]
pub(crate) struct Parker {
    state: AtomicU8,
}

impl Parker {
    /// Calls `function` with a parker and its waker. Both are reused, unless calls are nested.
    #[inline]
    pub(super) fn with_cached<R>(function: impl FnOnce(&Parker, &Waker) -> R) -> R {
        thread_local! {
            static CACHE: Cell<Option<(Arc<Parker>, Waker)>> = const { Cell::new(None) };
        }
        let cached = CACHE.try_with(Cell::take).ok().flatten();
        let (parker, waker) = cached.unwrap_or_else(|| {
            let parker = Arc::<Parker>::default();
            (parker.clone(), parker.into())
        });
        // A notification that is already here was meant for an earlier future.
        parker.state.swap(POLLING, Acquire);
        let result = function(&parker, &waker);
        let _ = CACHE.try_with(|cache| cache.set(Some((parker, waker))));
        result
    }

    /// Waits for the waker, for the end of `wait`, or for a wake of `other_key`. `is_blocked` runs
    /// once a wake of `other_key` can no longer be missed.
    pub(crate) fn park(
        &self,
        wait: Wait,
        other_key: Option<usize>,
        is_blocked: impl FnOnce() -> bool,
    ) -> WaitOutcome {
        let outcome = if (self.state.compare_exchange(POLLING, PARKED, SeqCst, SeqCst)).is_ok() {
            let keys = [self.get_wait_key(), other_key.unwrap_or(0)];
            let keys = &keys[..1 + usize::from(other_key.is_some())];
            wait.wait_for_notification(keys, || self.state.load(SeqCst) == PARKED && is_blocked())
        } else {
            // A future that wakes itself asks to yield, often so that the driver can run.
            yield_now();
            WaitOutcome::Woken
        };
        self.state.swap(POLLING, Acquire);
        outcome
    }

    fn get_wait_key(&self) -> usize {
        ptr::from_ref(self).addr()
    }
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(NOTIFIED, SeqCst) == PARKED {
            wake_waiters(self.get_wait_key(), !0, usize::MAX);
        }
    }
}
