//! Sessions: connections that hold no coroutine while they wait, only a pointer in their
//! descriptor's slot.
//!
//! A session has exactly one owner, an [`OwnedSession`]: a run queue, the job that runs it, or its
//! [`SessionSlot`]. An event, a timer or [`Socket::wake_session`] swaps it out of the slot and queues
//! it. One that finds the slot empty leaves a mark instead, an edge count or `is_wake_requested`,
//! which the session checks after it has stored itself there.

use super::admission::QueueOptions;
use super::core::Core;
use super::job::{self, Job, JobOptions, Work};
use super::policy::Class;
use super::socket::Socket;
use super::{Scheduler, WorkKind};
use crate::io::event::{Interest, READ_CLOSED};
use crate::time::timers::Timer;
use crate::util::monotonic_time::MonotonicTime;
use std::cell::{Cell, UnsafeCell};
use std::io;
use std::os::fd::OwnedFd;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::*};
use tambour_coroutine::{CriticalSection, State, sys};

const MAX_PREFETCH_LEN: usize = 256;

/// The code that serves one socket.
pub trait Session: Send + 'static {
    /// Runs on a pooled coroutine, and may block. It is called when the socket has become ready, at
    /// or before the deadline, after a wake, or spuriously; the session works out which. A panic
    /// closes it.
    fn run(&mut self, socket: &Socket) -> NextAction;

    /// How its next run is scheduled. Called at registration, and after each run.
    fn scheduling_class(&self) -> SchedulingClass {
        SchedulingClass::Normal
    }
}

/// How a [`Session`]'s next run is scheduled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SchedulingClass {
    /// In order of arrival, once `max_coroutines` allows.
    Normal,
    /// As `Normal`, but a run that would have to wait is replaced by one in which
    /// [`is_screening`](crate::is_screening) is true. That run may return [`NextAction::Enqueue`].
    Screened,
    /// The server's own work, which never blocks for long. It goes first on a congested core, has
    /// reserved coroutines, and is exempt from `max_coroutines`.
    Control,
    /// As `Control`, for work that computes for part of a slice. It has a share of its own.
    CpuBound,
}

/// What a [`Session`] does after a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextAction {
    /// Wait, without a coroutine, until the socket may be ready or the deadline passes.
    Wait(Interest, MonotonicTime),
    /// Wait, without a coroutine and whatever input is unread, for a wake or for the peer to close.
    Suspend {
        /// What the run last saw.
        is_peer_closed: bool,
    },
    /// Run again after the other work that is ready.
    Yield,
    /// Queue for a run that starts a handler. That run is a screening only if the deadline passes.
    Enqueue(QueueOptions),
    /// Drop the session.
    Close,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Unscreened,
    Screening,
    /// It needs no screening before its next run.
    Admitted,
}

struct SessionState {
    session: UnsafeCell<Box<dyn Session>>,
    socket: Socket,
    /// Only ever moved earlier, so that extending a deadline costs nothing: the timer fires early,
    /// and the session returns its deadline again.
    timer: Timer,
    ready_time: Cell<MonotonicTime>,
    /// From the last `Enqueue`, until the next run.
    queue_deadline: Cell<MonotonicTime>,
    flow: Cell<usize>,
    class: Cell<Class>,
    stage: Cell<Stage>,
    /// Whether its last run, other than a screening, outlasted a slice.
    has_overrun: Cell<bool>,
}

/// The unique owner of a session.
pub(crate) struct OwnedSession(NonNull<SessionState>);

// SAFETY: the session and the socket are `Send`, and the timer's cell is guarded by its queue's lock.
unsafe impl Send for OwnedSession {}

/// Where a session waits. Whoever swaps it out owns it.
pub(crate) struct SessionSlot {
    session: AtomicPtr<SessionState>,
    is_wake_requested: AtomicBool,
}

impl SessionSlot {
    #[inline]
    pub(super) fn take(&self) -> Option<OwnedSession> {
        NonNull::new(self.session.load(SeqCst))?;
        NonNull::new(self.session.swap(ptr::null_mut(), SeqCst)).map(OwnedSession)
    }

