//! A sparse, lock-free array indexed by descriptor number.

use super::lazy_mapping::LazyMapping;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// Every descriptor that a table can hold fits in this many bits.
pub(crate) const FD_BITS: u32 = 24;
const CHUNK_LEN: usize = 256;

/// The element of an [`FdTable`].
///
/// # Safety
/// All zero bytes are a valid value.
pub(crate) unsafe trait FdEntry: Sync + 'static {
    /// Records the descriptor number in a zeroed entry.
    fn set_fd(&mut self, fd: RawFd);
}

/// Entries are created a chunk at a time, and are never moved or freed.
pub(crate) struct FdTable<T>(LazyMapping<Directory<T>>);

struct Directory<T> {
    /// No chunk exists at or above this index.
    chunk_limit: AtomicUsize,
    chunks: [LazyMapping<[T; CHUNK_LEN]>; (1 << FD_BITS) / CHUNK_LEN],
}

impl<T: FdEntry> FdTable<T> {
    pub(crate) const fn new() -> FdTable<T> {
        FdTable(LazyMapping::new())
    }

    /// The entry for `fd`, if its chunk exists.
    #[inline]
    pub(crate) fn get(&self, fd: RawFd) -> Option<&'static T> {
        let chunk = self.0.get()?.chunks.get(fd as usize / CHUNK_LEN)?.get()?;
        Some(&chunk[fd as usize % CHUNK_LEN])
    }

    /// The entry for `fd`; `None` if `fd` is negative or does not fit in [`FD_BITS`].
    #[inline]
    pub(crate) fn get_or_create(&self, fd: RawFd) -> Option<&'static T> {
        self.get(fd).or_else(|| self.create_chunk(fd))
    }

    #[cold]
    fn create_chunk(&self, fd: RawFd) -> Option<&'static T> {
        // SAFETY: a zeroed directory is an empty one.
        let directory = unsafe { self.0.get_or_map(|_| ()) };
        let chunk_index = fd as usize / CHUNK_LEN;
        let mapping = directory.chunks.get(chunk_index)?;
        directory.chunk_limit.fetch_max(chunk_index + 1, SeqCst);
        // SAFETY: `FdEntry` makes the zeroed chunk valid, and it is not shared yet.
        let chunk = unsafe {
            mapping.get_or_map(|chunk| {
                for (fd, entry) in (chunk_index * CHUNK_LEN..).zip(&mut *chunk) {
                    entry.set_fd(fd as RawFd);
                }
            })
        };
        Some(&chunk[fd as usize % CHUNK_LEN])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &'static T> + use<T> {
        let directory = self.0.get().into_iter();
        directory
            .flat_map(|directory| &directory.chunks[..directory.chunk_limit.load(SeqCst)])
            .filter_map(LazyMapping::get)
            .flatten()
    }

    /// Leaks every entry and starts empty.
    pub(crate) fn reset(&self) {
        self.0.reset();
    }
}
