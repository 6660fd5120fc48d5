//! The low-level preemptible coroutine on which bare and pooled coroutines are built.

use super::carrier::{self, Carrier};
use super::section::CriticalSection;
use super::setup::initialize_process;
use super::switch;
use crate::context::execution::{self, ExecutionContext};
use crate::context::local;
use crate::context::state::{Label, StopReason};
use crate::context::thread_state::flag;
use crate::sys;
use std::cell::Cell;
use std::io;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// The kernel restarts a futex wait that has no timeout after a handler with `SA_RESTART`.
const MAX_LOCKED_WAIT: Duration = Duration::from_secs(3600);

/// A stack with its own thread-locals, which any thread can resume.
///
/// Dropping it leaks the stack; [`Fiber::begin_teardown`] frees it.
pub struct Fiber {
    context: ExecutionContext,
    main: fn(CriticalSection, *const ()) -> !,
    argument: Cell<*const ()>,
}

// SAFETY: its thread-locals move with it, so nothing on its stack belongs to an OS thread.
unsafe impl Send for Fiber {}
// SAFETY: the cells are accessed only by the unsafe methods, whose callers have exclusive access.
unsafe impl Sync for Fiber {}

extern "C" fn run_main(fiber: usize) -> ! {
    // SAFETY: `start` passed the fiber, which does not move while it can be resumed.
    let fiber = unsafe { &*(fiber as *const Fiber) };
    (fiber.main)(CriticalSection::adopt_initial(), fiber.argument.get())
}

impl Fiber {
    /// Creates a fiber that will run `main`, inside the critical section that it receives. This
    /// starts an OS thread and waits for it to exit, which takes at least tens of microseconds.
    pub fn new(stack_size: usize, main: fn(CriticalSection, *const ()) -> !) -> io::Result<Fiber> {
        initialize_process()?;
        let _section = CriticalSection::enter();
        Ok(Fiber {
            // SAFETY: the critical section is open.
            context: unsafe { ExecutionContext::new(stack_size) }?,
            main,
            argument: Cell::new(ptr::null()),
        })
    }

    /// Sets the function that makes the fiber runnable when another thread sends it a signal.
    ///
    /// # Safety
    /// Called before `start`. `wake(argument)` is async-signal-safe, and valid from any thread until
    /// `begin_teardown` succeeds.
    pub unsafe fn set_wake_callback(&self, wake: unsafe fn(*const ()), argument: *const ()) {
        self.context
            .state()
            .wake_callback
            .set(Some((wake, argument)));
    }

    /// Sets the argument of `main` and prepares the first resume.
    ///
    /// # Safety
    /// Called once, and the fiber does not move afterwards.
    pub unsafe fn start(&self, argument: *const ()) {
        self.argument.set(argument);
        let _section = CriticalSection::enter();
        // SAFETY: the critical section is open, and the caller guarantees the rest.
        unsafe { self.context.start(run_main, ptr::from_ref(self) as usize) };
    }

    /// Runs the fiber on the calling thread until it suspends or is preempted.
    ///
    /// # Safety
    /// It is started and suspended, the caller is its only resumer, and `carrier` is the calling
    /// thread's.
    #[inline(always)]
    pub unsafe fn resume(
        &self,
        _section: &CriticalSection,
        carrier: &'static Carrier,
    ) -> StopReason {
        let current_carrier = &self.context.state().carrier;
        current_carrier.store(ptr::from_ref(carrier).cast_mut().cast(), Relaxed);
        // SAFETY: the critical section is open, and the caller guarantees the rest.
        let reason = unsafe { self.context.switch_in() };
        current_carrier.store(ptr::null_mut(), Relaxed);
        reason
    }

    /// Records the calling coroutine, if any, as the one that resumes the fiber next.
    pub(crate) fn set_parent_to_caller(&self) {
        let parent = local::with(|local| local.context.get());
        self.context.parent.set(parent.cast());
    }

    /// Discards the thread state of the job that has just ended, and returns whether it had any. If
    /// the job locked its thread, that thread must exit. In a forked child, this ends the process.
    ///
    /// # Safety
    /// The caller runs on this fiber.
    #[inline(always)]
    pub unsafe fn end_job(&self, _section: &CriticalSection) -> bool {
        local::with(|local| {
            let has_state = local.state.has_flag(!0);
            if has_state {
                switch::reset_thread_state(local, &self.context);
            }
            has_state
        })
    }

    /// As [`suspend`], between two jobs. Signals that are sent to the fiber meanwhile are discarded.
    ///
    /// # Safety
    /// The caller runs on this fiber, and has called `end_job` since its last job.
    #[inline(always)]
    pub unsafe fn suspend_between_jobs(&self, section: &CriticalSection) {
        // SAFETY: the critical section is open, and the caller guarantees the rest.
        unsafe {
            self.context.switch_out(StopReason::Suspended);
            self.end_job(section);
        }
    }

