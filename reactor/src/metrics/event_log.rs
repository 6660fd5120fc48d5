//! A bounded queue that a signal handler can add to: no lock, no allocation, and drops are counted.
//!
//! A worker is nearly always its only writer. The exception is a thread that lost the core and
//! keeps running, so a slot is claimed by compare-and-swap.

use crate::util::cache_padded::CachePadded;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Mutex, PoisonError};

struct Slot<T> {
    is_filled: AtomicBool,
    item: UnsafeCell<MaybeUninit<T>>,
}

pub(super) struct EventLog<T> {
    /// Their number is a power of two.
    slots: Box<[Slot<T>]>,
    write_index: CachePadded<AtomicUsize>,
    read_index: AtomicUsize,
    dropped_count: AtomicU64,
    reader_lock: Mutex<()>,
}

// SAFETY: a slot belongs to the writer that claimed it until it is filled, then to the one reader.
unsafe impl<T: Send> Sync for EventLog<T> {}

impl<T: Copy> EventLog<T> {
    pub(super) fn new(capacity: usize) -> EventLog<T> {
        let create_slot = |_| Slot {
            is_filled: AtomicBool::new(false),
            item: UnsafeCell::new(MaybeUninit::uninit()),
        };
        EventLog {
            slots: (0..capacity.next_power_of_two()).map(create_slot).collect(),
            write_index: CachePadded::default(),
            read_index: AtomicUsize::new(0),
            dropped_count: AtomicU64::new(0),
            reader_lock: Mutex::new(()),
        }
    }

    fn get_slot(&self, index: usize) -> &Slot<T> {
        &self.slots[index & (self.slots.len() - 1)]
    }

    #[inline]
    pub(super) fn push(&self, item: T) {
        let claim = |index: usize| {
            (index < self.read_index.load(Acquire) + self.slots.len()).then(|| index + 1)
        };
        let Ok(index) = self.write_index.try_update(Relaxed, Relaxed, claim) else {
            self.dropped_count.fetch_add(1, Relaxed);
            return;
        };
        let slot = self.get_slot(index);
        // SAFETY: we claimed it, and the reader is done with its last item.
        unsafe { (*slot.item.get()).write(item) };
        slot.is_filled.store(true, Release);
    }

    /// Passes the items to `consume`, in order, and returns how many items were dropped since the last call.
    pub(super) fn drain(&self, mut consume: impl FnMut(T)) -> u64 {
        let _reader_lock = self
            .reader_lock
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let first = self.read_index.load(Relaxed);
        let mut index = first;
        while index < first + self.slots.len() && self.get_slot(index).is_filled.load(Acquire) {
            // SAFETY: it is filled, and no writer claims it until `read_index` has passed it.
            consume(unsafe { (*self.get_slot(index).item.get()).assume_init() });
            self.get_slot(index).is_filled.store(false, Relaxed);
            index += 1;
        }
        self.read_index.store(index, Release);
        self.dropped_count.swap(0, Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::EventLog;

    #[test]
    fn a_full_log_keeps_the_oldest_and_counts_the_rest() {
        let (log, mut retained) = (EventLog::new(4), Vec::new());
        (0..7).for_each(|item| log.push(item));
        assert_eq!(log.drain(|item| retained.push(item)), 3);
        log.push(7);
        assert_eq!(log.drain(|item| retained.push(item)), 0);
        assert_eq!(retained, [0, 1, 2, 3, 7]);
    }

    #[test]
    fn every_item_of_racing_writers_arrives_in_order_or_is_counted() {
        const ITEMS_PER_WRITER: u64 = 50_000;
        let (log, mut last, mut seen_count) = (&EventLog::new(64), [0; 3], 0);
        std::thread::scope(|scope| {
            let write = |writer| {
                scope.spawn(move || (1..=ITEMS_PER_WRITER).for_each(|n| log.push((writer, n))))
            };
            let writers = [0_usize, 1, 2].map(write);
            loop {
                let is_finished = writers.iter().all(|writer| writer.is_finished());
                let dropped = log.drain(|(writer, n)| {
                    assert!(n > std::mem::replace(&mut last[writer], n));
                    seen_count += 1;
                });
                seen_count += dropped;
                if is_finished {
                    break;
                }
            }
        });
        assert_eq!(seen_count, 3 * ITEMS_PER_WRITER);
    }
}
