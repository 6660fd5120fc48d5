//! What observed runtimes write to: a clock, and each worker's counters and logs.
//!
//! Each worker has a [`Shard`], so that counting shares no cache line, and a reader adds the shards
//! up. A runtime owns its shards through [`RuntimeMetrics`]. Once it has dropped them, the next
//! reader moves their counts into one [`MetricsTotals`] and frees them, so a registry does not grow
//! with the number of runtimes that have stopped.

use super::counters::{AtomicHistogram, Counter, CustomCounters, LabelCounters};
use super::event_log::EventLog;
use super::events::is_legal_transition;
use super::wait_target::PeerCache;
use super::{MetricsLabel, MetricsTotals, ProfileSample, RawBacktrace, RuntimeEvent, TraceSpan};
use crate::scheduler::core::Core;
use crate::util::monotonic_time::MonotonicTime;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{fmt, ptr};
use tambour_coroutine::{self as coroutine, Change, Stall};

/// Labels with a higher index are counted together, as `(other)`.
const MAX_LABEL_COUNT: usize = 4096;
/// How many entries each log holds between two drains.
const SPAN_LOG_CAPACITY: usize = 1 << 15;
const SAMPLE_LOG_CAPACITY: usize = 1 << 10;
const EVENT_LOG_CAPACITY: usize = 256;

/// The accounts, counters and logs of the runtimes that it is given to.
#[derive(Clone)]
pub struct MetricsRegistry(pub(super) Arc<RegistryState>);

pub(super) struct RegistryState {
    epoch: MonotonicTime,
    pub(super) peer_cache: PeerCache,
    pub(super) is_tracing: AtomicBool,
    /// When the current profile began; zero if there is none.
    pub(super) profile_start_nanos: AtomicU64,
    /// A profile samples a wait once for each multiple of this that falls inside the wait.
    pub(super) wait_interval_nanos: AtomicU64,
    pub(super) events: EventLog<RuntimeEvent>,
    shards: Mutex<ShardSet>,
}

#[derive(Default)]
struct ShardSet {
    live: Vec<Arc<Shard>>,
    /// The counts of stopped runtimes, and zeros for the registered labels.
    base_totals: MetricsTotals,
}

/// One worker's counters and logs. A thread that has lost the worker's core adds to them too.
#[repr(align(128))]
pub(super) struct Shard {
    /// The task that last ran here and its label, for a hand-off event.
    pub(super) current_task_id: AtomicU64,
    current_label: AtomicPtr<MetricsLabel>,
    pub(super) queue_delay: AtomicHistogram,
    hand_offs: [Counter; 3],
    pub(super) custom_counters: CustomCounters<Counter>,
    pub(super) unlabelled: LabelCounters,
    by_label: Box<[OnceLock<Box<LabelCounters>>]>,
    pub(super) spans: OnceLock<EventLog<TraceSpan>>,
    pub(super) samples: OnceLock<EventLog<ProfileSample>>,
}

/// A runtime's reference to its registry.
pub(crate) struct RuntimeMetrics {
    pub(super) registry: Arc<RegistryState>,
    shards: Vec<Arc<Shard>>,
}

impl MetricsRegistry {
    /// A registry with nothing counted.
    pub fn new() -> MetricsRegistry {
        RawBacktrace::initialize_unwinder();
        MetricsRegistry(Arc::new(RegistryState {
            epoch: MonotonicTime::now(),
            peer_cache: PeerCache::new(),
            is_tracing: AtomicBool::new(false),
            profile_start_nanos: AtomicU64::new(0),
            wait_interval_nanos: AtomicU64::new(1),
            events: EventLog::new(EVENT_LOG_CAPACITY),
            shards: Mutex::default(),
        }))
    }

    pub(crate) fn attach_runtime(&self, worker_count: usize) -> RuntimeMetrics {
        let shards: Vec<Arc<Shard>> = (0..worker_count).map(|_| Arc::new(Shard::new())).collect();
        self.lock_shards().live.extend(shards.iter().cloned());
        RuntimeMetrics {
            registry: self.0.clone(),
            shards,
        }
    }

