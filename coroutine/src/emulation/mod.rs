//! The kernel's per-thread interface, implemented for coroutines. The hooks call it.

pub(crate) mod current;
pub(crate) mod scheduler_mask;
pub(crate) mod target;
