//! The record of an OS thread that runs coroutines, shared by that thread and the monitor.

use super::monitor_wakeup::wake_monitor;
use super::run_state::{RunState, RunStateSnapshot};
use crate::context::local::{self, Local};
use crate::context::state::Stall;
use crate::{arch, sys};
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{
    AtomicI32, AtomicPtr, AtomicU64, AtomicUsize, Ordering::*, compiler_fence, fence,
};
use std::time::Duration;

/// With a shorter slice, the monitor's own work would use the whole CPU.
const MIN_SLICE: Duration = Duration::from_micros(20);

/// Signals that every scheduler's threads block, in addition to their configured masks.
pub(crate) static EXTRA_BLOCKED_SIGNALS: AtomicU64 = AtomicU64::new(0);

/// The header of a scheduler's core: the callback that assigns the core to another thread.
#[repr(C)]
pub struct HandOffHandler {
    /// Called once each time the core is retaken, possibly on the monitor thread, so it must neither
    /// block nor use the global allocator. It receives the pointer that was passed to
    /// [`Carrier::set_hand_off_handler`].
    pub hand_off: unsafe fn(NonNull<HandOffHandler>, &'static Carrier, Stall),
}

/// One OS thread's record. Records are reused and never freed, so a stale reference is harmless.
#[derive(Default)]
#[repr(align(128))]
pub struct Carrier {
    pub(super) run_state: RunState,
    /// A background run is preempted when this descriptor becomes readable. Negative otherwise.
    pub(super) preempting_fd: AtomicI32,
    scheduler_data: AtomicPtr<()>,
    /// A `Probe`, or null.
    pub(super) pending_probe: AtomicPtr<()>,
    hand_off_handler: AtomicPtr<HandOffHandler>,
    /// Zero in a forked child, for the parent's threads.
    pub(super) tid: AtomicI32,
    pub(super) thread_pointer: AtomicUsize,
    /// The OS thread's own thread-locals.
    pub(super) os_thread_local: AtomicPtr<Local>,
    /// The mask that the thread has whenever it is preemptible: the job's, or else the scheduler's.
    pub(crate) signal_mask: AtomicU64,
    /// The scheduler's mask, without [`EXTRA_BLOCKED_SIGNALS`].
    configured_signal_mask: AtomicU64,
    slice_nanos: AtomicU64,
    /// How long the monitor had observed the run when it last requested a preemption.
    pub(super) observed_run_nanos: AtomicU64,
    /// One more than the id of the timer on the thread's CPU clock; zero for none.
    pub(super) cpu_timer: AtomicUsize,
}

/// The carrier of the coroutine that owns `local`; `None` on a real thread.
#[inline(always)]
pub(crate) fn get_current(local: &Local) -> Option<&'static Carrier> {
    // SAFETY: only `Fiber::resume` stores a pointer, and records are never freed.
    unsafe { local.state.carrier.load(Relaxed).cast::<Carrier>().as_ref() }
}

/// Whether the caller is a coroutine whose thread still owns its core.
#[inline]
pub fn holds_core() -> bool {
    local::with(|local| get_current(local).is_some_and(|carrier| !carrier.is_core_retaken()))
}

impl Carrier {
    /// As a `preempting_fd`, it makes a background run that only the end of its slice preempts.
    pub const NEVER_READABLE: RawFd = RawFd::MAX;

    /// Begins a run: from here the thread may be preempted and may lose its core. If
    /// `preempting_fd` becomes readable, it is preempted before the end of its slice.
    ///
    /// # Safety
    /// The caller is the scheduler on this record's thread, between two runs.
    #[inline]
    pub unsafe fn begin_run(&self, preempting_fd: Option<RawFd>) {
        self.preempting_fd
            .store(preempting_fd.unwrap_or(-1), Relaxed);
        self.run_state.begin_run();
        compiler_fence(SeqCst);
        wake_monitor();
    }

    /// Ends the run, and returns whether the thread still owns its core.
    ///
    /// # Safety
    /// The caller is the scheduler on this record's thread, which began the run.
    #[inline]
    pub unsafe fn end_run(&self) -> bool {
        self.run_state.end_run()
    }

    /// Sets the core that the thread owns from now on.
    ///
    /// # Safety
    /// Called between two runs. `handler` stays valid until it is called or replaced.
    pub unsafe fn set_hand_off_handler(&self, handler: Option<NonNull<HandOffHandler>>) {
        self.hand_off_handler
            .store(handler.map_or(ptr::null_mut(), NonNull::as_ptr), Relaxed);
    }

