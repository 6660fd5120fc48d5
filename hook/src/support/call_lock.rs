//! A lock for each descriptor, held from a poll until the blocking call that relies on its result.
//!
//! Without it, coroutines on several cores would all see the same pending connection or input line,
//! and all but one would then sleep in the kernel.

use super::descriptor::Descriptor;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;
use tambour_reactor::{MonotonicTime, Wait, WaitOutcome, wake_waiters};

const UNLOCKED: u32 = 0;
const LOCKED: u32 = 1;
const CONTENDED: u32 = 2;

/// A holder that keeps the lock for this long is asleep in its call.
const ACQUIRE_TIMEOUT: Duration = Duration::from_millis(10);

pub struct CallLockGuard(&'static AtomicU32);

impl CallLockGuard {
    /// Returns `None` after [`ACQUIRE_TIMEOUT`]. The caller then proceeds without the lock, because
    /// the sleeping holder consumes the next event before a poll can see it.
    pub fn acquire(call_name: &'static str, descriptor: Descriptor) -> Option<Self> {
        let word = &descriptor.state.hints.call_lock;
        if word
            .compare_exchange(UNLOCKED, LOCKED, Acquire, Acquire)
            .is_err()
        {
            let wait = Wait::new(call_name).until(MonotonicTime::now() + ACQUIRE_TIMEOUT);
            while word.swap(CONTENDED, Acquire) != UNLOCKED {
                let is_held = || word.load(Acquire) == CONTENDED;
                if wait.wait_on_key(word.as_ptr() as usize, !0, is_held) == WaitOutcome::TimedOut {
                    return None;
                }
            }
        }
        Some(Self(word))
    }
}

impl Drop for CallLockGuard {
    fn drop(&mut self) {
        if self.0.swap(UNLOCKED, Release) == CONTENDED {
            wake_waiters(self.0.as_ptr() as usize, !0, 1);
        }
    }
}
