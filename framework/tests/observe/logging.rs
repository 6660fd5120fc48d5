//! Panics and errors in the log, and a log that cannot be written.

use std::io::{self, Write};
use std::sync::Mutex;

use tambour::extract::{Path, Request};
use tambour::middleware::{CorsLayer, Next, RequestIdLayer, TimeoutLayer, TraceLayer, from_fn};
use tambour::routing::get;
use tambour::{BoxError, Router};
use tambour_services::{Latch, TEST_TIMEOUT, run_on_both_backends, wait_for_value, wait_until};

use crate::TestServer;

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct LogWriter;

impl Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Installs a global subscriber whose lines [`find_lines`] searches.
pub fn capture_log() {
    let builder = tracing_subscriber::fmt().without_time().with_ansi(false);
    builder.with_writer(|| LogWriter).init();
}

pub fn find_lines(fragments: &[&str]) -> Vec<String> {
    let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
    log.lines()
        .filter(|line| fragments.iter().all(|fragment| line.contains(fragment)))
        .map(str::to_owned)
        .collect()
}

#[track_caller]
pub fn wait_for_line(fragments: &[&str]) -> String {
    wait_for_value(&format!("the log has {fragments:?}"), || {
        find_lines(fragments).pop()
    })
}

fn panic_with_path(Path(text): Path<String>) {
    panic!("no user {text}");
}

#[test]
fn a_panic_passes_through_the_outer_layers_as_a_500() {
    run_on_both_backends(|| {
        capture_log();
        let panic_in_layer = from_fn(|_: Request, _: Next| -> () { panic!("no user layer") });
        let app = Router::new()
            .route("/plain/{text}", get(panic_with_path))
            .route(
                "/timed/{text}",
                get(panic_with_path).layer(TimeoutLayer::new(TEST_TIMEOUT)),
            )
            .route("/layered/{text}", get(|| ()).layer(panic_in_layer))
            .layer((
                RequestIdLayer::new(),
                TraceLayer::new_for_http(),
                CorsLayer::permissive(),
            ));
        let server = TestServer::start(app, None);
        for (path, id) in [
            ("/plain/a", "a"),
            ("/timed/b", "b"),
            ("/layered/c", "layer"),
        ] {
            let request = format!(
                "GET {path} HTTP/1.0\r\nOrigin: https://a.test\r\nX-Request-Id: {id}\r\n\r\n"
            );
            let response = io::read_to_string(server.send_raw(&request)).unwrap();
            assert!(
                response.starts_with("HTTP/1.1 500")
                    && response.contains("access-control-allow-origin: *\r\n")
                    && response.contains(&format!("x-request-id: {id}\r\n"))
                    && !response.contains("no user"),
                "{response}"
            );
            let id_field = format!("id=\"{id}\"");
            wait_for_line(&["ERROR", &id_field, "answered status=500"]);
            wait_for_line(&[
                "ERROR",
                &id_field,
                &format!("GET {path}: panicked: no user {id}"),
            ]);
        }
    });
}