    /// Also frees the shards of stopped runtimes, unless a recording has yet to drain their logs.
    fn lock_shards(&self) -> MutexGuard<'_, ShardSet> {
        let mut shards = self.0.shards.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.0.is_tracing.load(Relaxed) && self.0.profile_start_nanos.load(Relaxed) == 0 {
            let ShardSet { live, base_totals } = &mut *shards;
            for shard in live.extract_if(.., |shard| Arc::get_mut(shard).is_some()) {
                shard.add_to(base_totals);
            }
        }
        shards
    }

    /// Frees what stopped runtimes have left. Reading the totals or the logs does so too.
    pub fn free_stopped_runtimes(&self) {
        drop(self.lock_shards());
    }

    /// Whether no runtime and no clone refers to this registry any more.
    pub fn is_unreferenced(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Makes `label` and its `detail_codes` appear in the totals before anything is counted.
    pub fn register_label(
        &self,
        label: &MetricsLabel,
        detail_codes: impl IntoIterator<Item = u16>,
    ) {
        let mut shards = self.lock_shards();
        let totals = shards
            .base_totals
            .labels
            .entry(get_counted_name(label))
            .or_default();
        for code in detail_codes {
            totals.details.entry(Some(code)).or_default();
        }
    }

    /// Adds up the workers' counters.
    pub fn collect_totals(&self) -> MetricsTotals {
        let shards = self.lock_shards();
        let mut totals = shards.base_totals.clone();
        shards
            .live
            .iter()
            .for_each(|shard| shard.add_to(&mut totals));
        totals
    }

    /// Logs `change` as an event if it is illegal.
    pub fn check_transition(&self, change: Change) {
        if !is_legal_transition(change.from, change.to) {
            self.0.events.push(RuntimeEvent::Illegal(change));
        }
    }

    /// Passes the events since the last call to `consume`, and returns how many were dropped.
    pub fn drain_events(&self, consume: impl FnMut(RuntimeEvent)) -> u64 {
        self.0.events.drain(consume)
    }

    /// Starts or stops logging spans.
    pub fn set_tracing(&self, is_enabled: bool) {
        if is_enabled {
            self.drain_spans(drop);
        }
        self.0.is_tracing.store(is_enabled, Relaxed);
    }

    /// Passes the spans since the last call to `consume`, and returns how many were dropped.
    pub fn drain_spans(&self, consume: impl FnMut(TraceSpan)) -> u64 {
        self.drain_logs(|shard| &shard.spans, SPAN_LOG_CAPACITY, consume)
    }

    /// Starts logging samples. A wait samples itself as it ends: always if it lasted
    /// `wait_interval`, and otherwise with a probability in proportion to its duration.
    pub fn start_profiling(&self, wait_interval: Duration) {
        self.drain_samples(|_| ());
        let nanos = wait_interval.as_nanos().clamp(1, u32::MAX.into());
        self.0.wait_interval_nanos.store(nanos as u64, Relaxed);
        self.0
            .profile_start_nanos
            .store(self.0.read_clock(), Relaxed);
    }

    /// Stops logging samples.
    pub fn stop_profiling(&self) {
        self.0.profile_start_nanos.store(0, Relaxed);
    }

    /// Makes each task that is on a CPU log a sample, if its runtime is being profiled.
    pub fn sample_running(&self) {
        // SAFETY: the probe only unwinds the stack and writes to a lock-free log.
        unsafe { coroutine::probe_running_coroutines(super::task_stats::sample_running_task) };
    }

    /// Passes the samples since the last call to `consume`, and returns how many were dropped.
    pub fn drain_samples(&self, consume: impl FnMut(ProfileSample)) -> u64 {
        self.drain_logs(|shard| &shard.samples, SAMPLE_LOG_CAPACITY, consume)
    }

    /// The first drain allocates each log, since a writer cannot.
    fn drain_logs<T: Copy>(
        &self,
        get_log: fn(&Shard) -> &OnceLock<EventLog<T>>,
        capacity: usize,
        mut consume: impl FnMut(T),
    ) -> u64 {
        let shards = self.lock_shards();
        let logs = shards
            .live
            .iter()
            .map(|shard| get_log(shard).get_or_init(|| EventLog::new(capacity)));
        logs.map(|log| log.drain(&mut consume)).sum()
    }
}

impl Default for MetricsRegistry {
    fn default() -> MetricsRegistry {
        MetricsRegistry::new()
    }
}

