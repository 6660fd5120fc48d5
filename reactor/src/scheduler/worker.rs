//! The loop of the thread that runs a core: poll, pick, run.
//!
//! # Where the loop runs
//!
//! It starts on the thread's own stack, which resumes tasks. When a task's job ends, the task calls
//! [`Worker::next_job`] and, if a job is next, runs it at once: a handler that never blocks costs no
//! context switch. Otherwise the task leaves its pick in `pending_runnable` and switches back.
//!
//! # Who owns the core
//!
//! User code executes only during a *run* ([`Carrier::begin_run`]), and only during a run can the
//! monitor retake the core. The loop executes only between runs, so a core never has two workers.
//! A thread that finds its core gone at the end of a run queues its task like any other thread, and
//! returns to the thread pool.
//!
//! # When it polls
//!
//! Before it sleeps, before background work, once a monitor tick, and after as many turns as the
//! last poll left queued, plus [`EXTRA_TURNS_PER_POLL`]. What runs next is decided in `run_queue.rs`.

use super::capacity::RESERVED_COROUTINES;
use super::core::{Core, PollBuffers, Queues};
use super::job::{Job, Work};
use super::run_queue::Selection;
use super::{deferred_write, lock_boost, socket_slot};
use crate::task::{SuspendReason, TaskRef, signals};
use crate::util::monotonic_time::MonotonicTime;
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tambour_coroutine::{Carrier, CriticalSection, get_tick_count};

const EXTRA_TURNS_PER_POLL: usize = 64;

/// A whole word, so that a [`Runnable`] is copied in aligned pieces.
#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
enum RunMode {
    Foreground,
    /// Background work that is preempted as soon as the poller is readable.
    Interruptible,
    /// Background work that runs a whole slice.
    FullSlice,
    /// As `FullSlice`, with nothing else queued, so the monitor need not sample it meanwhile.
    Unsampled,
}

pub(super) struct Runnable {
    mode: RunMode,
    /// A new job; without one, `task` continues from where it stopped.
    pub(super) job: Option<Job>,
    /// `None`: the job runs on the caller's own stack.
    task: Option<TaskRef>,
}

enum Step {
    Run(Runnable),
    Poll,
    Sleep,
}

/// One thread's time as the worker of one core.
pub(crate) struct Worker<'a> {
    core: &'a Core,
    /// `None` on the thread back end.
    carrier: Option<&'static Carrier>,
    owns_core: Cell<bool>,
    turns_until_poll: Cell<usize>,
    /// Nothing has run since the last poll.
    has_just_polled: Cell<bool>,
    /// The last poll had events, and no work came of them.
    had_spurious_poll: Cell<bool>,
    last_poll_tick: Cell<u32>,
    seen_lock_sequence: Cell<u32>,
    background_start_time: Cell<Option<MonotonicTime>>,
    /// What a task picked but cannot run on its own stack.
    pending_runnable: Cell<Option<Runnable>>,
}

