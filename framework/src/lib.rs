//! A thread-per-core HTTP server framework for plain blocking handlers.
//!
//! Write a handler as you would for a thread, with any blocking crate. Each runs in a coroutine: a
//! call that would block parks that request and not its core, and a CPU-bound handler is preempted.
//! Build a [`Router`] and give it to a [`Server`]; [`Runtime`] and [`spawn`] work without HTTP too.
//!
//! ```
//! use std::{io, thread, time::Duration};
//! use tambour::{Router, Server, extract::Path, routing::get};
//!
//! fn sleep(Path(ms): Path<u64>) -> String {
//!     thread::sleep(Duration::from_millis(ms)); // parks this request only
//!     format!("slept {ms} ms")
//! }
//!
//! fn main() -> io::Result<()> {
//!     let server = Server::bind("127.0.0.1:0")?;
//!     println!("http://{}/sleep/100", server.local_addr()?);
//! #   server.handle().shutdown();
//!     server.serve(Router::new().route("/sleep/{ms}", get(sleep)))
//! }
//! ```

// The hooks are linked only if something names their crate.
use tambour_hook as _;
// `debuginfo` replaces it, and cargo cannot drop a dependency when a feature is on.
#[cfg(feature = "debuginfo")]
use elf as _;
use tambour_reactor::log;

pub mod body;
mod limiter;
pub mod observe;
mod proto;
mod refusal;
mod request;
mod server;
mod timed_out;
#[cfg(feature = "tokio")]
mod tokio;
#[cfg(feature = "tower")]
pub mod tower;
mod transport;

pub use body::{Body, Bytes};
pub use http;
pub use limiter::semaphore::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
pub use observe::dump;
pub use proto::upgrade;
pub use server::{Server, ServerHandle, TcpServer, UdpServer};
pub use tambour_reactor::{
    Builder, Cancelled, Handle, JoinHandle, PreemptionGuard, Priority, Runtime, Scope,
    ScopedJoinHandle, abort_io_on_cancel, hold_preemption, is_cancelled, lock_os_thread, scope,
    sleep, spawn, task, wait_any, yield_now,
};
#[cfg(feature = "tokio")]
pub use tokio::{block_on, wait_for_cancellation};
#[cfg(feature = "tls")]
pub use transport::tls;

// That is `fault`, on the targets that have hooks.
#[cfg(feature = "faults")]
#[allow(unused_imports)]
pub use tambour_hook::*;

pub mod coroutine {
    //! Bare coroutines, which need no runtime, and the listener interface for observing any
    //! coroutine's state.

    pub use tambour_reactor::coroutine::{Change, Coroutine, Listener, State};
}

#[doc(hidden)]
pub use proto::common::{Incoming, Reply, RequestContext};

pub mod extract;
pub mod handler;
pub mod middleware;
#[cfg(feature = "openapi")]
pub mod openapi;
pub mod response;
pub mod routing;
#[cfg(feature = "fs")]
pub mod services;
pub mod test;

pub use extract::{Extension, Form, Json, RequestExt, RequestPartsExt};
pub use routing::{Router, Service};
#[cfg(feature = "headers")]
pub use {extract::TypedHeader, headers};

/// Any error. A handler that returns one logs it and answers 500.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The README's example compiles as a test.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

/// The guide's examples run as tests.
#[cfg(all(doctest, feature = "fs", feature = "openapi"))]
#[doc = include_str!("../../docs/guide.md")]
struct Guide;

/// So do the examples of cancellation.
#[cfg(doctest)]
#[doc = include_str!("../../docs/cancellation.md")]
#[doc = include_str!("../../docs/scheduling.md")]
struct Cancellation;
