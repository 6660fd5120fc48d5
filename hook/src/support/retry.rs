//! The loop that every readiness hook shares: attempt the call without blocking, park, repeat.
//!
//! A wait has two phases.
//!
//! 1. *Unverified.* The descriptor's hints and its registration with the poller are assumed to be
//!    correct, which costs no system call. Most waits end in this phase.
//! 2. *Verified.* After [`VERIFY_DELAY`] without an event, the wait queries the blocking mode and
//!    the timeout, registers the descriptor again, and parks until its real deadline.
//!
//! So a stale hint delays one call by at most `VERIFY_DELAY`, and never changes its result.
//!
//! No edge is lost: each descriptor's edge count is read before the attempt, and the caller parks
//! only while the count is unchanged. A timeout or a signal is reported only after one more attempt,
//! because in the kernel too, available data takes precedence over both.
//!
//! Cancellation has no effect on the loop, except inside `abort_io_on_cancel`. There, if one more
//! attempt still has to wait, the loop resets the connections and then continues as usual.

use super::abort::reset_connections;
use super::call::Call;
use super::call_lock::CallLockGuard;
use super::descriptor::{Descriptor, FdKind, NONBLOCKING_SET_BY_HOOK};
use super::errno::{Errno, Result};
use super::signal_count::get_last_restart_flag;
use std::mem;
use std::time::Duration;
use tambour_reactor::{
    FdWatch, Interest, MonotonicTime, Wait, WaitOutcome, can_park, hold_preemption, is_io_abortable,
};

/// How long a wait relies on hints before it verifies them.
const VERIFY_DELAY: Duration = Duration::from_millis(10);

/// The [`Call::name`] of `accept` and `accept4`.
pub const ACCEPT: &str = "accept";

/// Why a wait ended without a result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitError {
    TimedOut,
    Failed(Errno),
    /// Readiness does not predict when the call returns, so it has to be handed off.
    NotPollable,
}

impl From<Errno> for WaitError {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

pub type WaitResult<T> = std::result::Result<T, WaitError>;

/// Converts the end of a wait into the call's result.
pub fn resolve_wait<T>(
    result: WaitResult<T>,
    timeout_result: Result<T>,
    hand_off: impl FnOnce() -> Result<T>,
) -> Result<T> {
    match result {
        Ok(value) => Ok(value),
        Err(WaitError::TimedOut) => timeout_result,
        Err(WaitError::Failed(errno)) => Err(errno),
        Err(WaitError::NotPollable) => hand_off(),
    }
}

/// The progress of `abort_io_on_cancel` within one call.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AbortState {
    NotCancelled,
    Cancelled,
    Reset,
}

/// The wait state of one call, which may span several runs of the loop.
pub struct RetryLoop {
    call: Call,
    /// The descriptor whose blocking mode and timeout apply. `None` if the call has its own timeout.
    target: Option<(Descriptor, Interest)>,
    deadline: MonotonicTime,
    /// When the call first had to wait, and the target's generation at that time.
    wait_start: Option<(MonotonicTime, u32)>,
    is_verified: bool,
    is_restartable: bool,
    may_skip_attempt: bool,
    has_parked: bool,
    abort_state: AbortState,
}

impl RetryLoop {
    /// For a call with its own timeout, such as `poll`.
    pub fn with_deadline(call: Call, deadline: MonotonicTime) -> Self {
        Self {
            call,
            target: None,
            deadline,
            wait_start: None,
            is_verified: false,
            is_restartable: false,
            may_skip_attempt: false,
            has_parked: false,
            abort_state: AbortState::NotCancelled,
        }
    }

    /// For a call that obeys the descriptor's `O_NONBLOCK` and socket timeouts, such as `read`.
    pub fn with_descriptor(call: Call, descriptor: Descriptor, interest: Interest) -> Self {
        Self {
            target: Some((descriptor, interest)),
            ..Self::with_deadline(call, MonotonicTime::NEVER).with_restart(true)
        }
    }

    /// Sets whether `SA_RESTART` applies to the call.
    pub fn with_restart(mut self, is_restartable: bool) -> Self {
        self.is_restartable = is_restartable;
        self
    }

    /// If `is_enabled`, omits the first attempt when the previous call drained the descriptor and no
    /// edge has arrived since.
    pub fn skip_attempt_if_drained(mut self, is_enabled: bool) -> Self {
        self.may_skip_attempt = is_enabled;
        self
    }

