use std::thread;

use tambour::coroutine::{Change, Coroutine, Listener, State};
use tambour::observe::{Finding, Observer, Report, Stall, WaitTarget};
use tambour::routing::get;
use tambour::{Router, Runtime};
use tambour_reactor::coroutine::sys::syscall;
use tambour_services::{Latch, wait_for_value};

use crate::{
    LATCH_WAIT, TestServer, build_observed_runtime, create_quiet_builder, has_frame, millis,
    with_clones,
};

fn wait_for_report(observer: &Observer, predicate: impl Fn(Finding) -> bool) -> Report {
    wait_for_value("a report", || {
        observer
            .reports()
            .into_iter()
            .find(|report| predicate(report.finding))
    })
}

/// The findings so far. An injected illegal transition marks the point that the detectors have reached.
fn collect_findings(observer: &Observer) -> Vec<Finding> {
    let is_marker = |finding| {
        matches!(
            finding,
            Finding::IllegalChange {
                from: State::Error,
                ..
            }
        )
    };
    let (from, to) = (State::Error, State::Error);
    observer.state_checker().on_change(Change {
        id: 0,
        label: Some("mark"),
        from,
        to,
    });
    wait_for_report(observer, is_marker);
    let all = observer.reports().into_iter().map(|report| report.finding);
    all.filter(|&finding| !is_marker(finding)).collect()
}

#[test]
fn a_long_wait_is_reported_once_with_its_backtrace() {
    let observer = create_quiet_builder()
        .parked_after(millis(40))
        .report_every(millis(0))
        .build()
        .unwrap();
    let (runtime, latch) = (build_observed_runtime(&observer), Latch::default());
    let task = runtime.spawn(with_clones!(latch => latch.wait()));
    let is_parked = |finding| matches!(finding, Finding::Parked { .. });
    let report = wait_for_value("a report", || {
        observer
            .reports()
            .into_iter()
            .find(|report| is_parked(report.finding))
    });
    let Finding::Parked { cause, time } = report.finding else {
        unreachable!()
    };
    assert!(
        cause.call == "futex" && matches!(cause.on, WaitTarget::Lock(_)) && time >= millis(40),
        "{report}"
    );
    assert!(report.to_string().contains(LATCH_WAIT), "{report}");
    thread::sleep(millis(100));
    assert_eq!(
        collect_findings(&observer)
            .into_iter()
            .filter(|&finding| is_parked(finding))
            .count(),
        1
    );
    latch.open();
    task.join().unwrap();
}

#[test]
fn a_coroutine_that_is_never_resumed_is_reported() {
    let observer = create_quiet_builder()
        .starved_after(millis(40))
        .build()
        .unwrap();
    let builder = Runtime::builder().workers(1).observer(&observer);
    let (runtime, latch) = (
        builder.slice(millis(3_600_000)).build().unwrap(),
        Latch::default(),
    );
    let starved =
        runtime.spawn(with_clones!(latch => while !latch.is_open() { tambour::yield_now() }));
    let hog = runtime.spawn(with_clones!(latch => latch.spin()));
    wait_for_report(
        &observer,
        |finding| matches!(finding, Finding::NeverResumed { time } if time >= millis(40)),
    );
    latch.open();
    [starved, hog]
        .into_iter()
        .for_each(|task| task.join().unwrap());
}

#[test]
fn a_hog_is_reported_with_its_backtrace() {
    let observer = create_quiet_builder()
        .hog_after(millis(40))
        .report_every(millis(0))
        .build()
        .unwrap();
    let (runtime, latch) = (build_observed_runtime(&observer), Latch::default());
    let task = runtime.spawn(with_clones!(latch => latch.spin()));
    let report = wait_for_report(
        &observer,
        |finding| matches!(finding, Finding::Hog { time } if time >= millis(40)),
    );
    assert!(has_frame(&report.backtrace, "spin"), "{report}");
    latch.open();
    task.join().unwrap();
}

