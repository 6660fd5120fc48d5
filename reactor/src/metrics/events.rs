//! What an observed runtime writes to its logs.

use super::{MetricsLabel, RawBacktrace, WaitCause};
use std::time::Duration;
use tambour_coroutine::{Change, Stall, State};

/// An interval that a task spent in one state.
#[derive(Clone, Copy, Debug)]
pub struct TraceSpan {
    /// Its start, from the registry's creation.
    pub start_nanos: u64,
    /// Its length.
    pub duration_nanos: u64,
    /// The task's id.
    pub task_id: u64,
    /// The worker that ran the task, or that ran it next.
    pub worker_index: u32,
    /// The state.
    pub state: State,
    /// The label of the task's operation.
    pub label: Option<&'static MetricsLabel>,
}

/// A stack that a profile sampled.
#[derive(Clone, Copy, Debug)]
pub struct ProfileSample {
    /// The task's label.
    pub label: Option<&'static str>,
    /// What it waited for, and the time that this sample represents; `None` if it was on a CPU.
    pub wait: Option<(WaitCause, Duration)>,
    /// The stack.
    pub backtrace: RawBacktrace,
}

/// An anomaly that the runtime detected by itself.
#[derive(Clone, Copy, Debug)]
pub enum RuntimeEvent {
    /// A worker's core moved to a spare thread.
    HandOff {
        /// The worker's index in its runtime.
        worker_index: usize,
        /// The task that blocked the thread.
        task_id: u64,
        /// That task's label.
        label: Option<&'static str>,
        /// Why the thread was blocked.
        reason: Stall,
    },
    /// An illegal state transition.
    Illegal(Change),
}

/// Whether a coroutine can go directly from the state `from` to the state `to`.
#[inline]
pub(super) fn is_legal_transition(from: State, to: State) -> bool {
    use State::*;
    matches!(
        (from, to),
        (Ready | Suspended { .. } | Syscall { .. }, Running)
            | (Syscall { .. }, Ready)
            | (
                Running,
                Suspended { .. } | Syscall { .. } | Complete | Error
            )
    )
}
