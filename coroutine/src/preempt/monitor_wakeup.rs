//! Parking the monitor while nothing runs, at no cost to a carrier.
//!
//! A carrier stores its run state and then loads `MONITOR_PARKED`, with no fence between the two.
//! The monitor compensates with time: it sets the flag, sleeps for one sample interval, samples all
//! carriers again, and parks only if none has run.

use crate::sys;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// 1 while the monitor is parked, or is about to park.
static MONITOR_PARKED: AtomicU32 = AtomicU32::new(0);

/// Called after a run begins.
#[inline]
pub(super) fn wake_monitor() {
    #[cold]
    fn wake_parked_monitor() {
        if MONITOR_PARKED.swap(0, Relaxed) == 1 {
            sys::futex_wake(&MONITOR_PARKED);
        }
    }
    if is_park_announced() {
        wake_parked_monitor();
    }
}

#[inline]
pub(super) fn is_park_announced() -> bool {
    MONITOR_PARKED.load(Relaxed) == 1
}

pub(super) fn set_park_announced(is_announced: bool) {
    MONITOR_PARKED.store(is_announced.into(), Relaxed);
}

/// Blocks unless a run has begun since the announcement.
pub(super) fn park_monitor() {
    sys::futex_wait(&MONITOR_PARKED, 1, None);
}
