//! The poller where coroutines run: `polling`'s epoll, with an eventfd and a timerfd of our own.
//!
//! Both are edge-triggered, so neither is ever read or registered again. Two operations, [`wait`]
//! and [`register`], call the kernel on `polling`'s descriptor; each states what it gains.

use super::{MAX_EVENTS, WaitStatus};
use crate::io::event::{BROKEN, Event, READ_CLOSED, READABLE, Token, URGENT_DATA, WRITABLE};
use crate::util::monotonic_time::MonotonicTime;
use polling::PollMode;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;
use tambour_coroutine::sys::{self, syscall};

/// The keys of our two descriptors. `polling` reserves `usize::MAX`, and no token reaches these on
/// 64 bits; on 32, a token would need one of the last two descriptor numbers below 2^24.
const NOTIFY_KEY: usize = usize::MAX - 1;
const TIMER_KEY: usize = usize::MAX - 2;

const FAILURE_EVENTS: i32 = libc::EPOLLHUP | libc::EPOLLERR;
const READ_EVENTS: i32 = libc::EPOLLIN | libc::EPOLLPRI | libc::EPOLLRDHUP;

pub(super) struct Wakeups {
    event_fd: OwnedFd,
    timer_fd: OwnedFd,
}

impl Wakeups {
    pub(super) fn new(poller: &polling::Poller) -> io::Result<Wakeups> {
        let flags = (libc::O_CLOEXEC | libc::O_NONBLOCK) as usize;
        // SAFETY: each call returns a new descriptor, and closing it ends its registration.
        let create = |number, argument, key| unsafe {
            let fd = OwnedFd::from_raw_fd(syscall(number, [argument, flags])? as RawFd);
            poller.add_with_mode(&fd, polling::Event::readable(key), PollMode::Edge)?;
            io::Result::Ok(fd)
        };
        let clock = libc::CLOCK_MONOTONIC as usize;
        Ok(Wakeups {
            event_fd: create(libc::SYS_eventfd2, 0, NOTIFY_KEY)?,
            timer_fd: create(libc::SYS_timerfd_create, clock, TIMER_KEY)?,
        })
    }

    pub(super) fn notify(&self, _: &polling::Poller) {
        let (fd, increment) = (self.event_fd.as_raw_fd() as usize, 1_u64);
        // SAFETY: the eight bytes of `increment` are readable.
        let _ = unsafe { syscall(libc::SYS_write, [fd, &raw const increment as usize, 8]) };
    }

    pub(super) fn set_timer(&self, _: &polling::Poller, deadline: MonotonicTime) {
        // An expiry of zero would disarm the timer.
        let times = [Duration::ZERO, Duration::from_nanos(deadline.0.max(1))].map(sys::to_timespec);
        let arguments = [
            self.timer_fd.as_raw_fd() as usize,
            libc::TFD_TIMER_ABSTIME as usize,
            times.as_ptr() as usize,
        ];
        // SAFETY: an `itimerspec` is an interval followed by an expiry.
        let _ = unsafe { syscall(libc::SYS_timerfd_settime, arguments) };
    }
}

/// The buffer for one wait, allocated once for each core.
pub(crate) struct Events {
    buffer: Box<[libc::epoll_event; MAX_EVENTS]>,
    len: usize,
}

impl Events {
    pub(crate) fn new() -> Events {
        Events {
            buffer: Box::new([libc::epoll_event { events: 0, u64: 0 }; MAX_EVENTS]),
            len: 0,
        }
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = Event> {
        let is_descriptor = |event: &&libc::epoll_event| {
            ![NOTIFY_KEY as u64, TIMER_KEY as u64].contains(&{ event.u64 })
        };
        let events = self.buffer[..self.len].iter().filter(is_descriptor);
        events.map(|event| {
            let flag_if = |mask: i32, flag: u8| u8::from(event.events & mask as u32 != 0) * flag;
            Event {
                token: Token(event.u64),
                flags: flag_if(READ_EVENTS | FAILURE_EVENTS, READABLE)
                    | flag_if(libc::EPOLLOUT | FAILURE_EVENTS, WRITABLE)
                    | flag_if(libc::EPOLLRDHUP | FAILURE_EVENTS, READ_CLOSED)
                    | flag_if(FAILURE_EVENTS, BROKEN)
                    | flag_if(libc::EPOLLPRI, URGENT_DATA),
            }
        })
    }
}

/// `polling` cannot ask for `EPOLLRDHUP`. Without it, a FIN that shares an edge with data is found
/// only by reading again after every short read. Measured in the load test, this call serves 5.9% more
/// replies per CPU second at 64 connections, and 4.9% more at one.
pub(super) fn register(
    poller: &polling::Poller,
    token: Token,
    interests: u8,
    is_update: bool,
) -> io::Result<()> {
    let events_if = |flag: u8, events: i32| i32::from(interests & flag != 0) * events;
    let events = events_if(READABLE, READ_EVENTS) | events_if(WRITABLE, libc::EPOLLOUT);
    let event = libc::epoll_event {
        events: (events | libc::EPOLLET) as u32,
        u64: token.0,
    };
    let operation = match is_update {
        true => libc::EPOLL_CTL_MOD,
        false => libc::EPOLL_CTL_ADD,
    };
    let arguments = [
        poller.as_raw_fd() as usize,
        operation as usize,
        token.fd() as usize,
        &raw const event as usize,
    ];
    // SAFETY: the kernel only reads `event`.
    unsafe { syscall(libc::SYS_epoll_ctl, arguments) }.map(drop)
}

/// One system call, where `polling::Poller::wait` makes three, or five with a zero timeout.
/// Measured in the load test, it serves 3.6% more replies per CPU second at 64 connections, and 8.7%
/// more at one. It also reports `EINTR` and `EPOLLRDHUP`, which `polling` hides.
#[inline]
pub(super) fn wait(
    poller: &polling::Poller,
    events: &mut Events,
    may_block: bool,
    _: impl Fn() -> MonotonicTime,
) -> io::Result<WaitStatus> {
    let timeout_millis: isize = if may_block { -1 } else { 0 };
    let arguments = [
        poller.as_raw_fd() as usize,
        events.buffer.as_mut_ptr() as usize,
        events.buffer.len(),
        timeout_millis as usize,
    ];
    // SAFETY: the buffer has the stated length.
    let (len, is_interrupted) = match unsafe { syscall(libc::SYS_epoll_pwait, arguments) } {
        Ok(len) => (len, false),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => (0, true),
        Err(error) => return Err(error),
    };
    events.len = len;
    let is_timer = |event: &libc::epoll_event| { event.u64 } == TIMER_KEY as u64;
    Ok(WaitStatus {
        has_timer_expired: events.buffer[..len].iter().any(is_timer),
        is_interrupted,
    })
}
