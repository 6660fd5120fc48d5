//! How a coroutine waits for a pthread mutex, read-write lock or semaphore.
//!
//! The objects remain glibc's, and real threads wait for them in glibc. A coroutine joins the wait
//! table under the object's address, makes a non-blocking attempt, and parks if that fails. Every
//! release, on any thread, is therefore followed by a wake of that address. A process-shared object
//! can be released where no hook runs, so a wait for one is handed off instead.

use crate::support::call::Call;
use crate::support::timeout::ClockDeadline;
use libc::{EBUSY, c_int};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use tambour_reactor::coroutine::sys;
use tambour_reactor::{Wait, WaitOutcome, wake_waiters};

/// The wait table mask of a waiter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Exclusive = 1,
    Shared = 2,
}

/// What a signal handler does to a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SignalPolicy {
    /// Locks never fail with `EINTR`.
    Ignore,
    /// `sem_wait` fails unless the handler has `SA_RESTART`.
    FailUnlessRestart,
    /// `sem_timedwait` always fails.
    Fail,
}

/// Coroutines in [`LockWait::run`]. While it is zero, a release costs one load more than glibc's.
static WAITER_COUNT: AtomicUsize = AtomicUsize::new(0);

/// A wait for one contended object.
pub struct LockWait {
    pub call: Call,
    pub address: usize,
    pub access: Access,
    pub deadline: ClockDeadline,
    pub signal_policy: SignalPolicy,
}

impl LockWait {
    /// Parks until `try_acquire` returns something other than `EBUSY`. Returns an error number.
    pub fn run(self, try_acquire: &dyn Fn() -> c_int) -> c_int {
        WAITER_COUNT.fetch_add(1, SeqCst);
        let (mask, mut status) = (self.access as u32, EBUSY);
        while status == EBUSY {
            let mut wait = Wait::new(self.call.name).until(self.deadline.to_monotonic());
            if self.signal_policy != SignalPolicy::Ignore {
                wait = wait.interruptible();
            }
            let outcome = wait.wait_on_key(self.address, mask, || {
                status = try_acquire();
                status == EBUSY
            });
            match outcome {
                // The attempt succeeded without this wake, and another waiter may depend on it.
                WaitOutcome::Woken if status != EBUSY => _ = wake_waiters(self.address, mask, 1),
                _ if status != EBUSY => {}
                WaitOutcome::TimedOut if self.deadline.has_passed() => status = libc::ETIMEDOUT,
                WaitOutcome::Interrupted { restart }
                    if !restart || self.signal_policy == SignalPolicy::Fail =>
                {
                    status = libc::EINTR;
                }
                _ => status = try_acquire(),
            }
        }
        WAITER_COUNT.fetch_sub(1, Relaxed);
        status
    }
}

/// Wakes one exclusive waiter of `object`, and every shared one if `has_readers`. `object` may be
/// freed already, and is not read.
#[inline(always)]
pub fn notify_release<T>(object: *mut T, has_readers: bool) {
    sys::fence_after_atomic();
    if WAITER_COUNT.load(Relaxed) != 0 {
        wake_waiters(object as usize, Access::Exclusive as u32, 1);
        if has_readers {
            wake_waiters(object as usize, Access::Shared as u32, usize::MAX);
        }
    }
}