    /// As `take`; a session that is not in the slot runs once more before it waits there.
    pub(super) fn request_wake(&self) -> Option<OwnedSession> {
        self.is_wake_requested.store(true, SeqCst);
        self.take()
    }
}

/// Gives `socket` to the core with the fewest sockets. `session` first runs when the socket is
/// readable, or at `deadline`.
pub(crate) fn register(
    scheduler: &Arc<Scheduler>,
    socket: OwnedFd,
    session: Box<dyn Session>,
    deadline: MonotonicTime,
) -> io::Result<()> {
    let socket = Socket::new(scheduler, socket)?;
    if !scheduler.retain(WorkKind::Other) {
        return Err(io::Error::other(
            "cannot register a socket: the runtime has stopped",
        ));
    }
    let (slot, class) = (socket.slot(), session.scheduling_class());
    slot.session.is_wake_requested.store(false, SeqCst);
    let state = Box::leak(Box::new(SessionState {
        session: UnsafeCell::new(session),
        socket,
        timer: Timer::default(),
        ready_time: Cell::new(MonotonicTime(0)),
        queue_deadline: Cell::new(MonotonicTime::NEVER),
        flow: Cell::new(0),
        class: Cell::default(),
        stage: Cell::new(Stage::Admitted),
        has_overrun: Cell::new(false),
    }));
    state.set_scheduling_class(class);
    let _section = CriticalSection::enter();
    OwnedSession(NonNull::from(state)).wait(Interest::Read, deadline);
    // `Scheduler::close` may have passed this descriptor before it was registered.
    if scheduler.is_closing() {
        slot.wake_session();
    }
    Ok(())
}

impl SessionState {
    #[inline]
    fn set_scheduling_class(&self, class: SchedulingClass) {
        let (class, stage) = match class {
            SchedulingClass::Normal => (Class::Normal, Stage::Admitted),
            SchedulingClass::Screened => (Class::Normal, Stage::Unscreened),
            SchedulingClass::Control => (Class::Control, Stage::Admitted),
            SchedulingClass::CpuBound => (Class::CpuBound, Stage::Admitted),
        };
        self.set_queue_state(class, stage, QueueOptions::default());
    }

    #[inline]
    fn set_queue_state(&self, class: Class, stage: Stage, options: QueueOptions) {
        self.class.set(class);
        self.stage.set(stage);
        self.flow.set(options.flow);
        self.queue_deadline.set(options.deadline);
    }
}

impl OwnedSession {
    #[inline]
    fn state(&self) -> &SessionState {
        // SAFETY: `self` owns the allocation.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    pub(super) fn owner_core(&self) -> &Core {
        self.state().socket.owner_core()
    }

    #[inline]
    pub(super) fn has_overrun(&self) -> bool {
        self.state().has_overrun.get()
    }

    #[inline]
    pub(super) fn class(&self) -> Class {
        self.state().class.get()
    }

    pub(super) fn can_be_screened(&self) -> bool {
        self.state().stage.get() == Stage::Unscreened
    }

    pub(super) fn begin_screening(&self) {
        (self.state()).set_queue_state(Class::Service, Stage::Screening, QueueOptions::default());
    }

    #[inline]
    pub(super) fn get_options(&self) -> JobOptions {
        let state = self.state();
        JobOptions {
            is_capped: true,
            is_screening: state.stage.get() == Stage::Screening,
            flow: state.flow.get(),
            ready_time: state.ready_time.get(),
            deadline: state.queue_deadline.get(),
            ..JobOptions::new(state.class.get())
        }
    }

    #[inline]
    pub(super) fn set_ready_time(&self, time: MonotonicTime) {
        self.state().ready_time.set(time);
    }

    /// Starts loading the session's own state into the cache.
    #[inline]
    pub(super) fn prefetch(&self) {
        // SAFETY: `self` owns the session, which is not running.
        let session = unsafe { &**self.state().session.get() };
        let start = ptr::from_ref(session).addr();
        sys::prefetch(start..start + size_of_val(session).min(MAX_PREFETCH_LEN));
    }

    /// Queues the session on its owner core, from any thread.
    pub(super) fn schedule(self) {
        self.set_ready_time(self.owner_core().scheduler().get_ready_time());
        self.push_to_owner_core();
    }

