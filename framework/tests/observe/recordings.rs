//! Traces and profiles.

use std::collections::HashMap;
use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tambour::Router;
use tambour::observe::Stacks;
use tambour::routing::get;
use tambour_services::{Latch, wait_for_value, wait_until};

use crate::{
    LATCH_WAIT, TestServer, build_observed_runtime, create_quiet_builder, millis, with_clones,
};

/// Runs `record` while `paths` are requested over and over.
fn record_under_load<T>(server: &TestServer, paths: &[&str], record: impl FnOnce() -> T) -> T {
    struct OpenOnDrop(Latch);
    impl Drop for OpenOnDrop {
        fn drop(&mut self) {
            self.0.open();
        }
    }
    let done = Latch::default();
    thread::scope(|scope| {
        let _open = OpenOnDrop(done.clone());
        for path in paths {
            scope.spawn(|| {
                while !done.is_open() {
                    server.get(path);
                }
            });
        }
        record()
    })
}

#[test]
fn a_trace_has_each_coroutines_states_in_order() {
    let observer = create_quiet_builder().build().unwrap();
    let app = Router::new().route("/say/\"{word}", get(|| thread::sleep(millis(2))));
    let server = TestServer::start(app, Some(&observer));
    let events = record_under_load(&server, &["/say/\"a", "/say/\"b"], || {
        wait_for_value("a whole request", || {
            let (trace, mut file) = (observer.trace(millis(100)), Vec::new());
            trace.write_to(&mut file).unwrap();
            let file: Value = serde_json::from_slice(&file).unwrap();
            let mut events = file["traceEvents"].as_array().unwrap().clone();
            events.retain(|event| event["ph"] == "X");
            assert_eq!((events.len(), trace.dropped()), (trace.recorded(), 0));
            let has_several =
                |state: &str| events.iter().filter(|event| event["cat"] == state).count() > 2;
            ["running", "parked", "ready"]
                .into_iter()
                .all(has_several)
                .then_some(events)
        })
    });
    let mut end_times = HashMap::new();
    for event in &events {
        let nanos = |key: &str| (event[key].as_f64().unwrap() * 1000.0).round() as u64;
        let previous_end =
            end_times.insert(event["tid"].as_u64().unwrap(), nanos("ts") + nanos("dur"));
        assert!(
            previous_end.is_none_or(|previous_end| previous_end <= nanos("ts")),
            "{event} overlaps"
        );
    }
    let has_event = |state: &str, name: &str| {
        events.iter().any(|event| {
            event["cat"] == state
                && event["name"].as_str().unwrap().contains(name)
                && event["args"]["route"] == "/say/\"{word}"
        })
    };
    assert!(
        has_event("running", "/say/")
            && has_event("parked", "sleep")
            && has_event("ready", "ready")
    );
}

#[test]
fn spans_that_overflow_the_ring_buffer_are_counted() {
    const YIELD_COUNT: usize = 50_000;
    let observer = create_quiet_builder().build().unwrap();
    let runtime = build_observed_runtime(&observer);
    let registry = observer.as_ref();
    registry.set_tracing(true);
    runtime
        .spawn(|| (0..YIELD_COUNT).for_each(|_| tambour::yield_now()))
        .join()
        .unwrap();
    let mut retained = 0;
    let dropped = registry.drain_spans(|_| retained += 1) as usize;
    assert!(
        dropped > 0 && retained + dropped >= 2 * YIELD_COUNT,
        "{retained} and {dropped}"
    );
}

#[inline(never)]
fn compute_briefly() {
    let start = Instant::now();
    while black_box(start.elapsed()) < Duration::from_micros(400) {}
}

#[inline(never)]
fn sleep_briefly() {
    thread::sleep(millis(3));
    black_box(());
}

fn sum_time_in(stacks: &Stacks, route: &str, function: &str) -> Duration {
    let is_match =
        |stack: &str| stack.starts_with(&format!("{route};")) && stack.contains(function);
    stacks
        .iter()
        .filter(|(stack, _)| is_match(stack))
        .map(|(_, time)| time)
        .sum()
}

#[test]
fn a_profile_finds_handlers_shorter_than_a_slice_and_tells_computing_from_waiting() {
    let observer = create_quiet_builder().build().unwrap();
    let app = Router::new()
        .route("/compute", get(compute_briefly))
        .route("/sleep", get(sleep_briefly));
    let server = TestServer::start(app, Some(&observer));
    let profile = record_under_load(&server, &["/compute", "/sleep"], || {
        wait_for_value("samples of both", || {
            let profile = observer.profile(millis(200));
            let computed = sum_time_in(&profile.on_cpu, "/compute", "compute_briefly");
            let waited = sum_time_in(&profile.off_cpu, "/sleep", "sleep_briefly");
            (computed > millis(10) && waited > millis(10)).then_some(profile)
        })
    });
    assert_eq!(
        sum_time_in(&profile.off_cpu, "/compute", "compute_briefly"),
        millis(0)
    );
    assert_eq!(
        sum_time_in(&profile.on_cpu, "/sleep", "compute_briefly"),
        millis(0)
    );
    assert!(
        profile
            .on_cpu
            .flame_graph("CPU")
            .contains("compute_briefly")
    );
    assert!(
        profile.off_cpu.to_string().contains("sleep] "),
        "{}",
        profile.off_cpu
    );
}

#[test]
fn a_wait_that_outlasts_the_profile_counts_for_the_profiles_duration() {
    let (observer, latch) = (create_quiet_builder().build().unwrap(), Latch::default());
    let runtime = build_observed_runtime(&observer);
    let task = runtime.spawn(with_clones!(latch => latch.wait()));
    thread::sleep(millis(300));
    wait_until("the wait", || {
        let start = Instant::now();
        let waited = sum_time_in(
            &observer.profile(millis(50)).off_cpu,
            "(no route)",
            LATCH_WAIT,
        );
        assert!(waited <= start.elapsed() + millis(4));
        waited >= millis(45)
    });
    latch.open();
    task.join().unwrap();
}
