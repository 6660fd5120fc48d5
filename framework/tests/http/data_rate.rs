//! Clients that keep a request open by sending too slowly, or without end.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use tambour::routing::post;
use tambour::{Body, Server};
use tambour_services::run_on_both_backends;

use crate::app;
use crate::support::{Client, TestServer, format_chunked_post, format_post_head};

const GRACE_PERIOD: Duration = Duration::from_millis(200);

fn configure_min_rate(server: Server) -> Server {
    server.min_data_rate(240, GRACE_PERIOD)
}

/// Sends `data` at every `interval`, until the connection fails.
fn send_repeatedly(client: &Client, data: Vec<u8>, interval: Duration) -> thread::JoinHandle<()> {
    let mut stream = client.stream().try_clone().unwrap();
    thread::spawn(move || {
        while stream.write_all(&data).is_ok() {
            thread::sleep(interval);
        }
    })
}

#[test]
fn bodies_below_the_minimum_rate_get_408_and_others_are_served() {
    run_on_both_backends(|| {
        let server = TestServer::start_with(app::create_router(), |server| {
            configure_min_rate(server).max_coroutines(4)
        });
        let mut clients = Vec::new();
        for path in ["/echo", "/count"] {
            let sized = server.send(format_post_head(path, "Content-Length: 100000"));
            let chunked = server.send(format_chunked_post(path, "ffff\r\n"));
            clients.extend([sized, chunked]);
        }
        for client in &clients {
            send_repeatedly(client, b"x".into(), GRACE_PERIOD / 4);
        }
        assert_eq!(server.get("/").expect_ok(), "hello");
        for mut client in clients {
            let response = client.assert_final_response(408);
            assert!(response.text().contains("min_data_rate"));
            client.shutdown_write();
        }
    });
}

#[test]
fn a_client_may_pause_for_the_time_that_its_bytes_have_earned() {
    let server = TestServer::start_with(app::create_router(), configure_min_rate);
    let burst = "x".repeat(5000);
    let mut client = server.send(format_post_head("/count", "Content-Length: 15000") + &burst);
    for _ in 0..2 {
        thread::sleep(2 * GRACE_PERIOD);
        client.send(&burst);
    }
    assert_eq!(client.read_response().expect_ok(), "15000");
}

#[test]
fn a_streamed_body_can_be_exempt_from_the_minimum_rate() {
    let count = |body: Body| io::copy(&mut body.without_min_data_rate(), &mut io::sink());
    let router = app::create_router().route("/exempt", post(move |body| count(body).map(drop)));
    let server = TestServer::start_with(router, configure_min_rate);
    let mut client = server.send(format_chunked_post("/exempt", "1\r\nx\r\n"));
    thread::sleep(3 * GRACE_PERIOD);
    assert_eq!(client.send("0\r\n\r\n").read_response().status, 200);
}

#[test]
fn an_endless_body_that_no_handler_reads_ends_the_connection() {
    run_on_both_backends(|| {
        let server = TestServer::start_with(app::create_router(), |server| {
            server.stall_timeout(Duration::from_secs(1))
        });
        let chunk = format!("4000\r\n{}\r\n", "x".repeat(0x4000));
        // The last response is never read, and does not fit the socket's buffer.
        let senders = ["/", "/absent", "/bytes/30000000"].map(|path| {
            let client = server.send(format_chunked_post(path, ""));
            send_repeatedly(&client, chunk.clone().into(), Duration::from_millis(1))
        });
        tambour_services::wait_until("every connection is closed", || {
            senders.iter().all(thread::JoinHandle::is_finished)
        });
    });
}
