//! Every test body runs on OS threads and in coroutines, and both must give the expected result.
#![cfg(native)]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "the tests call libc as C code would"
)]

use tambour_hook as _;

mod abort;
mod cancellation;
mod connections;
mod descriptors;
mod files;
mod harness;
mod locks;
mod messages;
mod multiplexing;
mod processes;
mod random;
mod signals;
mod sockets;
mod thread;
mod thread_signals;
mod thread_state;
mod time;
mod timeouts;
