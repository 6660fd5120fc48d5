//! The runtime's state for each descriptor number, shared by every thread of the process.
//!
//! Registration is edge-triggered, and each edge increments a counter. A caller reads the counter,
//! tries its call, and waits only while the counter is unchanged, so no edge is lost on any thread.
//!
//! A number's *generation* advances whenever the number is closed or replaced. Events carry the
//! generation of their registration, and those of an earlier one are dropped. States are never
//! freed, so a stale reference causes at worst a redundant try.
//!
//! One poller at a time is recorded as reporting a descriptor. The latest to register takes over,
//! and the earlier one deregisters at its next event. A descriptor that a `Socket` *owns* is the
//! exception: it stays with its first poller until the socket is dropped.

use super::event::{BROKEN, Event, Interest, READ_CLOSED, READABLE, Token, URGENT_DATA, WRITABLE};
use super::poller::Poller;
use crate::sync::mutex::Mutex;
use crate::sync::wait_table;
use crate::util::fd_table::{FdEntry, FdTable};
use std::io;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::*};

const BOTH_DIRECTIONS: u8 = READABLE | WRITABLE;
const CONDITIONS: u8 = READ_CLOSED | BROKEN | URGENT_DATA;
/// In `status`, the generation lies above the conditions.
const GENERATION_SHIFT: u32 = u8::BITS - CONDITIONS.leading_zeros();
/// In `registration`, beside the interests: a `Socket` owns the descriptor.
const OWNED: u64 = 4;
/// In `registration`, the poller's id lies above the flags.
const POLLER_ID_SHIFT: u32 = 32;

static FD_STATES: FdTable<FdState> = FdTable::new();

/// The state of one descriptor number.
#[repr(C)]
pub struct FdState {
    fd: RawFd,
    /// The generation, and the conditions reported in it. They share a word so that a late event
    /// cannot mark the next generation, and nothing depends on the order of generations.
    status: AtomicU32,
    edge_counts: [AtomicU32; 2],
    /// One more than the edge count at which each direction was last found exhausted.
    drained_marks: [AtomicU32; 2],
    /// Whether edges must wake the wait table.
    has_waiters: AtomicBool,
    /// Keeps `registration` and the kernel's in step.
    registration_lock: Mutex<()>,
    registration: AtomicU64,
    /// What the hooks have cached about the open file.
    pub hints: FdHints,
}

/// The hook crate's cache for one descriptor. [`FdState::reset`] zeroes every field.
pub struct FdHints {
    /// The file's kind and mode, in bits that the hook crate defines.
    pub flags: AtomicU32,
    /// A lock word, non-zero while a coroutine is between a poll and the call that relies on it.
    pub call_lock: AtomicU32,
    /// `SO_RCVTIMEO` and `SO_SNDTIMEO` in milliseconds, indexed by [`Interest`]; zero for none.
    pub timeout_millis: [AtomicU32; 2],
}

impl FdHints {
    fn clear(&self) {
        let [read_timeout, write_timeout] = &self.timeout_millis;
        for word in [&self.flags, &self.call_lock, read_timeout, write_timeout] {
            word.store(0, Relaxed);
        }
    }
}

// SAFETY: every field is an integer, an atomic or a `Mutex<()>`.
unsafe impl FdEntry for FdState {
    fn set_fd(&mut self, fd: RawFd) {
        self.fd = fd;
    }
}

/// The parent's registrations are with pollers that no thread of a child waits on.
pub(crate) fn reset_after_fork() {
    FD_STATES.reset();
}

fn get_poller_id(registration: u64) -> u32 {
    (registration >> POLLER_ID_SHIFT) as u32
}

