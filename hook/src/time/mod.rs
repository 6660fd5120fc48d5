//! Hooks for calls that wait only for time to pass.

pub mod cpu_clock;
pub mod sleep;
