//! The counters that each worker adds to, and their sums.

use std::array;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

/// The upper bounds of a histogram's buckets.
const BUCKET_BOUNDS_MICROS: [u64; 21] = [
    10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000,
    500_000, 1_000_000, 2_500_000, 5_000_000, 10_000_000, 30_000_000, 60_000_000,
];
const BUCKET_COUNT: usize = BUCKET_BOUNDS_MICROS.len() + 1;
/// How many distinct detail codes a worker counts for each label.
const MAX_DETAIL_CODE_COUNT: usize = 64;
const NO_CODE: u32 = u32::MAX;

/// The counters behind [`increment_counter`](super::increment_counter).
pub(super) type CustomCounters<T> = [T; 32];

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(super) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    fn get_duration(&self) -> Duration {
        Duration::from_nanos(self.get())
    }

    pub(super) fn add_all_to<const N: usize>(counters: &[Counter; N], totals: &mut [u64; N]) {
        for (total, counter) in totals.iter_mut().zip(counters) {
            *total += counter.get();
        }
    }
}

#[derive(Default)]
pub(super) struct AtomicHistogram {
    sum_nanos: Counter,
    counts: [Counter; BUCKET_COUNT],
}

impl AtomicHistogram {
    #[inline]
    pub(super) fn record(&self, nanos: u64) {
        let index = BUCKET_BOUNDS_MICROS
            .iter()
            .position(|bound| nanos <= bound * 1000);
        self.counts[index.unwrap_or(BUCKET_COUNT - 1)].add(1);
        self.sum_nanos.add(nanos);
    }

    /// Adds its durations to `histogram`, and returns how many they are.
    pub(super) fn add_to(&self, histogram: &mut Histogram) -> u64 {
        let previous_count = histogram.count();
        histogram.sum += self.sum_nanos.get_duration();
        Counter::add_all_to(&self.counts, &mut histogram.counts);
        histogram.count() - previous_count
    }
}

/// One worker's counters for one label. Times are in nanoseconds.
#[repr(align(128))]
pub(super) struct LabelCounters {
    name: &'static str,
    pub(super) cpu: Counter,
    pub(super) parked: Counter,
    pub(super) queued: Counter,
    pub(super) preemptions: Counter,
    /// Codes in order of first use, so that the search for a common one is short.
    details: [(AtomicU32, Counter); MAX_DETAIL_CODE_COUNT],
    other_details: Counter,
    /// By outcome index.
    pub(super) latency: [AtomicHistogram; 5],
}

impl LabelCounters {
    pub(super) fn new(name: &'static str) -> LabelCounters {
        LabelCounters {
            name,
            cpu: Counter::default(),
            parked: Counter::default(),
            queued: Counter::default(),
            preemptions: Counter::default(),
            details: array::from_fn(|_| (AtomicU32::new(NO_CODE), Counter::default())),
            other_details: Counter::default(),
            latency: Default::default(),
        }
    }

    #[inline]
    pub(super) fn count_detail(&self, code: u16) {
        let code = u32::from(code);
        let claim_slot = |slot: &AtomicU32| {
            let previous =
                slot.try_update(Relaxed, Relaxed, |old| (old == NO_CODE).then_some(code));
            previous.is_ok() || previous == Err(code)
        };
        let slot = self.details.iter().find(|(slot, _)| claim_slot(slot));
        slot.map_or(&self.other_details, |(_, counter)| counter)
            .add(1);
    }

    pub(super) fn add_to(&self, totals: &mut MetricsTotals) {
        let totals = totals.labels.entry(self.name).or_default();
        totals.cpu += self.cpu.get_duration();
        totals.parked += self.parked.get_duration();
        totals.queued += self.queued.get_duration();
        totals.preemptions += self.preemptions.get();
        for (count, latency) in totals.outcomes.iter_mut().zip(&self.latency) {
            *count += latency.add_to(&mut totals.latency);
        }
        for (code, counter) in &self.details {
            if let Ok(code) = u16::try_from(code.load(Relaxed)) {
                *totals.details.entry(Some(code)).or_default() += counter.get();
            }
        }
        if let count @ 1.. = self.other_details.get() {
            *totals.details.entry(None).or_default() += count;
        }
    }
}

/// How many durations fell in each of a fixed set of buckets, from 10 µs to a minute.
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    /// The sum of the durations.
    pub sum: Duration,
    counts: [u64; BUCKET_COUNT],
}

impl Histogram {
    /// The number of durations.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each upper bound, and how many durations did not exceed it. The last bucket has no bound.
    pub fn cumulative(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        self.counts
            .iter()
            .enumerate()
            .scan(0, |total, (index, count)| {
                *total += count;
                let bound = BUCKET_BOUNDS_MICROS.get(index).copied();
                Some((bound.map(Duration::from_micros), *total))
            })
    }
}

/// The sums for one label.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LabelTotals {
    /// Finished operations, by outcome index.
    pub outcomes: [u64; 5],
    /// Finished operations, by detail code. `None` has those past a worker's first 64 codes.
    pub details: BTreeMap<Option<u16>, u64>,
    /// The durations of finished operations.
    pub latency: Histogram,
    /// Time on a worker.
    pub cpu: Duration,
    /// Time in blocking calls that have returned.
    pub parked: Duration,
    /// Time spent waiting for a worker after a wait, a yield or a preemption.
    pub queued: Duration,
    /// The number of preemptions.
    pub preemptions: u64,
}

/// The sums for all the runtimes of a registry.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MetricsTotals {
    /// By label. Work that has none is under the empty name.
    pub labels: BTreeMap<&'static str, LabelTotals>,
    /// How long new and woken work waited for a worker.
    pub queue_delay: Histogram,
    /// Hand-offs for a call that cannot be polled, for a blocking call that no hook saw, and for
    /// code that could not be preempted.
    pub hand_offs: [u64; 3],
    /// By the index given to [`increment_counter`](super::increment_counter).
    pub custom_counters: CustomCounters<u64>,
}
