//! Trailers in blocking handlers.

use std::io::Read;

use tambour::extract::Request;
use tambour::middleware::{CompressionLayer, TimeoutLayer, TraceLayer};
use tambour::routing::post;
use tambour::tower::wrap_layer;
use tambour::{Body, Router};
use tambour_services::TEST_TIMEOUT;

use crate::support::*;

const DECLARATION: [(&str, &str); 2] = [
    ("trailer", "Content-Length, X-Checksum"),
    ("content-type", "text/plain"),
];

fn create_echo_router() -> Router {
    let copy_body = |mut request: Request| {
        let mut text = String::new();
        request.body_mut().read_to_string(&mut text).unwrap();
        let trailers = request.body_mut().take_trailers().unwrap();
        let body = Body::stream_with_trailers(move |out| {
            out.write_all(text.as_bytes())?;
            Ok(trailers)
        });
        (DECLARATION, body)
    };
    Router::new()
        .route("/copy", post(copy_body))
        .route("/forward", post(|body: Body| (DECLARATION, body)))
}

#[test]
fn handler_reads_and_writes_trailers_under_any_layer() {
    let routers = [
        create_echo_router(),
        create_echo_router().layer((TraceLayer::new_for_http(), TimeoutLayer::new(TEST_TIMEOUT))),
        create_echo_router().layer(wrap_layer(tower::layer::util::Identity::new())),
    ];
    let mut trailers = create_header_map("x-checksum", "1");
    trailers.append("x-checksum", "2".parse().unwrap());
    for server in routers.map(TestServer::start) {
        for version in HTTP_VERSIONS {
            for (path, text) in [("/copy", "text"), ("/copy", ""), ("/forward", "text")] {
                let headers = [("te", "trailers"), ("trailer", "x-checksum")];
                let body = create_body_with_trailers(text, trailers.clone());
                let request = create_request("POST", path, &headers, body);
                let response = fetch(server.address, version, request);
                assert_eq!(response.get_text(), text);
                assert_eq!(
                    response.trailers.as_ref(),
                    Some(&trailers),
                    "{version:?} {path}"
                );
            }
        }
    }
}

#[test]
fn framing_fields_are_removed_from_trailers() {
    let handler = || {
        let mut trailers = create_header_map("x-checksum", "1");
        for name in ["content-length", "transfer-encoding", "connection"] {
            trailers.extend(create_header_map(name, "1"));
        }
        (DECLARATION, Body::stream_with_trailers(|_| Ok(trailers)))
    };
    let server = TestServer::start(Router::new().route("/", post(handler)));
    for version in HTTP_VERSIONS {
        let request = create_request("POST", "/", &[("te", "trailers")], ());
        let response = fetch(server.address, version, request);
        assert_eq!(
            response.trailers,
            Some(create_header_map("x-checksum", "1"))
        );
    }
}

#[test]
fn compression_keeps_trailers() {
    let server = TestServer::start(create_echo_router().layer(CompressionLayer::new()));
    let trailers = create_header_map("x-checksum", "1");
    let body = create_body_with_trailers("text", trailers.clone());
    let request = create_request("POST", "/copy", &[("accept-encoding", "gzip")], body);
    let response = fetch(server.address, axum::http::Version::HTTP_2, request);
    let decoder = flate2::read::GzDecoder::new(&response.body[..]);
    assert_eq!(std::io::read_to_string(decoder).unwrap(), "text");
    assert_eq!(response.trailers, Some(trailers));
}

#[test]
fn more_than_256_trailer_fields_are_refused() {
    let server = TestServer::start(Router::new().route("/", post(|text: String| text)));
    let head =
        "POST / HTTP/1.1\r\nhost: test\r\nconnection: close\r\ntransfer-encoding: chunked\r\n";
    for (field_count, status) in [(256, 200), (257, 400)] {
        let request = format!("{head}\r\n0\r\n{}\r\n", "a: b\r\n".repeat(field_count));
        assert_response(send_raw(server.address, &request), status, "");
    }
}