    /// Records a partial transfer, after which a signal ends the call even with `SA_RESTART`. Pipes
    /// and Unix sockets also restart their send timeout, which `restarts_timeout` selects.
    pub fn record_progress(&mut self, restarts_timeout: bool) {
        self.is_restartable = false;
        if restarts_timeout && let Some((start_time, _)) = &mut self.wait_start {
            *start_time = MonotonicTime::now();
            self.is_verified = false;
            self.deadline = MonotonicTime::NEVER;
        }
    }

    pub fn has_parked(&self) -> bool {
        self.has_parked
    }

    /// Whether the wait has reached its second phase.
    pub fn is_verified(&self) -> bool {
        self.is_verified
    }

    /// Calls `attempt` until it returns something other than `EAGAIN`. On return, each of `watches`
    /// holds the edge count from just before the last attempt.
    #[inline]
    pub fn run<T>(
        &mut self,
        watches: &mut [FdWatch],
        mut attempt: impl FnMut() -> Result<T>,
    ) -> WaitResult<T> {
        let mut pending_error = None;
        loop {
            for watch in watches.iter_mut() {
                watch.edge_count = watch.fd_state.edge_count(watch.interest);
            }
            let is_drained = |watch: &FdWatch| watch.fd_state.is_drained(watch.interest);
            if !(mem::take(&mut self.may_skip_attempt) && watches.iter().all(is_drained)) {
                match attempt() {
                    Err(Errno::AGAIN) => {}
                    result => return Ok(result?),
                }
                if let Some(error) = pending_error {
                    return Err(error);
                }
            }
            match self.park(watches) {
                Ok(()) => {}
                Err(error @ (WaitError::TimedOut | WaitError::Failed(Errno::INTR))) => {
                    pending_error = Some(error);
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// For a call that has no non-blocking form: makes it once the target polls ready. If another
    /// process consumes the event first, the call sleeps and the monitor hands the core off.
    pub fn call_when_ready<T>(&mut self, mut call: impl FnMut() -> Result<T>) -> WaitResult<T> {
        self.poll_and_call(&mut call)
    }

    /// Takes `dyn`, so that it is instantiated for each result type rather than for each hook.
    fn poll_and_call<T>(&mut self, call: &mut dyn FnMut() -> Result<T>) -> WaitResult<T> {
        let (descriptor, interest) = self.target.ok_or(WaitError::NotPollable)?;
        let call_name = self.call.name;
        // The nested result keeps an `EAGAIN` from `call` distinct from "not ready".
        let attempt = || {
            let _call_lock = CallLockGuard::acquire(call_name, descriptor);
            let _preemption_guard = hold_preemption();
            if descriptor.poll_events(interest) == 0 {
                return Err(Errno::AGAIN);
            }
            Ok(call())
        };
        Ok(self.run(&mut [descriptor.create_watch(interest)], attempt)??)
    }

    /// Returns `Ok` when another attempt may succeed.
    fn park(&mut self, watches: &[FdWatch]) -> WaitResult<()> {
        if self.abort_state == AbortState::Cancelled {
            self.abort_state = AbortState::Reset;
            watches
                .iter()
                .for_each(|watch| reset_connections(watch.fd_state.fd()));
            return Ok(());
        }
        let now = MonotonicTime::now();
        let (start_time, generation) = match self.wait_start {
            Some(_) if self.target.is_some_and(is_shut_down_datagram_read) => {
                return Err(WaitError::NotPollable);
            }
            Some(wait_start) => wait_start,
            None => self.begin_wait(now)?,
        };
        let mut wake_time = self.deadline;
        if !self.is_verified {
            let cached_timeout = (self.target)
                .and_then(|(descriptor, interest)| descriptor.get_cached_timeout(interest));
            // A socket timeout below `VERIFY_DELAY` would expire during the unverified phase.
            if cached_timeout.is_some_and(|timeout| timeout < VERIFY_DELAY)
                || now >= start_time + VERIFY_DELAY
            {
                return self.verify_hints(start_time, watches);
            }
            wake_time = wake_time.min(start_time + VERIFY_DELAY);
        }
        if now >= self.deadline {
            return Err(WaitError::TimedOut);
        }
        for watch in watches {
            self.check_registration(watch.arm())?;
        }
        let mut wait = Wait::new(self.call.name).until(wake_time).interruptible();
        if self.abort_state == AbortState::NotCancelled && is_io_abortable() {
            wait = wait.cancellable();
        }
        let outcome = wait.wait_for_edge(watches);
        self.has_parked = true;
        if self.get_generation() != generation {
            // The descriptor was closed, and its number may already belong to another connection.
            return Err(Errno::BADF.into());
        }
        match outcome {
            WaitOutcome::Woken | WaitOutcome::Skipped => Ok(()),
            WaitOutcome::Cancelled => {
                self.abort_state = AbortState::Cancelled;
                Ok(())
            }
            WaitOutcome::TimedOut if wake_time == self.deadline => Err(WaitError::TimedOut),
            WaitOutcome::TimedOut => self.verify_hints(start_time, watches),
            WaitOutcome::Interrupted { restart } if self.can_restart(restart) => Ok(()),
            WaitOutcome::Interrupted { .. } => Err(Errno::INTR.into()),
        }
    }

    fn begin_wait(&mut self, now: MonotonicTime) -> WaitResult<(MonotonicTime, u32)> {
        if let Some((descriptor, _)) = self.target
            && descriptor.is_nonblocking()?
        {
            return Err(Errno::AGAIN.into());
        }
        Ok(*self.wait_start.insert((now, self.get_generation())))
    }

    fn get_generation(&self) -> u32 {
        self.target
            .map_or(0, |(descriptor, _)| descriptor.state.generation())
    }

    /// The kernel never restarts a call on a socket that has a timeout.
    fn can_restart(&self, has_restart_flag: bool) -> bool {
        // The runtime reports the flag only to a coroutine.
        let has_restart_flag = has_restart_flag || !can_park() && get_last_restart_flag();
        let query_timeout = |(socket, interest): (Descriptor, _)| socket.query_timeout(interest);
        has_restart_flag && self.is_restartable && self.target.and_then(query_timeout).is_none()
    }

    /// Enters the second phase: replaces every assumption with the kernel's answer.
    #[cold]
    fn verify_hints(&mut self, start_time: MonotonicTime, watches: &[FdWatch]) -> WaitResult<()> {
        self.is_verified = true;
        if let Some((descriptor, interest)) = self.target {
            // If a hook saw `O_NONBLOCK` being set, that was after this call began, which on a
            // thread would therefore keep waiting.
            let was_set_during_call = descriptor.has_flag(NONBLOCKING_SET_BY_HOOK);
            let status_flags = descriptor.query_status_flags()?;
            if status_flags & libc::O_NONBLOCK != 0 && !was_set_during_call {
                return Err(WaitError::TimedOut);
            }
            if !is_pollable(self.call, descriptor, interest, status_flags) {
                return Err(WaitError::NotPollable);
            }
            if let Some(timeout) = descriptor.query_timeout(interest) {
                self.deadline = start_time + timeout;
            }
        }
        watches
            .iter()
            .try_for_each(|watch| self.check_registration(watch.rearm()))
    }

    fn check_registration(&self, result: std::io::Result<()>) -> WaitResult<()> {
        match result {
            Ok(()) => Ok(()),
            // epoll rejects regular files. Their readiness never changes, so a poll set omits them.
            Err(error) if self.target.is_none() && error.raw_os_error() == Some(libc::EPERM) => {
                Ok(())
            }
            Err(_) => Err(WaitError::NotPollable),
        }
    }
}

/// After `shutdown`, a blocking read of a datagram socket returns 0, but a non-blocking one `EAGAIN`.
fn is_shut_down_datagram_read((socket, interest): (Descriptor, Interest)) -> bool {
    interest == Interest::Read
        && socket.get_kind() == Ok(FdKind::Datagram)
        && socket.poll_events(interest) & libc::POLLRDHUP != 0
}

/// False if `call` returns although `descriptor` never polls ready: a descriptor opened only for the
/// other direction, `accept` on a socket that is not listening, or a raw terminal with `VMIN` of 0.
fn is_pollable(
    call: Call,
    descriptor: Descriptor,
    interest: Interest,
    status_flags: libc::c_int,
) -> bool {
    match (interest, status_flags & libc::O_ACCMODE) {
        _ if call.name == ACCEPT => descriptor.query_option(libc::SO_ACCEPTCONN) == Ok(1),
        (Interest::Read, libc::O_WRONLY) | (Interest::Write, libc::O_RDONLY) => false,
        (Interest::Read, _) if descriptor.get_cached_kind() == Some(FdKind::Device) => {
            // SAFETY: `termios` is plain data, and `tcgetattr` writes one.
            unsafe {
                let mut mode: libc::termios = mem::zeroed();
                libc::tcgetattr(descriptor.fd, &mut mode) != 0
                    || mode.c_lflag & libc::ICANON != 0
                    || mode.c_cc[libc::VMIN] != 0
            }
        }
        _ => true,
    }
}
