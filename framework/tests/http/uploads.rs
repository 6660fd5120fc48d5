//! Request bodies: with `Expect`, unread, refused early, and read on other threads.

use std::io::{self, Read};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tambour::{Body, routing};

use crate::app;
use crate::support::{
    IO_TIMEOUT, SeededRng, TestServer, format_chunked_post, format_post, format_post_head,
};

fn format_expect_head(path: &str, length: usize) -> String {
    format_post_head(
        path,
        &format!("Expect: 100-Continue\r\nContent-Length: {length}"),
    )
}

#[test]
fn continue_is_sent_when_the_handler_reads_the_body() {
    let server = app::start_server();
    let mut client = server.connect();
    for path in ["/echo", "/mirror"] {
        assert_eq!(
            client.send(format_expect_head(path, 2)).read_head().status,
            100
        );
        assert_eq!(client.send("hi").read_response().expect_ok(), "hi");
    }
}

#[test]
fn a_request_with_expect_is_refused_before_its_upload() {
    let server = app::start_server();
    server
        .send(format_expect_head("/echo", 3_000_000))
        .assert_final_response(413);
    server
        .send(format_expect_head("/nowhere", 2))
        .assert_final_response(404);
    server
        .send(format_post_head(
            "/echo",
            "Content-Length: 18446744073709551615",
        ))
        .assert_final_response(413);
}

#[test]
fn http_1_0_never_gets_continue() {
    let server = app::start_server();
    let mut client =
        server.send("POST /echo HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n");
    thread::sleep(Duration::from_millis(50));
    assert_eq!(client.send("hi").read_response().expect_ok(), "hi");
}

#[test]
fn a_small_unread_body_keeps_the_connection() {
    let data = "x".repeat(100_000);
    let chunks = format!("{:x}\r\n{data}\r\n0\r\n\r\n", data.len());
    let server = app::start_server();
    let mut client = server.connect();
    for (path, status) in [
        ("/", 200),
        ("/read-one", 200),
        ("/nowhere", 404),
        ("/panic", 500),
    ] {
        for request in [
            format_post(path, "tiny"),
            format_post(path, &data),
            format_chunked_post(path, &chunks),
        ] {
            let response = client.send(request).read_response();
            assert_eq!(
                (response.status, response.has_connection_close()),
                (status, false)
            );
        }
    }
    client.assert_reusable();
}

#[test]
fn a_client_that_reads_only_after_uploading_gets_an_early_response() {
    let data = "x".repeat(30_000_000);
    let server = app::start_server();
    server
        .send(format_post("/echo", &data))
        .assert_final_response(413);
    server
        .send(format_chunked_post(
            "/echo",
            &format!("{:x}\r\n{data}", data.len()),
        ))
        .assert_final_response(413);
    server
        .send(format_post_head("/", "bad field") + &data)
        .assert_final_response(400);
    assert_eq!(
        server
            .send(format_post("/bytes/20000000", &data))
            .assert_final_response(200)
            .body
            .len(),
        20_000_000
    );
}

#[test]
fn a_large_body_arrives_intact() {
    let mut rng = SeededRng(1);
    let data: String = (0..1_000_000)
        .map(|_| char::from(b'a' + rng.next_below(26) as u8))
        .collect();
    let (mut chunks, mut rest) = (String::new(), &data[..]);
    while !rest.is_empty() {
        let max_len = [10, 1000, 200_000][rng.next_below(3)];
        let chunk;
        (chunk, rest) = rest.split_at(rest.len().min(1 + rng.next_below(max_len)));
        chunks += &format!("{:X}\r\n{chunk}\r\n", chunk.len());
    }
    chunks += "0\r\n\r\n";
    let read_all = |body: Body| io::read_to_string(body);
    let server = TestServer::start(app::create_router().route("/read", routing::post(read_all)));
    let mut client = server.connect();
    for path in ["/echo", "/read"] {
        for request in [format_post(path, &data), format_chunked_post(path, &chunks)] {
            assert!(client.send(request).read_response().expect_ok() == data);
        }
    }
}

#[test]
fn a_body_streams_back_while_it_is_still_arriving() {
    let server = app::start_server();
    let mut client = server.send(format_chunked_post("/mirror", "3\r\none\r\n"));
    assert_eq!(client.read_head().status, 200);
    assert_eq!(client.read_chunk().unwrap(), b"one");
    assert_eq!(client.send("3\r\ntwo\r\n").read_chunk().unwrap(), b"two");
    assert_eq!(client.send("0\r\n\r\n").read_chunk().unwrap(), b"");
    client.assert_reusable();
}

#[test]
fn a_body_can_be_read_on_another_thread_after_the_response() {
    let (sender, result) = mpsc::channel();
    let read_later = move |mut body: Body| {
        let sender = sender.clone();
        thread::spawn(move || {
            let mut text = String::new();
            sender.send(body.read_to_string(&mut text).map(|_| text).unwrap())
        });
        "accepted"
    };
    let server = TestServer::start(app::create_router().route("/later", routing::post(read_later)));
    let mut client = server.send(format_post_head("/later", "Content-Length: 4"));
    assert_eq!(client.read_response().expect_ok(), "accepted");
    client.send("late");
    assert_eq!(result.recv_timeout(IO_TIMEOUT).unwrap(), "late");
    client.assert_closed();
}

#[test]
fn a_large_response_does_not_deadlock_with_a_small_unread_body() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    socket2::SockRef::from(&listener)
        .set_recv_buffer_size(16 * 1024)
        .unwrap();
    let server = TestServer::serve(
        tambour::Server::from_listener(listener).unwrap(),
        app::create_router(),
    );
    let mut client = server.connect();
    socket2::SockRef::from(client.stream())
        .set_send_buffer_size(16 * 1024)
        .unwrap();
    let response = client
        .send(format_post("/bytes/20000000", &"x".repeat(250_000)))
        .read_response();
    assert_eq!(response.body.len(), 20_000_000);
    client.assert_reusable();
}
