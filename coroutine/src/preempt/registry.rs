//! A lock-free set of reusable records whose traversal costs only as much as the records in use.
//!
//! Records live in a linked list of fixed-size blocks, each with an occupancy bitmap. Acquiring
//! takes the first free record, so those in use stay near the head, and a traversal skips 64 free
//! records with one load. Blocks are never freed, so a reference to a released record stays valid,
//! and a traversal needs no synchronization with a release.

use crate::sys::allocator::LibcAllocator;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::*};
use std::{array, iter, ptr};

const BLOCK_LEN: usize = u64::BITS as usize;

pub(crate) struct Registry<T> {
    head: AtomicPtr<Block<T>>,
}

struct Block<T> {
    /// Bit `index` is set while `records[index]` is in use.
    occupancy: AtomicU64,
    next: Registry<T>,
    records: [T; BLOCK_LEN],
}

/// Exclusive use of one record, which is released on drop.
pub(super) struct Slot<T: 'static> {
    block: &'static Block<T>,
    index: usize,
}

impl<T: Default + Sync + 'static> Registry<T> {
    pub(super) const fn new() -> Registry<T> {
        Registry {
            head: AtomicPtr::new(ptr::null_mut()),
        }
    }

    /// Takes a free record, as its last user left it. Does not use the global allocator.
    pub(super) fn acquire(&self) -> Slot<T> {
        let mut block = self.get_or_create_head();
        loop {
            let set_lowest_clear_bit = |bits: u64| Some(bits | bits.checked_add(1)?);
            if let Ok(bits) = block
                .occupancy
                .try_update(Acquire, Relaxed, set_lowest_clear_bit)
            {
                let index = bits.trailing_ones() as usize;
                return Slot { block, index };
            }
            block = block.next.get_or_create_head();
        }
    }

    /// The records that are in use.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &'static T> + use<T> {
        iter::successors(self.get_head(), |block| block.next.get_head()).flat_map(|block| {
            let mut bits = block.occupancy.load(Relaxed);
            iter::from_fn(move || {
                let record = block.records.get(bits.trailing_zeros() as usize)?;
                bits &= bits - 1;
                Some(record)
            })
        })
    }

    /// Detaches all blocks. Their slots stay valid, but are no longer traversed or reused.
    pub(super) fn clear(&self) {
        self.head.store(ptr::null_mut(), Relaxed);
    }

    fn get_head(&self) -> Option<&'static Block<T>> {
        // SAFETY: a published block is never freed.
        unsafe { self.head.load(Acquire).as_ref() }
    }

    fn get_or_create_head(&self) -> &'static Block<T> {
        if let Some(block) = self.get_head() {
            return block;
        }
        let block = Block {
            occupancy: AtomicU64::new(0),
            next: Registry::new(),
            records: array::from_fn(|_| T::default()),
        };
        let block = ptr::from_mut(Box::leak(Box::new_in(block, LibcAllocator)));
        match self
            .head
            .compare_exchange(ptr::null_mut(), block, AcqRel, Acquire)
        {
            // SAFETY: a published block is never freed.
            Ok(_) => unsafe { &*block },
            // SAFETY: `block` was never shared, and `published` is never freed.
            Err(published) => unsafe {
                drop(Box::from_raw_in(block, LibcAllocator));
                &*published
            },
        }
    }
}

impl<T> Slot<T> {
    pub(super) fn record(&self) -> &'static T {
        &self.block.records[self.index]
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        self.block.occupancy.fetch_and(!(1 << self.index), Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_traversal_visits_only_records_in_use_and_released_ones_are_reused() {
        let registry = Registry::<AtomicU64>::new();
        let mut slots = Vec::from_iter((0..5000).map(|_| registry.acquire()));
        for (number, slot) in (0..).zip(&slots) {
            slot.record().store(number, Relaxed);
        }
        assert_eq!(registry.iter().count(), 5000);

        let expected = [0, 63, 64, 4999];
        slots.retain(|slot| expected.contains(&slot.record().load(Relaxed)));
        let visited = Vec::from_iter(registry.iter().map(|record| record.load(Relaxed)));
        assert_eq!(visited, expected);
        assert_eq!(registry.acquire().record().load(Relaxed), 1);
    }
}
