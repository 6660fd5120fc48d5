//! Preemption, and the interface through which a scheduler runs preemptible coroutines.
//!
//! A *carrier* is an OS thread that runs coroutines. A *run* is one uninterrupted period of user
//! code on a carrier. The *monitor* thread samples each carrier's run state, and ends a run that
//! exceeds its time slice in one of two ways:
//!
//! - **Preemption.** It signals the carrier, whose handler switches out of the coroutine if that is
//!   at a safepoint.
//! - **Hand-off.** If the carrier is blocked or cannot be preempted, it retakes the scheduler's
//!   *core* from it, and the scheduler gives the core to another thread.

pub(crate) mod os_thread;
pub(crate) mod section;

#[cfg(native)]
pub(crate) mod carrier;
#[cfg(native)]
pub(crate) mod fiber;
#[cfg(native)]
pub(crate) mod handler;
#[cfg(native)]
mod interrupt;
#[cfg(native)]
pub(crate) mod monitor;
#[cfg(native)]
mod monitor_wakeup;
#[cfg(native)]
pub(crate) mod probe;
#[cfg(native)]
pub(crate) mod registration;
#[cfg(native)]
mod registry;
#[cfg(native)]
mod run_state;
#[cfg(native)]
mod safepoint;
#[cfg(native)]
pub(crate) mod setup;
#[cfg(native)]
pub(crate) mod signal;
#[cfg(native)]
pub(crate) mod switch;
#[cfg(native)]
pub(crate) mod thread_identity;
#[cfg(native)]
pub(crate) mod thread_lock;
#[cfg(native)]
mod thread_status;
#[cfg(native)]
mod unwind_table;

#[cfg(native)]
use std::sync::atomic;
