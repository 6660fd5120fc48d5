//! Valid requests get the correct response.

use std::time::{Duration, SystemTime};

use tambour_services::wait_until;

use crate::app;
use crate::support::{TestServer, format_chunked_post, format_get, format_post};

#[test]
fn a_response_has_a_type_a_length_and_a_current_date() {
    let server = app::start_server();
    let mut client = server.connect();
    let response = client.send(format_get("/")).read_response();
    assert_eq!(response.expect_ok(), "hello");
    assert_eq!(
        response.get_field("content-type"),
        Some("text/plain; charset=utf-8")
    );
    assert_eq!(response.get_field("content-length"), Some("5"));
    let date = httpdate::parse_http_date(response.get_field("date").unwrap()).unwrap();
    assert!(SystemTime::now().duration_since(date).unwrap() < Duration::from_secs(30));
    wait_until("the date changes", || {
        client
            .send(format_get("/"))
            .read_response()
            .get_field("date")
            != response.get_field("date")
    });
}

#[test]
fn variants_of_a_request_reach_the_handler_normalized() {
    let server = app::start_server();
    let mut client = server.connect();
    for (request, expected) in [
        (
            "GET /describe HTTP/1.1\r\nhOsT:a\r\nX-A: \t b c \t\r\n\r\n",
            "GET /describe HTTP/1.1|host=a|x-a=b c",
        ),
        (
            "\r\n\r\nGET /describe? HTTP/1.1\r\nHost: [::1]:80\r\n\r\n",
            "GET /describe? HTTP/1.1|host=[::1]:80",
        ),
        (
            "\nGET /describe HTTP/1.1\nHost: a\nx:\nx: é\n\n",
            "GET /describe HTTP/1.1|host=a|x=|x=é",
        ),
        (
            "PURGE /describe?a[]={1}|^ HTTP/1.1\r\nHost:\r\n\r\n",
            "PURGE /describe?a[]={1}|^ HTTP/1.1|host=",
        ),
        (
            "GET HTTP://b:8/describe?q HTTP/1.1\r\nHost: a\r\n\r\n",
            "GET http://b:8/describe?q HTTP/1.1|host=b:8",
        ),
        ("GET http://b HTTP/1.1\r\nHost: b\r\n\r\n", "hello"),
        ("OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n", "*"),
        (
            "POST /echo HTTP/1.1\r\nHost: a\r\nCONTENT-LENGTH: 002, 2\r\n\r\nhi\r\n",
            "hi",
        ),
        (
            "POST /echo HTTP/1.1\r\nHost: a\r\ntransfer-encoding: Chunked\r\n\r\n0\r\n\r\n",
            "",
        ),
        ("POST /echo HTTP/1.1\r\nHost: a\r\n\r\n", ""),
    ] {
        assert_eq!(
            client.send(request).read_response().text(),
            expected,
            "{request:?}"
        );
    }
}

#[test]
fn many_fields_and_a_large_cookie_arrive() {
    let fields: String = (0..250).map(|n| format!("x-{n}: {n}\r\n")).collect();
    let cookie = "c".repeat(50_000);
    let request = format!("GET /describe HTTP/1.1\r\nHost: a\r\n{fields}Cookie: {cookie}\r\n\r\n");
    let server = app::start_server();
    let mut client = server.send(request);
    assert!(
        client
            .read_response()
            .expect_ok()
            .ends_with(&format!("|x-249=249|cookie={cookie}"))
    );
    client.assert_reusable();
}

#[test]
fn http_1_0_closes_without_keep_alive() {
    let server = app::start_server();
    let mut client = server.send("GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n");
    assert_eq!(
        client.read_response().get_field("connection"),
        Some("keep-alive")
    );
    assert_eq!(
        client
            .send("GET / HTTP/1.0\r\n\r\n")
            .read_response()
            .expect_ok(),
        "hello"
    );
    client.assert_closed();
}

