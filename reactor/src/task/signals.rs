//! The application's signals, which must still interrupt a blocking call.
//!
//! A parked coroutine is in no system call, so the kernel cannot interrupt it. A signal sent to it
//! wakes it, and it then raises the signal itself. One that is delivered to an idle worker
//! interrupts the task that most recently blocked among those that accept it, as the kernel would
//! interrupt one thread of its choice.

use super::wait::WaitOutcome;
use super::{Task, registry};
use crate::scheduler::core::Core;
use crate::sync::mutex;
use crate::util::monotonic_time::MonotonicTime;
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::*, compiler_fence};
use tambour_coroutine::{self as coroutine, CriticalSection, sys};

// The kinds of handler that have run, as bits.
const WITH_RESTART: u8 = 1;
const WITHOUT_RESTART: u8 = 2;

thread_local! {
    /// The kinds of handler that have run on this worker or task since its wait began.
    static HANDLER_KINDS: Cell<u8> = const { Cell::new(0) };
    /// The signal of the last of them.
    static LAST_SIGNAL: Cell<i32> = const { Cell::new(0) };
}

#[derive(Default)]
pub(crate) struct SignalState {
    /// The kinds of handler that have run on a worker, on the task's behalf.
    handler_kinds: AtomicU8,
    /// When its interruptible wait began; zero outside one.
    wait_start_time: AtomicU64,
    /// Whether it is running a job's user code, and so counts as a thread that accepts signals.
    has_job: AtomicBool,
}

impl SignalState {
    #[inline(always)]
    pub(super) fn set_has_job(&self, has_job: bool) {
        self.has_job.store(has_job, Relaxed);
    }

    pub(super) fn has_job(&self) -> bool {
        self.has_job.load(SeqCst)
    }

    /// Called by the task. Begins an interruptible wait at `start_time`, or with `None`, any other state.
    #[inline]
    pub(super) fn set_interruptible(&self, start_time: Option<MonotonicTime>) {
        clear_recorded_signals();
        self.handler_kinds.store(0, Relaxed);
        self.wait_start_time
            .store(start_time.map_or(0, |time| time.0), Relaxed);
    }

    /// Called by the task: runs the handlers of pending signals, and reports whether any has run.
    #[inline]
    pub(super) fn deliver_pending(&self, section: &CriticalSection) -> Option<WaitOutcome> {
        coroutine::serve_pending_requests(section);
        compiler_fence(SeqCst);
        let kinds = self.handler_kinds.load(Relaxed) | HANDLER_KINDS.get();
        (kinds != 0).then_some(WaitOutcome::Interrupted {
            restart: kinds == WITH_RESTART,
        })
    }
}

/// The fiber's wake callback. It may be called by a signal handler.
///
/// # Safety
/// `task` points to a live task.
pub(super) unsafe fn wake_signalled_task(task: *const ()) {
    fn wake_all_signalled_tasks() {
        let tasks = registry::lock();
        let signalled_tasks = tasks
            .iter()
            .filter(|(_, task)| task.fiber.has_pending_request());
        signalled_tasks.for_each(|(_, task)| task.unpark());
    }
    if !mutex::defer_callback(wake_all_signalled_tasks) {
        // SAFETY: the caller's contract.
        unsafe { &*task.cast::<Task>() }.unpark();
    }
}

/// Records, from a signal handler, that the application's handler of `signal` runs on this thread.
pub fn record_signal(signal: i32, has_restart_flag: bool) {
    let kind = if has_restart_flag {
        WITH_RESTART
    } else {
        WITHOUT_RESTART
    };
    HANDLER_KINDS.set(HANDLER_KINDS.get() | kind);
    LAST_SIGNAL.set(signal);
}

/// Called before a worker polls, and before a task waits.
#[inline]
pub(crate) fn clear_recorded_signals() {
    HANDLER_KINDS.set(0);
}

/// Called when a signal has interrupted the poll of `core`.
#[cold]
pub(crate) fn interrupt_latest_waiter(core: &Core) {
    let kinds = HANDLER_KINDS.take();
    if kinds == 0 {
        return;
    }
    let signal_bit = sys::signal_bit(LAST_SIGNAL.get());
    let tasks = registry::lock();
    let waiters = tasks
        .iter()
        .map(|(_, task)| (task.signals.wait_start_time.load(Relaxed), task));
    let eligible_waiters = waiters.filter(|&(start_time, task)| {
        start_time != 0
            && ptr::eq(task.core().scheduler(), core.scheduler())
            && task.fiber.get_signal_mask().unwrap_or(0) & signal_bit == 0
    });
    // The signal may have been sent to this thread in particular, so its own tasks come first.
    if let Some((_, task)) =
        eligible_waiters.max_by_key(|&(start_time, task)| (task.is_on_core(core), start_time))
    {
        task.signals.handler_kinds.fetch_or(kinds, Relaxed);
        task.unpark();
    }
}
