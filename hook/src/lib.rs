//! libc's blocking calls, redefined to park the calling coroutine instead of its core.
//!
//! The definitions here are linked into the executable, so they replace libc's for std, for static
//! C code and for shared libraries alike. Outside a runtime coroutine each one forwards to libc.
//! Inside one, the caller sees what a thread would: the same result, `errno`, timeouts and partial
//! counts.
//!
//! Naming the crate links it. It is empty on targets without coroutines.
//!
//! ```
//! use std::{thread, time::Duration};
//! use tambour_hook as _;
//!
//! let runtime = tambour_reactor::Runtime::builder().workers(1).build()?;
//! let sleep = || thread::sleep(Duration::from_millis(50));
//! let tasks: Vec<_> = (0..100).map(|_| runtime.spawn(sleep)).collect();
//! for task in tasks {
//!     task.join().unwrap(); // they all sleep concurrently, on one thread
//! }
//! # Ok::<(), std::io::Error>(())
//! ```
#![cfg(native)]

// Each group imports only from the groups above it.
//
// Every hook has the safety contract of the libc function that it replaces. Within a hook,
// `original` is a closure that makes the application's call to libc with unchanged arguments.
//
// Hooks are `extern "C-unwind"`, because `pthread_cancel` and C++ exceptions unwind through libc,
// and an exception that leaves an `extern "C"` function aborts the process. The lint
// `invalid_runtime_symbol_definitions` protects std from definitions of `read`, `write` and `close`
// that it cannot call, and compares ABI strings exactly. `C-unwind` has the calling convention of
// `C`, and these hooks unwind only where glibc's definitions do, so the three allow the lint.
// `.ci/modes` checks the unwinding in each build mode.
mod support;

#[cfg(feature = "faults")]
pub mod fault;

mod io;
mod process;
mod signal;
mod sync;
mod time;

mod syscall;
#[cfg(target_pointer_width = "32")]
mod time64;

mod arch;
mod startup;

#[doc(hidden)]
pub use process::exec::record_raised_open_file_limit;