impl FdState {
    /// The state of `fd`; `None` if the number is negative or above 16 million.
    #[inline]
    pub fn get_or_create(fd: RawFd) -> Option<&'static FdState> {
        FD_STATES.get_or_create(fd)
    }

    /// As [`FdState::get_or_create`], but `None` if no number near `fd` has been used.
    #[inline]
    pub fn get(fd: RawFd) -> Option<&'static FdState> {
        FD_STATES.get(fd)
    }

    /// The descriptors that are registered with one of `poller_ids`.
    pub(crate) fn iter_registered(
        poller_ids: Range<u32>,
    ) -> impl Iterator<Item = &'static FdState> {
        (FD_STATES.iter()).filter(move |state| poller_ids.contains(&state.poller_id()))
    }

    /// The descriptor number.
    #[inline]
    pub fn fd(&self) -> RawFd {
        self.fd
    }

    /// The id of the poller that reports the descriptor, or zero.
    #[inline]
    pub(crate) fn poller_id(&self) -> u32 {
        get_poller_id(self.registration.load(SeqCst))
    }

    #[inline]
    pub(crate) fn is_owned(&self) -> bool {
        self.registration.load(Relaxed) & OWNED != 0
    }

    /// Changes at each [`FdState::reset`], and wraps.
    #[inline]
    pub fn generation(&self) -> u32 {
        self.status.load(Relaxed) >> GENERATION_SHIFT
    }

    /// Whether any of `conditions` was reported in this generation.
    #[inline]
    pub(crate) fn has_condition(&self, conditions: u8) -> bool {
        self.status.load(Relaxed) & u32::from(conditions) != 0
    }

    /// The number of edges in one direction, which wraps. Read it before a try.
    #[inline]
    pub fn edge_count(&self, interest: Interest) -> u32 {
        self.edge_counts[interest as usize].load(SeqCst)
    }

    /// Records that a try made at `edge_count` exhausted the direction.
    #[inline]
    pub fn set_drained(&self, interest: Interest, edge_count: u32) {
        self.drained_marks[interest as usize].store(edge_count.wrapping_add(1), Relaxed);
    }

    /// Whether a try would fail with `EAGAIN`, as far as the poller has reported.
    #[inline]
    pub fn is_drained(&self, interest: Interest) -> bool {
        // A FIN can share its edge with the data before it, and a short read does not consume it.
        self.drained_marks[interest as usize].load(Relaxed)
            == self.edge_count(interest).wrapping_add(1)
            && (interest == Interest::Write || !self.has_condition(READ_CLOSED))
    }

    /// The wait table's key for this descriptor. From this call on, each edge wakes it.
    #[inline]
    pub(crate) fn get_wait_key(&self) -> usize {
        if !self.has_waiters.load(Relaxed) {
            self.has_waiters.store(true, SeqCst);
        }
        std::ptr::from_ref(self).addr()
    }

    /// Has `poller` report the edges of `interest`, with no system call if that is recorded already.
    #[inline]
    pub(crate) fn arm(&self, poller: &Poller, interest: Interest) -> io::Result<()> {
        let registration = self.registration.load(Acquire);
        let has_interest = registration as u8 & interest.to_bit() != 0;
        match has_interest && get_poller_id(registration) == poller.id() {
            true => Ok(()),
            false => self.rearm(poller, interest),
        }
    }

    /// As [`FdState::arm`], but always calls the kernel.
    pub(crate) fn rearm(&self, poller: &Poller, interest: Interest) -> io::Result<()> {
        self.register(poller, interest.to_bit().into())
    }

    fn register(&self, poller: &Poller, added_flags: u64) -> io::Result<()> {
        let _guard = self.registration_lock.lock();
        let previous = self.registration.load(Relaxed);
        let is_registered = get_poller_id(previous) == poller.id();
        if previous & OWNED != 0 && !is_registered {
            // The owner's poller wakes waiters on every core.
            return Ok(());
        }
        let flags = previous & (u64::from(BOTH_DIRECTIONS) | OWNED) | added_flags;
        let registration = u64::from(poller.id()) << POLLER_ID_SHIFT | flags;
        self.registration.store(registration, SeqCst);
        let token = Token::new(self.fd, self.generation());
        (poller.register(token, flags as u8 & BOTH_DIRECTIONS, is_registered))
            .inspect_err(|_| self.registration.store(previous, SeqCst))
    }

    /// Starts a new generation and wakes every waiter. Call it before the number is closed or
    /// replaced. This is async-signal-safe.
    pub fn reset(&self) {
        self.hints.clear();
        if !self.is_owned() {
            self.registration.store(0, Relaxed);
            let status = self.generation().wrapping_add(1) << GENERATION_SHIFT;
            self.status.store(status, Relaxed);
            self.add_edges(BOTH_DIRECTIONS);
        }
    }

    /// Binds the number to `poller` for a `Socket`. It counts as drained until the first event.
    pub(crate) fn acquire_ownership(&self, poller: &Poller) -> io::Result<()> {
        self.reset();
        self.has_waiters.store(false, Relaxed);
        self.set_drained(Interest::Read, self.edge_count(Interest::Read));
        self.register(poller, u64::from(READABLE) | OWNED)
    }

    pub(crate) fn release_ownership(&self) {
        let _guard = self.registration_lock.lock();
        self.registration.store(0, Relaxed);
    }

    /// Calls `f` if a `Socket` on one of `poller_ids` owns the descriptor, which stays open meanwhile.
    pub(crate) fn with_owned_fd<R>(
        &self,
        poller_ids: &Range<u32>,
        f: impl FnOnce(RawFd) -> R,
    ) -> Option<R> {
        let _guard = self.registration_lock.lock();
        (self.is_owned() && poller_ids.contains(&self.poller_id())).then(|| f(self.fd))
    }

    /// For pollers that stop: makes every waiter try again and register elsewhere.
    pub(crate) fn detach_from(&self, poller_ids: &Range<u32>) {
        let guard = self.registration_lock.lock();
        if !self.is_owned() && poller_ids.contains(&self.poller_id()) {
            self.registration.store(0, SeqCst);
        }
        drop(guard);
        self.add_edges(BOTH_DIRECTIONS);
    }

    /// Counts an edge in each of `directions`, and wakes their waiters.
    #[inline]
    pub(crate) fn add_edges(&self, directions: u8) {
        for interest in [Interest::Read, Interest::Write] {
            if directions & interest.to_bit() != 0 {
                self.edge_counts[interest as usize].fetch_add(1, SeqCst);
            }
        }
        if self.has_waiters.load(SeqCst) {
            wait_table::wake(self.get_wait_key(), directions.into(), usize::MAX);
        }
    }

    /// Ends every wait on a connection for which no further event will come.
    pub(crate) fn mark_broken(&self) {
        (self.status).fetch_or((READ_CLOSED | BROKEN).into(), Relaxed);
        self.add_edges(BOTH_DIRECTIONS);
    }

    /// Applies an event from `poller`, and returns its descriptor's state unless it is stale.
    #[inline]
    pub(crate) fn dispatch_event(poller: &Poller, event: Event) -> Option<&'static FdState> {
        let is_current = |status: u32| event.token.has_generation(status >> GENERATION_SHIFT);
        let state = FdState::get(event.token.fd())?;
        let conditions = u32::from(event.flags & CONDITIONS);
        if conditions != 0 {
            let add_conditions = |status| is_current(status).then_some(status | conditions);
            (state.status.try_update(Relaxed, Relaxed, add_conditions)).ok()?;
        } else if !is_current(state.status.load(Relaxed)) {
            return None;
        }
        state.add_edges(event.flags & BOTH_DIRECTIONS);
        if state.poller_id() != poller.id() {
            state.deregister_superseded(poller);
        }
        Some(state)
    }

    #[cold]
    fn deregister_superseded(&self, poller: &Poller) {
        let _guard = self.registration_lock.lock();
        if self.poller_id() != poller.id() {
            poller.deregister(self.fd);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dispatch_fin(state: &FdState, poller: &Poller, generation: u32) {
        let (token, flags) = (Token::new(state.fd, generation), READABLE | READ_CLOSED);
        FdState::dispatch_event(poller, Event { token, flags });
    }

    #[test]
    fn hang_ups_are_detected_across_a_generation_wrap() {
        let (poller, state) = (
            Poller::new(1).unwrap(),
            FdState::get_or_create(900_000).unwrap(),
        );
        let last_generation = u32::MAX >> GENERATION_SHIFT;
        (state.status).store((last_generation - 2) << GENERATION_SHIFT, Relaxed);
        for _ in 0..6 {
            let previous_generation = state.generation();
            state.reset();
            dispatch_fin(state, &poller, previous_generation);
            assert!(!state.has_condition(READ_CLOSED));
            dispatch_fin(state, &poller, state.generation());
            assert!(state.has_condition(READ_CLOSED));
        }
        assert_eq!(state.generation(), 3);
    }
}
