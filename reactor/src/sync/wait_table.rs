//! The wait table: a user-space futex, keyed by address, for coroutines and OS threads alike.
//!
//! Each hash bucket is an intrusive FIFO list of entries that live on their waiters' stacks:
//!
//! ```text
//! UNLINKED --link--> QUEUED --wake--> WOKEN --> RELEASED
//!     ^----unlink-------'
//! ```
//!
//! A waker accesses an entry only under its bucket's lock, and a waiter returns only when its entry
//! is `RELEASED` or it has taken that lock itself. So neither the entry nor the [`Waker`]'s target
//! can be freed during a wake.

use super::mutex::{self, ALL_KEYS, Mutex};
use super::waker::Waker;
use crate::util::lazy_mapping::LazyMapping;
use std::cell::Cell;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::*, fence};
use std::{iter, ptr};
use tambour_coroutine::sys;

const BUCKET_BITS: u32 = 14;

const UNLINKED: u8 = 0;
const QUEUED: u8 = 1;
const WOKEN: u8 = 2;
const RELEASED: u8 = 3;

static TABLE: LazyMapping<WaitTable> = LazyMapping::new();

struct WaitTable([Bucket; 1 << BUCKET_BITS]);

struct Bucket {
    list: Mutex<List>,
    /// Read without the lock, so that a wake with no waiter costs two loads.
    len: AtomicU32,
}

struct List {
    first: *const WaitEntry,
    last: *const WaitEntry,
}

// SAFETY: the entries are accessed only under the lock.
unsafe impl Send for List {}

/// One waiter's registration for one key.
pub(crate) struct WaitEntry {
    key: usize,
    mask: u32,
    state: AtomicU8,
    waker: Cell<*const Waker>,
    previous: Cell<*const WaitEntry>,
    next: Cell<*const WaitEntry>,
}

#[inline]
fn get_table() -> &'static WaitTable {
    // SAFETY: a zeroed bucket is an unlocked, empty one.
    unsafe { TABLE.get_or_map(|_| ()) }
}

/// The parent's table holds waiters that a child lacks, and locks that nobody would release.
pub(crate) fn reset_after_fork() {
    TABLE.reset();
}

impl WaitTable {
    #[inline]
    fn get_bucket(&self, key: usize) -> &Bucket {
        let hash = (key as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.0[(hash >> (64 - BUCKET_BITS)) as usize]
    }
}

impl WaitEntry {
    pub(crate) fn new(key: usize, mask: u32) -> WaitEntry {
        WaitEntry {
            key,
            mask,
            state: AtomicU8::new(UNLINKED),
            waker: Cell::new(ptr::null()),
            previous: Cell::new(ptr::null()),
            next: Cell::new(ptr::null()),
        }
    }

    /// Appends the entry to its bucket if `validate`, which runs under the lock, returns `true`.
    /// A waker that misses this entry made its change before `validate` and all that follows.
    ///
    /// # Safety
    /// The entry, `waker` and its target are not moved or freed before [`WaitEntry::unlink`].
    #[inline]
    pub(crate) unsafe fn link(&self, waker: &Waker, validate: impl FnOnce() -> bool) -> bool {
        let bucket = get_table().get_bucket(self.key);
        let mut list = bucket.list.lock();
        self.waker.set(waker);
        self.state.store(QUEUED, Relaxed);
        self.previous.set(list.last);
        // SAFETY: a linked entry is alive.
        match unsafe { list.last.as_ref() } {
            Some(last) => last.next.set(self),
            None => list.first = self,
        }
        list.last = self;
        bucket.len.store(bucket.len.load(Relaxed) + 1, Relaxed);
        // A waker also checks the lock word, so it is enough to order the locking before `validate`.
        sys::fence_after_atomic();
        let is_valid = validate();
        if !is_valid {
            bucket.remove(&mut list, self);
            self.state.store(UNLINKED, Relaxed);
        }
        is_valid
    }

