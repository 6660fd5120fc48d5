//! The poller, and the state of each descriptor. This layer knows no core and no task.

pub(crate) mod event;
pub(crate) mod fd_state;
pub(crate) mod poller;
