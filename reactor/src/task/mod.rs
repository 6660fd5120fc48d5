//! Tasks, and [`Builder`], which sets a task's priority, name and stack size.

// A `Task` is a pooled coroutine. It runs one job after another and, between them, the worker's
// loop. Its cells belong to whoever currently has the task: its own code, the worker that resumes
// it, or the lock of the queue that holds it.

pub(crate) mod blocking;
pub(crate) mod builder;
pub(crate) mod cancellation;
pub(crate) mod context;
pub(crate) mod job_state;
pub(crate) mod join;
pub(crate) mod prepared;
pub(crate) mod priority;
pub(crate) mod registry;
pub(crate) mod scope;
pub(crate) mod signals;
pub(crate) mod sleep;
pub(crate) mod spawn;
pub(crate) mod thread_state;
pub(crate) mod wait;

pub use builder::Builder;

use crate::metrics::{TaskRecord, TaskStats};
use crate::scheduler::Scheduler;
use crate::scheduler::core::Core;
use crate::scheduler::job::{Job, JobOptions, Work};
use crate::scheduler::lock_boost::SchedulingState;
use crate::scheduler::worker::Worker;
use crate::sync::park_state::ParkState;
use crate::sync::waker::Waker;
use crate::time::timers::Timer;
use job_state::JobState;
use signals::SignalState;
use std::cell::Cell;
use std::io;
use std::ops::{Deref, Range};
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};
use tambour_coroutine::{
    self as coroutine, Carrier, Change, CriticalSection, Fiber, State, StopReason,
};

