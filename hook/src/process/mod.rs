//! Hooks for calls about processes, threads and loaded objects.

pub mod blocking;
mod child;
pub mod exec;
pub mod fork;
pub mod loader;
mod spawn;
pub mod thread;
pub mod thread_state;
