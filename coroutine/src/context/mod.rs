//! What each coroutine owns: its stack, saved registers, thread-locals and state.

#[cfg(native)]
pub(crate) mod cpu_usage;
#[cfg(native)]
pub(crate) mod directory;
#[cfg(native)]
pub(crate) mod execution;
pub(crate) mod local;
#[cfg(native)]
pub(crate) mod overflow;
#[cfg(native)]
pub(crate) mod signal_queue;
#[cfg(native)]
pub(crate) mod stack;
pub(crate) mod state;
#[cfg(native)]
pub(crate) mod thread_state;
