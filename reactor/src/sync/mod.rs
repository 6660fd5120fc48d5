//! Locking, parking and waking. This layer knows no task: it wakes through a [`waker::Waker`].

pub(crate) mod mutex;
pub(crate) mod park_state;
pub(crate) mod wait_table;
pub(crate) mod waker;

// The model checker compiles `park_state` against its own `atomic`.
use std::sync::atomic;
