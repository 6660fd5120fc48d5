//! A sleep that cancellation ends.

use super::cancellation::{Cancelled, is_cancelled};
use super::wait::{Wait, WaitOutcome};
use crate::util::monotonic_time::MonotonicTime;
use std::time::Duration;

/// Sleeps for `duration`, unless the caller's task is cancelled first. `std::thread::sleep` always
/// sleeps for its whole duration.
///
/// ```
/// use std::time::Duration;
///
/// let task = tambour_reactor::spawn(|| {
///     while tambour_reactor::sleep(Duration::from_secs(60)).is_ok() {
///         // periodic work
///     }
/// });
/// task.cancel();
/// task.join().unwrap();
/// ```
///
/// # Errors
/// [`Cancelled`] as soon as the task is cancelled, and immediately if it is already.
pub fn sleep(duration: Duration) -> Result<(), Cancelled> {
    let wait = Wait::new("sleep").until(MonotonicTime::now() + duration);
    while !is_cancelled() {
        if wait.cancellable().sleep() == WaitOutcome::TimedOut {
            return Ok(());
        }
    }
    Err(Cancelled)
}
