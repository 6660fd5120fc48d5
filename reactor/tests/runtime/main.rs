//! The scheduler by itself. No hooks are linked, so std's blocking calls block the OS thread here.

mod cancellation;
mod fairness;
mod priorities;
mod sessions;
mod sockets;
#[path = "../support/mod.rs"]
mod support;
mod tasks;
