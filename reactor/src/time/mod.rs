//! Timers.

pub(crate) mod timers;
