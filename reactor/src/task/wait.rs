//! The one way to wait, for coroutines and OS threads.
//!
//! Every wait links its entries into the wait table, checks its condition once more, and then parks
//! until an entry is woken, its timer fires, its task is cancelled or a signal handler runs. Because
//! the check follows the linking, no wake is lost. Spurious unparks are absorbed here.

use super::cancellation::{CancellationToken, with_current_token};
use super::{Task, context};
use crate::io::event::Interest;
use crate::io::fd_state::FdState;
use crate::metrics::RawWaitTarget;
use crate::sync::wait_table::{self, WaitEntry};
use crate::sync::waker::Waker;
use crate::time::timers::Timer;
use crate::util::monotonic_time::MonotonicTime;
use std::io;
use std::mem::DropGuard;
use std::sync::atomic::{AtomicU32, Ordering::*};
use tambour_coroutine::{CriticalSection, LibcAllocator, in_coroutine, sys};

/// The description of a wait. It parks a coroutine and blocks an OS thread, and it uses neither
/// `errno` nor the global allocator.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Wait {
    call: &'static str,
    deadline: MonotonicTime,
    is_cancellable: bool,
    is_interruptible: bool,
}

/// How a [`Wait`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitOutcome {
    /// A wake reached it. A wake that was counted is always reported, whatever else happened.
    Woken,
    /// There was no need to wait.
    Skipped,
    /// The deadline passed.
    TimedOut,
    /// Its task was cancelled.
    Cancelled,
    /// A signal handler ran.
    Interrupted {
        /// Whether the handler has `SA_RESTART`.
        restart: bool,
    },
}

/// One direction of a descriptor to wait for.
#[derive(Clone, Copy)]
pub struct FdWatch {
    /// The descriptor, which the caller arms before it waits.
    pub fd_state: &'static FdState,
    /// The direction.
    pub interest: Interest,
    /// Its [`FdState::edge_count`] before the try that found it not ready.
    pub edge_count: u32,
}

impl FdWatch {
    /// Has the caller's core report the edges, with no system call if that is recorded already.
    /// Fails with `EPERM` for a regular file, and with `Unsupported` outside a runtime.
    #[inline]
    pub fn arm(&self) -> io::Result<()> {
        let core = context::get_core().ok_or(io::ErrorKind::Unsupported)?;
        self.fd_state.arm(&core.poller, self.interest)
    }

    /// As [`FdWatch::arm`], but always calls the kernel: a raw system call may have reused the number.
    pub fn rearm(&self) -> io::Result<()> {
        let core = context::get_core().ok_or(io::ErrorKind::Unsupported)?;
        self.fd_state.rearm(&core.poller, self.interest)
    }

    fn to_wait_entry(self) -> WaitEntry {
        WaitEntry::new(self.fd_state.get_wait_key(), self.interest.to_bit().into())
    }
}

/// Wakes up to `max_count` waiters on `key` whose mask intersects `mask`, oldest first, and returns
/// how many. `key` is never dereferenced. Any thread may call this, also from a signal handler.
#[inline]
pub fn wake_waiters(key: usize, mask: u32, max_count: usize) -> usize {
    let woken_count = wait_table::wake(key, mask, max_count);
    if woken_count != 0 {
        yield_to_woken(key);
    }
    woken_count
}

/// Preempts a background caller, or it could reacquire the lock at `key` before the waiter runs.
fn yield_to_woken(key: usize) {
    let section = CriticalSection::enter();
    if let (Some(task), Some(carrier)) = (context::get_task(), section.carrier()) {
        task.scheduling_state.record_wake(key);
        carrier.request_background_preemption();
    }
}

impl Wait {
    /// A wait with no deadline, reported to listeners as `call`.
    #[inline]
    pub fn new(call: &'static str) -> Wait {
        Wait {
            call,
            deadline: MonotonicTime::NEVER,
            is_cancellable: false,
            is_interruptible: false,
        }
    }

    /// Ends the wait at `deadline`.
    #[inline]
    pub fn until(self, deadline: MonotonicTime) -> Wait {
        Wait { deadline, ..self }
    }

    /// Ends the wait when the calling task is cancelled, at once if it is already.
    #[inline]
    pub fn cancellable(self) -> Wait {
        Wait {
            is_cancellable: true,
            ..self
        }
    }

