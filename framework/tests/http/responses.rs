//! Whatever a handler does, the client sees a well-framed response or a visibly incomplete one.

use std::io::{self, ErrorKind, Read, Write};

use tambour::extract::Path;
use tambour::http::{Response, StatusCode};
use tambour::upgrade::OnUpgrade;
use tambour::{Body, routing};
use tambour_services::Latch;

use crate::app;
use crate::support::{TestServer, format_get};

fn start_with_handler<R: tambour::response::IntoResponse + 'static>(
    handler: impl Fn() -> R + Clone + Send + Sync + 'static,
) -> TestServer {
    TestServer::start(app::create_router().route("/test", routing::get(handler)))
}

#[test]
fn a_panic_gives_500_and_the_connection_stays_usable() {
    let server = app::start_server();
    let mut client = server.send(format_get("/") + &format_get("/panic"));
    assert_eq!(client.read_response().expect_ok(), "hello");
    let response = client.read_response();
    assert_eq!(
        (response.status, response.text()),
        (500, "Internal Server Error")
    );
    client.assert_reusable();
}

#[test]
fn an_interim_status_is_not_sent_as_a_final_response() {
    let server = app::start_server();
    assert_eq!(
        [100, 101].map(|code| server.get(&format!("/status/{code}")).status),
        [500, 500]
    );
}

#[test]
fn a_header_cannot_split_the_response() {
    let handler = |Path(value): Path<String>| ([("x-value", value)], "body");
    let server =
        TestServer::start(app::create_router().route("/test/{value}", routing::get(handler)));
    let mut client = server.send(format_get("/test/a%0d%0aSet-Cookie:%20b%0d%0a%0d%0a"));
    let response = client.read_response();
    assert_eq!(
        (
            response.status,
            response.get_field("x-value"),
            response.get_field("Set-Cookie")
        ),
        (500, None, None)
    );
    client.assert_reusable();
}

#[test]
fn the_server_alone_frames_a_body_in_memory() {
    let fields = [
        ("content-length", "2"),
        ("transfer-encoding", "chunked"),
        ("date", "then"),
    ];
    let server = start_with_handler(move || (fields, "whole"));
    let mut client = server.send(format_get("/test"));
    let response = client.read_response();
    assert_eq!(
        (response.expect_ok(), response.get_field("date")),
        ("whole", Some("then"))
    );
    client.assert_reusable();
}

#[test]
fn a_handler_can_close_the_connection() {
    start_with_handler(|| ([("connection", "Close")], "bye"))
        .send(format_get("/test") + &format_get("/"))
        .assert_final_response(200);
}

#[test]
fn a_stream_must_match_its_declared_length() {
    let handler = |Path((declared, chunk)): Path<(String, usize)>| {
        let write_twice = move |out: &mut dyn Write| {
            // Errors are ignored on purpose.
            for _ in 0..2 {
                let _ = out.write_all(&vec![b'x'; chunk]).and_then(|()| out.flush());
            }
            Ok(())
        };
        ([("content-length", declared)], Body::stream(write_twice))
    };
    let server =
        TestServer::start(app::create_router().route("/{declared}/{chunk}", routing::get(handler)));
    for chunk in [1, 100_000] {
        let mut client = server.send(format_get(&format!("/{}/{chunk}", 2 * chunk)));
        assert_eq!(client.read_response().body.len(), 2 * chunk);
        client.assert_reusable();
        for declared in [chunk, 2 * chunk + 1] {
            let mut client =
                server.send(format_get(&format!("/{declared}/{chunk}")) + &format_get("/"));
            assert_eq!(
                client.try_read_response().unwrap_err().kind(),
                ErrorKind::UnexpectedEof
            );
        }
    }
}

#[test]
fn a_stream_that_fails_never_looks_complete() {
    let handler = |Path((failure, field)): Path<(String, String)>| {
        let body = Body::stream(move |out| {
            out.write_all(b"part")?;
            out.flush()?;
            assert_ne!(failure, "panic");
            Err(io::Error::other("simulated failure"))
        });
        ([(field, "4")], body)
    };
    let server =
        TestServer::start(app::create_router().route("/{failure}/{field}", routing::get(handler)));
    for path in [
        "/error/x",
        "/panic/x",
        "/error/content-length",
        "/panic/content-length",
    ] {
        for version in ["1.0", "1.1"] {
            let mut client = server.send(format!("GET {path} HTTP/{version}\r\nHost: a\r\n\r\n"));
            let kind = client.try_read_response().unwrap_err().kind();
            assert!(matches!(
                kind,
                ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
            ));
        }
    }
    assert_eq!(server.get("/").expect_ok(), "hello");
}

#[test]
fn the_head_and_each_flush_reach_the_client_at_once() {
    let latches = [Latch::default(), Latch::default()];
    let handler_latch = latches.clone();
    let server = start_with_handler(move || {
        let [before, between] = handler_latch.clone();
        Body::stream(move |out| {
            before.wait();
            out.write_all(b"fir")?;
            out.write_all(b"st")?;
            out.flush()?;
            out.flush()?;
            between.wait();
            Ok(())
        })
    });
    let mut client = server.send(format_get("/test"));
    assert_eq!(client.read_head().status, 200);
    latches[0].open();
    assert_eq!(client.read_chunk().unwrap(), b"first");
    latches[1].open();
    assert_eq!(client.read_chunk().unwrap(), b"");
    client.assert_reusable();
}

#[test]
fn a_range_of_a_file_is_sent_completely_or_visibly_truncated() {
    let data: Vec<u8> = (0..6_000_000u32).map(|n| (n % 251) as u8).collect();
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&data).unwrap();
    let path = file.path().to_owned();
    let handler = move |Path((offset, len)): Path<(u64, u64)>| {
        Body::from_file(std::fs::File::open(&path).unwrap(), offset, len)
    };
    let server =
        TestServer::start(app::create_router().route("/{offset}/{len}", routing::get(handler)));
    for len in [0, 100, 5_000_000] {
        let mut client = server.send(format_get(&format!("/7/{len}")));
        assert!(client.read_response().body == data[7..7 + len]);
        let beyond = format_get(&format!("/{}/{}", data.len() - len, len + 1));
        assert_eq!(
            client.send(beyond).try_read_response().unwrap_err().kind(),
            ErrorKind::UnexpectedEof
        );
    }
}

#[test]
fn an_upgrade_takes_over_with_the_bytes_already_read() {
    let server = start_with_handler(|| {
        let echo = OnUpgrade::new(|stream| drop(io::copy(&mut (&stream).take(9), &mut &stream)));
        let response = Response::builder().status(StatusCode::SWITCHING_PROTOCOLS);
        response
            .header("connection", "upgrade")
            .extension(echo)
            .body(Body::empty())
            .unwrap()
    });
    let mut client = server.send(format_get("/test") + "early");
    let head = client.read_head();
    assert_eq!(
        (head.status, head.get_field("connection")),
        (101, Some("upgrade"))
    );
    assert_eq!(
        io::read_to_string(&mut client.send("late").0).unwrap(),
        "earlylate"
    );
}
