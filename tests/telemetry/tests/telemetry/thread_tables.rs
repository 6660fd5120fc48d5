use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use arc_swap::ArcSwap;
use tambour_services::{run_on_both_backends, wait_until};
use thread_local::ThreadLocal;

use crate::run_burst;

/// A thread's first use of `arc-swap` or `crossbeam-epoch` visits every other thread's entry, which
/// makes a larger burst slow without optimization.
const TASK_COUNT: usize = 4200;

#[test]
fn thread_local_crossbeam_epoch_and_arc_swap_are_right_during_and_after_a_burst() {
    static DESTROYED_COUNT: AtomicUsize = AtomicUsize::new(0);
    run_on_both_backends(|| {
        let (indexes, shared) = (ThreadLocal::<Cell<usize>>::new(), ArcSwap::from_pointee(0));
        let (mut deferred_count, mut old_values) = (0, Vec::new());
        for (round, count) in [TASK_COUNT, 100].into_iter().enumerate() {
            old_values.push(Arc::downgrade(&shared.load_full()));
            run_burst(count, |index, latch| {
                indexes.get_or_default().set(index);
                let (epoch_guard, value) = (crossbeam_epoch::pin(), shared.load());
                epoch_guard.defer(|| DESTROYED_COUNT.fetch_add(1, SeqCst));
                if index + 1 == count {
                    latch.wait_for_arrivals(index);
                    shared.store(Arc::new(round + 1));
                }
                latch.wait();
                assert_eq!((indexes.get().unwrap().get(), **value), (index, round));
                epoch_guard.flush();
            });
            deferred_count += count;
            wait_until("every deferred function has run", || {
                (0..100).for_each(|_| crossbeam_epoch::pin().flush());
                DESTROYED_COUNT.load(SeqCst) == deferred_count
            });
        }
        assert!(old_values.iter().all(|value| value.strong_count() == 0));
    });
}