    /// Ends the wait when one of the application's signals is delivered to the caller.
    #[inline]
    pub fn interruptible(self) -> Wait {
        Wait {
            is_interruptible: true,
            ..self
        }
    }

    /// Waits only for the deadline, cancellation or a signal.
    pub fn sleep(self) -> WaitOutcome {
        self.run(&[], RawWaitTarget::None, || true, || true)
    }

    /// Waits for the lock or condition at `key`: a [`wake_waiters`] whose mask intersects `mask`.
    /// `is_still_blocked` runs once a wake can no longer be missed, and may itself wake others.
    pub fn wait_on_key(
        self,
        key: usize,
        mask: u32,
        is_still_blocked: impl FnOnce() -> bool,
    ) -> WaitOutcome {
        record_lock_wait(key);
        self.run(
            &[WaitEntry::new(key, mask)],
            RawWaitTarget::Key(key),
            || true,
            is_still_blocked,
        )
    }

    /// A futex wait: as [`Wait::wait_on_key`], but no wake is spent on a waiter whose word had changed.
    ///
    /// # Safety
    /// `word` is aligned and readable when the wait begins.
    pub unsafe fn wait_on_word(self, word: *const u32, expected: u32, mask: u32) -> WaitOutcome {
        let key = word.addr();
        record_lock_wait(key);
        // SAFETY: the caller's contract.
        let is_unchanged = || unsafe { &*word.cast::<AtomicU32>() }.load(Relaxed) == expected;
        self.run(
            &[WaitEntry::new(key, mask)],
            RawWaitTarget::Key(key),
            is_unchanged,
            || true,
        )
    }

    /// As [`Wait::wait_on_key`] for any of `keys`, which are not locks: no holder is boosted, and
    /// metrics name no target.
    pub fn wait_for_notification(
        self,
        keys: &[usize],
        is_still_blocked: impl FnOnce() -> bool,
    ) -> WaitOutcome {
        let to_entry = |&key: &usize| WaitEntry::new(key, !0);
        let target = RawWaitTarget::None;
        match keys {
            [key] => self.run(&[to_entry(key)], target, || true, is_still_blocked),
            [first, second] => self.run(
                &[first, second].map(to_entry),
                target,
                || true,
                is_still_blocked,
            ),
            _ => self.wait_on_entries(keys.iter().map(to_entry), None, is_still_blocked),
        }
    }

    /// Waits until the edge count of one of `watches` has changed.
    pub fn wait_for_edge(self, watches: &[FdWatch]) -> WaitOutcome {
        let is_unchanged =
            |watch: &FdWatch| watch.fd_state.edge_count(watch.interest) == watch.edge_count;
        let is_still_blocked = || watches.iter().all(is_unchanged);
        if let [watch] = watches {
            let target = RawWaitTarget::Fd(watch.fd_state);
            return self.run(&[watch.to_wait_entry()], target, || true, is_still_blocked);
        }
        let entries = watches.iter().map(|watch| watch.to_wait_entry());
        self.wait_on_entries(
            entries,
            watches.first().map(|watch| watch.fd_state),
            is_still_blocked,
        )
    }

    /// Waits for any of `entries`. Metrics name `fd_state` as the target.
    pub(crate) fn wait_on_entries(
        self,
        entries: impl Iterator<Item = WaitEntry>,
        fd_state: Option<&'static FdState>,
        is_still_blocked: impl FnOnce() -> bool,
    ) -> WaitOutcome {
        let mut buffer = Vec::new_in(LibcAllocator);
        buffer.extend(entries);
        let target = fd_state.map_or(RawWaitTarget::None, RawWaitTarget::Fd);
        self.run(&buffer, target, || true, is_still_blocked)
    }

    /// `validate` runs under each entry's bucket lock, and `is_still_blocked` after all are linked.
    #[inline]
    fn run(
        self,
        entries: &[WaitEntry],
        target: RawWaitTarget,
        validate: impl Fn() -> bool,
        is_still_blocked: impl FnOnce() -> bool,
    ) -> WaitOutcome {
        let (task, futex_word) = (context::get_parkable_task(), AtomicU32::new(0));
        let waker = task.map_or(Waker::Thread(&futex_word), |task| task.to_waker());
        let unlink_guard = DropGuard::new(entries, |entries| _ = unlink_all(entries));
        // SAFETY: `unlink_guard` is dropped before the entries, the waker and its target.
        let is_linked = entries
            .iter()
            .all(|entry| unsafe { entry.link(&waker, &validate) });
        let outcome = match is_linked && is_still_blocked() {
            true => with_current_token(|token| {
                let token = token.filter(|_| self.is_cancellable);
                let block = || self.block(task.as_deref(), &futex_word, entries, token, target);
                match token {
                    Some(token) => wake_on_cancel(token, &waker, block),
                    None => block(),
                }
            }),
            false => WaitOutcome::Skipped,
        };
        match unlink_all(DropGuard::dismiss(unlink_guard)) {
            true => WaitOutcome::Woken,
            false => outcome,
        }
    }

