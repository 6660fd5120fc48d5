//! A queue in which flows take turns.
//!
//! `order` is a FIFO of single items and of flows. A flow has exactly one entry there, however many
//! items it holds, and goes to the back after its turn. So an item waits for its own flow and for
//! one turn of every other.

use crate::util::deque::Deque;
use std::time::Duration;
use tambour_coroutine::LibcAllocator;

/// A flow of cheap items keeps the front for this long, so that it is not held to one item for each
/// slow turn of another flow.
const FLOW_QUANTUM: Duration = Duration::from_micros(250);

/// What a turn is charged when turns are fast and no clock is read.
const NOMINAL_TURN: Duration = Duration::from_micros(8);

enum Entry<T> {
    Single(T),
    Flow(u64),
}

pub(crate) struct FairQueue<T> {
    order: Deque<Entry<T>>,
    len: usize,
    /// The non-empty flows, sorted by key.
    flows: Vec<(u64, Deque<T>), LibcAllocator>,
    /// The flow that [`FairQueue::pop_timed`] left at the front, and the time charged to it.
    front_flow: Option<(u64, Duration)>,
}

impl<T> Default for FairQueue<T> {
    fn default() -> FairQueue<T> {
        FairQueue {
            order: Deque::default(),
            len: 0,
            flows: Vec::new_in(LibcAllocator),
            front_flow: None,
        }
    }
}

