//! What a core sleeps in: a [`polling::Poller`] with edge-triggered descriptors, a notification
//! that any thread can send, and one timer.
//!
//! The timer is moved only to an earlier time, or after it has expired, so that most timeouts cost
//! no system call. A thread that adds a timeout calls [`Poller::arm_timer`] after it has published
//! the timeout; the worker, once [`Poller::wait`] has reported an expiry and disarmed the timer,
//! reads the published timeouts and arms it again. One of the two therefore sees the other.

#[cfg_attr(native, path = "native.rs")]
#[cfg_attr(not(native), path = "portable.rs")]
mod platform;

pub(crate) use platform::Events;

use super::event::Token;
use crate::sync::mutex::Mutex;
use crate::util::monotonic_time::MonotonicTime;
use platform::Wakeups;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use tambour_coroutine::sys;

/// The most events that one wait returns.
const MAX_EVENTS: usize = 256;

/// Whether short reads and FINs are distinguishable: the poller reports `READ_CLOSED`, `BROKEN`
/// and `URGENT_DATA`.
pub(crate) const REPORTS_HANG_UP: bool = cfg!(native);

pub(crate) struct Poller {
    /// Unique in the process, and never zero.
    id: u32,
    inner: polling::Poller,
    wakeups: Wakeups,
    /// When the timer expires; `NEVER` while it is disarmed.
    timer_deadline: AtomicU64,
    /// Keeps `timer_deadline` and the kernel's timer in step.
    timer_lock: Mutex<()>,
}

/// Why a wait returned, besides its events.
#[derive(Clone, Copy, Default)]
pub(crate) struct WaitStatus {
    pub(crate) has_timer_expired: bool,
    /// A signal handler ran.
    pub(crate) is_interrupted: bool,
}

impl Poller {
    pub(crate) fn new(id: u32) -> io::Result<Poller> {
        let inner = polling::Poller::new()?;
        Ok(Poller {
            id,
            wakeups: Wakeups::new(&inner)?,
            inner,
            timer_deadline: AtomicU64::new(MonotonicTime::NEVER.0),
            timer_lock: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn id(&self) -> u32 {
        self.id
    }

    /// A descriptor that is readable whenever a wait would return at once.
    pub(crate) fn fd(&self) -> RawFd {
        self.inner.as_raw_fd()
    }

    /// Reports the edges of `interests` under `token`, starting with what is ready now.
    /// `is_registered` is a guess; a wrong one costs a second system call.
    pub(crate) fn register(
        &self,
        token: Token,
        interests: u8,
        is_registered: bool,
    ) -> io::Result<()> {
        let submit = |is_update| platform::register(&self.inner, token, interests, is_update);
        submit(is_registered).or_else(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::AlreadyExists => submit(!is_registered),
            _ => Err(error),
        })
    }

    pub(crate) fn deregister(&self, fd: RawFd) {
        // SAFETY: the number is only passed to the kernel, which rejects it if it is closed.
        let _ = self.inner.delete(unsafe { BorrowedFd::borrow_raw(fd) });
    }

    /// Ends the current or next wait. This is async-signal-safe.
    pub(crate) fn notify(&self) {
        self.wakeups.notify(&self.inner);
    }

    /// Makes a wait end no later than `deadline`.
    #[inline]
    pub(crate) fn arm_timer(&self, deadline: MonotonicTime) {
        if deadline.0 < self.timer_deadline.load(SeqCst) {
            let _guard = self.timer_lock.lock();
            if deadline.0 < self.timer_deadline.fetch_min(deadline.0, SeqCst) {
                self.wakeups.set_timer(&self.inner, deadline);
            }
        }
    }

    /// Replaces the contents of `events`. Only the core's worker calls this.
    #[inline]
    pub(crate) fn wait(&self, events: &mut Events, may_block: bool) -> WaitStatus {
        let timer_deadline = || MonotonicTime(self.timer_deadline.load(SeqCst));
        let status = platform::wait(&self.inner, events, may_block, timer_deadline);
        let status = status.unwrap_or_else(|error| {
            sys::print_diagnostic(format_args!(
                "cannot wait on a worker's poller ({:?}): other code closed descriptor {}",
                error.kind(),
                self.fd()
            ));
            std::process::abort()
        });
        if status.has_timer_expired {
            self.timer_deadline.store(MonotonicTime::NEVER.0, SeqCst);
        }
        status
    }
}
