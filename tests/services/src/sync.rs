//! Synchronization for tests, which wait for a state and never for a duration.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// How long a test waits before it reports a hang.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Polls `condition` until it is true.
///
/// # Panics
/// After [`TEST_TIMEOUT`], with `description` in the message.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}

/// Polls `find_value` until it returns a value.
///
/// # Panics
/// After [`TEST_TIMEOUT`], with `description` in the message.
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut find_value: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        if let Some(value) = find_value() {
            return value;
        }
        assert!(
            Instant::now() < deadline,
            "timed out after {TEST_TIMEOUT:?} waiting until {description}"
        );
        thread::sleep(POLL_INTERVAL);
    }
}

/// A one-shot flag that any number of threads or tasks can wait for. Clones share the flag.
#[derive(Clone, Default)]
pub struct Latch(Arc<LatchState>);

/// Aligned, because the scheduler treats a pointer near a contended lock as a reference to that
/// lock, and a pointer to one latch must not count as a reference to another.
#[derive(Default)]
#[repr(align(512))]
struct LatchState {
    is_open: AtomicBool,
    arrival_count: AtomicUsize,
    mutex: Mutex<()>,
    opened: Condvar,
}

impl Latch {
    /// Whether [`open`](Self::open) was called.
    pub fn is_open(&self) -> bool {
        self.0.is_open.load(SeqCst)
    }

    /// Releases every current and future waiter.
    pub fn open(&self) {
        self.0.is_open.store(true, SeqCst);
        // A waiter holds the mutex from its check of `is_open` until it sleeps.
        drop(self.0.mutex.lock());
        self.0.opened.notify_all();
    }

    /// Blocks on a `Condvar` until the latch is open. Not inlined, so that backtraces name it.
    #[inline(never)]
    pub fn wait(&self) {
        self.0.arrival_count.fetch_add(1, SeqCst);
        let guard = self.0.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        drop(self.0.opened.wait_while(guard, |()| !self.is_open()));
    }

    /// Uses the CPU until the latch is open. Not inlined, so that backtraces name it.
    #[inline(never)]
    pub fn spin(&self) {
        self.0.arrival_count.fetch_add(1, SeqCst);
        while !self.is_open() {
            std::hint::spin_loop();
        }
    }

    /// How many calls of [`wait`](Self::wait) and [`spin`](Self::spin) have begun.
    pub fn get_arrival_count(&self) -> usize {
        self.0.arrival_count.load(SeqCst)
    }

    /// Waits until [`get_arrival_count`](Self::get_arrival_count) reaches `count`.
    #[track_caller]
    pub fn wait_for_arrivals(&self, count: usize) {
        wait_until(&format!("{count} callers reach the latch"), || {
            self.get_arrival_count() >= count
        });
    }

    /// An address that all clones share, for a test that parks on the runtime's wait table.
    pub fn get_address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}