    #[inline]
    pub(crate) fn is_woken(&self) -> bool {
        self.state.load(Acquire) >= WOKEN
    }

    /// Removes the entry from its bucket, and returns whether a wake came first.
    #[inline]
    pub(crate) fn unlink(&self) -> bool {
        if matches!(self.state.load(Acquire), QUEUED | WOKEN) {
            let bucket = get_table().get_bucket(self.key);
            let mut list = bucket.list.lock();
            if self.state.load(Relaxed) == QUEUED {
                bucket.remove(&mut list, self);
                self.state.store(UNLINKED, Relaxed);
            }
        }
        self.is_woken()
    }
}

impl Bucket {
    #[inline]
    fn is_in_use(&self) -> bool {
        self.list.is_locked() || self.len.load(Relaxed) != 0
    }

    #[inline]
    fn remove(&self, list: &mut List, entry: &WaitEntry) {
        let (previous, next) = (entry.previous.get(), entry.next.get());
        // SAFETY: a linked entry's neighbours are alive.
        let (previous_entry, next_entry) = unsafe { (previous.as_ref(), next.as_ref()) };
        match previous_entry {
            Some(previous_entry) => previous_entry.next.set(next),
            None => list.first = next,
        }
        match next_entry {
            Some(next_entry) => next_entry.previous.set(previous),
            None => list.last = previous,
        }
        self.len.store(self.len.load(Relaxed) - 1, Relaxed);
    }

    fn wake_matching(&self, max_count: usize, matches: impl Fn(&WaitEntry) -> bool) -> usize {
        let mut list = self.list.lock();
        let (mut cursor, mut woken_count) = (list.first, 0);
        while !cursor.is_null() && woken_count < max_count {
            // SAFETY: a linked entry and its waker are alive until the entry is released.
            let (entry, waker) = unsafe { (&*cursor, *(*cursor).waker.get()) };
            cursor = entry.next.get();
            if matches(entry) {
                self.remove(&mut list, entry);
                woken_count += 1;
                entry.state.store(WOKEN, Release);
                let state = &raw const entry.state;
                // SAFETY: the entry and the target are alive until this store.
                unsafe { waker.wake(|| (*state).store(RELEASED, Release)) };
            }
        }
        woken_count
    }
}

/// Wakes up to `max_count` waiters on `key` whose mask intersects `mask`, oldest first, and returns
/// how many. `key` is never dereferenced. This is async-signal-safe.
#[inline]
pub(crate) fn wake(key: usize, mask: u32, max_count: usize) -> usize {
    fence(SeqCst);
    match TABLE.get().map(|table| table.get_bucket(key)) {
        Some(bucket) if bucket.is_in_use() => wake_in_bucket(bucket, key, mask, max_count),
        _ => 0,
    }
}

/// Wakes every waiter on `key`.
#[inline]
pub(crate) fn wake_all(key: usize) {
    wake(key, !0, usize::MAX);
}

fn wake_in_bucket(bucket: &Bucket, key: usize, mask: u32, max_count: usize) -> usize {
    if mutex::defer_wake(wake_deferred, key) {
        return 0;
    }
    bucket.wake_matching(max_count, |entry| {
        entry.key == key && entry.mask & mask != 0
    })
}

/// A deferred wake has lost its mask and count, so it wakes too many, which every waiter tolerates.
fn wake_deferred(key: usize) {
    if key != ALL_KEYS {
        return wake_all(key);
    }
    fence(SeqCst);
    for bucket in get_table().0.iter().filter(|bucket| bucket.is_in_use()) {
        bucket.wake_matching(usize::MAX, |_| true);
    }
}

pub(crate) fn has_waiters(key: usize) -> bool {
    let list = get_table().get_bucket(key).list.lock();
    // SAFETY: linked entries are alive while the list is locked.
    let follow = |entry: *const WaitEntry| unsafe { entry.as_ref() };
    iter::successors(follow(list.first), |entry| follow(entry.next.get()))
        .any(|entry| entry.key == key)
}
