//! Runs futures in coroutines, on real tokio runtimes that the workers drive.

mod block_on;
mod cancellation;
mod context;
mod driver;
mod parker;

pub use block_on::block_on;
pub use cancellation::wait_for_cancellation;
pub(crate) use context::check_caller_can_block;
pub(crate) use driver::{IDLE_DRIVER_LABEL, SPAWNED_TASK_LABEL};
#[cfg(feature = "tower")]
pub(crate) use {block_on::block_on_with, context::run_in_context, parker::Parker};