    fn push_to_owner_core(self) {
        // Once queued, the session may close and its runtime be freed.
        let (scheduler, index) = (
            self.owner_core().scheduler().to_arc(),
            self.owner_core().index,
        );
        scheduler.cores[index].push(Work::Job(Job::Session(self)));
    }

    /// Runs the session once. Returns the run's final state, and whether the session is closed.
    #[inline]
    pub(super) fn run(
        self,
        section: &mut CriticalSection,
        has_overrun: impl FnOnce(&CriticalSection) -> bool,
    ) -> (State, bool) {
        let state = self.state();
        let is_screening = state.stage.get() == Stage::Screening;
        let is_wake_requested = &state.socket.slot().session.is_wake_requested;
        if is_wake_requested.load(Relaxed) {
            is_wake_requested.swap(false, SeqCst);
        }
        let action = if self.owner_core().scheduler().is_closing() {
            Some(NextAction::Close)
        } else {
            // SAFETY: `self` owns the session, and the timer queue never accesses it.
            let session = unsafe { &mut *state.session.get() };
            let run = || {
                let action = session.run(&state.socket);
                state.set_scheduling_class(session.scheduling_class());
                action
            };
            job::run_user_code(section, || panic::catch_unwind(AssertUnwindSafe(run)).ok())
        };
        if !is_screening {
            state.has_overrun.set(has_overrun(section));
        }
        match action {
            Some(NextAction::Wait(interest, deadline)) => self.wait(interest, deadline),
            Some(NextAction::Suspend { is_peer_closed }) => self.suspend(is_peer_closed),
            Some(NextAction::Yield) => self.schedule(),
            Some(NextAction::Enqueue(options)) => {
                state.set_queue_state(options.priority.to_class(), Stage::Admitted, options);
                // `ready_time` stays, so that the queue delay covers the whole wait.
                self.push_to_owner_core();
            }
            Some(NextAction::Close) | None => section.run_outside(|| self.close()),
        }
        let final_state = action.map_or(State::Error, |_| State::Complete);
        (
            final_state,
            matches!(action, Some(NextAction::Close) | None),
        )
    }

    #[inline]
    fn wait(self, interest: Interest, deadline: MonotonicTime) {
        let SessionState { socket, timer, .. } = self.state();
        let (fd_state, slot, core) = (socket.fd_state(), socket.slot(), socket.owner_core());
        if deadline < timer.deadline() {
            // SAFETY: the state is boxed, `close` cancels the timer, and slots are never freed.
            unsafe { core.set_timer(timer, slot.to_waker(), deadline) };
        }
        if !fd_state.is_drained(interest) || fd_state.arm(&core.poller, interest).is_err() {
            return self.schedule();
        }
        slot.session.session.store(self.0.as_ptr(), SeqCst);
        // Check readiness and `is_wake_requested` again: an event before the store found the slot
        // empty and scheduled nothing. The state itself may be freed by now.
        if (!fd_state.is_drained(interest) || slot.session.is_wake_requested.load(SeqCst))
            && let Some(session) = slot.session.take()
        {
            session.schedule();
        }
    }

    #[cold]
    fn suspend(self, was_peer_closed: bool) {
        let socket = &self.state().socket;
        let (fd_state, slot, core) = (socket.fd_state(), socket.slot(), socket.owner_core());
        core.overload.record_suspension(MonotonicTime::now());
        slot.session.session.store(self.0.as_ptr(), SeqCst);
        // As in `wait`. The edge count is read to order this after the event's conditions.
        fd_state.edge_count(Interest::Read);
        let has_peer_closed = !was_peer_closed && fd_state.has_condition(READ_CLOSED);
        if (has_peer_closed || slot.session.is_wake_requested.load(SeqCst))
            && let Some(session) = slot.session.take()
        {
            session.schedule();
        }
    }

    /// Drops the session. The caller releases its share of the runtime's live work.
    #[inline(never)]
    pub(super) fn close(self) {
        self.owner_core().timers.cancel(&self.state().timer);
        // SAFETY: `self` owns the box, and the timer is in no queue.
        let state = unsafe { Box::from_raw(self.0.as_ptr()) };
        let _ = panic::catch_unwind(AssertUnwindSafe(|| drop(state)));
    }
}
