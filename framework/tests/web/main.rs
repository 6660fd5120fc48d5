//! Tests of routing, extractors, responses, middleware and static files.

#[cfg(all(
    feature = "compression",
    feature = "cookies",
    feature = "fs",
    feature = "multipart"
))]
mod clients;
#[cfg(feature = "compression")]
mod compression;
#[cfg(feature = "cookies")]
mod cookies;
mod diagnostics;
mod errors;
mod extractors;
#[cfg(feature = "fs")]
mod files;
mod forms;
mod identity;
mod middleware;
#[cfg(feature = "multipart")]
mod multipart;
#[cfg(feature = "openapi")]
mod openapi;
mod responses;
mod routing;
mod semaphore;
mod sse;
mod test_client;
mod timeout;
mod trace;
mod wire;

use tambour::routing::MethodRouter;
use tambour::test::{TestClient, TestRequest};
use tambour_services::TEST_TIMEOUT;

/// Reads from an idle socket until the calling task is cancelled, and returns whether it observed
/// the cancellation.
fn read_until_cancelled() -> bool {
    use std::io::{ErrorKind, Read};
    let (mut stream, _peer) = std::os::unix::net::UnixStream::pair().unwrap();
    stream
        .set_read_timeout(Some(std::time::Duration::from_millis(5)))
        .unwrap();
    while !tambour::is_cancelled() {
        let error = stream.read(&mut [0]).unwrap_err();
        if error.kind() != ErrorKind::WouldBlock {
            return tambour::is_cancelled();
        }
    }
    true
}

/// A client of a router that has one route.
fn route_client(path: &str, methods: MethodRouter) -> TestClient {
    TestClient::new(tambour::Router::new().route(path, methods))
}

#[track_caller]
fn assert_text(request: TestRequest, expected: &str) {
    let response = request.send();
    assert_eq!(
        (response.status().as_u16(), &*response.text()),
        (200, expected)
    );
}

#[track_caller]
fn assert_error(request: TestRequest, status: u16, expected_fragments: &[&str]) {
    let response = request.send();
    let (actual_status, text) = (response.status(), response.text());
    assert_eq!(actual_status, status, "{text}");
    for fragment in expected_fragments {
        assert!(text.contains(fragment), "`{fragment}` is not in `{text}`");
    }
}

#[track_caller]
fn assert_panics<T>(build: impl FnOnce() -> T, expected_fragments: &[&str]) {
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(build))
        .err()
        .expect("no panic");
    let text = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied());
    for fragment in expected_fragments {
        assert!(
            text.unwrap().contains(fragment),
            "`{fragment}` is not in {text:?}"
        );
    }
}
