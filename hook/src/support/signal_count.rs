//! Counts the application's signal handlers that have run on each thread or coroutine, which
//! distinguishes an `EINTR` that the application caused from one that preemption caused.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

thread_local! {
    // Atomic, because a signal handler writes them.
    static HANDLER_COUNT: AtomicUsize = const { AtomicUsize::new(0) };
    static LAST_RESTART_FLAG: AtomicBool = const { AtomicBool::new(false) };
}

#[inline]
pub fn get_handler_count() -> usize {
    HANDLER_COUNT.with(|count| count.load(Relaxed))
}

/// Whether the last handler had `SA_RESTART`.
pub fn get_last_restart_flag() -> bool {
    LAST_RESTART_FLAG.with(|flag| flag.load(Relaxed))
}

pub fn record_handler_call(has_restart_flag: bool) {
    LAST_RESTART_FLAG.with(|flag| flag.store(has_restart_flag, Relaxed));
    HANDLER_COUNT.with(|count| count.fetch_add(1, Relaxed));
}