/// Why a task switched back to its worker.
#[derive(Clone, Copy, Default)]
pub(crate) enum SuspendReason {
    #[default]
    Yielded,
    Preempted,
    /// With the name of the call.
    Parked(&'static str),
    /// It has returned from a call for which it handed its core off.
    NeedsCore,
    /// It has no job, and has ended its run itself.
    Idle,
}

pub(crate) struct Task {
    park_state: ParkState,
    /// The futex word on which it parks once it has locked its thread.
    thread_parker: AtomicU32,
    /// For its current wait. It is here, not on the stack, so that firing it touches no cold page.
    pub(crate) timer: Timer,
    core: AtomicPtr<Core>,
    worker: Cell<*const ()>,
    suspend_reason: Cell<SuspendReason>,
    pending_job: Cell<Option<Job>>,
    pub(crate) job_state: JobState,
    /// It has a stack size of its own, runs one job, and is never pooled.
    pub(crate) is_dedicated: bool,
    /// Whether its runtime has a listener or metrics. Only then is `state` maintained.
    is_observed: bool,
    state: Cell<State>,
    pub(crate) record: TaskRecord,
    pub(crate) stats: Option<Box<TaskStats>>,
    pub(crate) scheduling_state: SchedulingState,
    pub(crate) signals: SignalState,
    pub(crate) fiber: Fiber,
    /// Guarded by the registry's lock.
    registry_key: Cell<usize>,
}

/// A task lives until it is retired, which happens only while it has no job.
#[derive(Clone, Copy)]
pub(crate) struct TaskRef(NonNull<Task>);

// SAFETY: a task's cells are accessed by one thread at a time.
unsafe impl Send for TaskRef {}

impl Deref for TaskRef {
    type Target = Task;
    #[inline]
    fn deref(&self) -> &Task {
        // SAFETY: no reference is kept to a retired task.
        unsafe { self.0.as_ref() }
    }
}

fn run_jobs(mut section: CriticalSection, task: *const ()) -> ! {
    // SAFETY: `Task::create` passed the task that contains this fiber.
    let task = unsafe { &*task.cast::<Task>() };
    loop {
        context::set_task(Some(task.to_ref()));
        let mut next_job = task.pending_job.take();
        while let Some(job) = next_job {
            task.begin_job(&job.get_options());
            let has_overrun = |section: &CriticalSection| {
                task.scheduling_state.was_preempted()
                    || section.carrier().is_some_and(Carrier::is_core_retaken)
            };
            job.run(task.core(), &mut section, has_overrun, |state| {
                task.set_state(state)
            });
            task.reset_thread_state(&section);
            // SAFETY: the worker that last resumed this task is suspended in `resume`, on this thread.
            let worker = unsafe { &*task.worker.get().cast::<Worker<'_>>() };
            next_job = match worker.finish_job() && !task.is_dedicated {
                true => worker.next_job(),
                false => None,
            };
        }
        context::set_task(None);
        task.suspend_reason.set(SuspendReason::Idle);
        // SAFETY: this is the task's own fiber, and its last job's state was reset.
        unsafe { task.fiber.suspend_between_jobs(&section) };
    }
}

impl Task {
    /// With a `stack_size`, the task is dedicated. This starts a thread and uses the global
    /// allocator, so the scheduler's loop never calls it.
    pub(crate) fn create(scheduler: &Scheduler, stack_size: Option<usize>) -> io::Result<TaskRef> {
        let config = &scheduler.config;
        let task = Box::leak(Box::new(Task {
            park_state: ParkState::default(),
            thread_parker: AtomicU32::new(0),
            timer: Timer::default(),
            core: AtomicPtr::default(),
            worker: Cell::new(ptr::null()),
            suspend_reason: Cell::default(),
            pending_job: Cell::new(None),
            job_state: JobState::default(),
            is_dedicated: stack_size.is_some(),
            is_observed: config.metrics.is_some() || !config.listeners.is_empty(),
            state: Cell::new(State::Ready),
            record: TaskRecord::default(),
            stats: config.metrics.is_some().then(Box::default),
            scheduling_state: SchedulingState::default(),
            signals: SignalState::default(),
            fiber: Fiber::new(stack_size.unwrap_or(config.stack_size), run_jobs)?,
            registry_key: Cell::new(0),
        }));
        let task = TaskRef(NonNull::from(task));
        // SAFETY: the box does not move, and is freed only after the fiber's teardown.
        unsafe {
            task.fiber
                .set_wake_callback(signals::wake_signalled_task, task.0.as_ptr().cast());
            task.fiber.start(task.0.as_ptr().cast());
        }
        registry::insert(task);
        Ok(task)
    }

    #[inline]
    pub(crate) fn to_ref(&self) -> TaskRef {
        TaskRef(NonNull::from(self))
    }

    /// A waker that unparks the task.
    #[inline]
    pub(crate) fn to_waker(&self) -> Waker {
        unsafe fn unpark(task: *const ()) {
            // SAFETY: a borrowed waker's target is alive.
            unsafe { &*task.cast::<Task>() }.unpark();
        }
        Waker::Borrowed(unpark, ptr::from_ref(self).cast())
    }

    /// The core that last ran it, and that it is queued on when woken.
    #[inline]
    pub(crate) fn core<'a>(&self) -> &'a Core {
        // SAFETY: it is set before the task first runs, and a runtime outlives its tasks.
        unsafe { &*self.core.load(Relaxed) }
    }

    #[inline]
    pub(crate) fn get_address_range(&self) -> Range<usize> {
        let start = ptr::from_ref(self).addr();
        start..start + size_of::<Task>()
    }

    pub(crate) fn is_on_core(&self, core: &Core) -> bool {
        ptr::eq(self.core.load(Relaxed), core)
    }

    #[inline]
    fn begin_job(&self, options: &JobOptions) {
        self.job_state.begin(options);
        self.scheduling_state.reset();
        self.signals.set_has_job(true);
        self.fiber.clear_label();
        self.record.begin_job(self.core().last_poll_time());
        if self.is_observed {
            self.report_job_start();
        }
        self.record.set_state(State::Running);
    }

    #[inline(never)]
    fn report_job_start(&self) {
        self.state.set(State::Ready);
        self.report_transition(State::Running);
        // The run that follows a screening reports the whole delay.
        if let Some(stats) = self
            .stats
            .as_ref()
            .filter(|_| !self.job_state.is_screening())
        {
            stats.record_start_delay(self, self.job_state.ready_time());
        }
    }

    /// Informs the statistics and the listeners. It is called during a run, so a listener that
    /// blocks loses the core.
    #[inline(always)]
    pub(crate) fn set_state(&self, state: State) {
        if self.is_observed {
            self.report_transition(state);
        }
        // Second, so that a snapshot never attributes the last state's duration to the new one.
        self.record.set_state(state);
    }

    #[inline(never)]
    fn report_transition(&self, to: State) {
        let mut from = self.state.replace(to);
        if let Some(stats) = &self.stats {
            stats.record_transition(self, from, to);
        }
        let listeners = &self.core().scheduler().config.listeners;
        if listeners.is_empty() {
            return;
        }
        let (id, label) = (self.fiber.id(), self.fiber.label());
        // The waker cannot report `Ready`: it may hold a lock, or be a signal handler.
        let was_woken = matches!((from, to), (State::Syscall { .. }, State::Running));
        for to in was_woken.then_some(State::Ready).into_iter().chain([to]) {
            let change = Change {
                id,
                label,
                from,
                to,
            };
            listeners
                .iter()
                .for_each(|listener| listener.on_change(change));
            from = to;
        }
    }

    /// Called by whoever ends its wait, before it is queued.
    #[inline]
    fn record_wake(&self) {
        if let Some(stats) = &self.stats {
            stats.record_wake(self);
        }
        self.record.set_state(State::Ready);
    }

    /// Called by the task. Returns once it is unparked, which may have happened already or spuriously.
    #[inline]
    pub(crate) fn park(&self, section: &CriticalSection, call: &'static str) {
        self.suspend_reason.set(SuspendReason::Parked(call));
        if !coroutine::suspend(section) {
            self.park_locked_thread(section, call);
        }
        self.park_state.reset();
    }

    /// Called by the task, on a thread that has no core. Returns on a worker, unless the task
    /// has locked its thread.
    pub(crate) fn wait_for_core(&self, section: &CriticalSection) {
        self.suspend_reason.set(SuspendReason::NeedsCore);
        if !coroutine::suspend(section) {
            self.record_wake();
            self.set_state(State::Running);
        }
    }

    #[inline]
    pub(crate) fn unpark(&self) {
        if self.park_state.notify() {
            self.record_wake();
            if !thread_state::try_unpark_thread(&self.thread_parker) {
                self.core().push(Work::Task(self.to_ref()));
            }
        }
    }

    /// Called by the worker after [`SuspendReason::Parked`]. Returns `false` if the task was woken
    /// already.
    #[inline]
    pub(crate) fn commit_park(&self) -> bool {
        let is_parked = self.park_state.commit();
        if !is_parked {
            self.record_wake();
        }
        is_parked
    }

    /// Runs the task, on a new `job` or from where it stopped, during a run that the caller began.
    ///
    /// # Safety
    /// The caller took the task from a queue or an idle list, and `carrier` is the calling thread's.
    #[inline]
    pub(crate) unsafe fn resume(
        &self,
        job: Option<Job>,
        worker: &Worker<'_>,
        core: &Core,
        carrier: &'static Carrier,
        section: &CriticalSection,
    ) -> SuspendReason {
        self.core.store(ptr::from_ref(core).cast_mut(), Relaxed);
        self.worker.set(ptr::from_ref(worker).cast());
        self.record.set_carrier(carrier);
        match job {
            Some(_) => self.pending_job.set(job),
            None => self.set_state(State::Running),
        }
        // SAFETY: the caller's contract.
        let reason = match unsafe { self.fiber.resume(section, carrier) } {
            StopReason::Preempted => SuspendReason::Preempted,
            StopReason::Suspended => self.suspend_reason.take(),
        };
        match reason {
            SuspendReason::Yielded => self.set_state(State::Suspended { preempted: false }),
            SuspendReason::Preempted => self.set_state(State::Suspended { preempted: true }),
            SuspendReason::Parked(call) => self.set_state(State::Syscall { call }),
            SuspendReason::NeedsCore => self.record_wake(),
            SuspendReason::Idle => {}
        }
        reason
    }
}

#[cfg(all(test, native))]
mod tests {
    use super::blocking::run_blocking;
    use super::context::{self, yield_now};
    use super::spawn::{spawn, spawn_on};
    use crate::metrics::{MetricsRegistry, RuntimeEvent};
    use crate::scheduler::Scheduler;
    use crate::scheduler::config::Settings;
    use tambour_coroutine::{Change, CriticalSection, State::Running};

    #[test]
    fn a_double_resume_is_reported_and_ordinary_transitions_are_not() {
        let (registry, mut transitions) = (MetricsRegistry::new(), Vec::new());
        let metrics = Some(registry.clone());
        let scheduler = Scheduler::start(Settings {
            metrics,
            ..Settings::default()
        })
        .unwrap();
        let resume_again = || {
            spawn(yield_now).join().unwrap();
            run_blocking("call", || ());
            let _section = CriticalSection::enter();
            context::get_task().unwrap().set_state(Running);
        };
        spawn_on(Some(&scheduler), resume_again).join().unwrap();
        scheduler.close();
        registry.drain_events(|event| {
            if let RuntimeEvent::Illegal(Change { from, to, .. }) = event {
                transitions.push((from, to));
            }
        });
        assert_eq!(transitions, [(Running, Running)]);
    }
}