impl<T> FairQueue<T> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    fn find_flow(&self, key: u64) -> Result<usize, usize> {
        self.flows.binary_search_by_key(&key, |flow| flow.0)
    }

    fn get_flow_index(&self, key: u64) -> usize {
        self.find_flow(key)
            .expect("every flow in `order` is in `flows`")
    }

    #[inline]
    pub(crate) fn push_single(&mut self, item: T) {
        self.len += 1;
        self.order.push_back(Entry::Single(item));
    }

    /// Appends `item` to the flow `key`; zero is a flow of its own.
    pub(crate) fn push_back(&mut self, key: u64, item: T) {
        self.push(key, item, Deque::push_back, Deque::push_back);
    }

    /// Makes `item` the next of its flow, and a new flow the next of all.
    pub(crate) fn push_front(&mut self, key: u64, item: T) {
        self.push(key, item, Deque::push_front, Deque::push_front);
    }

    #[inline]
    fn push(
        &mut self,
        key: u64,
        item: T,
        push_entry: impl FnOnce(&mut Deque<Entry<T>>, Entry<T>),
        push_item: impl FnOnce(&mut Deque<T>, T),
    ) {
        self.len += 1;
        if key == 0 {
            return push_entry(&mut self.order, Entry::Single(item));
        }
        let index = self.find_flow(key).unwrap_or_else(|index| {
            self.flows.insert(index, (key, Deque::default()));
            push_entry(&mut self.order, Entry::Flow(key));
            index
        });
        push_item(&mut self.flows[index].1, item);
    }

    /// Takes the next item. Its flow goes to the back.
    pub(crate) fn pop(&mut self) -> Option<T> {
        let entry = self.order.pop_front()?;
        self.len -= 1;
        match entry {
            Entry::Single(item) => Some(item),
            Entry::Flow(key) => self.take_from_flow(key, Deque::pop_front, Deque::push_back),
        }
    }

    /// As `pop`, but the flow stays at the front until it has been charged a quantum.
    pub(crate) fn pop_timed(&mut self) -> Option<T> {
        let Entry::Flow(key) = *self.order.get(0)? else {
            self.front_flow = None;
            return self.pop();
        };
        let charged = self.front_flow.filter(|front| front.0 == key);
        self.front_flow = charged.or(Some((key, Duration::ZERO)));
        self.order.pop_front();
        self.len -= 1;
        self.take_from_flow(key, Deque::pop_front, Deque::push_front)
    }

    /// As `pop_timed`, for a caller that does not measure the turn.
    #[inline(always)]
    pub(crate) fn pop_untimed(&mut self) -> Option<T> {
        match self.order.pop_front()? {
            Entry::Single(item) => {
                self.len -= 1;
                Some(item)
            }
            Entry::Flow(key) => self.pop_untimed_flow(key),
        }
    }

    #[inline(never)]
    fn pop_untimed_flow(&mut self, key: u64) -> Option<T> {
        self.order.push_front(Entry::Flow(key));
        let item = self.pop_timed();
        self.charge(NOMINAL_TURN);
        item
    }

    /// Charges the flow of the last [`FairQueue::pop_timed`].
    pub(crate) fn charge(&mut self, duration: Duration) {
        let Some((key, charged)) = &mut self.front_flow else {
            return;
        };
        *charged += duration;
        if *charged >= FLOW_QUANTUM {
            if matches!(self.order.get(0), Some(Entry::Flow(front)) if front == key) {
                self.order.pop_front();
                self.order.push_back(Entry::Flow(*key));
            }
            self.front_flow = None;
        }
    }

    /// Takes the item that would otherwise wait longest in the last flow.
    pub(crate) fn pop_back(&mut self) -> Option<T> {
        let entry = self.order.pop_back()?;
        self.len -= 1;
        match entry {
            Entry::Single(item) => Some(item),
            Entry::Flow(key) => self.take_from_flow(key, Deque::pop_back, Deque::push_back),
        }
    }

    /// For a flow whose entry was just removed: `restore_entry` is called unless the flow empties.
    #[inline(never)]
    fn take_from_flow(
        &mut self,
        key: u64,
        take_item: impl FnOnce(&mut Deque<T>) -> Option<T>,
        restore_entry: impl FnOnce(&mut Deque<Entry<T>>, Entry<T>),
    ) -> Option<T> {
        let index = self.get_flow_index(key);
        let item = take_item(&mut self.flows[index].1);
        match self.flows[index].1.is_empty() {
            true => drop(self.flows.remove(index)),
            false => restore_entry(&mut self.order, Entry::Flow(key)),
        }
        item
    }

    /// The item that is `distance` pops away, exactly if the queue has only single items or only
    /// one flow.
    #[inline]
    pub(crate) fn peek(&self, distance: usize) -> Option<&T> {
        let (entry, index) = match self.order.get(distance) {
            Some(entry) => (entry, 0),
            None => (self.order.get(0)?, distance),
        };
        match entry {
            Entry::Single(item) => Some(item),
            Entry::Flow(key) => self.flows[self.get_flow_index(*key)].1.get(index),
        }
    }

    /// Each item with its entry's index in `order` and its index in that entry.
    fn iter_indexed(&self) -> impl Iterator<Item = (usize, usize, &T)> {
        (self.order.iter().enumerate()).flat_map(|(entry_index, entry)| {
            let (single, flow) = match entry {
                Entry::Single(item) => (Some(item), None),
                Entry::Flow(key) => (None, Some(&self.flows[self.get_flow_index(*key)].1)),
            };
            let items = single
                .into_iter()
                .chain(flow.into_iter().flat_map(Deque::iter));
            (items.enumerate()).map(move |(item_index, item)| (entry_index, item_index, item))
        })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.iter_indexed().map(|(.., item)| item)
    }

    /// Takes the first item that `matches` among the first `max_count` of [`FairQueue::iter`].
    pub(crate) fn remove_first(
        &mut self,
        max_count: usize,
        matches: impl Fn(&T) -> bool,
    ) -> Option<T> {
        let found = self
            .iter_indexed()
            .take(max_count)
            .find(|found| matches(found.2));
        let (entry_index, item_index, _) = found?;
        self.len -= 1;
        match self.order.remove(entry_index)? {
            Entry::Single(item) => Some(item),
            Entry::Flow(key) => {
                self.take_from_flow(key, |items| items.remove(item_index), Deque::push_back)
            }
        }
    }

    /// Moves every single item to `output`, in order.
    pub(crate) fn extract_singles(&mut self, output: &mut Deque<T>) {
        self.order.filter_map_in_place(|entry| match entry {
            Entry::Single(item) => {
                self.len -= 1;
                output.push_back(item);
                None
            }
            flow => Some(flow),
        });
    }

    /// Moves every item that `matches` to `output`.
    pub(crate) fn extract_if(
        &mut self,
        output: &mut Deque<T>,
        mut matches: impl FnMut(&T) -> bool,
    ) {
        let previous_output_len = output.len();
        let mut keep_or_extract = |item: T| match matches(&item) {
            true => (output.push_back(item), None).1,
            false => Some(item),
        };
        self.flows.retain_mut(|(_, items)| {
            items.filter_map_in_place(&mut keep_or_extract);
            !items.is_empty()
        });
        self.order.filter_map_in_place(|entry| match entry {
            Entry::Single(item) => keep_or_extract(item).map(Entry::Single),
            Entry::Flow(key) => {
                let flow = self.flows.binary_search_by_key(&key, |flow| flow.0);
                flow.is_ok().then_some(Entry::Flow(key))
            }
        });
        self.len -= output.len() - previous_output_len;
    }

    /// Frees the capacity that a burst left behind.
    pub(crate) fn shrink(&mut self) {
        self.order.shrink();
        self.flows.shrink_to_fit();
    }
}
