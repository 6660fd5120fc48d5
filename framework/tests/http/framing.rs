//! An ambiguous request is refused, and nothing after it is served.

use crate::app;
use crate::support::{format_chunked_post, format_get, format_post_head};

#[test]
fn an_ambiguous_head_is_refused_with_its_cause() {
    let field = |field| format_post_head("/", field);
    let line = |line| format!("{line}\r\nHost: a\r\n\r\n");
    let server = app::start_server();
    for (request, status, cause) in [
        (
            field("Content-Length: 1\r\nContent-Length: 2"),
            400,
            "disagree",
        ),
        (field("Content-Length: 1, 2"), 400, "disagree"),
        (field("Content-Length: +1"), 400, "decimal"),
        (field("Content-Length: -1"), 400, "decimal"),
        (field("Content-Length: 0x1"), 400, "decimal"),
        (field("Content-Length: 1 1"), 400, "decimal"),
        (field("Content-Length:"), 400, "decimal"),
        (
            field("Content-Length: 18446744073709551616"),
            400,
            "decimal",
        ),
        (
            field("Content-Length: 0\r\nTransfer-Encoding: chunked"),
            400,
            "both",
        ),
        (field("Transfer-Encoding: chunked, gzip"), 400, "last"),
        (
            field("Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked"),
            400,
            "once",
        ),
        (field("Transfer-Encoding: identity"), 400, "last"),
        (field("Transfer-Encoding: \"chunked\""), 400, "last"),
        (field("Transfer-Encoding:"), 400, "empty"),
        (
            field("Transfer-Encoding: gzip, chunked"),
            501,
            "only the chunked",
        ),
        (field("Transfer-Encoding : chunked"), 400, "name"),
        (field("Transfer-Encoding: \x0bchunked"), 400, "control"),
        (field("A: b\r\n c"), 400, "folded"),
        (field(": b"), 400, "name"),
        (field("no colon"), 400, "name"),
        (field("A: b\0"), 400, "control"),
        (field("A: b\rContent-Length: 1"), 400, "control"),
        (field("host: a"), 400, "more than one Host"),
        (field("Expect: unknown"), 417, "100-continue"),
        (
            "GET / HTTP/1.1\r\n\r\n".into(),
            400,
            "Host field is missing",
        ),
        (
            "GET http://a/ HTTP/1.1\r\n\r\n".into(),
            400,
            "Host field is missing",
        ),
        ("GET / HTTP/1.1\r\n Host: a\r\n\r\n".into(), 400, "folded"),
        (
            "GET / HTTP/1.1\r\nHost: a b\r\n\r\n".into(),
            400,
            "host and port",
        ),
        (
            "GET / HTTP/1.1\r\nHost: u@a\r\n\r\n".into(),
            400,
            "host and port",
        ),
        (
            "GET / HTTP/1.1\r\nHost: a:b\r\n\r\n".into(),
            400,
            "host and port",
        ),
        (
            "POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n".into(),
            400,
            "HTTP/1.0",
        ),
        (line("nonsense"), 400, "request line"),
        (line("GET /"), 400, "request line"),
        (line("GET /a b HTTP/1.1"), 400, "request line"),
        (line("GET / http/1.1"), 400, "request line"),
        (line("\x16\x03\x01"), 400, "request line"),
        (line("GET a HTTP/1.1"), 400, "target"),
        (line("GET * HTTP/1.1"), 400, "target"),
        (line("GET /#a HTTP/1.1"), 400, "target"),
        (line("GET /<a> HTTP/1.1"), 400, "target"),
        (line("GET ftp://a/ HTTP/1.1"), 400, "target"),
        (line("GET http://u@a/ HTTP/1.1"), 400, "target"),
        (line("CONNECT a:443 HTTP/1.1"), 501, "CONNECT"),
        (line("GET / HTTP/3.0"), 505, "version"),
    ] {
        let mut client = server.send(format_get("/") + &request + &format_get("/"));
        assert_eq!(client.read_response().expect_ok(), "hello");
        let response = client.read_response();
        assert_eq!(
            (response.status, response.has_connection_close()),
            (status, true),
            "{request:?}"
        );
        assert!(
            response.text().contains(cause),
            "{request:?}: {}",
            response.text()
        );
        client.assert_closed();
    }
}

#[test]
fn bad_chunks_get_400_however_the_handler_treats_the_body() {
    let oversized_extension = format!("1;{}\r\na\r\n0\r\n\r\n", "e".repeat(70_000));
    let oversized_trailers = format!("0\r\n{}\r\n", "a: b\r\n".repeat(12_000));
    let server = app::start_server();
    for chunks in [
        "\r\n\r\n",
        "g\r\n",
        " 1\r\na\r\n0\r\n\r\n",
        "1 \r\na\r\n0\r\n\r\n",
        "+1\r\na\r\n0\r\n\r\n",
        "0x1\r\na\r\n0\r\n\r\n",
        "10000000000000001\r\na\r\n0\r\n\r\n",
        "1\na\r\n0\r\n\r\n",
        "1\ra\r\n0\r\n\r\n",
        "1;x\ny\r\na\r\n0\r\n\r\n",
        "1;x=\"\r\na\r\n0\r\n\r\n",
        "1\r\nab\r\n0\r\n\r\n",
        "1\r\na\n0\r\n\r\n",
        "0\r\n\n",
        "0\r\nno colon\r\n\r\n",
        "0\r\na: b\r\n c\r\n\r\n",
        &oversized_extension,
        &oversized_trailers,
    ] {
        for path in ["/echo", "/count", "/read-one", "/"] {
            server
                .send(format_chunked_post(path, chunks) + &format_get("/"))
                .assert_final_response(400);
        }
    }
}

#[test]
fn a_truncated_request_is_refused() {
    let server = app::start_server();
    for request in [
        "GET / HTTP/1.1\r\nHost: a\r\n".to_owned(),
        format_post_head("/echo", "Content-Length: 5") + "hi",
        format_post_head("/count", "Content-Length: 5") + "hi",
        format_chunked_post("/echo", "2\r\nhi\r\n"),
    ] {
        server
            .send(request)
            .shutdown_write()
            .assert_final_response(400);
    }
}

#[test]
fn a_request_inside_an_unread_body_is_not_served() {
    let smuggled_request = format_get("/say/smuggled");
    let server = app::start_server();
    let mut client = server.send(format_post_head(
        "/",
        &format!("Content-Length: {}", smuggled_request.len()),
    ));
    assert_eq!(client.read_response().expect_ok(), "hello");
    client.send(smuggled_request).assert_reusable();
}