    /// Parks `task` or, without one, sleeps on `futex_word`.
    fn block(
        &self,
        task: Option<&Task>,
        futex_word: &AtomicU32,
        entries: &[WaitEntry],
        token: Option<&CancellationToken>,
        target: RawWaitTarget,
    ) -> WaitOutcome {
        let check_outcome = || {
            if entries.iter().any(WaitEntry::is_woken) {
                return Some(WaitOutcome::Woken);
            }
            token
                .is_some_and(CancellationToken::is_cancelled)
                .then_some(WaitOutcome::Cancelled)
        };
        match task {
            Some(task) => {
                task.record.begin_wait(task.core().last_poll_time(), target);
                self.park_task(task, check_outcome)
            }
            None => self.block_thread(futex_word, check_outcome),
        }
    }

    #[inline]
    fn park_task(
        &self,
        task: &Task,
        check_outcome: impl Fn() -> Option<WaitOutcome>,
    ) -> WaitOutcome {
        let section = CriticalSection::enter();
        // The task may resume on another core, but its timer stays on this one.
        let core = task.core();
        let timer = (self.deadline != MonotonicTime::NEVER).then_some(&task.timer);
        if let Some(timer) = timer {
            // SAFETY: the timer is cancelled below, and nothing in between unwinds.
            unsafe { core.set_timer(timer, task.to_waker(), self.deadline) };
        }
        task.signals
            .set_interruptible(self.is_interruptible.then(|| core.last_poll_time()));
        let outcome = loop {
            let interruption = task
                .signals
                .deliver_pending(&section)
                .filter(|_| self.is_interruptible);
            let timeout = timer
                .is_some_and(Timer::has_fired)
                .then_some(WaitOutcome::TimedOut);
            if let Some(outcome) = check_outcome().or(interruption).or(timeout) {
                break outcome;
            }
            task.park(&section, self.call);
        };
        task.signals.set_interruptible(None);
        core.timers.cancel(&task.timer);
        outcome
    }

    #[inline(never)]
    fn block_thread(
        &self,
        futex_word: &AtomicU32,
        check_outcome: impl Fn() -> Option<WaitOutcome>,
    ) -> WaitOutcome {
        loop {
            let wake_count = futex_word.load(Acquire);
            if let Some(outcome) = check_outcome() {
                return outcome;
            }
            let timeout = (self.deadline != MonotonicTime::NEVER)
                .then(|| self.deadline - MonotonicTime::now());
            if timeout.is_some_and(|timeout| timeout.is_zero()) {
                return WaitOutcome::TimedOut;
            }
            // In a bare coroutine the signal may be the monitor's.
            if sys::futex_wait(futex_word, wake_count, timeout)
                && self.is_interruptible
                && !in_coroutine()
            {
                return WaitOutcome::Interrupted { restart: false };
            }
        }
    }
}

/// Runs `block`, during which cancelling `token` calls `waker`. It is out of line, so that other
/// waits have no room for its entry on their stacks.
#[inline(never)]
fn wake_on_cancel(
    token: &CancellationToken,
    waker: &Waker,
    block: impl FnOnce() -> WaitOutcome,
) -> WaitOutcome {
    let entry = token.to_wait_entry();
    let _unlink_guard = DropGuard::new(&entry, |entry| _ = entry.unlink());
    // SAFETY: `_unlink_guard` is dropped before the entry, the waker and its target.
    unsafe { entry.link(waker, || true) };
    block()
}

#[inline]
fn record_lock_wait(key: usize) {
    if let Some(core) = context::get_core() {
        core.scheduler().record_lock_wait(key);
    }
}

/// Returns whether any entry was woken.
#[inline]
fn unlink_all(entries: &[WaitEntry]) -> bool {
    (entries.iter()).fold(false, |is_woken, entry| entry.unlink() | is_woken)
}
