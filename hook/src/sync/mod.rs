//! Hooks for futexes and for pthread's synchronization objects.

pub mod condvar;
pub mod contention;
pub mod futex;
mod glibc_layout;
mod kernel_owner;
pub mod mutex;
mod once;
pub mod rwlock;
pub mod semaphore;
