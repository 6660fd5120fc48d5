//! One CPU's share of a runtime: a poller, timers, a run queue and idle coroutines. Any thread may
//! add work to a core; one thread at a time, its *worker*, runs it.

use super::idle_state::IdleState;
use super::job::Work;
use super::overload::OverloadDetector;
use super::run_queue::RunQueue;
use super::session::OwnedSession;
use super::{Scheduler, deferred_write};
use crate::io::poller::{Events, Poller};
use crate::metrics;
use crate::sync::mutex::{Mutex, MutexGuard};
use crate::sync::waker::Waker;
use crate::task::TaskRef;
use crate::time::timers::{Timer, TimerQueue};
use crate::util::deque::Deque;
use crate::util::monotonic_time::MonotonicTime;
use std::cell::UnsafeCell;
use std::io;
use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64, AtomicUsize, Ordering::*};
use std::time::Duration;
use tambour_coroutine::{Carrier, CriticalSection, HandOffHandler, Stall};

#[repr(C, align(128))]
pub(crate) struct Core {
    /// First, so that a pointer to it is a pointer to the core.
    hand_off_handler: HandOffHandler,
    scheduler: *const Scheduler,
    /// Its index in `Scheduler::cores`.
    pub(crate) index: usize,
    pub(crate) idle_state: IdleState,
    /// Foreground work was still queued after a whole tick, so an idle core may steal some.
    pub(crate) is_backlogged: AtomicBool,
    /// Whether the run queue was off its fast path at the last poll.
    pub(crate) is_loaded: AtomicBool,
    pub(super) overload: OverloadDetector,
    last_poll_time: AtomicU64,
    /// The jobs that its workers started, minus those that they saw end. Only the worker writes it.
    pub(crate) job_count: AtomicIsize,
    pub(crate) socket_count: AtomicUsize,
    /// The run queue's background length, for thieves.
    pub(crate) background_len: AtomicUsize,
    /// Accessed only by the worker, between runs.
    pub(super) poll_buffers: UnsafeCell<PollBuffers>,
    pub(crate) timers: TimerQueue,
    pub(crate) poller: Poller,
    queues: Mutex<Queues>,
}

// SAFETY: the raw pointer is to the scheduler that owns the core, and a hand-off orders one
// worker's use of `poll_buffers` before the next one's.
unsafe impl Send for Core {}
// SAFETY: as above.
unsafe impl Sync for Core {}

pub(super) struct PollBuffers {
    pub(super) events: Events,
    /// The sessions that the events made ready, collected so that the lock is taken once.
    pub(super) sessions: Deque<OwnedSession>,
}

#[repr(C)]
pub(crate) struct Queues {
    /// Idle coroutines, the most recently used last.
    pub(crate) idle_tasks: Deque<TaskRef>,
    /// The smallest length of `idle_tasks` since the pool manager last reset this.
    pub(crate) min_idle_len: usize,
    pub(crate) run_queue: RunQueue<Work>,
    /// Dedicated coroutines whose job has ended.
    pub(crate) finished_tasks: Deque<TaskRef>,
}

impl Queues {
    #[inline]
    pub(crate) fn take_idle_task(&mut self) -> Option<TaskRef> {
        let task = self.idle_tasks.pop_back();
        self.min_idle_len = self.min_idle_len.min(self.idle_tasks.len());
        task
    }
}

/// The locked queues. Unlocking publishes the background length.
pub(crate) struct QueuesGuard<'a> {
    core: &'a Core,
    queues: MutexGuard<'a, Queues>,
}

impl Core {
    pub(crate) fn new(index: usize, poller_id: u32, slice: Duration) -> io::Result<Core> {
        let now = MonotonicTime::now();
        Ok(Core {
            hand_off_handler: HandOffHandler { hand_off },
            scheduler: ptr::null(),
            index,
            idle_state: IdleState::default(),
            is_backlogged: AtomicBool::new(false),
            is_loaded: AtomicBool::new(false),
            overload: OverloadDetector::default(),
            last_poll_time: AtomicU64::new(now.0),
            job_count: AtomicIsize::new(0),
            socket_count: AtomicUsize::new(0),
            background_len: AtomicUsize::new(0),
            poll_buffers: UnsafeCell::new(PollBuffers {
                events: Events::new(),
                sessions: Deque::default(),
            }),
            timers: TimerQueue::new(),
            poller: Poller::new(poller_id)?,
            queues: Mutex::new(Queues {
                idle_tasks: Deque::default(),
                min_idle_len: 0,
                run_queue: RunQueue::new(slice, now),
                finished_tasks: Deque::default(),
            }),
        })
    }