#[test]
fn a_hand_off_is_reported_with_its_reason_and_route() {
    let observer = create_quiet_builder()
        .report_every(millis(0))
        .build()
        .unwrap();
    let latch = Latch::default();
    let sleep_unhooked = || {
        let time = libc::timespec {
            tv_sec: 0,
            tv_nsec: 100_000_000,
        };
        // SAFETY: a valid time, and no remainder.
        let _ = unsafe { syscall(libc::SYS_nanosleep, [&raw const time as usize]) };
    };
    let app = Router::new()
        .route("/sync", get(|| tempfile::tempfile()?.sync_all()))
        .route("/raw", get(sleep_unhooked))
        .route(
            "/unpreemptible",
            get(with_clones!(latch => {
                let _guard = tambour::hold_preemption();
                latch.spin();
            })),
        );
    let server = TestServer::start(app, Some(&observer));
    for (route, expected) in [
        ("/sync", Stall::Call("fsync")),
        ("/raw", Stall::Asleep),
        ("/unpreemptible", Stall::Unpreemptible),
    ] {
        let _request = server.send_get(route);
        let is_match = |report: &Report| {
            matches!(report.finding, Finding::HandOff { worker: 0, why } if why == expected)
                && report.route == Some(route)
        };
        wait_for_value(route, || observer.reports().into_iter().find(is_match));
    }
    latch.open();
    assert!(observer.totals().hand_offs.iter().all(|&count| count > 0));
}

#[test]
fn a_double_resume_is_reported() {
    let observer = create_quiet_builder().build().unwrap();
    let (from, to) = (State::Running, State::Running);
    observer.state_checker().on_change(Change {
        id: 7,
        label: None,
        from,
        to,
    });
    assert_eq!(
        wait_for_report(&observer, |finding| finding
            == Finding::IllegalChange { from, to })
        .coroutine,
        7
    );
}

#[test]
fn reports_are_rate_limited_and_the_rest_are_counted() {
    let observer = create_quiet_builder()
        .report_every(millis(500))
        .build()
        .unwrap();
    let change = Change {
        id: 1,
        label: None,
        from: State::Running,
        to: State::Running,
    };
    let mut injected_count = 0;
    let reports = wait_for_value("a second report", || {
        (0..5).for_each(|_| observer.state_checker().on_change(change));
        injected_count += 5;
        Some(observer.reports()).filter(|reports| reports.len() >= 2)
    });
    assert!(reports[1].at.duration_since(reports[0].at).unwrap() >= millis(250));
    assert!(reports[0].suppressed == 0 && (1..injected_count).contains(&reports[1].suppressed));
}

/// Together the waits, the time in the queue and the computing each exceed their threshold.
#[test]
fn healthy_work_triggers_no_detector() {
    let threshold = millis(1500);
    let observer = create_quiet_builder()
        .parked_after(threshold)
        .starved_after(threshold)
        .hog_after(threshold)
        .build()
        .unwrap();
    let builder = Runtime::builder().workers(1).observer(&observer);
    let runtime = builder.slice(threshold).build().unwrap();
    let (start, duration) = (std::time::Instant::now(), millis(2200));
    let tasks = [
        runtime.spawn(move || {
            while start.elapsed() < duration {
                thread::sleep(millis(50))
            }
        }),
        runtime.spawn(move || {
            while start.elapsed() < duration {
                let burst_start = std::time::Instant::now();
                while burst_start.elapsed() < millis(20) {}
                tambour::yield_now();
                thread::sleep(millis(1));
            }
        }),
    ];
    let mut bare = Coroutine::new(tambour::yield_now)
        .unwrap()
        .listener(observer.state_checker());
    while bare.resume() != State::Complete {}
    tasks.into_iter().for_each(|task| task.join().unwrap());
    assert_eq!(collect_findings(&observer), []);
}
