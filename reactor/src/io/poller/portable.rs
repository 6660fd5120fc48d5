//! The poller on targets without coroutines: `polling` alone, on kqueue or epoll. The timer is the
//! wait's deadline. Hang-ups are not reported, so a socket asks the kernel for them.

use super::{MAX_EVENTS, WaitStatus};
use crate::io::event::{Event, READABLE, Token, WRITABLE};
use crate::util::monotonic_time::MonotonicTime;
use polling::PollMode;
use std::io;
use std::num::NonZero;
use std::os::fd::BorrowedFd;
use std::time::Duration;

pub(super) struct Wakeups;

impl Wakeups {
    pub(super) fn new(_: &polling::Poller) -> io::Result<Wakeups> {
        Ok(Wakeups)
    }

    pub(super) fn notify(&self, poller: &polling::Poller) {
        let _ = poller.notify();
    }

    /// Ends the current wait, so that the next one uses the new deadline.
    pub(super) fn set_timer(&self, poller: &polling::Poller, _: MonotonicTime) {
        self.notify(poller);
    }
}

/// The buffer for one wait, allocated once for each core.
pub(crate) struct Events(polling::Events);

impl Events {
    pub(crate) fn new() -> Events {
        let capacity = const { NonZero::new(MAX_EVENTS).unwrap() };
        Events(polling::Events::with_capacity(capacity))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Event> {
        self.0.iter().map(|event| Event {
            token: Token(event.key as u64),
            flags: (u8::from(event.readable) * READABLE) | (u8::from(event.writable) * WRITABLE),
        })
    }
}

pub(super) fn register(
    poller: &polling::Poller,
    token: Token,
    interests: u8,
    is_update: bool,
) -> io::Result<()> {
    let (is_readable, is_writable) = (interests & READABLE != 0, interests & WRITABLE != 0);
    let event = polling::Event::new(token.0 as usize, is_readable, is_writable);
    // SAFETY: the caller has the descriptor open. Closing it ends its registration, with epoll and
    // with kqueue.
    unsafe {
        let fd = BorrowedFd::borrow_raw(token.fd());
        match is_update {
            true => poller.modify_with_mode(fd, event, PollMode::Edge),
            false => poller.add_with_mode(&fd, event, PollMode::Edge),
        }
    }
}

/// `polling` restarts a wait that a signal interrupts, so `is_interrupted` is never set.
pub(super) fn wait(
    poller: &polling::Poller,
    events: &mut Events,
    may_block: bool,
    get_timer_deadline: impl Fn() -> MonotonicTime,
) -> io::Result<WaitStatus> {
    let timeout = match get_timer_deadline() {
        _ if !may_block => Some(Duration::ZERO),
        MonotonicTime::NEVER => None,
        deadline => Some(deadline - MonotonicTime::now()),
    };
    events.0.clear();
    poller.wait(&mut events.0, timeout)?;
    Ok(WaitStatus {
        has_timer_expired: get_timer_deadline() <= MonotonicTime::now(),
        is_interrupted: false,
    })
}
