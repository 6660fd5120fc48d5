//! System calls for the runtime itself: they bypass the hooks and do not change `errno`.

#[cfg(native)]
pub(crate) mod allocator;
mod cpu;
mod diagnostic;
#[cfg(native)]
pub(crate) mod features;
mod mask;
#[cfg_attr(native, path = "native.rs")]
#[cfg_attr(not(native), path = "portable.rs")]
mod platform;
#[cfg(native)]
pub(crate) mod sigaction;
pub(crate) mod thread;
mod time;

pub use cpu::{fence_after_atomic, prefetch};
pub use diagnostic::print_diagnostic;
pub use mask::{ALL_SIGNALS, BLOCKABLE_SIGNALS, compute_mask, signal_bit};
pub use platform::*;
#[cfg(native)]
pub use sigaction::{read_mask, write_mask};
pub use thread::{ThreadStack, block_all_signals};
pub use time::{read_clock, to_timespec};
