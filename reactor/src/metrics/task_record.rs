//! What every task keeps for a snapshot, observed or not: a few plain stores for each transition.

use super::RawBacktrace;
use super::stack_request::ResponseSlot;
use super::wait_target::RawWaitTarget;
use crate::sync::mutex::Mutex;
use crate::util::monotonic_time::MonotonicTime;
use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicU32, AtomicU64, Ordering::*};
use std::{fs, mem};
use tambour_coroutine::{Carrier, State};

const IDLE: u8 = 0;
const READY: u8 = 1;
const RUNNING: u8 = 2;
const YIELDED: u8 = 3;
const PREEMPTED: u8 = 4;
const PARKED: u8 = 5;

#[derive(Default)]
pub(crate) struct TaskRecord {
    state_code: AtomicU8,
    /// The snapshots that refer to the task. It is not freed while there are any.
    pub(super) pin_count: AtomicU32,
    /// By its core's cached time: when its job began, and when its last wait did.
    job_start: AtomicU64,
    wait_start: AtomicU64,
    carrier: AtomicPtr<Carrier>,
    /// Not null while a snapshot requests its stack.
    pub(super) response_slot: AtomicPtr<ResponseSlot>,
    published_backtrace: Mutex<PublishedBacktrace>,
    /// Read only by the task itself: why it last stopped, and what its last wait was for.
    pub(super) last_stop: Cell<Option<State>>,
    wait_target: Cell<RawWaitTarget>,
}

/// The call and the stack of a task that blocks a thread of its own, and so cannot respond.
#[derive(Default)]
struct PublishedBacktrace(Option<NonNull<(&'static str, RawBacktrace)>>);

// SAFETY: the task clears the pointer, under the lock, before the frame that it points into ends.
unsafe impl Send for PublishedBacktrace {}

impl TaskRecord {
    #[inline]
    pub(crate) fn begin_job(&self, now: MonotonicTime) {
        self.job_start.store(now.0, Relaxed);
    }

    #[inline]
    pub(crate) fn set_carrier(&self, carrier: &'static Carrier) {
        self.carrier
            .store(ptr::from_ref(carrier).cast_mut(), Relaxed);
    }

    #[inline(always)]
    pub(crate) fn set_state(&self, state: State) {
        let state_code = match state {
            State::Ready => READY,
            State::Running => RUNNING,
            State::Suspended { preempted: false } => YIELDED,
            State::Suspended { preempted: true } => PREEMPTED,
            State::Syscall { .. } => PARKED,
            State::Complete | State::Error => IDLE,
        };
        if state_code >= YIELDED {
            self.last_stop.set(Some(state));
        }
        self.state_code.store(state_code, Release);
    }

    #[inline]
    pub(crate) fn begin_wait(&self, now: MonotonicTime, target: RawWaitTarget) {
        self.wait_start.store(now.0, Relaxed);
        self.wait_target.set(target);
    }

    /// Runs `block`, a call that blocks the thread, with the stack published for snapshots.
    #[inline(never)]
    pub(crate) fn publish_backtrace<R>(&self, call: &'static str, block: impl FnOnce() -> R) -> R {
        let mut published = (call, RawBacktrace::EMPTY);
        published.1.capture();
        self.published_backtrace.lock().0 = Some(NonNull::from(&published));
        let _clear = mem::DropGuard::new((), |()| self.published_backtrace.lock().0 = None);
        block()
    }

    pub(super) fn get_published_backtrace(&self) -> Option<(&'static str, RawBacktrace)> {
        let published = self.published_backtrace.lock();
        // SAFETY: the task clears the pointer under this lock.
        published.0.map(|pointer| unsafe { pointer.read() })
    }

    pub(super) fn get_job_start(&self) -> MonotonicTime {
        MonotonicTime(self.job_start.load(Relaxed))
    }

    pub(super) fn get_wait_start(&self) -> MonotonicTime {
        MonotonicTime(self.wait_start.load(Relaxed))
    }

    pub(super) fn get_wait_target(&self) -> RawWaitTarget {
        self.wait_target.get()
    }

    /// Its state as another thread can know it, with no name for the call; `None` between jobs.
    pub(super) fn get_state(&self) -> Option<State> {
        Some(match self.state_code.load(Acquire) {
            READY => State::Ready,
            RUNNING => State::Running,
            YIELDED => State::Suspended { preempted: false },
            PREEMPTED => State::Suspended { preempted: true },
            PARKED => State::Syscall { call: "" },
            _ => return None,
        })
    }

    /// The number of the system call that the task's thread is blocked in, and the address that made
    /// it, once the task has lost its core for that.
    pub(super) fn find_unhooked_syscall(&self) -> Option<(u32, usize)> {
        let is_running = || self.get_state() == Some(State::Running);
        // SAFETY: carriers are never freed.
        let carrier = unsafe { self.carrier.load(Relaxed).as_ref() }?;
        if !is_running() || !carrier.is_core_retaken() {
            return None;
        }
        // The line is `running`, or the number, six arguments, the stack pointer and the address.
        let line =
            fs::read_to_string(format!("/proc/self/task/{}/syscall", carrier.thread_id())).ok()?;
        let (number, rest) = line.trim_end().split_once(' ')?;
        let address = usize::from_str_radix(rest.rsplit_once("0x")?.1, 16).ok()?;
        is_running().then_some((number.parse().ok()?, address))
    }

    pub(crate) fn is_pinned(&self) -> bool {
        self.pin_count.load(Acquire) != 0
    }
}
