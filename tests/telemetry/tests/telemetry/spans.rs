use std::cell::Cell;
use std::collections::HashSet;
use std::rc::Rc;
use std::{io, thread};

use tambour::extract::{Extension, Path, Request};
use tambour::middleware::{RequestIdLayer, TimeoutLayer, TraceLayer};
use tambour::routing::get;
use tambour::{Body, Router, Service};
use tambour_services::{Latch, TEST_TIMEOUT, run_on_both_backends};
use tracing::{Level, Span, debug, debug_span, field, info, info_span};
use tracing_subscriber::filter::{EnvFilter, LevelFilter};
use tracing_subscriber::fmt::{self, format::FmtSpan};
use tracing_subscriber::prelude::*;

use crate::{LogBuffer, THREAD_BURST_SIZE, get_burst_size, run_burst};

fn init_plain_subscriber() -> LogBuffer {
    let log = LogBuffer::default();
    let builder = fmt::fmt()
        .without_time()
        .with_target(false)
        .with_ansi(false);
    builder.with_writer(log.get_writer_factory()).init();
    log
}

#[test]
fn each_request_of_a_burst_logs_from_its_own_spans_during_and_after_it() {
    run_on_both_backends(|| {
        // The runtime and some of its coroutines exist before the subscriber does.
        run_burst(10, |_, latch| latch.wait());
        let log = init_plain_subscriber();
        let handler = |Path(index): Path<usize>, Extension(latch): Extension<Latch>| {
            let _outer = info_span!("outer", index).entered();
            latch.wait();
            info_span!("inner", index).in_scope(|| info!("handled"));
        };
        let app = Router::new()
            .route("/{index}", get(handler))
            .layer((RequestIdLayer::new(), TraceLayer::new_for_http()));
        let app = tambour::routing::Route::new(app);
        for count in [get_burst_size(), 100, 1] {
            run_burst(count, |index, latch| {
                let request = Request::builder()
                    .uri(format!("/{index}"))
                    .header("x-request-id", format!("id{index}"))
                    .extension(latch.clone());
                assert_eq!(app.call(request.body(Body::empty()).unwrap()).status(), 200);
            });
            let text = log.take_text();
            let lines: HashSet<_> = text
                .lines()
                .map(|line| line.split(" latency=").next().unwrap())
                .collect();
            assert_eq!(text.lines().count(), 2 * count);
            for index in 0..count {
                let prefix =
                    format!(" INFO request{{method=GET path=\"/{index}\" id=\"id{index}\"}}:");
                for expected in [
                    format!("{prefix}outer{{index={index}}}:inner{{index={index}}}: handled"),
                    format!("{prefix} answered status=200"),
                ] {
                    assert!(lines.contains(&*expected), "no line `{expected}`");
                }
            }
        }
    });
}

#[test]
fn tasks_can_close_spans_that_another_thread_created() {
    run_on_both_backends(|| {
        let (log, closed, finished) = (init_plain_subscriber(), Latch::default(), Latch::default());
        let spawn_job = |index| {
            let (span, closed, finished) =
                (info_span!("job", index), closed.clone(), finished.clone());
            tambour::spawn(move || {
                span.entered().in_scope(|| closed.wait());
                finished.wait();
                info_span!("after", index).in_scope(|| info!("done"));
            })
        };
        closed.open();
        let tasks: Vec<_> = (0..THREAD_BURST_SIZE).map(spawn_job).collect();
        finished.wait_for_arrivals(tasks.len());
        finished.open();
        tasks.into_iter().for_each(|task| task.join().unwrap());
        assert_eq!(
            log.take_text().matches("}: done\n").count(),
            THREAD_BURST_SIZE
        );
    });
}

#[test]
fn scoped_tasks_and_timed_handlers_start_in_their_parents_span_and_spawned_tasks_do_not() {
    run_on_both_backends(|| {
        let log = init_plain_subscriber();
        let handler = || {
            tambour::scope(|scope| {
                scope.spawn(|| {
                    let _entered = info_span!("child").entered();
                    tambour::scope(|scope| drop(scope.spawn(|| info!("grandchild"))));
                });
            });
            tambour::spawn(|| info!("detached")).join().unwrap();
        };
        let trace_layer = TraceLayer::new_for_http().make_span_with(|_| info_span!("parent"));
        let app = Router::new()
            .route("/", get(handler))
            .layer((trace_layer, TimeoutLayer::new(TEST_TIMEOUT)));
        assert_eq!(
            tambour::test::TestClient::new(app).get("/").send().status(),
            200
        );
        let text = log.take_text();
        assert!(
            text.starts_with(" INFO parent:child: grandchild\n INFO detached\n"),
            "{text}"
        );
    });
}

/// Uses each kind of parent, field value and filter result.
fn emit_sample_spans() {
    struct ThreadBoundValue(Rc<Cell<u8>>);
    thread_local!(static TENANT: Cell<&'static str> = const { Cell::new("unset") });
    impl std::fmt::Debug for ThreadBoundValue {
        fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            write!(formatter, "{} {}", TENANT.get(), self.0.get())
        }
    }
    TENANT.set("acme");
    let error = io::Error::other("disk failed");
    let outer = info_span!(
        "verbose",
        flag = true,
        signed = -1,
        unsigned = 2_u64,
        wide = u128::MAX,
        float = 0.5,
        text = "a\"b",
        bytes = &b"xy"[..],
        error = &error as &dyn std::error::Error,
        debug = ?ThreadBoundValue(Rc::default()),
        late = field::Empty,
    );
    outer.record("late", 7);
    outer.in_scope(|| {
        // Only the layer with the `[verbose]` directive takes this span, and both take the event.
        let _detail = debug_span!("detail").entered();
        info!("for both layers");
        debug!("for one layer");
        info_span!(parent: None, "root").in_scope(|| info!("in a root span"));
        Span::current().in_scope(|| info!("in the current span"));
    });
    debug_span!("filtered_out").in_scope(|| info!("outside"));
    let child = info_span!(parent: &outer, "child");
    drop(outer);
    tracing::event!(parent: &child, Level::WARN, "with an explicit parent");
}

#[test]
fn a_task_beyond_the_registrys_capacity_logs_exactly_what_a_thread_does() {
    run_on_both_backends(|| {
        let (json_log, text_log) = (LogBuffer::default(), LogBuffer::default());
        let json_layer = fmt::layer()
            .json()
            .without_time()
            .with_span_events(FmtSpan::NEW | FmtSpan::CLOSE)
            .with_writer(json_log.get_writer_factory())
            .with_filter(EnvFilter::new("info,[verbose]=debug"));
        let text_layer = fmt::layer()
            .without_time()
            .with_writer(text_log.get_writer_factory())
            .with_filter(LevelFilter::INFO);
        tracing_subscriber::registry()
            .with(json_layer)
            .with(text_layer)
            .init();
        let take_output = || [json_log.take_text(), text_log.take_text()];
        thread::spawn(emit_sample_spans).join().unwrap();
        let expected = take_output();
        assert!(expected[0].contains("for one layer") && !expected[1].contains("for one layer"));

        const TASK_COUNT: usize = 4200;
        run_burst(TASK_COUNT, |index, latch| {
            drop(info_span!("filler"));
            if index + 1 == TASK_COUNT {
                latch.wait_for_arrivals(index);
                take_output();
                emit_sample_spans();
            }
            latch.wait();
        });
        assert_eq!(take_output(), expected);
    });
}