#[test]
fn a_stream_to_http_1_0_ends_at_the_close() {
    let server = app::start_server();
    let response = server
        .send("GET /stream HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
        .read_response();
    assert_eq!(
        (
            response.expect_ok(),
            response.get_field("transfer-encoding")
        ),
        ("firstsecond", None)
    );
    assert!(response.has_connection_close());
}

#[test]
fn nothing_is_served_after_connection_close() {
    let server = app::start_server();
    let request = "GET / HTTP/1.1\r\nHost: a\r\nConnection: TE, Close\r\n\r\n".to_owned();
    server
        .send(request + &format_get("/"))
        .assert_final_response(200);
}

#[test]
fn chunk_extensions_and_trailers_are_dropped() {
    let chunks = "2;a=b ; c=\"d;\\\"\"\r\nhe\r\n00A ;x\r\nllo, world\r\n0;z\r\nA: b\r\nC:\r\n\r\n";
    let server = app::start_server();
    let mut client = server.send(format_chunked_post("/echo", chunks) + &format_get("/"));
    assert_eq!(client.read_response().expect_ok(), "hello, world");
    assert_eq!(client.read_response().expect_ok(), "hello");
}

#[test]
fn head_204_and_304_have_no_body() {
    let server = app::start_server();
    let mut client = server.connect();
    for (line, status, length) in [
        ("HEAD /say/abc", 200, Some("3")),
        ("HEAD /stream", 200, None),
        ("GET /status/204", 204, None),
        ("GET /status/205", 205, Some("0")),
        ("GET /status/304", 304, None),
    ] {
        let head = client
            .send(format!("{line} HTTP/1.1\r\nHost: a\r\n\r\n"))
            .read_head();
        assert_eq!(
            (head.status, head.get_field("content-length")),
            (status, length),
            "{line}"
        );
        assert_eq!(head.get_field("transfer-encoding"), None);
        client.assert_reusable();
    }
}

#[test]
fn a_half_closed_client_gets_every_response() {
    let server = app::start_server();
    let mut client = server.send(
        format_get("/sleep/20") + &format_post("/echo", "hi") + &format_get("/bytes/5000000"),
    );
    assert_eq!(client.shutdown_write().read_response().expect_ok(), "slept");
    assert_eq!(client.read_response().expect_ok(), "hi");
    assert_eq!(client.read_response().body.len(), 5_000_000);
    client.assert_closed();
}

#[test]
fn a_deep_pipeline_is_answered_in_order() {
    let request = |n: usize| match n % 100 {
        0 => format_get("/sleep/1"),
        1..10 => format_post("/echo", &n.to_string()),
        10..20 => format_chunked_post(
            "/echo",
            &format!("{:x}\r\n{n}\r\n0\r\n\r\n", n.to_string().len()),
        ),
        _ => format_get(&format!("/say/{n}")),
    };
    let server = app::start_server();
    let mut client = server.connect();
    let mut writer = client.stream().try_clone().unwrap();
    let requests: String = (0..5000).map(request).collect();
    std::thread::spawn(move || std::io::Write::write_all(&mut writer, requests.as_bytes()));
    for n in 0..5000 {
        let expected = if n % 100 == 0 {
            "slept".to_owned()
        } else {
            n.to_string()
        };
        assert_eq!(client.read_response().expect_ok(), expected);
    }
}

#[test]
fn a_finished_response_does_not_wait_for_the_next_request() {
    let (router, latch) = app::create_latched_router();
    let server = TestServer::start(router);
    let mut clients = [
        format_get("/latch"),
        "GET / HT".into(),
        format_chunked_post("/echo", ""),
    ]
    .map(|next| {
        let mut client = server.send(format_get("/") + &next);
        assert_eq!(client.read_response().expect_ok(), "hello");
        client
    });
    latch.open();
    assert_eq!(clients[0].read_response().expect_ok(), "released");
}
