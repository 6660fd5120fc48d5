//! How the caller says which operation, such as a request, a task is working on.

use super::Account;
use super::registry::get_shard;
use crate::scheduler::core::Core;
use crate::task::context;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use tambour_coroutine::{CriticalSection, Label, State, set_label};

/// A kind of operation, by which counters are kept.
#[derive(Debug)]
pub struct MetricsLabel {
    label: Label,
    pub(super) index: usize,
}

impl MetricsLabel {
    /// Creates a label. The counts of labels with the same `name` are added up.
    pub fn new(name: &'static str) -> MetricsLabel {
        static NEXT_INDEX: AtomicUsize = AtomicUsize::new(0);
        MetricsLabel {
            label: Label(name),
            index: NEXT_INDEX.fetch_add(1, Relaxed),
        }
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.label.0
    }
}

/// A timed unit of work. It is counted when [`Operation::finish`] is called.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    label: &'static MetricsLabel,
    /// When it began, on the registry's clock; zero in a runtime that is not observed.
    start_nanos: u64,
}

/// Labels the calling coroutine with `label` and opens a new [`Account`] for it. A task that only
/// works on behalf of another's operation calls this and discards the result.
#[inline]
pub fn begin_operation(label: &'static MetricsLabel) -> Operation {
    set_label(&label.label);
    let core = context::get_core().filter(|core| core.scheduler().config.metrics.is_some());
    let start_nanos = core.and_then(|core| open_account(core, label)).unwrap_or(0);
    Operation { label, start_nanos }
}

#[inline(never)]
fn open_account(core: &Core, label: &'static MetricsLabel) -> Option<u64> {
    let (registry, shard) = get_shard(core)?;
    let counters = shard.get_or_create_counters(label);
    let _section = CriticalSection::enter();
    Some(match context::get_task() {
        Some(task) => task.stats.as_ref()?.begin_operation(&task, label, counters),
        None => registry.read_clock(),
    })
}

impl Operation {
    /// Whether it began in an observed runtime. If not, it need not be finished.
    #[inline]
    pub fn is_observed(self) -> bool {
        self.start_nanos != 0
    }

    /// Counts the operation in the caller's runtime: with its duration under `outcome_index`, and
    /// under `detail_code`. Any task may call it; outside an observed runtime it does nothing.
    ///
    /// # Panics
    /// If the operation is counted and `outcome_index` is 5 or more.
    pub fn finish(self, outcome_index: usize, detail_code: u16) {
        let core = context::get_core().filter(|_| self.is_observed());
        let Some((registry, shard)) = core.and_then(get_shard) else {
            return;
        };
        let counters = shard.get_or_create_counters(self.label);
        let histogram = &counters.latency[outcome_index];
        let _section = CriticalSection::enter();
        let now = registry.read_clock();
        if let Some(task) = context::get_task()
            && let Some(stats) = &task.stats
        {
            stats.add_running_time(now);
        }
        counters.count_detail(detail_code);
        histogram.record(now.saturating_sub(self.start_nanos));
    }
}

/// Adds one to [`MetricsTotals::custom_counters`](super::MetricsTotals::custom_counters) at `index`,
/// if the caller is in an observed runtime.
///
/// # Panics
/// If it is, and `index` is 32 or more.
pub fn increment_counter(index: usize) {
    if let Some((_, shard)) = context::get_core().and_then(get_shard) {
        shard.custom_counters[index].add(1);
    }
}

/// Where the time of the calling request or spawned task has gone so far. `None` unless the caller
/// is a coroutine of an observed runtime.
pub fn account() -> Option<Account> {
    let task = context::get_task()?;
    let _section = CriticalSection::enter();
    Some(
        task.stats
            .as_ref()?
            .read_stats(&task, State::Running)
            .account,
    )
}

/// The label of the calling coroutine.
#[inline]
pub fn get_task_label() -> Option<&'static str> {
    context::get_task()?.fiber.label()
}
