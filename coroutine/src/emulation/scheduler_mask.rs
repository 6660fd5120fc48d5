//! Blocking signals on the schedulers' threads after they have started.
//!
//! A program that blocks a signal in its main thread and in every task expects it to stay pending,
//! for `sigwait`. Workers that inherited an earlier mask would take it, so they follow.

use crate::preempt::carrier::EXTRA_BLOCKED_SIGNALS;
use crate::preempt::monitor::MONITORED_CARRIERS;
use crate::preempt::signal::{PREEMPTION_SIGNAL_BIT, send_preemption_signal};
use crate::sys;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

const POLL_INTERVAL: Duration = Duration::from_micros(100);
const MAX_POLL_COUNT: usize = 10_000;

/// The signals that schedulers' threads block in addition to the mask they were configured with.
pub fn get_extra_blocked_signals() -> u64 {
    EXTRA_BLOCKED_SIGNALS.load(SeqCst)
}

/// Sets those signals, and waits until each other worker blocks them. No job may accept them.
pub fn set_extra_blocked_signals(signals: u64) {
    let signals = signals & sys::BLOCKABLE_SIGNALS & !PREEMPTION_SIGNAL_BIT;
    EXTRA_BLOCKED_SIGNALS.store(signals, SeqCst);
    let own_tid = sys::gettid();
    for record in MONITORED_CARRIERS.iter() {
        let carrier = &record.carrier;
        let is_outdated = || {
            let missing_signals =
                signals & get_extra_blocked_signals() & !carrier.signal_mask.load(Relaxed);
            carrier.belongs_to_scheduler() && carrier.thread_id() != own_tid && missing_signals != 0
        };
        for _ in (0..MAX_POLL_COUNT).take_while(|_| is_outdated()) {
            // This only ends the worker's poll, after which it refreshes its mask.
            if !carrier.is_running() {
                send_preemption_signal(carrier.thread_id());
            }
            sys::futex_wait(&AtomicU32::new(0), 0, Some(POLL_INTERVAL));
        }
    }
}
