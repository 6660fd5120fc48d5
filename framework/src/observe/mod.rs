//! Inspecting a running server, with no change to its handlers.
//!
//! [`dump`] needs no set-up: it lists every live coroutine with its backtrace. An [`Observer`],
//! given to a server or a runtime, adds accounts, metrics, detectors, traces and profiles.
//!
//! ```
//! use std::{thread, time::Duration};
//! use tambour::observe::{self, Observer};
//!
//! let observer = Observer::new()?;
//! let runtime = tambour::Runtime::builder().observer(&observer).build()?;
//! let task = runtime.spawn(|| {
//!     thread::sleep(Duration::from_millis(5));
//!     if let Some(account) = observe::account() {
//!         println!("{account}");
//!     }
//! });
//! println!("{}", tambour::dump());
//! task.join().unwrap();
//! assert!(observer.metrics().contains("tambour_parked_seconds_total"));
//! # std::io::Result::Ok(())
//! ```

mod backtrace;
mod builder;
#[cfg(feature = "dashboard")]
mod dashboard;
mod detectors;
mod dump;
mod frame_origin;
mod metrics;
mod observer;
mod profile;
mod report;
mod signal;
#[cfg(any(all(test, native), not(feature = "debuginfo")))]
mod symbol_table;
mod totals;
mod trace;

pub use backtrace::{Backtrace, Frame};
pub use builder::ObserverBuilder;
pub use dump::{Dump, Group, dump};
pub use observer::Observer;
pub use profile::{Profile, Stacks};
pub use report::{Finding, Report};
pub use signal::dump_on_signal;
pub use tambour_reactor::coroutine::Stall;
pub use tambour_reactor::metrics::{
    Account, Histogram, TaskSnapshot, WaitCause, WaitTarget, account,
};
pub use totals::{RouteTotals, Totals};
pub use trace::Trace;

pub use crate::timed_out::TimedOutHandler;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Displayed as the route of work that has none, such as a spawned task.
const NO_ROUTE: &str = "(no route)";

/// No panic leaves this module's data inconsistent.
fn lock_ignoring_poison<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
