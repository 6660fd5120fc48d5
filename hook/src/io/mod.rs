//! Hooks for calls on descriptors.

mod connection;
mod dispatch;
pub mod epoll;
pub mod fd_tracking;
mod file;
pub mod fortified;
pub mod message_batch;
pub mod poll;
pub mod random;
pub mod read_write;
mod splice;
mod transfer;
