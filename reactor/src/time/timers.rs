//! One core's timers, in an indexed heap, so that a cancelled timer leaves nothing behind.
//!
//! A timer fires between its deadline and its deadline plus a slack, so that timers that end close
//! together share one wake-up. This module makes no system call: [`TimerQueue::insert`] and
//! [`TimerQueue::fire_expired`] return the time by which the core must next be woken.

use crate::sync::mutex::Mutex;
use crate::sync::waker::Waker;
use crate::util::heap::{Heap, Key};
use crate::util::monotonic_time::MonotonicTime;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::time::Duration;

/// The kernel's default timer slack for a thread.
const MIN_SLACK: Duration = Duration::from_micros(50);
const MAX_SLACK: Duration = Duration::from_millis(1);
/// Between those limits, the slack is the timer's duration divided by this.
const SLACK_DIVISOR: u32 = 32;
/// The most timers fired between two polls, so that a mass expiry does not delay I/O.
const MAX_FIRED_PER_CALL: usize = 1024;

pub(crate) struct Timer {
    /// `NEVER` while the timer is in no queue.
    deadline: AtomicU64,
    has_fired: AtomicBool,
    /// Guarded by the queue's lock.
    key: Cell<Key>,
}

impl Default for Timer {
    fn default() -> Timer {
        Timer {
            deadline: AtomicU64::new(MonotonicTime::NEVER.0),
            has_fired: AtomicBool::new(false),
            key: Cell::default(),
        }
    }
}

impl Timer {
    #[inline]
    pub(crate) fn deadline(&self) -> MonotonicTime {
        MonotonicTime(self.deadline.load(SeqCst))
    }

    pub(crate) fn has_fired(&self) -> bool {
        self.has_fired.load(Acquire)
    }
}

pub(crate) struct TimerQueue {
    heap: Mutex<Heap<TimerEntry>>,
    /// No timer expires before this, so a poll need not take the lock.
    earliest_deadline: AtomicU64,
}

#[derive(Clone, Copy)]
struct TimerEntry {
    timer: *const Timer,
    waker: Waker,
    /// The deadline plus the slack.
    wakeup_time: MonotonicTime,
}

// SAFETY: the timer and the waker's target are accessed only under the lock, and their owner
// cancels the timer before it frees them.
unsafe impl Send for TimerEntry {}

impl TimerQueue {
    pub(crate) fn new() -> TimerQueue {
        TimerQueue {
            heap: Mutex::default(),
            earliest_deadline: AtomicU64::new(MonotonicTime::NEVER.0),
        }
    }

    /// Starts or moves `timer`, and returns the time by which the core must wake for it. `now` only
    /// sizes the slack, so it may be stale.
    ///
    /// # Safety
    /// Until the timer is cancelled on this queue, it is inserted in no other, and neither it nor
    /// the target of `waker` is moved or freed.
    #[must_use]
    pub(crate) unsafe fn insert(
        &self,
        timer: &Timer,
        waker: Waker,
        deadline: MonotonicTime,
        now: MonotonicTime,
    ) -> MonotonicTime {
        let wakeup_time = deadline + ((deadline - now) / SLACK_DIVISOR).clamp(MIN_SLACK, MAX_SLACK);
        let entry = TimerEntry {
            timer,
            waker,
            wakeup_time,
        };
        let mut heap = self.heap.lock();
        remove_timer(&mut heap, timer);
        timer.deadline.store(deadline.0, Relaxed);
        timer.has_fired.store(false, Relaxed);
        timer.key.set(heap.insert(deadline, entry));
        if deadline.0 < self.earliest_deadline.load(Relaxed) {
            self.earliest_deadline.store(deadline.0, Relaxed);
        }
        wakeup_time
    }

    #[inline]
    pub(crate) fn cancel(&self, timer: &Timer) {
        if timer.deadline() != MonotonicTime::NEVER {
            remove_timer(&mut self.heap.lock(), timer);
        }
    }

    #[inline]
    pub(crate) fn may_have_expired(&self, now: MonotonicTime) -> bool {
        now.0 >= self.earliest_deadline.load(Relaxed)
    }

    /// Fires the timers that have expired at `now`, and returns the time by which the core must
    /// wake for the rest.
    #[must_use]
    pub(crate) fn fire_expired(&self, now: MonotonicTime) -> MonotonicTime {
        let mut heap = self.heap.lock();
        for _ in 0..MAX_FIRED_PER_CALL {
            let Some((_, key, entry)) = heap.peek().filter(|first| first.0 <= now) else {
                break;
            };
            heap.remove(key);
            if let Some((.., next)) = heap.peek() {
                next.waker.prefetch();
            }
            // SAFETY: `cancel` waits for the lock unless the deadline is `NEVER`, so the timer and
            // the target are alive until that store.
            unsafe {
                (*entry.timer).has_fired.store(true, Release);
                let deadline = &raw const (*entry.timer).deadline;
                (entry.waker).wake(|| (*deadline).store(MonotonicTime::NEVER.0, SeqCst));
            }
        }
        let (earliest_deadline, wakeup_time) = match heap.peek() {
            Some((deadline, _, entry)) => (deadline, entry.wakeup_time),
            None => (MonotonicTime::NEVER, MonotonicTime::NEVER),
        };
        self.earliest_deadline.store(earliest_deadline.0, Relaxed);
        wakeup_time
    }
}

#[inline]
fn remove_timer(heap: &mut Heap<TimerEntry>, timer: &Timer) {
    if timer.deadline() != MonotonicTime::NEVER {
        heap.remove(timer.key.get());
        timer.deadline.store(MonotonicTime::NEVER.0, Relaxed);
    }
}
