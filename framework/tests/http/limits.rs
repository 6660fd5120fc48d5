//! The default size limits, and short timeouts.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use tambour::{Body, Server, routing};
use tambour_services::wait_until;

use crate::app;
use crate::support::{
    IO_TIMEOUT, TestServer, format_chunked_post, format_get, format_post, format_post_head,
};

const SHORT_TIMEOUT: Duration = Duration::from_millis(150);
const MIB: usize = 1024 * 1024;

fn format_head_of_size(size: usize) -> String {
    let empty = format_post_head("/", "x: ").len();
    format_post_head("/", &format!("x: {}", "a".repeat(size - empty)))
}

fn format_head_with_fields(count: usize) -> String {
    format_post_head("/", &vec!["x: y"; count - 1].join("\r\n"))
}

fn assert_size_limits(server: &TestServer, head: usize, fields: usize, body: usize) {
    assert_eq!(
        server
            .send(format_head_of_size(head))
            .read_response()
            .expect_ok(),
        "hello"
    );
    server
        .send(format_head_of_size(head + 1))
        .assert_final_response(431);
    server
        .send(format_get(&"/a".repeat(head)))
        .assert_final_response(414);
    assert_eq!(
        server
            .send(format_head_with_fields(fields))
            .read_response()
            .expect_ok(),
        "hello"
    );
    server
        .send(format_head_with_fields(fields + 1))
        .assert_final_response(431);
    for (size, status) in [(body, 200), (body + 1, 413)] {
        let data = "x".repeat(size);
        assert_eq!(
            server
                .send(format_post("/echo", &data))
                .read_response()
                .status,
            status
        );
        let chunks = format!("{size:x}\r\n{data}\r\n0\r\n\r\n");
        assert_eq!(
            server
                .send(format_chunked_post("/echo", &chunks))
                .read_response()
                .status,
            status
        );
        assert_eq!(
            server
                .send(format_post("/count", &data))
                .read_response()
                .expect_ok(),
            size.to_string()
        );
    }
}

#[test]
fn default_size_limits_are_exact() {
    assert_size_limits(&app::start_server(), 64 * 1024, 256, 2 * MIB);
}

#[test]
fn size_limits_can_be_set() {
    for (head, fields, body) in [(200, 3, 10), (200_000, 2000, 5 * MIB)] {
        let server = TestServer::start_with(app::create_router(), |server| {
            server
                .max_head_size(head)
                .max_header_fields(fields)
                .max_body_size(body)
        });
        assert_size_limits(&server, head, fields, body);
    }
}

#[test]
fn a_setting_out_of_range_is_an_error_that_names_it() {
    let server = || Server::bind("127.0.0.1:0").unwrap();
    for (server, name) in [
        (server().idle_timeout(Duration::ZERO), "idle_timeout"),
        (server().max_header_fields(usize::MAX), "max_header_fields"),
        (server().max_head_size(0), "max_head_size"),
    ] {
        assert!(
            server
                .serve(app::create_router())
                .unwrap_err()
                .to_string()
                .contains(name)
        );
    }
}

#[test]
fn timeouts_can_be_disabled() {
    let disabled = Duration::MAX;
    let server = TestServer::start_with(app::create_router(), |server| {
        server
            .head_timeout(disabled)
            .stall_timeout(disabled)
            .idle_timeout(disabled)
            .shutdown_timeout(disabled)
    });
    assert_eq!(
        server
            .send(format_post("/mirror", &"x".repeat(100_000)))
            .read_response()
            .body
            .len(),
        100_000
    );
    assert_eq!(server.get("/bytes/20000000").body.len(), 20_000_000);
    server.send("bad\r\n\r\n").assert_final_response(400);
    server.handle.shutdown();
    server.join();
}

#[test]
fn a_slowly_sent_head_gets_408() {
    let server = TestServer::start_with(app::create_router(), |server| {
        server.head_timeout(SHORT_TIMEOUT)
    });
    let mut client = server.send("GET / HTTP/1.1\r\nx: ");
    let mut writer = client.stream().try_clone().unwrap();
    std::thread::spawn(move || {
        while writer.write_all(b"a").is_ok() {
            sleep(SHORT_TIMEOUT / 10);
        }
    });
    client.assert_final_response(408);
    client.shutdown_write();
}

#[test]
fn the_head_timeout_starts_at_the_first_byte() {
    let server = TestServer::start_with(app::create_router(), |server| {
        server.head_timeout(SHORT_TIMEOUT)
    });
    let mut client = server.connect();
    for _ in 0..2 {
        sleep(2 * SHORT_TIMEOUT);
        assert_eq!(
            client
                .send(format_get("/") + "\r\n")
                .read_response()
                .expect_ok(),
            "hello"
        );
    }
}

