//! One test, since the subscriber is the whole process's.

use std::io::{self, Write};
use std::sync::{Arc, Barrier, Mutex};

use tambour::extract::Path;
use tambour::middleware::{RequestIdLayer, TimeoutLayer, TraceLayer};
use tambour::routing::get;
use tambour::{Router, test::TestClient};

use crate::TEST_TIMEOUT;
use crate::wire::{TestServer, read_response};

static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct ToLog;

impl Write for ToLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn lines_with(text: &str) -> Vec<String> {
    let log = String::from_utf8(LOG.lock().unwrap().clone()).unwrap();
    log.lines()
        .filter(|line| line.contains(text))
        .map(str::to_owned)
        .collect()
}

/// Handlers that log after `count` of them are in flight.
fn meeting(count: usize) -> Router {
    let all = Arc::new(Barrier::new(count));
    let meet = move |Path(n): Path<usize>| {
        all.wait();
        tracing::info!("handler {n} of {count}");
    };
    Router::new().route(&format!("/of{count}/{{n}}"), get(meet))
}

#[test]
fn every_request_is_logged_in_its_own_span() {
    tracing_subscriber::fmt()
        .without_time()
        .with_ansi(false)
        .with_writer(|| ToLog)
        .init();
    let app = meeting(50)
        .merge(meeting(20).layer(TimeoutLayer::new(TEST_TIMEOUT)))
        .merge(meeting(4500))
        .route("/panic", get(|| "x".repeat(usize::MAX)))
        .layer((RequestIdLayer::new(), TraceLayer::new_for_http()));

    let server = TestServer::start(app.clone());
    for count in [50, 20] {
        let open = |n| {
            server.send(
                &format!("GET /of{count}/{n}?secret"),
                &[("x-request-id", &format!("id{n}"))],
                "",
            )
        };
        let streams: Vec<_> = (0..count).map(open).collect();
        streams
            .into_iter()
            .for_each(|stream| assert_eq!(read_response(stream), "200 "));
        for n in 0..count {
            let span =
                format!(" INFO request{{method=GET path=\"/of{count}/{n}\" id=\"id{n}\"}}: ");
            let lines = lines_with(&span);
            assert_eq!(lines.len(), 2, "{lines:?}");
            assert_eq!(
                lines[0],
                format!("{span}web::trace: handler {n} of {count}")
            );
            assert!(
                lines[1].contains("answered status=200 latency="),
                "{lines:?}"
            );
        }
    }
    assert!(server.get("/panic").starts_with("500"));
    assert!(
        lines_with("path=\"/panic\"")
            .iter()
            .any(|line| line.contains("ERROR") && line.contains("status=500"))
    );

    if cfg!(target_pointer_width = "32") {
        return; // the stacks below would not fit
    }
    // More at once than the subscriber has room for threads.
    let client = TestClient::new(app);
    let start = |n| {
        let request = client.get(&format!("/of4500/{n}"));
        tambour::spawn(|| request.send().status())
    };
    let requests: Vec<_> = (0..4500).map(start).collect();
    assert!(requests.into_iter().all(|request| {
        request
            .join_timeout(TEST_TIMEOUT)
            .is_ok_and(|status| status.unwrap() == 200)
    }));
    assert_eq!(
        lines_with("/of4500/")
            .iter()
            .filter(|line| line.contains("status=200"))
            .count(),
        4500
    );
}
