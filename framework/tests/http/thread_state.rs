//! A request's kernel thread state ends with the request.
#![cfg(target_os = "linux")]

use std::time::Duration;
use std::{fs, thread};

use tambour::{Router, routing};

use crate::support::{TestServer, format_get, uses_coroutines};

fn read_thread_name() -> String {
    let _guard = tambour::hold_preemption();
    fs::read_to_string("/proc/thread-self/comm").unwrap()
}

fn rename_thread_and_wait() -> String {
    tambour::lock_os_thread();
    fs::write("/proc/thread-self/comm", "renamed").unwrap();
    thread::sleep(Duration::from_millis(5));
    read_thread_name()
}

#[test]
fn a_locked_thread_serves_no_later_request() {
    let router = Router::new()
        .route("/rename", routing::get(rename_thread_and_wait))
        .route("/name", routing::get(read_thread_name));
    let server = TestServer::start(router);
    let mut client = server.connect();
    for _ in 0..10 {
        client.send(format_get("/rename"));
        assert_eq!(client.read_response().expect_ok(), "renamed\n");
        client.send(format_get("/name"));
        assert_eq!(client.read_response().expect_ok(), "tambour-worker\n");
        assert_eq!(server.get("/name").expect_ok(), "tambour-worker\n");
    }

    // A job cannot leave its thread on the thread back end.
    if uses_coroutines() {
        client.send(
            [format_get("/rename"), format_get("/name")]
                .concat()
                .repeat(3),
        );
        for expected in ["renamed\n", "tambour-worker\n"].repeat(3) {
            assert_eq!(client.read_response().expect_ok(), expected);
        }
    }
}