impl<'a> Worker<'a> {
    /// The caller has just acquired `core`.
    pub(super) fn new(core: &'a Core, carrier: Option<&'static Carrier>) -> Worker<'a> {
        core.idle_state.set_active();
        Worker {
            core,
            carrier,
            owns_core: Cell::new(true),
            turns_until_poll: Cell::new(0),
            has_just_polled: Cell::new(false),
            had_spurious_poll: Cell::new(false),
            last_poll_tick: Cell::new(get_tick_count()),
            seen_lock_sequence: Cell::new(0),
            background_start_time: Cell::new(None),
            pending_runnable: Cell::new(None),
        }
    }

    /// Runs `core` until the thread loses it or the runtime stops.
    pub(super) fn run(core: &'a Core, carrier: &'static Carrier, section: &CriticalSection) {
        let worker = Worker::new(core, Some(carrier));
        // SAFETY: this thread keeps the runtime alive, and so does whichever takes the core from it.
        unsafe { carrier.set_hand_off_handler(Some(core.as_hand_off_handler())) };
        while worker.owns_core.get()
            && let Some(runnable) = worker
                .pending_runnable
                .take()
                .or_else(|| worker.next_runnable(false))
            && let Some(task) = runnable.task
        {
            worker.begin_run(runnable.mode);
            // SAFETY: the task came from this core's queues, and the carrier is this thread's.
            let reason = unsafe { task.resume(runnable.job, &worker, core, carrier, section) };
            if let SuspendReason::Idle = reason {
                core.scheduler().coroutine_pool.recycle(core, task);
                continue;
            }
            if let Some(child) = task.take_child_job() {
                worker.run_child_first(carrier, child, task);
                continue;
            }
            deferred_write::flush_for_carrier(carrier, core);
            let background_time = worker.end_run();
            match reason {
                SuspendReason::Parked(_) => task.job_state.load_group.stop_computing(),
                SuspendReason::Preempted => task.job_state.load_group.start_computing(),
                _ => {}
            }
            match reason {
                SuspendReason::Parked(_) if task.commit_park() => {}
                SuspendReason::Preempted => worker.requeue_preempted_task(task, background_time),
                _ => core.push(Work::Task(task)),
            }
        }
    }

    /// `parent` has yielded to its new `child`, which takes over its turn.
    fn run_child_first(&self, carrier: &Carrier, child: Job, parent: TaskRef) {
        self.end_run();
        // The poll limit also bounds a parent that spawns children in a loop.
        let may_continue = self.owns_core.get() && !self.is_poll_due();
        let runnable = self.core.update(|queues| {
            let (child, parent) = (Work::Job(child), Work::Task(parent));
            let is_next = queues.run_queue.push_pair(child, parent, may_continue);
            is_next.then(|| self.pick_in_order(queues, false))?
        });
        match runnable {
            // The parent's deferred write stays with the carrier, and is sent if the child is slow.
            Some(runnable) => self.pending_runnable.set(Some(self.count_turn(runnable))),
            None => deferred_write::flush_for_carrier(carrier, self.core),
        }
    }

    /// A foreground run is not timed: it is preempted only when its slice is used up.
    fn requeue_preempted_task(&self, task: TaskRef, background_time: Option<Duration>) {
        let slice = self.core.scheduler().config.slice;
        let (slice_count, has_time_left) =
            (task.scheduling_state).record_preemption(background_time.unwrap_or(slice), slice);
        self.core.update(|queues| {
            (queues.run_queue).push_preempted(Work::Task(task), slice_count, has_time_left);
        });
        // Whatever interrupted it is still in the poller.
        self.turns_until_poll.set(0);
    }

    /// Called by a task whose job has ended. Returns whether the thread still owns the core.
    #[inline(always)]
    pub(crate) fn finish_job(&self) -> bool {
        self.end_run();
        match self.owns_core.get() {
            true => self.core.adjust_job_count(-1),
            false => self.core.scheduler().capacity.adjust_job_count(-1),
        }
        self.owns_core.get()
    }

    /// Called by a task after [`Worker::finish_job`]. Returns the next job, with its run begun, if
    /// what comes next can run on the caller's stack.
    #[inline(always)]
    pub(crate) fn next_job(&self) -> Option<Job> {
        let runnable = self.next_runnable(true)?;
        if runnable.task.is_some() {
            self.pending_runnable.set(Some(runnable));
            return None;
        }
        self.begin_run(runnable.mode);
        runnable.job
    }

    #[inline]
    fn begin_run(&self, mode: RunMode) {
        if mode != RunMode::Foreground {
            self.background_start_time.set(Some(MonotonicTime::now()));
        }
        let interrupt_fd = match mode {
            RunMode::Foreground | RunMode::FullSlice => None,
            RunMode::Interruptible => Some(self.core.poller.fd()),
            RunMode::Unsampled => Some(Carrier::NEVER_READABLE),
        };
        if let Some(carrier) = self.carrier {
            // SAFETY: this is the carrier's thread, between two runs.
            unsafe { carrier.begin_run(interrupt_fd) };
        }
    }

    /// Ends the run and, if it was background work, returns its duration.
    #[inline(always)]
    fn end_run(&self) -> Option<Duration> {
        // SAFETY: this is the carrier's thread, on which `begin_run` was called.
        let owns_core = self
            .carrier
            .is_some_and(|carrier| unsafe { carrier.end_run() });
        self.owns_core.set(owns_core);
        let start_time = self.background_start_time.take()?;
        std::hint::cold_path();
        if owns_core {
            self.core.idle_state.set_active();
        }
        Some(MonotonicTime::now() - start_time)
    }

    /// Waits for something to run; `None` once the runtime has stopped. `has_stack`: a job can run
    /// on the caller's stack.
    #[inline(always)]
    pub(super) fn next_runnable(&self, has_stack: bool) -> Option<Runnable> {
        let runnable = match self.is_poll_due() {
            false => self.pick_in_order(&mut self.core.lock(), has_stack),
            true => None,
        };
        Some(self.count_turn(runnable.or_else(|| self.wait_for_runnable(has_stack))?))
    }

    #[inline(always)]
    fn count_turn(&self, runnable: Runnable) -> Runnable {
        self.turns_until_poll
            .update(|count| count.saturating_sub(1));
        self.has_just_polled.set(false);
        if runnable.job.is_some() {
            self.core.adjust_job_count(1);
        }
        runnable
    }

    #[inline(always)]
    fn is_poll_due(&self) -> bool {
        !self.has_just_polled.get()
            && (self.turns_until_poll.get() == 0 || self.last_poll_tick.get() != get_tick_count())
    }

    #[inline(never)]
    fn wait_for_runnable(&self, has_stack: bool) -> Option<Runnable> {
        let (core, scheduler) = (self.core, self.core.scheduler());
        loop {
            match self.pick(has_stack) {
                Step::Run(runnable) => {
                    if runnable.mode != RunMode::Foreground {
                        scheduler.balance_background(core);
                    }
                    return Some(runnable);
                }
                Step::Poll => self.poll(false),
                Step::Sleep if scheduler.has_stopped() => return None,
                Step::Sleep if scheduler.steal_before_sleep(core) => core.idle_state.set_active(),
                Step::Sleep => self.poll(true),
            }
        }
    }

    /// The run queue's fast path.
    #[inline(always)]
    fn pick_in_order(&self, queues: &mut Queues, has_stack: bool) -> Option<Runnable> {
        let work = queues.run_queue.pop_in_order()?;
        if let Work::Job(job) = &work {
            let (scheduler, options) = (self.core.scheduler(), job.get_options());
            let idle_count = self.count_idle_stacks(queues, has_stack);
            let entitlement = options.get_entitlement();
            if !scheduler.can_start(entitlement, idle_count) && options.dedicated_task.is_none() {
                queues.run_queue.block(work, entitlement);
                return None;
            }
        }
        Some(self.assign_coroutine(queues, work, RunMode::Foreground, has_stack))
    }

    #[inline]
    fn pick(&self, has_stack: bool) -> Step {
        let (core, scheduler) = (self.core, self.core.scheduler());
        let has_just_polled = self.has_just_polled.get();
        // Background work runs only after a poll, so only then can a boost matter.
        let awaited_keys = (has_just_polled && core.background_len.load(Relaxed) != 0).then(|| {
            scheduler
                .contended_locks
                .take_new_keys(&self.seen_lock_sequence)
        });
        let mut queues = core.lock();
        if let Some(keys) = awaited_keys.flatten() {
            lock_boost::boost_holders(&mut queues.run_queue, &keys);
        }
        if !queues.run_queue.needs_policy() && queues.run_queue.get_foreground_len() == 0 {
            // A blocking poll also serves as the one that may be due.
            core.idle_state.set_sleeping();
            return Step::Sleep;
        }
        if self.is_poll_due() {
            return Step::Poll;
        }
        match self.pick_in_order(&mut queues, has_stack) {
            Some(runnable) => Step::Run(runnable),
            None => self.pick_by_policy(&mut queues, has_stack),
        }
    }

    #[inline(never)]
    fn pick_by_policy(&self, queues: &mut Queues, has_stack: bool) -> Step {
        let (core, scheduler) = (self.core, self.core.scheduler());
        let idle_count = self.count_idle_stacks(queues, has_stack);
        let can_start = |entitlement| scheduler.can_start(entitlement, idle_count);
        let selection =
            (queues.run_queue).pop(MonotonicTime::now(), self.has_just_polled.get(), can_start);
        if queues.run_queue.has_blocked_jobs() {
            scheduler.coroutine_pool.notify_manager();
        }
        match selection {
            Selection::Run {
                work,
                lane,
                is_interruptible,
            } => {
                let mode = match lane.is_background() {
                    false => RunMode::Foreground,
                    true if is_interruptible
                        && core.overload.is_overloaded(core.last_poll_time()) =>
                    {
                        RunMode::Unsampled
                    }
                    // After a spurious poll, background work is streaming through its own sockets,
                    // and stopping it for each segment would double its cost.
                    true if is_interruptible && !self.had_spurious_poll.get() => {
                        core.idle_state.set_in_background();
                        RunMode::Interruptible
                    }
                    true => RunMode::FullSlice,
                };
                Step::Run(self.assign_coroutine(queues, work, mode, has_stack))
            }
            Selection::PollFirst => Step::Poll,
            Selection::Empty { wakeup_time } => {
                core.poller.arm_timer(wakeup_time);
                core.idle_state.set_sleeping();
                Step::Sleep
            }
        }
    }

    #[inline(always)]
    fn count_idle_stacks(&self, queues: &Queues, has_stack: bool) -> usize {
        match self.carrier {
            Some(_) => queues.idle_tasks.len() + usize::from(has_stack),
            // On the thread back end, the thread pool keeps the reserve.
            None => usize::MAX,
        }
    }

    /// Finds a stack for work that may start.
    #[inline(always)]
    fn assign_coroutine(
        &self,
        queues: &mut Queues,
        work: Work,
        mode: RunMode,
        has_stack: bool,
    ) -> Runnable {
        let (job, task) = match work {
            Work::Task(task) => (None, Some(task)),
            Work::Job(job) => {
                let task = match job.get_options().dedicated_task {
                    Some(task) => Some(task),
                    None if has_stack => None,
                    None => {
                        // The next job would have to wait for a new coroutine.
                        if queues.idle_tasks.len() <= RESERVED_COROUTINES + 1 {
                            self.core.scheduler().coroutine_pool.notify_manager();
                        }
                        queues.take_idle_task()
                    }
                };
                (Some(job), task)
            }
        };
        Runnable { mode, job, task }
    }

    /// Takes in I/O and then timers, so that a wait whose data and deadline have both arrived gets
    /// its data.
    fn poll(&self, may_block: bool) {
        let core = self.core;
        // SAFETY: this thread is the core's worker, between two runs.
        let PollBuffers { events, sessions } = unsafe { &mut *core.poll_buffers.get() };
        signals::clear_recorded_signals();
        let status = core.poller.wait(events, may_block);
        if let Some(carrier) = self.carrier {
            carrier.refresh_signal_mask();
        }
        core.idle_state.set_active();
        let (now, tick) = (MonotonicTime::now(), get_tick_count());
        core.set_last_poll_time(now);
        let is_backlogged = !may_block
            && self.last_poll_tick.get() != tick
            && core.lock().run_queue.get_foreground_len() > 1;

        for session in events
            .iter()
            .filter_map(|event| socket_slot::dispatch_event(core, event))
        {
            if ptr::eq(session.owner_core(), core) {
                session.set_ready_time(now);
                sessions.push_back(session);
            } else {
                session.schedule();
            }
        }
        if status.has_timer_expired || core.timers.may_have_expired(now) {
            core.poller.arm_timer(core.timers.fire_expired(now));
        }
        if status.is_interrupted {
            signals::interrupt_latest_waiter(core);
        }

        let mut queues = core.lock();
        let run_queue = &mut queues.run_queue;
        let has_no_work = sessions.is_empty() && run_queue.get_foreground_len() == 0;
        (self.had_spurious_poll).set(has_no_work && events.iter().next().is_some());
        while let Some(session) = sessions.pop_front() {
            run_queue.push(Work::Job(Job::Session(session)));
        }
        run_queue.finish_poll(now, may_block);
        (self.turns_until_poll).set(run_queue.get_foreground_len() + EXTRA_TURNS_PER_POLL);
        core.is_loaded.store(run_queue.needs_policy(), Relaxed);
        drop(queues);

        self.last_poll_tick.set(tick);
        self.has_just_polled.set(true);
        core.is_backlogged.store(is_backlogged, Relaxed);
        if is_backlogged {
            core.scheduler().wake_idle_worker();
        }
    }
}
