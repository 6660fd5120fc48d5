//! Any fragmentation of a stream of requests gives the same responses.

use std::io::Write;
use std::thread;
use std::time::Duration;

use crate::app;
use crate::support::{
    Response, SeededRng, TestServer, format_chunked_post, format_get, format_post, format_post_head,
};

fn generate_request(rng: &mut SeededRng) -> String {
    let max_len = [8, 700, 5000][rng.next_below(3)];
    let padding = "f".repeat(1 + rng.next_below(max_len));
    let path = ["/echo", "/count", "/read-one", "/", "/nowhere"][rng.next_below(5)];
    match rng.next_below(16) {
        0..2 => format_get("/stream"),
        2..4 => format!(
            "\r\n{}",
            format_post_head("/describe", &format!("Cookie: {padding}"))
        ),
        4 => "GET /describe HTTP/1.0\nConnection: keep-alive\n\n".to_owned(),
        5..9 => format_post(path, &padding),
        9..14 => format_chunked_post(
            path,
            &format!(
                "{:x};a=\"b\"\r\n{padding}\r\n1\r\n!\r\n0\r\nA: b\r\n\r\n",
                padding.len()
            ),
        ),
        14 => format_chunked_post(path, "1\r\nab\r\n"),
        _ => format_post_head(
            path,
            ["Content-Length: x", " folded", "Host: b"][rng.next_below(3)],
        ),
    }
}

fn collect_responses(
    server: &TestServer,
    mut stream: &[u8],
    mut next_fragment_len: impl FnMut() -> usize,
) -> Vec<Response> {
    let mut client = server.connect();
    while !stream.is_empty() {
        let (fragment, rest) = stream.split_at(next_fragment_len().min(stream.len()));
        client.stream().write_all(fragment).unwrap();
        stream = rest;
        // Makes it likely that the server reads this fragment separately.
        thread::sleep(Duration::from_micros(50));
    }
    client.shutdown_write();
    let mut responses: Vec<_> = std::iter::from_fn(|| client.try_read_response().ok()).collect();
    responses
        .iter_mut()
        .for_each(|response| response.fields.retain(|(name, _)| name != "date"));
    responses
}

#[test]
fn random_fragmentation_gives_the_same_responses() {
    let server = app::start_server();
    for seed in 0..100 {
        let mut rng = SeededRng(seed);
        let stream: String = (0..6).map(|_| generate_request(&mut rng)).collect();
        let expected = collect_responses(&server, stream.as_bytes(), || usize::MAX);
        assert!(
            expected.len() == 6 || expected.last().unwrap().status >= 400,
            "seed {seed}"
        );
        let next_fragment_len = || {
            let max_len = [3, 40, 600][rng.next_below(3)];
            1 + rng.next_below(max_len)
        };
        assert_eq!(
            collect_responses(&server, stream.as_bytes(), next_fragment_len),
            expected,
            "seed {seed}"
        );
    }
}

#[test]
fn a_split_at_any_byte_gives_the_same_responses() {
    let server = app::start_server();
    let stream = format_post("/echo", "one")
        + "\r\n"
        + &format_chunked_post("/echo", "3;x\r\ntwo\r\n0\r\nA: b\r\n\r\n")
        + &format_get("/");
    let expected = collect_responses(&server, stream.as_bytes(), || usize::MAX);
    assert_eq!(
        expected.iter().map(Response::expect_ok).collect::<Vec<_>>(),
        ["one", "two", "hello"]
    );
    assert_eq!(
        collect_responses(&server, stream.as_bytes(), || 1),
        expected
    );
    for offset in 1..stream.len() {
        let mut first = Some(offset);
        let next_fragment_len = || first.take().unwrap_or(usize::MAX);
        assert_eq!(
            collect_responses(&server, stream.as_bytes(), next_fragment_len),
            expected,
            "split at {offset}"
        );
    }
}
