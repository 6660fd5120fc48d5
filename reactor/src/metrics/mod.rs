//! The raw data for observing a runtime: where each task is, and where its time went.
//!
//! Every task keeps a small `TaskRecord`, which is all that [`snapshot_tasks`] needs. A runtime
//! with a [`MetricsRegistry`] also keeps accounts, counters and logs. Nothing that runs in a critical
//! section, a signal handler or the monitor uses the global allocator, and nothing here formats text
//! or resolves symbols.

mod account;
mod backtrace;
mod counters;
mod event_log;
mod events;
mod operation;
mod registry;
mod snapshot;
mod stack_request;
mod task_record;
mod task_stats;
mod wait_target;

pub use account::{Account, WaitCause};
pub use backtrace::RawBacktrace;
pub use counters::{Histogram, LabelTotals, MetricsTotals};
pub use events::{ProfileSample, RuntimeEvent, TraceSpan};
pub use operation::{
    MetricsLabel, Operation, account, begin_operation, get_task_label, increment_counter,
};
pub use registry::MetricsRegistry;
pub use snapshot::{TaskSnapshot, for_each_task_state, snapshot_tasks, snapshot_tasks_by_state};
pub use wait_target::WaitTarget;
#[cfg(native)]
pub use wait_target::{get_peer_address, parse_socket_address};

pub(crate) use registry::{RuntimeMetrics, record_hand_off};
pub(crate) use task_record::TaskRecord;
pub(crate) use task_stats::TaskStats;
pub(crate) use wait_target::RawWaitTarget;

/// Whether this process runs its jobs on OS threads, which have no records, accounts or hooks.
pub fn uses_thread_backend() -> bool {
    matches!(crate::scheduler::thread_backend::is_required(), Ok(true))
}
