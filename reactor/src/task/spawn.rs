//! Turning closures into jobs. Every task is made by [`create_job`] or [`create_scoped_job`], both
//! of which wrap the closure in [`join::create_task`].

use super::cancellation::CancellationParent;
use super::job_state::Family;
use super::join::{self, JoinHandle, ScopedJoinHandle};
use super::priority::Priority;
use super::scope::Scope;
use super::{SuspendReason, Task, context};
use crate::diagnostics::panic::run_logging_panic;
use crate::diagnostics::spans;
use crate::scheduler::core::Core;
use crate::scheduler::job::{Job, JobOptions, SpawnedJob, box_closure};
use crate::scheduler::load_group::inherit_load_group;
use crate::scheduler::policy::Class;
use crate::scheduler::{Scheduler, retain_current_or_default, retain_or_default};
use std::mem;
use std::sync::PoisonError;
use tambour_coroutine::CriticalSection;

/// Runs `f` in a coroutine, as `std::thread::spawn` runs it in a thread.
///
/// The task joins the caller's runtime; outside any, a default one that starts on first use.
/// Coroutines are pooled, so thread-locals outlive the closure, as in a thread pool.
pub fn spawn<F, T>(f: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    spawn_on(context::get_core().map(Core::scheduler), f)
}

/// As [`spawn`], for a task that does the caller's work and is cancelled together with it.
///
/// The child runs first, in the caller's turn. If it finishes without waiting, so does the caller's
/// join, which then needs no timer and no wake.
pub fn spawn_child<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let parent = CancellationParent::capture();
    let f = inherit_load_group(move || parent.run_linked(f));
    // An observer would count the child's run as the caller's wait for a worker.
    let Some(task) = context::get_parkable_task().filter(|task| !task.is_observed) else {
        return spawn(f);
    };
    let options = JobOptions {
        family: task.job_state.get_family(),
        ready_time: task.core().last_poll_time(),
        ..JobOptions::new(Priority::current().to_class())
    };
    let (job, handle) = create_job(options, f);
    // The caller's own job keeps its runtime running.
    let scheduler = retain_current_or_default(&job.options);
    if let Some(Job::Spawned(job)) = task.yield_to_child(Job::Spawned(job)) {
        scheduler.submit(job);
    }
    handle
}

impl Task {
    /// Called by the task. Returns `child` if the task cannot yield, having locked its thread.
    #[inline]
    fn yield_to_child(&self, child: Job) -> Option<Job> {
        let section = CriticalSection::enter();
        self.pending_job.set(Some(child));
        self.suspend_reason.set(SuspendReason::Yielded);
        tambour_coroutine::suspend(&section);
        self.pending_job.take()
    }

    /// Called by the worker once the task has stopped: the job that it has yielded to, if any.
    #[inline]
    pub(crate) fn take_child_job(&self) -> Option<Job> {
        self.pending_job.take()
    }
}

/// As [`spawn`], on `scheduler` unless that is `None` or has stopped.
pub(crate) fn spawn_on<T: Send + 'static>(
    scheduler: Option<&Scheduler>,
    f: impl FnOnce() -> T + Send + 'static,
) -> JoinHandle<T> {
    let (job, handle) = create_job(get_child_options(), f);
    retain_or_default(scheduler, &job.options).submit(job);
    handle
}

/// As [`spawn`], for a task that neither `max_coroutines` nor
/// [`count_unfinished_tasks`](crate::count_unfinished_tasks) counts.
pub fn spawn_daemon<T: Send + 'static>(f: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let options = JobOptions {
        is_daemon: true,
        ..get_child_options()
    };
    let (job, handle) = create_job(options, f);
    retain_current_or_default(&job.options).submit(job);
    handle
}

/// Runs `f` as a daemon that stays on the caller's core and is scheduled as the server's own work.
/// It is cancelled when the runtime is dropped. Returns `false`, having dropped `f`, if the caller is
/// in no runtime or that is closing.
pub fn spawn_worker_service(f: impl FnOnce() + Send + 'static) -> bool {
    let Some(scheduler) = context::get_core().map(Core::scheduler) else {
        return false;
    };
    let options = JobOptions {
        is_daemon: true,
        ..JobOptions::new(Class::Service)
    };
    // `Scheduler::close` sets its flag before it takes this lock.
    let mut services = scheduler
        .services
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let is_open = !scheduler.is_closing() && scheduler.retain(options.get_work_kind());
    if is_open {
        let (job, handle) = create_job(options, f);
        services.retain(|service| !service.is_finished());
        services.push(handle);
        scheduler.submit(job);
    }
    is_open
}

/// The options of a task that the caller spawns: its priority, and its family.
pub(super) fn get_child_options() -> JobOptions {
    JobOptions {
        family: context::get_job_state().map_or(Family::ROOT, |state| state.add_child()),
        ..JobOptions::new(Priority::current().to_class())
    }
}

pub(super) fn create_job<T: Send + 'static>(
    options: JobOptions,
    f: impl FnOnce() -> T + Send + 'static,
) -> (SpawnedJob<'static>, JoinHandle<T>) {
    // The spawner may create spans that its tasks close.
    spans::install_forwarder();
    let (body, handle) = join::create_task(|| run_logging_panic(f), None);
    (box_closure(options, body), handle)
}

/// The job must be run or dropped before `'scope` ends; `scope` waits for either.
pub(super) fn create_scoped_job<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    options: JobOptions,
    f: impl FnOnce() -> T + Send + 'scope,
) -> (SpawnedJob<'static>, ScopedJoinHandle<'scope, T>) {
    spans::install_forwarder();
    let span = tracing::Span::current();
    let f = move || span.in_scope(|| run_logging_panic(f));
    let f = inherit_load_group(move || scope.cancellation_parent.run_linked(f));
    let (body, handle) = join::create_task(f, Some(scope.state.clone()));
    let job = box_closure(options, body);
    // SAFETY: `scope` waits until the task's join state is dropped, by when `f` and its result are
    // gone. A job that is not run is dropped by its spawner, which is inside the scope.
    let job = unsafe { mem::transmute::<SpawnedJob<'scope>, SpawnedJob<'static>>(job) };
    (job, handle)
}
