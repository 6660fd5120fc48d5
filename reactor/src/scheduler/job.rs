//! What a core queues: jobs, which still need a coroutine, and tasks, which have one.

use super::WorkKind;
use super::core::Core;
use super::load_group::set_load_group;
use super::policy::{Class, Entitlement, Traits};
use super::run_queue::Schedulable;
use super::session::OwnedSession;
use crate::diagnostics::spans;
use crate::task::TaskRef;
use crate::task::job_state::Family;
use crate::util::monotonic_time::MonotonicTime;
use std::sync::OnceLock;
use tambour_coroutine::{CriticalSection, State, sys};

static JOB_START_CALLBACK: OnceLock<fn()> = OnceLock::new();

/// Has `callback` run before the user code of every later job, on that job's coroutine or thread.
/// It must not panic. Only the first call in a process has an effect.
pub fn set_job_start_callback(callback: fn()) {
    let _ = JOB_START_CALLBACK.set(callback);
}

/// Runs a job's user code, outside `section`.
#[inline(always)]
pub(crate) fn run_user_code<R>(section: &mut CriticalSection, code: impl FnOnce() -> R) -> R {
    section.run_outside(|| {
        spans::install_forwarder();
        if let Some(callback) = JOB_START_CALLBACK.get() {
            callback();
        }
        code()
    })
}

/// How a job is scheduled.
#[derive(Clone, Copy)]
pub(crate) struct JobOptions {
    pub(crate) class: Class,
    /// Whether `max_coroutines` applies.
    pub(crate) is_capped: bool,
    /// Neither `max_coroutines` nor the count of unfinished tasks includes it.
    pub(crate) is_daemon: bool,
    pub(crate) is_screening: bool,
    pub(crate) family: Family,
    /// The flow of its route, or zero.
    pub(crate) flow: usize,
    pub(crate) ready_time: MonotonicTime,
    pub(crate) deadline: MonotonicTime,
    /// A coroutine that was created for this job alone.
    pub(crate) dedicated_task: Option<TaskRef>,
}

impl JobOptions {
    #[inline]
    pub(crate) fn new(class: Class) -> JobOptions {
        JobOptions {
            class,
            is_capped: false,
            is_daemon: false,
            is_screening: false,
            family: Family::ROOT,
            flow: 0,
            ready_time: MonotonicTime(0),
            deadline: MonotonicTime::NEVER,
            dedicated_task: None,
        }
    }

    #[inline]
    pub(crate) fn get_entitlement(&self) -> Entitlement {
        Entitlement::new(self.class, self.is_capped)
    }

    /// How a closure with these options keeps its runtime running.
    #[inline]
    pub(crate) fn get_work_kind(&self) -> WorkKind {
        if self.is_daemon {
            WorkKind::Other
        } else {
            WorkKind::Task
        }
    }
}

/// A closure and its options, in one allocation.
pub(crate) struct Spawned<F: ?Sized> {
    pub(crate) options: JobOptions,
    body: F,
}

pub(crate) type SpawnedJob<'a> = Box<Spawned<dyn FnMut() -> State + Send + 'a>>;

/// `body` returns the state that the job ends in, and does not unwind.
pub(crate) fn box_closure<'a>(
    options: JobOptions,
    body: impl FnOnce() -> State + Send + 'a,
) -> SpawnedJob<'a> {
    let mut body = Some(body);
    let body = move || body.take().map_or(State::Error, |body| body());
    Box::new(Spawned { options, body })
}

/// Work that needs a coroutine or, on the thread back end, a thread.
pub(crate) enum Job {
    Spawned(SpawnedJob<'static>),
    Session(OwnedSession),
}

impl Job {
    #[inline]
    pub(crate) fn get_options(&self) -> JobOptions {
        match self {
            Job::Spawned(spawned) => spawned.options,
            Job::Session(session) => session.get_options(),
        }
    }