    /// Makes `end_job` return `true` for the current job.
    pub fn watch_job_end(&self) {
        self.context.state().set_flags(flag::END_WATCHED);
    }

    /// The signal mask of its current job, if the job has changed it.
    pub fn get_signal_mask(&self) -> Option<u64> {
        let state = self.context.state();
        state
            .has_flag(flag::SIGNAL_MASK)
            .then(|| state.signal_mask.load(Relaxed))
    }

    /// Whether another thread has sent it a signal or a request that it has not yet served.
    pub fn has_pending_request(&self) -> bool {
        self.context
            .state()
            .has_flag(flag::PENDING_SIGNALS | flag::LOCK_REQUESTED)
    }

    /// Its serial number within the process.
    #[inline]
    pub fn id(&self) -> u64 {
        self.context.id()
    }

    /// What `pthread_self` returns inside it.
    pub fn pthread_id(&self) -> libc::pthread_t {
        self.context.control_block.pthread_id()
    }

    /// What [`set_label`] last set.
    pub fn label(&self) -> Option<&'static str> {
        self.context.label()
    }

    /// Clears the label, between two jobs.
    #[inline]
    pub fn clear_label(&self) {
        self.context.set_label(None);
    }

    /// Makes the fiber call `callback`, inside a critical section, when it is next resumed. This
    /// replaces a callback that has not run yet.
    pub fn set_resume_callback(&self, callback: fn()) {
        self.context.set_resume_callback(callback);
    }

    /// Whether a resume callback is pending.
    #[inline]
    pub fn has_resume_callback(&self) -> bool {
        self.context.has_resume_callback()
    }

    /// Prefetches its innermost frames and its thread-locals.
    ///
    /// # Safety
    /// It is suspended for the duration of the call.
    #[inline]
    pub unsafe fn prefetch(&self) {
        // SAFETY: this function has the same requirements.
        unsafe { self.context.prefetch() }
    }

    /// Whether `predicate` accepts a word among its saved registers and the innermost `max_bytes`
    /// of its stack.
    ///
    /// # Safety
    /// It is suspended for the duration of the call.
    pub unsafe fn any_stack_word(
        &self,
        max_bytes: usize,
        predicate: impl Fn(usize) -> bool,
    ) -> bool {
        // SAFETY: this function has the same requirements.
        unsafe { self.context.any_stack_word(max_bytes, predicate) }
    }

    /// Starts its thread-local destructors on a new thread. Frames that remain on the stack are
    /// discarded without being dropped. If no thread can be started, nothing changes.
    ///
    /// # Safety
    /// It is never resumed again, nothing borrows from its frames, and it does not move until the
    /// result is dropped. After that it may only be dropped.
    pub unsafe fn begin_teardown(this: NonNull<Fiber>) -> io::Result<FiberTeardown> {
        let _section = CriticalSection::enter();
        // SAFETY: the critical section is open, and the caller guarantees the rest.
        unsafe { this.as_ref().context.begin_teardown() }.map(|()| FiberTeardown(this))
    }
}

/// A fiber whose destructors are running. Dropping this waits for them and unmaps the stack.
pub struct FiberTeardown(NonNull<Fiber>);

impl FiberTeardown {
    /// Whether dropping would not block.
    pub fn is_finished(&self) -> bool {
        // SAFETY: the caller of `begin_teardown` keeps the fiber in place.
        let fiber = unsafe { self.0.as_ref() };
        fiber.context.control_block.is_destroyed()
    }
}

impl Drop for FiberTeardown {
    fn drop(&mut self) {
        // SAFETY: a `FiberTeardown` exists only after `begin_teardown` has succeeded.
        unsafe { ExecutionContext::finish_teardown(&raw mut (*self.0.as_ptr()).context) };
    }
}

/// Returns from the current fiber's [`Fiber::resume`], and returns `true` when it is resumed. Returns
/// `false` immediately on a real thread, and in a job that has locked its thread.
#[inline(always)]
pub fn suspend(_section: &CriticalSection) -> bool {
    local::with(|local| {
        // SAFETY: `context` is the caller's own, and the critical section is open.
        execution::get_current(local).is_some_and(|context| unsafe {
            switch::switch_out(local, context, StopReason::Suspended)
        })
    })
}

/// Replaces [`suspend`] in a job that has locked its thread: blocks while `word` holds `expected`. It returns
/// early after a signal handler has run.
pub fn block_locked_thread(_section: &CriticalSection, word: &AtomicU32, expected: u32) {
    sys::futex_wait(word, expected, Some(MAX_LOCKED_WAIT));
    local::with(|local| {
        if let (Some(context), Some(carrier)) =
            (execution::get_current(local), carrier::get_current(local))
        {
            switch::serve_requests(local, context, carrier);
        }
    });
}

/// Labels the calling coroutine's current job; on a real thread it does nothing.
#[inline]
pub fn set_label(label: &'static Label) {
    local::with(|local| {
        if let Some(context) = execution::get_current(local) {
            context.set_label(Some(label));
        }
    });
}
