//! The scheduler's part in giving each job its own kernel thread state.
//!
//! `tambour-coroutine` carries the state across switches, or locks the job's thread. A task that has
//! locked its thread parks by blocking that thread, so it is woken by a futex and not by a queue.
//!
//! # The workers' signal mask
//!
//! A process signal goes to any thread that does not block it, and workers stand for the tasks. So
//! when the main thread blocks a signal after the workers have started, they block it too as soon as
//! no running job accepts it.

use super::{Task, context, registry};
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use tambour_coroutine::{self as coroutine, CriticalSection, State, sys};

/// The signals that the main thread has blocked since the first coroutine was created.
static MAIN_THREAD_SIGNALS: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// A real thread's mask, if it has changed since the first coroutine was created.
    static CHANGED_MASK: Cell<Option<u64>> = const { Cell::new(None) };
}

/// Dedicates an OS thread to the calling task until its job ends, and then discards that thread.
///
/// A task moves between OS threads and shares them with other tasks. Tambour locks the thread by
/// itself before a libc call that changes per-thread kernel state, such as `setfsuid` or `unshare`.
/// Call this first if the change is made by a raw system call that no hook sees (`rustix`,
/// `liburing`) or through `/proc/thread-self`, or if `gettid` must return an id that the kernel
/// knows.
///
/// The job is the closure of a task, or one request. Tasks that it spawns do not run on its thread.
/// Outside a runtime this does nothing.
///
/// ```
/// let task = tambour_reactor::spawn(|| {
///     tambour_reactor::lock_os_thread();
///     let thread = std::fs::read_link("/proc/thread-self").ok();
///     tambour_reactor::yield_now();
///     assert_eq!(std::fs::read_link("/proc/thread-self").ok(), thread);
/// });
/// task.join().unwrap();
/// ```
pub fn lock_os_thread() {
    coroutine::lock_os_thread();
}

/// Discards the caller's thread state, as the end of its job would. For a session that serves
/// several requests in one job.
#[inline]
pub fn reset_thread_state() {
    #[cold]
    fn reset_and_leave_locked_thread() {
        if let Some(task) = context::get_parkable_task() {
            let section = CriticalSection::enter();
            task.reset_thread_state(&section);
            task.signals.set_has_job(true);
            if section.carrier().is_some_and(|carrier| carrier.is_locked()) {
                // A yield: the task is queued, and its thread exits.
                task.suspend_reason.take();
                coroutine::suspend(&section);
            }
        }
    }
    if coroutine::has_job_thread_state() {
        reset_and_leave_locked_thread();
    }
}

impl Task {
    /// Called by the task when its job has ended.
    #[inline(always)]
    pub(super) fn reset_thread_state(&self, section: &CriticalSection) {
        self.signals.set_has_job(false);
        // SAFETY: the caller runs on this task's fiber.
        if unsafe { self.fiber.end_job(section) } && MAIN_THREAD_SIGNALS.load(Relaxed) != 0 {
            update_worker_signal_mask();
        }
    }

    /// Does on the task's locked thread what its worker would do after a switch.
    #[cold]
    pub(super) fn park_locked_thread(&self, section: &CriticalSection, call: &'static str) {
        self.set_state(State::Syscall { call });
        self.thread_parker.store(PARKED_ON_THREAD, SeqCst);
        if self.commit_park() {
            coroutine::block_locked_thread(section, &self.thread_parker, PARKED_ON_THREAD);
            // A signal handler may have ended the wait. Either this or another waker then clears
            // the word, and the task must outlive that access.
            self.unpark();
            while self.thread_parker.load(Acquire) == PARKED_ON_THREAD {
                sys::futex_wait(&self.thread_parker, PARKED_ON_THREAD, None);
            }
        }
        self.thread_parker.store(0, Relaxed);
        self.set_state(State::Running);
    }
}

/// The value of `Task::thread_parker` while the task is parked on its locked thread.
const PARKED_ON_THREAD: u32 = 1;

/// Called by the one waker of a parked task. Returns `false` if the task has to be queued instead.
#[inline(always)]
pub(super) fn try_unpark_thread(parker: &AtomicU32) -> bool {
    let is_parked_on_thread = parker.load(Relaxed) == PARKED_ON_THREAD;
    if is_parked_on_thread {
        std::hint::cold_path();
        parker.store(0, Release);
        sys::futex_wake(parker);
    }
    is_parked_on_thread
}

/// The mask that a task which the caller spawns should start with, unless that is the workers'.
#[inline]
pub(super) fn get_inherited_signal_mask() -> Option<u64> {
    CHANGED_MASK.get().or_else(coroutine::get_job_signal_mask)
}

/// Called by a spawned task before its joiner can learn that it has finished.
#[inline]
pub(super) fn stop_accepting_signals() {
    if let Some(task) = context::get_task() {
        task.signals.set_has_job(false);
    }
}

/// Called by a new task.
#[cold]
pub(super) fn inherit_signal_mask(mask: u64) {
    if coroutine::change_job_signal_mask(libc::SIG_SETMASK, mask).is_none() {
        sys::change_signal_mask(libc::SIG_SETMASK, mask);
    }
}

/// `pthread_sigmask` for a real thread, with a valid `how`. Returns the previous mask.
pub fn change_thread_signal_mask(how: i32, signals: u64) -> u64 {
    let signals = signals & sys::BLOCKABLE_SIGNALS;
    let previous_mask = sys::change_signal_mask(how, signals);
    let mask = sys::compute_mask(how, previous_mask, signals);
    if mask != previous_mask {
        // A thread of the thread back end starts each job with a new mask.
        if context::get_core().is_none() {
            CHANGED_MASK.set(Some(mask));
        }
        if is_main_thread() {
            let newly_blocked = mask & !previous_mask & !sys::signal_bit(libc::SIGURG);
            let blocked = (MAIN_THREAD_SIGNALS.load(Relaxed) | newly_blocked) & mask;
            MAIN_THREAD_SIGNALS.store(blocked, SeqCst);
            update_worker_signal_mask();
        }
    }
    previous_mask
}

fn is_main_thread() -> bool {
    cfg_select! {
        native => sys::gettid() as u32 == std::process::id(),
        _ => false,
    }
}

/// Makes the workers block each signal that the main thread has blocked and no job accepts. Called
/// when either changes.
pub fn update_worker_signal_mask() {
    let candidates = MAIN_THREAD_SIGNALS.load(SeqCst);
    let already_blocked = coroutine::get_extra_blocked_signals();
    if candidates == already_blocked {
        return;
    }
    let mut signals = candidates;
    for (_, task) in registry::lock().iter() {
        let mask = task.fiber.get_signal_mask().unwrap_or(0) | already_blocked;
        if task.signals.has_job() && signals & !mask != 0 {
            task.fiber.watch_job_end();
            // The job may have ended before it could see the request.
            if task.signals.has_job() {
                signals &= mask;
            }
        }
    }
    if signals != already_blocked {
        coroutine::set_extra_blocked_signals(signals);
    }
}

/// A forked child has no workers.
pub(crate) fn reset_after_fork() {
    MAIN_THREAD_SIGNALS.store(0, Relaxed);
    coroutine::set_extra_blocked_signals(0);
}
