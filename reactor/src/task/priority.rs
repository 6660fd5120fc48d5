//! The priority of a request or a task.

use super::context;
use crate::scheduler::policy::Class;

/// How a route or a task shares its worker with other work. Tasks inherit it from their spawner.
///
/// No priority starves another. When all have work queued, `High` gets twice the time of new and
/// woken `Normal` work, and `Low` a sixteenth of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// For batch work. It is preempted as soon as other work arrives.
    Low,
    /// The default.
    #[default]
    Normal,
    /// For brief work that must be prompt under overload, such as a health probe. It has reserved
    /// coroutines, and a request may start above `max_coroutines`.
    High,
}

impl Priority {
    /// The priority of the calling request or task; `Normal` on any other thread.
    #[inline]
    pub fn current() -> Priority {
        match context::get_job_state().map(|state| state.class()) {
            Some(Class::High) => Priority::High,
            Some(Class::Low) => Priority::Low,
            _ => Priority::Normal,
        }
    }

    #[inline]
    pub(crate) fn to_class(self) -> Class {
        match self {
            Priority::Low => Class::Low,
            Priority::Normal => Class::Normal,
            Priority::High => Class::High,
        }
    }
}

/// Sets the priority of the calling job, from its next turn until it ends.
#[inline]
pub fn set_priority(priority: Priority) {
    if let Some(state) = context::get_job_state() {
        state.set_class(priority.to_class());
    }
}