    pub(super) fn set_scheduler(&mut self, scheduler: *const Scheduler) {
        self.scheduler = scheduler;
    }

    #[inline]
    pub(crate) fn scheduler(&self) -> &Scheduler {
        // SAFETY: the scheduler sets the pointer as it is built, and owns its cores.
        unsafe { &*self.scheduler }
    }

    pub(super) fn as_hand_off_handler(&self) -> NonNull<HandOffHandler> {
        NonNull::from(self).cast()
    }

    #[inline]
    pub(crate) fn last_poll_time(&self) -> MonotonicTime {
        MonotonicTime(self.last_poll_time.load(Relaxed))
    }

    #[inline]
    pub(super) fn set_last_poll_time(&self, now: MonotonicTime) {
        self.last_poll_time.store(now.0, Relaxed);
    }

    /// Starts or moves `timer`, from any thread.
    ///
    /// # Safety
    /// As for [`TimerQueue::insert`].
    #[inline]
    pub(crate) unsafe fn set_timer(&self, timer: &Timer, waker: Waker, deadline: MonotonicTime) {
        // SAFETY: the caller's contract.
        let wakeup_time = unsafe {
            self.timers
                .insert(timer, waker, deadline, self.last_poll_time())
        };
        self.poller.arm_timer(wakeup_time);
    }

    /// Called only by the worker, so it needs no atomic addition.
    #[inline]
    pub(super) fn adjust_job_count(&self, change: isize) {
        let count = self.job_count.load(Relaxed).wrapping_add(change);
        self.job_count.store(count, Relaxed);
    }

    #[inline]
    pub(crate) fn lock(&self) -> QueuesGuard<'_> {
        QueuesGuard {
            core: self,
            queues: self.queues.lock(),
        }
    }

    /// Changes the queues from any thread, and notifies the worker if it would not notice.
    #[inline]
    pub(crate) fn update<R>(&self, change: impl FnOnce(&mut Queues) -> R) -> R {
        // A preemption between the unlock and the notification would leave the worker asleep.
        let _section = CriticalSection::enter();
        let result = change(&mut self.lock());
        if self.idle_state.claim_notification() {
            self.poller.notify();
        }
        result
    }

    #[inline]
    pub(crate) fn push(&self, work: Work) {
        self.update(|queues| queues.run_queue.push(work));
    }
}

/// # Safety
/// `handler` came from [`Core::as_hand_off_handler`], and that core's worker has just lost it.
unsafe fn hand_off(handler: NonNull<HandOffHandler>, carrier: &'static Carrier, reason: Stall) {
    // SAFETY: a runtime is not freed while one of its cores has no worker.
    let core = unsafe { handler.cast::<Core>().as_ref() };
    metrics::record_hand_off(core, reason);
    deferred_write::flush_for_carrier(carrier, core);
    core.scheduler().thread_pool.hand_off_core(core);
}

impl Drop for QueuesGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        fn publish(core: &Core, len: usize, previous_len: usize) {
            core.background_len.store(len, Relaxed);
            (core.scheduler().background_len).fetch_add(len.wrapping_sub(previous_len), Relaxed);
        }
        let len = self.queues.run_queue.background_len();
        let previous_len = self.core.background_len.load(Relaxed);
        if len != previous_len {
            publish(self.core, len, previous_len);
        }
    }
}

impl Deref for QueuesGuard<'_> {
    type Target = Queues;
    #[inline]
    fn deref(&self) -> &Queues {
        &self.queues
    }
}

impl DerefMut for QueuesGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Queues {
        &mut self.queues
    }
}
