//! Containers and value types that depend on no other layer.

pub(crate) mod cache_padded;
pub(crate) mod deque;
pub(crate) mod fd_table;
pub(crate) mod foreign_socket;
pub(crate) mod heap;
pub(crate) mod lazy_mapping;
pub(crate) mod monotonic_time;
pub(crate) mod runtime_id;
pub(crate) mod termination;
