use std::io::{self, Read};

use tambour::middleware::{CompressionLayer, CompressionLevel};
use tambour::routing::{MethodRouter, get};
use tambour::{Body, test::TestResponse};
use tambour_services::Latch;

use crate::route_client;

fn build_page() -> String {
    (0..20_000).map(|n| format!("line {n}\n")).collect()
}

fn send_request(methods: MethodRouter, accept_encoding: &str) -> TestResponse {
    route_client("/", methods.layer(CompressionLayer::new()))
        .get("/")
        .header("accept-encoding", accept_encoding)
        .send()
}

fn decode_body(response: TestResponse) -> Box<dyn Read> {
    match response.headers()["content-encoding"].to_str().unwrap() {
        "gzip" => Box::new(flate2::read::GzDecoder::new(response.into_body())),
        "br" => Box::new(brotli::Decompressor::new(response.into_body(), 4096)),
        _ => Box::new(zstd::Decoder::new(response.into_body()).unwrap()),
    }
}

#[test]
fn every_coding_round_trips_buffered_and_streamed() {
    for coding in ["gzip", "br", "zstd"] {
        let buffered = send_request(
            get(|| {
                (
                    [("etag", "\"v1\""), ("content-length", "208890")],
                    build_page(),
                )
            }),
            coding,
        );
        assert_eq!(buffered.headers()["content-encoding"], coding);
        assert_eq!(buffered.headers()["vary"], "accept-encoding");
        assert_eq!(buffered.headers()["etag"], "W/\"v1\"");
        assert!(
            buffered.headers()["content-length"]
                .to_str()
                .unwrap()
                .parse::<usize>()
                .unwrap()
                < 60_000
        );
        assert_eq!(
            io::read_to_string(decode_body(buffered)).unwrap(),
            build_page()
        );

        let streamed = send_request(
            get(|| Body::from_reader(io::Cursor::new(build_page()))),
            coding,
        );
        assert_eq!(
            io::read_to_string(decode_body(streamed)).unwrap(),
            build_page()
        );
    }
}

#[test]
fn flush_reaches_the_client_and_errors_propagate() {
    for coding in ["gzip", "br", "zstd"] {
        let latch = Latch::default();
        let producer_latch = latch.clone();
        let stream = || {
            Body::stream(move |out| {
                out.write_all(b"first")?;
                out.flush()?;
                producer_latch.wait();
                Err(io::Error::other("broken"))
            })
        };
        let (mut body, mut first) = (
            decode_body(send_request(get(stream.clone()), coding)),
            [0; 5],
        );
        body.read_exact(&mut first).unwrap();
        assert_eq!(&first, b"first");
        latch.open();
        assert!(
            body.read_to_end(&mut Vec::new()).is_err(),
            "{coding} ended cleanly"
        );
    }
}

#[test]
fn coding_follows_accept_encoding_weights() {
    for (accept_encoding, expected) in [
        ("gzip, deflate, br, zstd", Some("zstd")),
        ("br;q=0.5, GZIP ; q=0.9", Some("gzip")),
        ("*, zstd;q=0", Some("br")),
        ("gzip;q=0", None),
        ("identity, gzip;q=0.1", None),
        ("deflate", None),
    ] {
        let response = send_request(get("text ".repeat(20)), accept_encoding);
        assert_eq!(
            response
                .headers()
                .get("content-encoding")
                .map(|name| name.to_str().unwrap()),
            expected,
            "{accept_encoding}"
        );
        assert_eq!(response.headers()["vary"], "accept-encoding");
    }
}

#[test]
fn incompressible_responses_are_unchanged() {
    assert_eq!(send_request(get("tiny"), "gzip").text(), "tiny");
    for header in [
        ("content-type", "image/png"),
        ("content-type", "text/event-stream"),
        ("content-encoding", "br"),
        ("content-range", "bytes 0-9/20"),
        ("cache-control", "public, no-transform"),
    ] {
        assert!(
            send_request(get(([header], build_page())), "gzip").bytes() == build_page(),
            "{header:?}"
        );
    }
}

#[test]
fn stream_that_differs_from_its_content_length_fails() {
    for coding in ["gzip", "br", "zstd"] {
        for (content_length, is_valid) in [(999, false), (1000, true), (1001, false)] {
            let stream = move || {
                let body = Body::stream(|out| out.write_all(&[b'x'; 1000]));
                ([("content-length", content_length)], body)
            };
            let result = io::read_to_string(decode_body(send_request(get(stream), coding)));
            assert_eq!(result.is_ok(), is_valid, "{coding}, {content_length}");
        }
    }
}

#[test]
fn consecutive_bodies_and_levels_do_not_share_compressor_state() {
    use CompressionLevel::{Best, Default, Fastest};
    let page = build_page();
    for coding in ["gzip", "zstd"] {
        let compress = |level, len: usize| {
            let text = page[..len].to_owned();
            let client = route_client("/", get(text).layer(CompressionLayer::new().quality(level)));
            let send = || client.get("/").header("accept-encoding", coding).send();
            assert_eq!(
                io::read_to_string(decode_body(send())).unwrap(),
                page[..len]
            );
            send().bytes()
        };
        let settings = [
            (Fastest, 9000),
            (Best, 9000),
            (Default, 40),
            (Default, 70_000),
        ];
        let outputs = settings.map(|(level, len)| compress(level, len));
        assert_ne!(outputs[0], outputs[1]);
        assert_eq!(outputs, settings.map(|(level, len)| compress(level, len)));
    }
}

#[cfg(feature = "fs")]
#[test]
fn if_range_date_does_not_resume_a_compressible_file() {
    let directory = tempfile::tempdir().unwrap();
    let files = tambour::services::ServeDir::new(directory.path());
    let client = route_client(
        "/{name}",
        tambour::routing::get_service(files).layer(CompressionLayer::new()),
    );
    for (name, expected_status) in [("page.txt", 200), ("video.mp4", 206)] {
        std::fs::write(directory.path().join(name), build_page()).unwrap();
        let start_request = |coding| {
            client
                .get(&format!("/{name}"))
                .header("accept-encoding", coding)
        };
        let resume = |coding, validator: &_| {
            let request = start_request(coding).header("range", "bytes=100-");
            request.header("if-range", validator).send()
        };
        let first = start_request("gzip").send();
        for coding in ["gzip", "identity"] {
            for validator in ["last-modified", "etag"] {
                let response = resume(coding, &first.headers()[validator]);
                assert_eq!(
                    response.status(),
                    expected_status,
                    "{name} {coding} {validator}"
                );
            }
        }
        let plain = start_request("identity").send();
        assert_eq!(resume("identity", &plain.headers()["etag"]).status(), 206);
    }
}