#[test]
fn an_error_is_logged_with_its_sources_and_its_request_id() {
    #[derive(Debug)]
    struct QueryError(io::Error);
    impl std::fmt::Display for QueryError {
        fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("db error")
        }
    }
    impl std::error::Error for QueryError {
        fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
            Some(&self.0)
        }
    }
    let create_error = || QueryError(io::Error::other("no table\n\"users\""));
    run_on_both_backends(|| {
        capture_log();
        let stream_error = move |_: &mut dyn Write| Err(io::Error::other(create_error()));
        let app = Router::new()
            .route("/boxed", get(move || BoxError::from(create_error())))
            .route("/io", get(move || io::Error::other(create_error())))
            .route("/stream", get(move || tambour::Body::stream(stream_error)))
            .layer((RequestIdLayer::new(), TraceLayer::new_for_http()));
        let server = TestServer::start(app, None);
        for path in ["/boxed", "/io", "/stream"] {
            let _request = server.send_get(path);
            wait_for_line(&[path, " id=", "tambour: ", r#"db error: no table\n"users""#]);
        }
    });
}

#[test]
fn a_blocked_subscriber_stops_no_response_and_dropped_messages_are_counted() {
    const REQUEST_COUNT: usize = 400;
    run_on_both_backends(|| {
        let latch = Latch::default();
        let writer_latch = latch.clone();
        let create_writer = move || {
            writer_latch.wait();
            LogWriter
        };
        tracing_subscriber::fmt().with_writer(create_writer).init();
        let fail = || io::Error::other("x".repeat(15_000));
        let server = TestServer::start(Router::new().route("/", get(fail)), None);
        for _ in 0..REQUEST_COUNT {
            assert_eq!(server.get("/").0, 500);
        }
        latch.open();
        let notice = wait_for_line(&["dropped ", " log messages"]);
        let count_text = notice.split("dropped ").nth(1).unwrap().split(' ').next();
        let dropped_count: usize = count_text.unwrap().parse().unwrap();
        wait_until("every other message is written", || {
            find_lines(&["handler failed"]).len() + dropped_count == REQUEST_COUNT
        });
    });
}

#[test]
fn client_text_in_a_panic_is_never_a_line_or_a_terminal_escape_of_its_own() {
    let outputs = run_on_both_backends(|| {
        let panic_in_task =
            |path: Path<String>| drop(tambour::spawn(|| panic_with_path(path)).join());
        let catch_panic =
            |path: Path<String>| drop(std::panic::catch_unwind(|| panic_with_path(path)));
        let app = Router::new()
            .route("/handler/{text}", get(panic_with_path))
            .route("/task/{text}", get(panic_in_task))
            .route("/caught/{text}", get(catch_panic));
        let server = TestServer::start(app, None);
        for name in ["handler", "task", "caught"] {
            server.get(&format!("/{name}/{name}%0Aforged%1B[2J"));
        }
        let _ = std::thread::spawn(|| panic!("first line\nsecond line")).join();
        tambour_reactor::log::flush(std::time::Instant::now() + TEST_TIMEOUT);
    });
    for output in outputs {
        assert!(
            !output.contains("\nforged") && !output.contains('\x1b'),
            "{output}"
        );
        for name in ["handler", "task", "caught"] {
            let is_report = |line: &str| {
                line.starts_with("tambour: panicked at framework/tests/observe/logging.rs:")
                    && line.ends_with(&format!(r"no user {name}\nforged\u{{1b}}[2J"))
            };
            assert!(output.lines().any(is_report), "{output}");
        }
        assert!(output.contains(":\nfirst line\nsecond line\n"), "{output}");
    }
}

#[test]
fn a_tasks_panic_reaches_the_subscriber_once_in_its_span_whatever_the_hook() {
    run_on_both_backends(|| {
        static HOOK_MESSAGES: Mutex<Vec<String>> = Mutex::new(Vec::new());
        let set_own_hook = || {
            std::panic::set_hook(Box::new(|info| {
                HOOK_MESSAGES
                    .lock()
                    .unwrap()
                    .extend(info.payload_as_str().map(str::to_owned));
            }));
        };
        let panic_in_scope = |message: &'static str| {
            let _entered = tracing::info_span!("parent").entered();
            tambour::scope(|scope| scope.spawn(|| panic!("{message}")).join().unwrap_err());
        };
        capture_log();
        set_own_hook();
        panic_in_scope("hook set before the runtime");
        set_own_hook();
        panic_in_scope("hook set after the runtime");
        drop(std::panic::take_hook());
        let messages = HOOK_MESSAGES.lock().unwrap();
        assert_eq!(messages.len(), 2);
        for message in messages.iter() {
            wait_for_line(&["ERROR parent: tambour: ", "panicked", message]);
            assert_eq!(find_lines(&[message]).len(), 1);
        }
    });
}

#[test]
fn a_full_standard_error_pipe_stops_no_response() {
    run_on_both_backends(|| {
        let app = Router::new().route("/{text}", get(panic_with_path));
        let server = TestServer::start(app, None);
        assert_eq!(server.get("/first").0, 500);
        let (_unread, pipe) = io::pipe().unwrap();
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&pipe), libc::STDERR_FILENO) };
        // Several times what a pipe holds.
        let path = format!("/{}", "x".repeat(10_000));
        assert!((0..30).all(|_| server.get(&path).0 == 500));
    });
}