    /// Runs the job. Once its user code has returned, a session asks `has_overrun` whether the run
    /// outlasted a slice, and `on_end` gets the final state.
    #[inline]
    pub(crate) fn run(
        self,
        core: &Core,
        section: &mut CriticalSection,
        has_overrun: impl FnOnce(&CriticalSection) -> bool,
        on_end: impl FnOnce(State),
    ) {
        let scheduler = core.scheduler();
        let options = self.get_options();
        let (adjustment, work_kind) = (
            scheduler.capacity.adjust_counts_for(&options),
            options.get_work_kind(),
        );
        let (state, finished_work) = match self {
            // The box is freed by the global allocator, so it moves out of the critical section too.
            Job::Spawned(mut spawned) => (
                run_user_code(section, move || {
                    let state = (spawned.body)();
                    drop(spawned);
                    state
                }),
                Some(work_kind),
            ),
            Job::Session(session) => {
                let (state, is_closed) = session.run(section, has_overrun);
                (state, is_closed.then_some(WorkKind::Other))
            }
        };
        set_load_group(0);
        drop(adjustment);
        on_end(state);
        if let Some(kind) = finished_work {
            scheduler.release(kind);
        }
    }
}

pub(crate) enum Work {
    Job(Job),
    Task(TaskRef),
}

impl Schedulable for Work {
    #[inline]
    fn is_ordinary(&self) -> bool {
        let (class, family_flow) = match self {
            Work::Task(task) => (task.job_state.class(), task.job_state.get_family_flow()),
            Work::Job(Job::Spawned(job)) => (job.options.class, job.options.family.get_flow()),
            Work::Job(Job::Session(session)) if session.has_overrun() => return false,
            Work::Job(Job::Session(session)) => (session.class(), 0),
        };
        matches!(class, Class::Normal | Class::Control) && family_flow == 0
    }

    fn get_traits(&self) -> Traits {
        match self {
            Work::Task(task) => Traits {
                class: task.job_state.class(),
                family_flow: task.job_state.get_family_flow(),
                label_flow: (task.fiber.label()).map_or(0, |label| label.as_ptr().addr() as u64),
                entitlement: None,
                is_expected_to_overrun: false,
                can_be_screened: false,
                deadline: MonotonicTime::NEVER,
            },
            Work::Job(job) => {
                let options = job.get_options();
                let session = match job {
                    Job::Session(session) => Some(session),
                    Job::Spawned(_) => None,
                };
                Traits {
                    class: options.class,
                    family_flow: options.family.get_flow(),
                    // A route's new requests are another flow than its running ones, so that those
                    // can finish however many are waiting to start.
                    label_flow: options.flow as u64 | u64::from(options.flow != 0) << 62,
                    entitlement: (options.dedicated_task.is_none())
                        .then(|| options.get_entitlement()),
                    is_expected_to_overrun: session.is_some_and(OwnedSession::has_overrun),
                    // A closure that was queued past its deadline asks to be screened instead of waiting.
                    can_be_screened: session.map_or(
                        options.deadline <= options.ready_time,
                        OwnedSession::can_be_screened,
                    ),
                    deadline: options.deadline,
                }
            }
        }
    }

    fn begin_screening(&mut self) {
        match self {
            Work::Job(Job::Session(session)) => session.begin_screening(),
            Work::Job(Job::Spawned(job)) => {
                job.options = JobOptions {
                    is_screening: true,
                    ready_time: job.options.ready_time,
                    ..JobOptions::new(Class::Service)
                };
            }
            // A task has no deadline and cannot be screened.
            Work::Task(_) => {}
        }
    }

    fn take_boosted_turn(&self) -> bool {
        matches!(self, Work::Task(task) if task.scheduling_state.take_boosted_turn())
    }

    #[inline]
    fn prefetch_header(&self) {
        if let Work::Task(task) = self {
            sys::prefetch(task.get_address_range());
        }
    }

    #[inline]
    fn prefetch_body(&self) {
        match self {
            // SAFETY: a queued task is stopped while its queue is locked.
            Work::Task(task) => unsafe { task.fiber.prefetch() },
            Work::Job(Job::Session(session)) => session.prefetch(),
            Work::Job(Job::Spawned(_)) => {}
        }
    }
}
