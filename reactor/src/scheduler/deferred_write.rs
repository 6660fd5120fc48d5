//! Finished replies that wait for the next one, to share its system call.
//!
//! While the next handler runs, their buffer is published in the socket's slot, and the slot is
//! attached to the thread's [`Carrier`]. If that handler parks, is preempted or loses its core, the
//! worker or the monitor sends from the buffer. So batching delays no reply by more than a slice.
//!
//! The slot holds null, the buffer, or `SENDING` while a thread sends from it. The buffer's owner
//! takes it back only in the second state.

use super::Scheduler;
use super::core::Core;
use super::socket::{self, Socket};
use crate::io::event::Interest;
use crate::io::fd_state::FdState;
use std::cell::Cell;
use std::io::ErrorKind;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::*};
use tambour_coroutine::{Carrier, CriticalSection, sys};

const SENDING: *mut Vec<u8> = ptr::dangling_mut();

thread_local! {
    /// The innermost deferred write of the calling coroutine.
    static CURRENT_WRITE: Cell<Option<&'static DeferredWrite>> = const { Cell::new(None) };
}

pub(crate) struct DeferredWrite {
    buffer: AtomicPtr<Vec<u8>>,
    pub(super) fd: RawFd,
}

/// Takes the buffer back when it is dropped.
struct DeferredWriteGuard {
    write: &'static DeferredWrite,
    buffer: *mut Vec<u8>,
    outer_write: Option<&'static DeferredWrite>,
}

impl Drop for DeferredWriteGuard {
    #[inline]
    fn drop(&mut self) {
        let slot = &self.write.buffer;
        while (slot.compare_exchange(self.buffer, ptr::null_mut(), Acquire, Relaxed)).is_err() {
            sys::yield_thread();
        }
        CURRENT_WRITE.set(self.outer_write);
    }
}

impl Socket {
    /// Runs `f`. If `f` is slow, the runtime meanwhile sends `buffer` and removes what it sent.
    /// Unless `buffer` is empty, nothing else may write to the socket during `f`.
    ///
    /// A socket has one deferred write at a time: a second `buffer` is left as it is, since its
    /// bytes must follow those of the first.
    #[inline]
    pub fn defer_write<R>(&self, buffer: &mut Vec<u8>, f: impl FnOnce() -> R) -> R {
        let _guard = match buffer.is_empty() {
            true => None,
            false => self.publish_buffer(buffer),
        };
        f()
    }

    #[inline]
    fn publish_buffer(&self, buffer: *mut Vec<u8>) -> Option<DeferredWriteGuard> {
        let (write, section) = (&self.slot().deferred_write, CriticalSection::enter());
        (write
            .buffer
            .compare_exchange(ptr::null_mut(), buffer, Release, Relaxed))
        .ok()?;
        let scheduler = self.owner_core().scheduler();
        let outer_write = CURRENT_WRITE.replace(Some(write));
        // A carrier holds one write, so that of an enclosing call for another socket is sent now.
        if let Some(outer_write) = outer_write {
            outer_write.flush(scheduler);
        }
        match section
            .carrier()
            .filter(|carrier| !carrier.is_core_retaken())
        {
            // SAFETY: `flush_for_carrier` expects a `DeferredWrite`, which is never freed.
            Some(carrier) => unsafe {
                carrier.set_scheduler_data(ptr::from_ref(write).cast_mut().cast())
            },
            // Nothing watches this thread, so nobody would notice a slow `f`.
            None => write.flush(scheduler),
        }
        Some(DeferredWriteGuard {
            write,
            buffer,
            outer_write,
        })
    }
}

/// Sends the deferred write of the last handler on `carrier`, if it has one.
#[inline]
pub(super) fn flush_for_carrier(carrier: &Carrier, core: &Core) {
    if carrier.has_scheduler_data() {
        // SAFETY: only `publish_buffer` attaches data.
        if let Some(write) = unsafe {
            carrier
                .take_scheduler_data()
                .cast::<DeferredWrite>()
                .as_ref()
        } {
            write.flush(core.scheduler());
        }
    }
}

impl DeferredWrite {
    /// Sends what the socket has room for. `scheduler`'s poller then sends the rest as room appears.
    pub(super) fn flush(&self, scheduler: &Scheduler) {
        let claim =
            |buffer: *mut Vec<u8>| (!buffer.is_null() && buffer != SENDING).then_some(SENDING);
        while let Some(fd_state) = FdState::get(self.fd)
            && let Ok(buffer) = self.buffer.try_update(SeqCst, SeqCst, claim)
        {
            let edge_count = fd_state.edge_count(Interest::Write);
            // SAFETY: the owner waits for the buffer to be restored, and keeps the socket open.
            let is_full = send_until_full(self.fd, unsafe { &mut *buffer });
            let mut pollers = scheduler.cores.iter().map(|core| &core.poller);
            if is_full
                && let Some(poller) = pollers.find(|poller| poller.id() == fd_state.poller_id())
            {
                let _ = fd_state.arm(poller, Interest::Write);
            }
            self.buffer.store(buffer, SeqCst);
            // An edge that came while the slot held `SENDING` sent nothing.
            if !is_full || fd_state.edge_count(Interest::Write) == edge_count {
                return;
            }
        }
    }
}

/// Returns whether the socket is full. Any other error is left for the owner's own write to report.
fn send_until_full(fd: RawFd, buffer: &mut Vec<u8>) -> bool {
    while !buffer.is_empty() {
        match socket::send(fd, buffer, 0) {
            Ok(sent_len) => drop(buffer.drain(..sent_len)),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
    }
    false
}
