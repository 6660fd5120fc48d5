//! Dumps, accounts and detectors beside tokio.

use std::sync::Arc;
use std::time::Duration;

use tambour::coroutine::State;
use tambour::observe::{Finding, Observer, account};
use tambour::routing::get;
use tambour::{Router, block_on};
use tambour_services::{Latch, wait_for_value};
use tokio::sync::Notify;

use crate::support::*;

#[inline(never)]
fn wait_for_notification(notify: &Notify) {
    block_on(notify.notified());
}

#[test]
fn dump_and_account_show_the_route_and_caller_of_a_wait() {
    let notify = Arc::new(Notify::new());
    let handler_notify = notify.clone();
    let handler = move || {
        wait_for_notification(&handler_notify);
        let account = account().unwrap();
        let causes = account.parked_by_cause();
        let calls: Vec<_> = causes.iter().map(|(cause, _)| cause.call).collect();
        calls.contains(&"block_on").to_string()
    };
    let observer = Observer::new().unwrap();
    let app = Router::new().route("/waiting/{id}", get(handler));
    let server = TestServer::start_with(app, |server| server.observer(&observer));
    let stream = server.start_get("/waiting/1");
    let group = wait_for_value("the dump lists the wait", || {
        let dump = tambour::dump();
        let group = dump.groups().iter().find(|group| {
            let coroutine = &group.coroutines[0];
            coroutine.route == Some("/waiting/{id}")
                && coroutine.state == State::Syscall { call: "block_on" }
        });
        group.cloned()
    });
    let backtrace = group.backtrace.to_string();
    assert!(backtrace.contains("wait_for_notification"), "{backtrace}");
    assert_eq!(group.coroutines[0].on.to_string(), "");
    notify.notify_one();
    assert_response(stream, 200, "true");
}

/// Starts a tokio task that calls `occupy`, and returns the first finding about it.
fn detect_tokio_task(occupy: fn(&Latch), function_name: &str) -> Finding {
    let latch = Latch::default();
    let task_latch = latch.clone();
    let handler = move || {
        let latch = task_latch.clone();
        block_on(async { drop(tokio::spawn(async move { occupy(&latch) })) });
    };
    let observer = Observer::builder().hog_after(Duration::from_millis(50));
    let observer = observer.parked_after(Duration::MAX);
    let observer = observer.on_report(|_| {}).build().unwrap();
    let app = Router::new().route("/", get(handler));
    let server = TestServer::start_with(app, |server| server.observer(&observer));
    server.get("/");
    let report = wait_for_value("the task is reported", || {
        let mut reports = observer.reports().into_iter();
        reports
            .find(|report| matches!(report.finding, Finding::Parked { .. } | Finding::Hog { .. }))
    });
    latch.open();
    assert_eq!(report.route, Some("tokio::spawn"));
    let backtrace = report.backtrace.to_string();
    assert!(backtrace.contains(function_name), "{backtrace}");
    report.finding
}

#[test]
fn detectors_report_a_tokio_task_that_blocks() {
    run_isolated(|| {
        let finding = detect_tokio_task(Latch::wait, "Latch>::wait");
        assert!(matches!(finding, Finding::Parked { .. }));
    });
}

#[test]
fn detectors_report_a_tokio_task_that_computes() {
    run_isolated(|| {
        #[inline(never)]
        fn spin_in_tokio_task(latch: &Latch) {
            latch.spin();
            // Prevents a tail call, which would remove this frame.
            std::hint::black_box(latch);
        }
        let finding = detect_tokio_task(spin_in_tokio_task, "spin_in_tokio_task");
        assert!(matches!(finding, Finding::Hog { .. }));
    });
}

#[test]
fn idle_driver_is_not_reported() {
    run_isolated(|| {
        let latch = Latch::default();
        let handler_latch = latch.clone();
        let app = Router::new()
            .route("/start", get(|| block_on(async {})))
            .route("/wait", get(move || handler_latch.wait()));
        let observer = Observer::builder().parked_after(Duration::from_millis(50));
        let observer = observer.on_report(|_| {}).build().unwrap();
        let server = TestServer::start_with(app, |server| server.observer(&observer));
        server.get("/start");
        // The driver's wait begins first, so it would be reported no later than this one.
        let _stream = server.start_get("/wait");
        let routes = wait_for_value("the handler is reported", || {
            let reports = observer.reports().into_iter();
            let waits = reports.filter(|report| matches!(report.finding, Finding::Parked { .. }));
            let routes: Vec<_> = waits.filter_map(|report| report.route).collect();
            routes.contains(&"/wait").then_some(routes)
        });
        latch.open();
        assert!(!routes.concat().contains("tokio"), "{routes:?}");
    });
}
