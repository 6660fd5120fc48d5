//! A ring buffer in libc's allocator. The scheduler must never call the global allocator, and
//! `VecDeque` accepts no other.

use std::iter;
use tambour_coroutine::LibcAllocator;

const MIN_CAPACITY: usize = 4;

/// A double-ended queue.
pub(crate) struct Deque<T> {
    /// The length is zero or a power of two. Exactly the `len` slots from `head` are occupied.
    slots: Vec<Option<T>, LibcAllocator>,
    /// Wraps freely; it is masked on use.
    head: usize,
    len: usize,
}

impl<T> Default for Deque<T> {
    fn default() -> Deque<T> {
        Deque {
            slots: Vec::new_in(LibcAllocator),
            head: 0,
            len: 0,
        }
    }
}

impl<T> Deque<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    fn get_slot_index(&self, index: usize) -> usize {
        self.head.wrapping_add(index) & self.slots.len().wrapping_sub(1)
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<&T> {
        if index < self.len {
            self.slots[self.get_slot_index(index)].as_ref()
        } else {
            None
        }
    }

    /// Fills a vacant slot, without the drop check of an assignment.
    #[inline]
    fn fill_slot(&mut self, index: usize, item: T) {
        let slot_index = self.get_slot_index(index);
        std::mem::forget(self.slots[slot_index].replace(item));
        self.len += 1;
    }

    #[inline]
    pub(crate) fn push_back(&mut self, item: T) {
        self.reserve_slot();
        self.fill_slot(self.len, item);
    }

    pub(crate) fn push_front(&mut self, item: T) {
        self.reserve_slot();
        self.head = self.head.wrapping_sub(1);
        self.fill_slot(0, item);
    }

    #[inline]
    pub(crate) fn pop_front(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        let slot_index = self.get_slot_index(0);
        self.head = self.head.wrapping_add(1);
        self.slots[slot_index].take()
    }

    #[inline]
    pub(crate) fn pop_back(&mut self) -> Option<T> {
        self.len = self.len.checked_sub(1)?;
        let slot_index = self.get_slot_index(self.len);
        self.slots[slot_index].take()
    }

    /// Removes the item at `index` and keeps the others in order, in O(`index`) time.
    pub(crate) fn remove(&mut self, index: usize) -> Option<T> {
        self.get(index)?;
        for index in (0..index).rev() {
            let (earlier, later) = (self.get_slot_index(index), self.get_slot_index(index + 1));
            self.slots.swap(earlier, later);
        }
        self.pop_front()
    }

    /// Passes each item to `visit`, in order, and keeps what that returns.
    pub(crate) fn filter_map_in_place(&mut self, mut visit: impl FnMut(T) -> Option<T>) {
        for _ in 0..self.len {
            if let Some(item) = self.pop_front().and_then(&mut visit) {
                self.push_back(item);
            }
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).filter_map(|index| self.get(index))
    }

    /// Frees the capacity that a burst left behind.
    pub(crate) fn shrink(&mut self) {
        let capacity = (self.len * 2).next_power_of_two().max(MIN_CAPACITY);
        if capacity < self.slots.len() {
            self.reallocate(capacity);
        }
    }

    #[inline]
    fn reserve_slot(&mut self) {
        if self.len == self.slots.len() {
            self.reallocate((self.len * 2).max(MIN_CAPACITY));
        }
    }

    #[cold]
    #[inline(never)]
    fn reallocate(&mut self, capacity: usize) {
        let (len, mut slots) = (self.len, Vec::with_capacity_in(capacity, LibcAllocator));
        slots.extend(iter::repeat_with(|| self.pop_front()).take(capacity));
        *self = Deque {
            slots,
            head: 0,
            len,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::Deque;
    use std::collections::VecDeque;

    #[test]
    fn matches_vec_deque_through_random_operations() {
        let (mut deque, mut expected) = (Deque::default(), VecDeque::new());
        let mut seed = 1_u64;
        for item in 0..5_000 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            let index = (seed >> 40) as usize % (expected.len() + 1);
            match (seed >> 33) % 16 {
                0..4 => (deque.push_back(item), expected.push_back(item)).0,
                4..8 => (deque.push_front(item), expected.push_front(item)).0,
                8..10 => assert_eq!(deque.pop_front(), expected.pop_front()),
                10..12 => assert_eq!(deque.pop_back(), expected.pop_back()),
                12..14 => assert_eq!(deque.remove(index), expected.remove(index)),
                14 => deque.shrink(),
                _ => {
                    deque.filter_map_in_place(|kept| (kept % 7 != item % 7).then_some(kept));
                    expected.retain(|kept| kept % 7 != item % 7);
                }
            }
            assert!(deque.iter().eq(&expected));
        }
    }
}