    /// Attaches a pointer that the scheduler must process if the current run is interrupted.
    ///
    /// # Safety
    /// `data` is null or satisfies the contract of the scheduler that takes it.
    #[inline]
    pub unsafe fn set_scheduler_data(&self, data: *mut ()) {
        self.scheduler_data.store(data, Release);
    }

    /// Whether a non-null pointer is attached.
    #[inline]
    pub fn has_scheduler_data(&self) -> bool {
        !self.scheduler_data.load(Relaxed).is_null()
    }

    /// Detaches and returns the pointer, or null.
    #[inline]
    pub fn take_scheduler_data(&self) -> *mut () {
        self.scheduler_data.swap(ptr::null_mut(), Acquire)
    }

    /// If the current run is a background run, preempts it at its next safepoint.
    #[inline]
    pub fn request_background_preemption(&self) {
        if self.is_background_run() {
            self.run_state.request_preemption(self.run_state.load());
        }
    }

    /// Whether the current run has lost its core.
    #[inline]
    pub fn is_core_retaken(&self) -> bool {
        self.run_state.load().is_core_retaken()
    }

    /// The kernel's id of the thread.
    pub fn thread_id(&self) -> i32 {
        self.tid.load(Relaxed)
    }

    /// The OS thread's own `pthread_t`.
    pub fn pthread_id(&self) -> libc::pthread_t {
        // SAFETY: `pthread_self` has no preconditions.
        let offset =
            (unsafe { libc::pthread_self() } as usize).wrapping_sub(arch::thread_pointer());
        self.thread_pointer.load(Relaxed).wrapping_add(offset) as _
    }

    /// Installs the scheduler's signal mask if that has changed. Called by the scheduler, between
    /// two runs.
    #[inline]
    pub fn refresh_signal_mask(&self) {
        let mask = self.get_scheduler_mask();
        if mask != self.signal_mask.load(Relaxed) {
            self.install_signal_mask(mask);
        }
    }

    #[inline]
    pub(super) fn get_scheduler_mask(&self) -> u64 {
        self.configured_signal_mask.load(Relaxed) | EXTRA_BLOCKED_SIGNALS.load(Relaxed)
    }

    #[cold]
    pub(super) fn install_signal_mask(&self, mask: u64) {
        sys::change_signal_mask(libc::SIG_SETMASK, mask);
        self.signal_mask.store(mask, Relaxed);
    }

    /// `false` for a thread that resumes bare coroutines.
    pub(crate) fn belongs_to_scheduler(&self) -> bool {
        !self.hand_off_handler.load(Relaxed).is_null()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.run_state.load().is_running()
    }

    /// Whether the current job has locked the thread.
    #[inline]
    pub fn is_locked(&self) -> bool {
        self.run_state.load().is_locked()
    }

    #[inline]
    pub(super) fn is_background_run(&self) -> bool {
        self.preempting_fd.load(Relaxed) >= 0
    }

    #[inline]
    pub(super) fn is_preemption_requested(&self) -> bool {
        self.run_state.load().is_preemption_requested()
    }

    pub(super) fn slice(&self) -> Duration {
        Duration::from_nanos(self.slice_nanos.load(Relaxed))
    }

    /// Retakes the core from `run` and calls the hand-off handler, unless `run` has ended or has
    /// already lost its core.
    pub(super) fn retake_core(&'static self, run: RunStateSnapshot, reason: Stall) {
        // Load the handler first: once the core is retaken, the thread may be given another. The
        // fence orders this load after the store that preceded `run`.
        fence(Acquire);
        if let Some(handler) = NonNull::new(self.hand_off_handler.load(Relaxed))
            && self.run_state.retake_core(run)
        {
            // SAFETY: only this caller retook the core, and the handler is valid until this call.
            unsafe { (handler.as_ref().hand_off)(handler, self, reason) };
        }
    }

    pub(super) fn configure(&self, slice: Duration, signal_mask: u64) {
        let nanos = slice.max(MIN_SLICE).as_nanos();
        self.slice_nanos
            .store(nanos.try_into().unwrap_or(u64::MAX), Relaxed);
        let signal_mask = signal_mask & !sys::signal_bit(libc::SIGURG);
        self.signal_mask.store(signal_mask, Relaxed);
        self.configured_signal_mask.store(signal_mask, Relaxed);
    }
}
