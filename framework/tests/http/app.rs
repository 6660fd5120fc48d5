//! The routes that most tests use.

use std::io::{self, Read};
use std::thread;
use std::time::Duration;

use tambour::extract::{Path, Request};
use tambour::http::StatusCode;
use tambour::routing::{any, get, post};
use tambour::{Body, Bytes, Router};
use tambour_services::Latch;

use crate::support::TestServer;

pub fn start_server() -> TestServer {
    TestServer::start(create_router())
}

/// Adds `/latch`, which answers once the latch opens.
pub fn create_latched_router() -> (Router, Latch) {
    let latch = Latch::default();
    let handler_latch = latch.clone();
    let handler = move || {
        handler_latch.wait();
        "released"
    };
    (create_router().route("/latch", any(handler)), latch)
}

pub fn create_router() -> Router {
    Router::new()
        .route("/", any(|| "hello"))
        .route("/say/{word}", get(|Path(word): Path<String>| word))
        .route(
            "/status/{code}",
            any(|Path(code): Path<u16>| (StatusCode::from_u16(code).unwrap(), "body")),
        )
        .route("/sleep/{ms}", any(sleep_for_millis))
        .route("/panic", any(|| -> String { panic!("the secret is 42") }))
        .route("/echo", post(|body: Bytes| body))
        .route("/mirror", post(|body: Body| body))
        .route("/count", post(count_bytes))
        .route(
            "/read-one",
            post(|mut body: Body| body.read_exact(&mut [0]).map(|()| "read one")),
        )
        .route(
            "/bytes/{len}",
            any(|Path(len): Path<usize>| vec![b'x'; len]),
        )
        .route(
            "/zeros/{len}",
            get(|Path(len): Path<u64>| Body::from_reader(io::repeat(0).take(len))),
        )
        .route("/stream", get(stream_two_chunks))
        .route("/describe", any(describe_request))
        .fallback(|request: Request| (StatusCode::NOT_FOUND, request.uri().to_string()))
}

fn sleep_for_millis(Path(ms): Path<u64>) -> &'static str {
    thread::sleep(Duration::from_millis(ms));
    "slept"
}

fn count_bytes(mut body: Body) -> io::Result<String> {
    Ok(io::copy(&mut body, &mut io::sink())?.to_string())
}

fn stream_two_chunks() -> Body {
    Body::stream(|out| {
        out.write_all(b"first")?;
        out.flush()?;
        out.write_all(b"second")
    })
}

fn describe_request(request: Request) -> String {
    let mut text = format!(
        "{} {} {:?}",
        request.method(),
        request.uri(),
        request.version()
    );
    for (name, value) in request.headers() {
        text += &format!("|{name}={}", String::from_utf8_lossy(value.as_bytes()));
    }
    text
}
