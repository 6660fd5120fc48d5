//! What the kernel would keep for a thread, kept for a coroutine.
//!
//! A job starts with none of it. Each part has a flag that is set on first use, and a context switch
//! tests all flags with one load, so a job that uses none pays nothing else.

use super::cpu_usage::{CpuClock, ResourceUsage};
use super::signal_queue::SignalQueue;
use crate::sys;
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU32, AtomicU64, Ordering::*};

/// The bits of [`ThreadState::flags`].
pub(crate) mod flag {
    /// A resume callback may be pending.
    pub(crate) const RESUME_CALLBACK: u32 = 1;
    /// `signal_mask` is in use.
    pub(crate) const SIGNAL_MASK: u32 = 1 << 1;
    /// The job has blocked SIGURG, which stays unblocked in the kernel for preemption.
    pub(crate) const SIGURG_BLOCKED: u32 = 1 << 2;
    /// `signal_stack` is in use.
    pub(crate) const SIGNAL_STACK: u32 = 1 << 3;
    /// `pending_signals` may be non-empty.
    pub(crate) const PENDING_SIGNALS: u32 = 1 << 4;
    /// `cpu_clock` is measured at each switch.
    pub(crate) const CPU_CLOCK: u32 = 1 << 5;
    /// `cpu_clock` holds an estimate of the runs that were preempted.
    pub(crate) const CPU_ESTIMATE: u32 = 1 << 6;
    /// `resource_usage` is measured at each switch.
    pub(crate) const RESOURCE_USAGE: u32 = 1 << 7;
    /// The job has been told its synthetic id, which it therefore keeps even if it locks a thread.
    pub(crate) const SYNTHETIC_TID_OBSERVED: u32 = 1 << 8;
    /// Another thread is waiting for the job to lock its OS thread.
    pub(crate) const LOCK_REQUESTED: u32 = 1 << 9;
    /// The job owns its OS thread, and does not switch out until it ends.
    pub(crate) const LOCKED: u32 = 1 << 10;
    /// The job is running in a forked child.
    pub(crate) const FORKED: u32 = 1 << 11;
    /// The scheduler has asked to be told when the job ends.
    pub(crate) const END_WATCHED: u32 = 1 << 12;
}

/// Makes a parked coroutine runnable. It must be async-signal-safe.
pub(crate) type WakeCallback = (unsafe fn(*const ()), *const ());

#[repr(C)]
pub(crate) struct ThreadState {
    flags: AtomicU32,
    /// The id in the control block. Zero on a real thread.
    pub(crate) synthetic_tid: AtomicI32,
    /// The `Carrier` that is running the coroutine; null while it is suspended, and on a real
    /// thread. Outside a critical section it can change at any instruction.
    pub(crate) carrier: AtomicPtr<()>,

    /// The job's own mask, and the one to restore when it switches out.
    pub(crate) signal_mask: AtomicU64,
    pub(crate) resumer_signal_mask: Cell<u64>,
    /// Whichever is not installed: the job's alternate stack, or its resumer's.
    pub(crate) signal_stack: Cell<libc::stack_t>,
    pub(crate) pending_signals: SignalQueue,
    /// While non-zero, the coroutine stays on this thread, and senders signal it directly.
    attached_tid: AtomicI32,
    attachment_user_count: AtomicU32,
    has_forwarded_signals: AtomicBool,
    pub(crate) cpu_clock: CpuClock,
    pub(crate) resource_usage: ResourceUsage,
    /// Set before the coroutine starts.
    pub(crate) wake_callback: Cell<Option<WakeCallback>>,
    /// The next state in its bucket of the directory.
    pub(super) next_in_bucket: AtomicPtr<ThreadState>,
}

// SAFETY: only the coroutine itself accesses the cells, except for `wake_callback`, which does not
// change once the state is shared.
unsafe impl Sync for ThreadState {}

impl ThreadState {
    pub(super) const fn new() -> ThreadState {
        ThreadState {
            flags: AtomicU32::new(0),
            synthetic_tid: AtomicI32::new(0),
            carrier: AtomicPtr::new(ptr::null_mut()),
            signal_mask: AtomicU64::new(0),
            resumer_signal_mask: Cell::new(0),
            signal_stack: Cell::new(libc::stack_t {
                ss_sp: ptr::null_mut(),
                ss_flags: 0,
                ss_size: 0,
            }),
            pending_signals: SignalQueue::new(),
            attached_tid: AtomicI32::new(0),
            attachment_user_count: AtomicU32::new(0),
            has_forwarded_signals: AtomicBool::new(false),
            cpu_clock: CpuClock::new(),
            resource_usage: ResourceUsage::new(),
            wake_callback: Cell::new(None),
            next_in_bucket: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// Whether any of `flags` is set.
    #[inline(always)]
    pub(crate) fn has_flag(&self, flags: u32) -> bool {
        self.flags.load(Relaxed) & flags != 0
    }

    pub(crate) fn set_flags(&self, flags: u32) {
        self.flags.fetch_or(flags, SeqCst);
    }

    /// Clears `flags`, and returns whether any was set.
    pub(crate) fn take_flags(&self, flags: u32) -> bool {
        self.has_flag(flags) && self.flags.fetch_and(!flags, SeqCst) & flags != 0
    }

    /// Called by the coroutine, which stays on thread `tid` until `detach_thread`.
    pub(crate) fn attach_thread(&self, tid: i32) {
        self.attached_tid.store(tid, SeqCst);
        if self.pending_signals.get_mask() != 0 {
            self.forward_signals(tid);
        }
    }

    /// Returns whether a signal may have been sent to the thread since `attach_thread`.
    pub(crate) fn detach_thread(&self) -> bool {
        self.attached_tid.store(0, SeqCst);
        while self.attachment_user_count.load(SeqCst) != 0 {
            sys::yield_thread();
        }
        self.has_forwarded_signals.swap(false, Relaxed)
    }

    /// Calls `f` with the attached thread's id, if there is one. It stays attached meanwhile.
    pub(crate) fn with_attached_thread<R>(&self, f: impl FnOnce(i32) -> R) -> Option<R> {
        self.attachment_user_count.fetch_add(1, SeqCst);
        let tid = self.attached_tid.load(SeqCst);
        let result = (tid != 0).then(|| f(tid));
        self.attachment_user_count.fetch_sub(1, SeqCst);
        result
    }

    /// Passes the pending signals to thread `tid`, which runs the coroutine.
    pub(crate) fn forward_signals(&self, tid: i32) {
        self.has_forwarded_signals.store(true, Relaxed);
        self.pending_signals.drain(|signal, value| {
            let _ = sys::send_thread_signal(tid, signal, value);
        });
    }
}
