//! A coroutine's states, and the listener interface that reports each transition.

/// What a coroutine is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    /// It can run: it is new, or what it waited for has happened.
    Ready,
    /// It is running on an OS thread.
    Running,
    /// It yielded or was preempted, and can be resumed immediately.
    Suspended {
        /// `true` if it was preempted, `false` if it yielded.
        preempted: bool,
    },
    /// It waits in a blocking call.
    Syscall {
        /// The call's name, such as `recv`.
        call: &'static str,
    },
    /// Its closure returned.
    Complete,
    /// Its closure panicked.
    Error,
}

/// The name of a coroutine's current job, such as a route. It appears in messages and reports.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Label(pub &'static str);

/// A state transition.
#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// The coroutine, numbered within the process. A pooled one keeps its number from job to job.
    pub id: u64,
    /// Its label, if it has one.
    pub label: Option<&'static str>,
    /// The state it left.
    pub from: State,
    /// The state it entered.
    pub to: State,
}

/// Receives every state transition, in order for each coroutine, and never in a signal handler.
///
/// It runs on the path of every switch, so it should be fast. It must not panic.
pub trait Listener: Send + Sync + 'static {
    /// Called once for each transition.
    fn on_change(&self, change: Change);
}

impl<F: Fn(Change) + Send + Sync + 'static> Listener for F {
    fn on_change(&self, change: Change) {
        self(change);
    }
}

/// Why a coroutine returned control to its resumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    /// It called `suspend`.
    Suspended,
    /// It was preempted.
    Preempted,
}

/// Why a thread lost its core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// It is about to make this blocking call, which no poller can wait for.
    Call(&'static str),
    /// It blocked in a system call that is not hooked.
    Asleep,
    /// It kept running in code that cannot be preempted.
    Unpreemptible,
}