#[test]
fn an_idle_connection_is_closed_without_a_response() {
    let server = TestServer::start_with(app::create_router(), |server| {
        server.idle_timeout(4 * SHORT_TIMEOUT)
    });
    let mut used = server.send(format_get("/"));
    assert_eq!(used.read_response().expect_ok(), "hello");
    server.connect().assert_closed();
    used.assert_closed();
}

#[test]
fn a_stalled_body_ends_the_connection() {
    let server = TestServer::start_with(app::create_router(), |server| {
        server.stall_timeout(SHORT_TIMEOUT)
    });
    server
        .send(format_post_head("/echo", "Content-Length: 5") + "hi")
        .assert_final_response(408);
    server
        .send(format_chunked_post("/count", "5\r\nhi"))
        .assert_final_response(408);
    let mut unread = server.send(format_post_head("/", "Content-Length: 5"));
    assert_eq!(unread.read_response().expect_ok(), "hello");
    unread.assert_closed();
}

#[test]
fn a_client_that_stops_reading_times_out() {
    let (sender, result) = mpsc::channel();
    let infinite = move || {
        let sender = sender.clone();
        Body::stream(move |out| {
            let error = std::io::copy(&mut std::io::repeat(0), out).unwrap_err();
            sender.send(error.kind()).unwrap();
            Err(error)
        })
    };
    let router = app::create_router().route("/endless", routing::get(infinite));
    let server = TestServer::start_with(router, |server| server.stall_timeout(SHORT_TIMEOUT));
    let mut client = server.send(format_get("/endless"));
    assert_eq!(result.recv_timeout(IO_TIMEOUT), Ok(ErrorKind::TimedOut));
    assert!(client.try_read_response().is_err());
}

#[test]
fn slow_handlers_and_slow_clients_that_make_progress_do_not_time_out() {
    let limit = Duration::from_secs(1);
    let server = TestServer::start_with(app::create_router(), |server| {
        server
            .stall_timeout(limit)
            .idle_timeout(limit)
            .head_timeout(limit)
    });
    let mut handler = server.send(format_get("/sleep/2400"));
    let mut uploader = server.send(format_post_head("/count", "Content-Length: 50"));
    let mut reader = server.send(format_get("/bytes/20000000"));
    reader.read_head();
    // Over one timeout this frees far less than the third of a buffer that makes a socket writable.
    let mut chunk = vec![0; 32 * 1024];
    for _ in 0..50 {
        sleep(Duration::from_millis(50));
        uploader.send("x");
        reader.0.read_exact(&mut chunk).unwrap();
    }
    assert_eq!(uploader.read_response().expect_ok(), "50");
    assert_eq!(handler.read_response().expect_ok(), "slept");
    reader
        .0
        .read_exact(&mut vec![0; 20_000_000 - 50 * chunk.len()])
        .unwrap();
}

#[test]
fn slow_and_idle_clients_hold_no_coroutine() {
    let server = TestServer::start_with(app::create_router(), |server| server.max_coroutines(4));
    let mut waiting: Vec<_> = (0..100)
        .map(|n| server.send(&"GET / HT"[..n % 2 * 8]))
        .collect();
    wait_until("another client is served", || {
        server.get("/").expect_ok() == "hello"
    });
    assert_eq!(
        waiting[1]
            .send("TP/1.0\r\n\r\n")
            .read_response()
            .expect_ok(),
        "hello"
    );
}

#[test]
fn requests_beyond_the_coroutine_limit_are_queued() {
    let server = TestServer::start_with(app::create_router(), |server| server.max_coroutines(8));
    let clients: Vec<_> = (0..100)
        .map(|_| server.send(format_get("/sleep/10")))
        .collect();
    for mut client in clients {
        assert_eq!(client.read_response().expect_ok(), "slept");
    }
}

#[test]
fn the_cached_time_is_current_after_an_unhooked_blocking_call() {
    let unhooked_sleep = || {
        let (silent, _peer) = UnixStream::pair().unwrap();
        silent
            .set_read_timeout(Some(Duration::from_millis(3700)))
            .unwrap();
        rustix::net::recv(&silent, &mut [0], rustix::net::RecvFlags::empty()).unwrap_err();
        httpdate::fmt_http_date(SystemTime::now())
    };
    let router = app::create_router().route("/unhooked", routing::get(unhooked_sleep));
    let server = TestServer::start_with(router, |server| server.idle_timeout(10 * SHORT_TIMEOUT));
    let mut client = server.send(format_get("/unhooked"));
    let response = client.read_response();
    let [date, woke] =
        [response.get_field("date").unwrap(), response.expect_ok()].map(httpdate::parse_http_date);
    sleep(Duration::from_millis(50));
    client.assert_reusable();
    assert!(date.unwrap() + Duration::from_secs(1) >= woke.unwrap());
}
