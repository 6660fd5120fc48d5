//! Finding a coroutine's [`ThreadState`] from its synthetic thread id or its `pthread_t`.
//!
//! The directory is a hash table of linked lists. A lookup takes no lock, so it is
//! async-signal-safe; it counts itself as a reader of its bucket, and a removal waits for the
//! readers to leave before the state can be freed.

use super::thread_state::ThreadState;
use crate::glibc::control_block::lock_donors;
use crate::sys;
use std::sync::atomic::{AtomicIsize, AtomicPtr, AtomicU32, Ordering::*};
use std::{iter, ptr};

const BUCKET_COUNT: usize = 1024;

struct Bucket {
    head: AtomicPtr<ThreadState>,
    reader_count: AtomicU32,
}

static BUCKETS: [Bucket; BUCKET_COUNT] = [const {
    Bucket {
        head: AtomicPtr::new(ptr::null_mut()),
        reader_count: AtomicU32::new(0),
    }
}; BUCKET_COUNT];

/// The offset of every thread's state from its `pthread_t`. Zero until the first coroutine exists,
/// and if this crate's thread-locals are allocated dynamically.
static STATE_OFFSET: AtomicIsize = AtomicIsize::new(0);

fn get_bucket(tid: i32) -> &'static Bucket {
    &BUCKETS[tid as usize % BUCKET_COUNT]
}

/// The links of `bucket`, from its head to the null link of its last state.
///
/// # Safety
/// No state is removed from `bucket` and freed while the iterator or its items are in use.
unsafe fn iter_links(bucket: &Bucket) -> impl Iterator<Item = &AtomicPtr<ThreadState>> {
    iter::successors(Some(&bucket.head), |link| {
        // SAFETY: the caller guarantees that linked states stay valid.
        unsafe { link.load(SeqCst).as_ref() }.map(|state| &state.next_in_bucket)
    })
}

pub(super) fn set_state_offset(offset: isize) {
    STATE_OFFSET.store(offset, Relaxed);
}

/// # Safety
/// `state` is not in the directory, and stays valid until it is removed. In a coroutine, the caller
/// is inside a critical section.
pub(super) unsafe fn insert(state: &ThreadState, tid: i32) {
    let (bucket, _writer_guard) = (get_bucket(tid), lock_donors());
    state.synthetic_tid.store(tid, Relaxed);
    state
        .next_in_bucket
        .store(bucket.head.load(Relaxed), Relaxed);
    bucket.head.store(ptr::from_ref(state).cast_mut(), SeqCst);
}

/// In a coroutine, the caller must be inside a critical section.
pub(super) fn remove(state: &ThreadState) {
    let bucket = get_bucket(state.synthetic_tid.swap(0, Relaxed));
    let _writer_guard = lock_donors();
    // SAFETY: the lock excludes other removals.
    let mut links = unsafe { iter_links(bucket) };
    if let Some(link) = links.find(|link| ptr::eq(link.load(Relaxed), state)) {
        link.store(state.next_in_bucket.load(Relaxed), SeqCst);
    }
    while bucket.reader_count.load(SeqCst) != 0 {
        sys::yield_thread();
    }
}

/// A forked child has none of its parent's coroutines.
pub(crate) fn clear() {
    for bucket in &BUCKETS {
        bucket.head.store(ptr::null_mut(), Relaxed);
        bucket.reader_count.store(0, Relaxed);
    }
}

/// Calls `f` with the state of the coroutine whose synthetic id is `tid`. In a coroutine, the caller
/// must be inside a critical section.
pub(crate) fn with_state<R>(tid: i32, f: impl FnOnce(&ThreadState) -> R) -> Option<R> {
    let bucket = get_bucket(tid);
    bucket.reader_count.fetch_add(1, SeqCst);
    // SAFETY: a removal waits for this reader.
    let result = unsafe { iter_links(bucket).filter_map(|link| link.load(SeqCst).as_ref()) }
        .find(|state| state.synthetic_tid.load(Relaxed) == tid)
        .map(f);
    bucket.reader_count.fetch_sub(1, SeqCst);
    result
}

/// The synthetic id of `thread`; `None` if it is a real thread.
///
/// # Safety
/// `thread` is a valid `pthread_t`.
pub unsafe fn find_synthetic_tid(thread: libc::pthread_t) -> Option<i32> {
    let offset = Some(STATE_OFFSET.load(Relaxed)).filter(|&offset| offset != 0)?;
    // SAFETY: static thread-locals are at the same offset from every thread's control block.
    let state = unsafe { &*((thread as usize).wrapping_add_signed(offset) as *const ThreadState) };
    Some(state.synthetic_tid.load(Relaxed)).filter(|&tid| tid != 0)
}