impl AsRef<MetricsRegistry> for MetricsRegistry {
    fn as_ref(&self) -> &MetricsRegistry {
        self
    }
}

impl fmt::Debug for MetricsRegistry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("MetricsRegistry")
            .finish_non_exhaustive()
    }
}

impl RegistryState {
    /// Nanoseconds since the registry was created; never zero.
    #[inline]
    pub(super) fn read_clock(&self) -> u64 {
        self.to_nanos(MonotonicTime::now())
    }

    #[inline]
    pub(super) fn to_nanos(&self, time: MonotonicTime) -> u64 {
        time.0.saturating_sub(self.epoch.0) + 1
    }
}

impl Shard {
    fn new() -> Shard {
        Shard {
            current_task_id: AtomicU64::new(0),
            current_label: AtomicPtr::default(),
            queue_delay: AtomicHistogram::default(),
            hand_offs: Default::default(),
            custom_counters: Default::default(),
            unlabelled: LabelCounters::new(""),
            by_label: (0..=MAX_LABEL_COUNT).map(|_| OnceLock::new()).collect(),
            spans: OnceLock::new(),
            samples: OnceLock::new(),
        }
    }

    /// It may allocate, so the caller is outside any critical section.
    #[inline]
    pub(super) fn get_or_create_counters(&self, label: &MetricsLabel) -> &LabelCounters {
        self.by_label[label.index.min(MAX_LABEL_COUNT)]
            .get_or_init(|| Box::new(LabelCounters::new(get_counted_name(label))))
    }

    #[inline]
    pub(super) fn set_current_label(&self, label: Option<&'static MetricsLabel>) {
        let pointer = label.map_or(ptr::null(), ptr::from_ref);
        self.current_label.store(pointer.cast_mut(), Relaxed);
    }

    fn add_to(&self, totals: &mut MetricsTotals) {
        self.queue_delay.add_to(&mut totals.queue_delay);
        Counter::add_all_to(&self.hand_offs, &mut totals.hand_offs);
        Counter::add_all_to(&self.custom_counters, &mut totals.custom_counters);
        self.unlabelled.add_to(totals);
        let labelled = self.by_label.iter().filter_map(OnceLock::get);
        labelled.for_each(|counters| counters.add_to(totals));
    }
}

fn get_counted_name(label: &MetricsLabel) -> &'static str {
    match label.index < MAX_LABEL_COUNT {
        true => label.name(),
        false => "(other)",
    }
}

/// The registry of `core`'s runtime and the core's shard, if the runtime is observed.
#[inline]
pub(super) fn get_shard(core: &Core) -> Option<(&RegistryState, &Shard)> {
    let metrics = core.scheduler().config.metrics.as_ref()?;
    Some((&metrics.registry, &metrics.shards[core.index]))
}

/// Counts a hand-off. It may run on the monitor's thread.
pub(crate) fn record_hand_off(core: &Core, reason: Stall) {
    let Some((registry, shard)) = get_shard(core) else {
        return;
    };
    let reason_index = match reason {
        Stall::Call(_) => 0,
        Stall::Asleep => 1,
        Stall::Unpreemptible => 2,
    };
    shard.hand_offs[reason_index].add(1);
    // SAFETY: `set_current_label` stores only a `&'static MetricsLabel` or null.
    let label = unsafe { shard.current_label.load(Relaxed).as_ref() };
    registry.events.push(RuntimeEvent::HandOff {
        worker_index: core.index,
        task_id: shard.current_task_id.load(Relaxed),
        label: label.map(MetricsLabel::name),
        reason,
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stopped_runtime_leaves_its_counts_and_no_shard() {
        let (registry, label) = (MetricsRegistry::new(), MetricsLabel::new("label"));
        let running = registry.attach_runtime(1);
        for _ in 0..10 {
            let metrics = registry.attach_runtime(2);
            metrics.shards[1]
                .get_or_create_counters(&label)
                .preemptions
                .add(3);
        }
        registry.free_stopped_runtimes();
        assert_eq!(
            registry.0.shards.lock().unwrap().live.len(),
            running.shards.len()
        );
        assert_eq!(registry.collect_totals().labels["label"].preemptions, 30);
    }
}
