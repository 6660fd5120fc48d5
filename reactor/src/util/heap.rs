//! An indexed four-ary min-heap by deadline: any item can be removed by its key.
//!
//! Items never move. Only deadlines and keys do, in two dense arrays, so that sifting through
//! 100,000 timers stays within the cache.

use super::monotonic_time::MonotonicTime;
use std::hint::select_unpredictable;
use tambour_coroutine::LibcAllocator;

const ARITY: usize = 4;

/// Identifies an item until it is removed.
#[derive(Clone, Copy, Default)]
pub(crate) struct Key(u32);

pub(crate) struct Heap<T> {
    nodes: Vec<(MonotonicTime, Key), LibcAllocator>,
    /// By key: the item's index in `nodes`.
    node_indices: Vec<u32, LibcAllocator>,
    /// By key.
    items: Vec<T, LibcAllocator>,
    free_keys: Vec<Key, LibcAllocator>,
}

impl<T> Default for Heap<T> {
    fn default() -> Heap<T> {
        Heap {
            nodes: Vec::new_in(LibcAllocator),
            node_indices: Vec::new_in(LibcAllocator),
            items: Vec::new_in(LibcAllocator),
            free_keys: Vec::new_in(LibcAllocator),
        }
    }
}

impl<T: Copy> Heap<T> {
    /// The item with the earliest deadline.
    #[inline]
    pub(crate) fn peek(&self) -> Option<(MonotonicTime, Key, T)> {
        let &(deadline, key) = self.nodes.first()?;
        Some((deadline, key, self.items[key.0 as usize]))
    }

    #[inline]
    pub(crate) fn insert(&mut self, deadline: MonotonicTime, item: T) -> Key {
        let key = self.free_keys.pop().unwrap_or_else(|| {
            self.items.push(item);
            self.node_indices.push(0);
            Key(self.items.len() as u32 - 1)
        });
        self.items[key.0 as usize] = item;
        self.nodes.push((deadline, key));
        self.sift(self.nodes.len() - 1, (deadline, key));
        key
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: Key) {
        self.free_keys.push(key);
        let hole = self.node_indices[key.0 as usize] as usize;
        if let Some(last) = self.nodes.pop().filter(|_| hole < self.nodes.len()) {
            self.sift(hole, last);
        }
    }

    /// Moves the hole at `index` up or down until `node` fits in it.
    fn sift(&mut self, mut index: usize, node: (MonotonicTime, Key)) {
        let (nodes, node_indices) = (&mut self.nodes[..], &mut self.node_indices[..]);
        loop {
            let parent = index.saturating_sub(1) / ARITY;
            let next = if index > 0 && node.0 < nodes[parent].0 {
                parent
            } else {
                let mut earliest = (index, node.0);
                for child in (index * ARITY + 1..nodes.len()).take(ARITY) {
                    let candidate = (child, nodes[child].0);
                    earliest = select_unpredictable(candidate.1 < earliest.1, candidate, earliest);
                }
                if earliest.0 == index {
                    break;
                }
                earliest.0
            };
            nodes[index] = nodes[next];
            node_indices[nodes[index].1.0 as usize] = index as u32;
            index = next;
        }
        nodes[index] = node;
        node_indices[node.1.0 as usize] = index as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeSet;

    #[test]
    fn matches_a_sorted_set_through_random_operations() {
        let (mut heap, mut expected, mut entries) = (Heap::default(), BTreeSet::new(), Vec::new());
        let mut seed = 1u64;
        for item in 0..20_000 {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
            let random = (seed >> 33) as usize;
            // The heap grows for the first half, and empties in the second.
            if entries.is_empty() || random % 3 < if item < 10_000 { 2 } else { 1 } {
                let deadline = MonotonicTime(seed >> 52);
                entries.push((heap.insert(deadline, item), deadline, item));
                expected.insert((deadline, item));
            } else {
                let (key, deadline, item) = entries.swap_remove(random / 3 % entries.len());
                heap.remove(key);
                expected.remove(&(deadline, item));
            }
            let first = heap.peek().map(|(deadline, _, item)| (deadline, item));
            assert_eq!(
                first.map(|first| first.0),
                expected.first().map(|first| first.0)
            );
            assert!(first.is_none_or(|first| expected.contains(&first)));
        }
    }
}
