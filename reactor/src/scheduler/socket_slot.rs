//! The scheduler's state for each descriptor number: the session that waits on it, and its
//! deferred write. Slots are never freed, so a waker or a carrier may keep a pointer to one.

use super::core::Core;
use super::deferred_write::DeferredWrite;
use super::session::{OwnedSession, SessionSlot};
use super::socket;
use super::{Scheduler, WorkKind};
use crate::io::event::{Event, READABLE, WRITABLE};
use crate::io::fd_state::FdState;
use crate::sync::waker::Waker;
use crate::util::fd_table::{FdEntry, FdTable};
use std::os::fd::RawFd;
use std::ptr;

static SOCKET_SLOTS: FdTable<SocketSlot> = FdTable::new();

pub(crate) struct SocketSlot {
    pub(super) session: SessionSlot,
    pub(super) deferred_write: DeferredWrite,
}

// SAFETY: every field is an atomic or an integer.
unsafe impl FdEntry for SocketSlot {
    fn set_fd(&mut self, fd: RawFd) {
        self.deferred_write.fd = fd;
    }
}

/// The parent's sessions belong to cores that no thread of a child runs.
pub(crate) fn reset_after_fork() {
    SOCKET_SLOTS.reset();
}

impl SocketSlot {
    pub(super) fn get_or_create(fd: RawFd) -> Option<&'static SocketSlot> {
        SOCKET_SLOTS.get_or_create(fd)
    }

    /// Makes the slot's session run once more.
    #[inline]
    pub(super) fn wake_session(&self) {
        if let Some(session) = self.session.request_wake() {
            session.schedule();
        }
    }

    pub(super) fn to_waker(&'static self) -> Waker {
        unsafe fn wake(slot: *const ()) {
            // SAFETY: `to_waker` passed a slot, and slots are never freed.
            unsafe { &*slot.cast::<SocketSlot>() }.wake_session();
        }
        Waker::Static(wake, ptr::from_ref(self).cast())
    }
}

/// Applies an event from `core`'s poller, and returns the session that it makes ready.
#[inline]
pub(super) fn dispatch_event(core: &Core, event: Event) -> Option<OwnedSession> {
    let fd_state = FdState::dispatch_event(&core.poller, event).filter(|state| state.is_owned())?;
    let slot = SOCKET_SLOTS.get(fd_state.fd())?;
    if event.flags & WRITABLE != 0 {
        slot.deferred_write.flush(core.scheduler());
    }
    slot.session.take()
}

/// Makes every session of `scheduler` run once more, and ends every wait for input on its sockets.
pub(crate) fn wake_sessions_and_readers(scheduler: &Scheduler) {
    for fd_state in FdState::iter_registered(scheduler.get_poller_ids()) {
        fd_state.add_edges(READABLE);
        SOCKET_SLOTS
            .get(fd_state.fd())
            .inspect(|slot| slot.wake_session());
    }
}

/// For a runtime that is closing: shuts every connection down, and drops the sessions that are
/// waiting. One that is queued or running closes at its next run.
pub(super) fn close_all_sessions(scheduler: &Scheduler) {
    let poller_ids = scheduler.get_poller_ids();
    for fd_state in FdState::iter_registered(poller_ids.clone()) {
        let disconnect = |fd| {
            socket::shut_down_if_connected(fd);
            fd_state.mark_broken();
            SOCKET_SLOTS.get(fd)?.session.request_wake()
        };
        if let Some(session) = fd_state.with_owned_fd(&poller_ids, disconnect).flatten() {
            session.close();
            scheduler.release(WorkKind::Other);
        }
    }
}
