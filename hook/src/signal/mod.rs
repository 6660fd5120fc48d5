//! Hooks for calls that handle, send or wait for signals.

mod handler;
pub mod mask;
pub mod send;
pub mod wait;
