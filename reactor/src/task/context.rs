//! Where the caller runs: its task, core and job. Each coroutine has its own thread-locals, so these
//! follow it from thread to thread.

use super::TaskRef;
use super::job_state::JobState;
use crate::scheduler::core::Core;
use crate::util::monotonic_time::MonotonicTime;
use std::cell::Cell;
use std::mem::DropGuard;
use std::ptr::NonNull;
use tambour_coroutine::{self as coroutine, sys};

thread_local! {
    /// Set while a pooled coroutine has a job.
    static TASK: Cell<Option<TaskRef>> = const { Cell::new(None) };
    /// Set while a job runs on the thread back end.
    static THREAD_JOB: Cell<Option<(NonNull<Core>, NonNull<JobState>)>> = const { Cell::new(None) };
}

#[inline]
pub(crate) fn get_task() -> Option<TaskRef> {
    TASK.get()
}

#[inline]
pub(super) fn set_task(task: Option<TaskRef>) {
    TASK.set(task);
}

#[inline]
pub(crate) fn get_parkable_task() -> Option<TaskRef> {
    get_task().filter(|_| !coroutine::in_critical_section())
}

/// Whether the caller is a runtime's coroutine, outside any critical section.
#[inline]
pub fn can_park() -> bool {
    get_parkable_task().is_some()
}

/// The core that the caller runs on, or last ran on. It is valid until the calling job ends.
#[inline]
pub(crate) fn get_core<'a>() -> Option<&'a Core> {
    match get_task() {
        Some(task) => Some(task.core()),
        // SAFETY: `run_as_thread_job` keeps it set only while it borrows the core.
        None => THREAD_JOB.get().map(|(core, _)| unsafe { core.as_ref() }),
    }
}

/// The calling job's state, which is valid until that job ends.
#[inline]
pub(crate) fn get_job_state<'a>() -> Option<&'a JobState> {
    let state = match get_task() {
        Some(task) => NonNull::from(&task.job_state),
        None => THREAD_JOB.get()?.1,
    };
    // SAFETY: a task outlives its jobs, and `run_as_thread_job` borrows the state while it is set.
    Some(unsafe { state.as_ref() })
}

pub(crate) fn run_as_thread_job<R>(core: &Core, state: &JobState, f: impl FnOnce() -> R) -> R {
    THREAD_JOB.set(Some((core.into(), state.into())));
    let _guard = DropGuard::new((), |()| THREAD_JOB.set(None));
    f()
}

/// The thread that forked is in no runtime in the child.
pub(crate) fn reset_after_fork() {
    TASK.set(None);
    THREAD_JOB.set(None);
}

/// A number for the caller's core that no other core in the process has; `None` outside a runtime.
#[inline]
pub fn get_worker_id() -> Option<u32> {
    get_core().map(|core| core.poller.id())
}

/// The time of the last poll of the caller's core, at most a few slices ago, for the cost of a
/// load. A caller without a core reads the clock, since its last core may sleep for hours.
#[inline]
pub fn get_cached_time() -> MonotonicTime {
    match get_task() {
        Some(task) if coroutine::holds_core() => task.core().last_poll_time(),
        _ => MonotonicTime::now(),
    }
}

/// Lets other work run first: this worker's other tasks, the resumer of a bare coroutine, or other
/// threads.
#[inline]
pub fn yield_now() {
    if coroutine::in_coroutine() && !coroutine::in_critical_section() {
        // With nothing else to run here, the caller is waiting for a thread, which may need this CPU.
        let is_alone = |task: TaskRef| !task.core().lock().run_queue.has_runnable_work();
        if get_task().is_some_and(is_alone) {
            sys::yield_thread();
        }
        coroutine::yield_now();
    } else {
        sys::yield_thread();
    }
}
