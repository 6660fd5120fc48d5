//! Signals that were sent to a coroutine and have not yet been passed to the kernel.
//!
//! A standard signal without a value is one bit. A real-time signal, or one with a value, also
//! takes an entry in a process-wide pool, so that none is merged and their order is kept. Every
//! operation is lock-free and async-signal-safe.

use crate::sys::signal_bit;
use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicU64, AtomicUsize, Ordering::*};

/// The kernel's first real-time signal.
const MIN_REALTIME_SIGNAL: i32 = 32;
const POOL_CAPACITY: usize = 4096;

/// Values of [`Entry::owner`] other than the address of a queue.
const FREE: usize = 0;
const RESERVED: usize = 1;

struct Entry {
    owner: AtomicUsize,
    sequence: AtomicU64,
    /// Negated if the signal has no value.
    signal: AtomicI32,
    value: AtomicUsize,
}

static POOL: [Entry; POOL_CAPACITY] = [const {
    Entry {
        owner: AtomicUsize::new(FREE),
        sequence: AtomicU64::new(0),
        signal: AtomicI32::new(0),
        value: AtomicUsize::new(0),
    }
}; POOL_CAPACITY];
static NEXT_SEQUENCE: AtomicU64 = AtomicU64::new(0);

pub(crate) struct SignalQueue {
    standard_signals: AtomicU64,
    /// The signals that may have entries in the pool.
    pooled_signals: AtomicU64,
}

impl SignalQueue {
    pub(super) const fn new() -> SignalQueue {
        SignalQueue {
            standard_signals: AtomicU64::new(0),
            pooled_signals: AtomicU64::new(0),
        }
    }

    /// Returns `false` if the pool is full.
    pub(crate) fn push(&self, signal: i32, value: Option<usize>) -> bool {
        if signal < MIN_REALTIME_SIGNAL && value.is_none() {
            self.standard_signals.fetch_or(signal_bit(signal), SeqCst);
            return true;
        }
        let Some(entry) = POOL.iter().find(|entry| entry.try_reserve(FREE)) else {
            return false;
        };
        entry
            .sequence
            .store(NEXT_SEQUENCE.fetch_add(1, Relaxed), Relaxed);
        entry
            .signal
            .store(if value.is_some() { signal } else { -signal }, Relaxed);
        entry.value.store(value.unwrap_or(0), Relaxed);
        entry.owner.store(ptr::from_ref(self).addr(), SeqCst);
        self.pooled_signals.fetch_or(signal_bit(signal), SeqCst);
        true
    }

    /// The mask of the queued signals.
    pub(crate) fn get_mask(&self) -> u64 {
        self.standard_signals.load(SeqCst) | self.pooled_signals.load(SeqCst)
    }

    /// Removes each signal, and passes it to `consume` with its value.
    pub(crate) fn drain(&self, mut consume: impl FnMut(i32, Option<usize>)) {
        let mask = self.standard_signals.swap(0, SeqCst);
        for signal in (1..MIN_REALTIME_SIGNAL).filter(|&signal| mask & signal_bit(signal) != 0) {
            consume(signal, None);
        }
        if self.pooled_signals.swap(0, SeqCst) == 0 {
            return;
        }
        let address = ptr::from_ref(self).addr();
        let find_oldest = || {
            POOL.iter()
                .filter(|entry| entry.owner.load(SeqCst) == address)
                .min_by_key(|entry| entry.sequence.load(Relaxed))
        };
        while let Some(entry) = find_oldest() {
            if entry.try_reserve(address) {
                let (signal, value) = (entry.signal.load(Relaxed), entry.value.load(Relaxed));
                entry.owner.store(FREE, Release);
                consume(signal.abs(), (signal > 0).then_some(value));
            }
        }
    }
}

impl Entry {
    fn try_reserve(&self, owner: usize) -> bool {
        self.owner.load(Relaxed) == owner
            && self
                .owner
                .compare_exchange(owner, RESERVED, Acquire, Relaxed)
                .is_ok()
    }
}
