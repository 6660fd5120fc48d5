//! Counting the computing tasks of a load group.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use tambour_reactor::{Runtime, scope, sleep, spawn};
use tambour_reactor::{count_computing_tasks, may_have_computing_tasks, set_load_group};
use tambour_services::{TEST_TIMEOUT, run_on_both_backends, wait_until};

#[test]
fn a_request_and_its_scoped_tasks_count_while_they_compute() {
    static IS_STOPPED: AtomicBool = AtomicBool::new(false);
    let spin = || {
        while !IS_STOPPED.load(SeqCst) {
            std::hint::spin_loop();
        }
    };
    run_on_both_backends(|| {
        let runtime = Runtime::builder().workers(1).build().unwrap();
        let request = runtime.spawn(move || {
            set_load_group(7);
            let detached = spawn(spin);
            scope(|scope| {
                scope.spawn(spin);
                spin();
            });
            detached.join().unwrap();
            let _ = sleep(TEST_TIMEOUT);
        });
        let expected_count = if cfg!(target_os = "linux") { 2 } else { 0 };
        wait_until("both compute", || {
            count_computing_tasks(7) == expected_count
        });
        assert!(may_have_computing_tasks());
        assert_eq!(count_computing_tasks(8), 0);
        IS_STOPPED.store(true, SeqCst);
        wait_until("none computes", || count_computing_tasks(7) == 0);
        assert!(!request.is_finished());
        request.cancel();
        request.join().unwrap();
        wait_until("the jobs end", || !may_have_computing_tasks());
    });
}
