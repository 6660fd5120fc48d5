//! tower layers around blocking routes.

use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{HeaderValue, StatusCode, header};
use tambour::extract::{Path, ws::WebSocketUpgrade};
use tambour::routing::{get, post};
use tambour::tower::wrap_layer;
use tambour::{Body, Extension, Router, block_on};
use tambour_services::{Latch, wait_until};
use tower::ServiceBuilder;
use tower_http::ServiceBuilderExt;
use tower_sessions::{MemoryStore, Session, SessionManagerLayer};

use crate::support::*;

const TIMEOUT: Duration = Duration::from_millis(300);

/// `/` calls `occupy` and answers `finished`.
fn create_occupied_router(latch: &Latch, occupy: fn(&Latch)) -> Router {
    let latch = latch.clone();
    let handler = move || {
        occupy(&latch);
        "finished"
    };
    Router::new().route("/", get(handler))
}

#[test]
fn tower_http_layers_change_requests_and_responses() {
    let layers = ServiceBuilder::new()
        .set_x_request_id(tower_http::request_id::MakeRequestUuid)
        .propagate_x_request_id()
        .layer(tower_http::cors::CorsLayer::permissive())
        .override_response_header(header::SERVER, HeaderValue::from_static("layered"))
        .compression()
        .layer(tower_http::decompression::RequestDecompressionLayer::new());
    let handler = |Path(count): Path<usize>, text: String| text.repeat(count);
    let app = Router::new().route("/{count}", post(handler));
    let server = TestServer::start(app.layer(wrap_layer(layers)));
    for version in HTTP_VERSIONS {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder.write_all(b"text ").unwrap();
        let headers = [("content-encoding", "gzip"), ("accept-encoding", "gzip")];
        let request = create_request("POST", "/100000", &headers, encoder.finish().unwrap());
        let response = fetch(server.address, version, request);
        assert_eq!(response.headers["access-control-allow-origin"], "*");
        assert_eq!(response.headers["server"], "layered");
        assert_eq!(response.headers["x-request-id"].len(), 36);
        let text = io::read_to_string(flate2::read::GzDecoder::new(&response.body[..]));
        assert!(text.unwrap() == "text ".repeat(100_000));
    }
}

#[test]
fn body_limit_gives_413_whether_or_not_the_length_is_declared() {
    let layer = tower_http::limit::RequestBodyLimitLayer::new(4);
    let app = Router::new().route("/", post(|text: String| text));
    let server = TestServer::start(app.layer(wrap_layer(layer)));
    for (text, status) in [("four", 200), ("seven", 413)] {
        let (sender, streamed) = create_body_channel();
        sender.send(text).unwrap();
        drop(sender);
        for body in [streamed, text.into()] {
            assert_eq!(
                server.send(create_request("POST", "/", &[], body)).status,
                status
            );
        }
    }
}

#[test]
fn request_body_is_written_to_a_driver_that_has_its_own_runtime() {
    /// Like the blocking `postgres` crate's `COPY` writer.
    struct RuntimeWriter(Vec<u8>);

    impl Write for RuntimeWriter {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            CLIENT_RUNTIME.block_on(async { self.0.write(bytes) })
        }

        fn flush(&mut self) -> io::Result<()> {
            CLIENT_RUNTIME.block_on(async { Ok(()) })
        }
    }

    let handler = |body: Body| {
        let mut writer = RuntimeWriter(Vec::new());
        body.write_to(&mut writer).map(|()| writer.0)
    };
    let app = Router::new().route("/", post(handler));
    let server = TestServer::start(app.layer(wrap_layer(tower_http::cors::CorsLayer::new())));
    let text = "text".repeat(100_000);
    assert!(
        server
            .send(create_request("POST", "/", &[], text.clone()))
            .body
            == text
    );
}

#[test]
fn stalled_upload_keeps_its_408() {
    let app = Router::new().route("/", post(|text: String| text));
    let app = app.layer(wrap_layer(tower_http::cors::CorsLayer::permissive()));
    let server = TestServer::start_with(app, |server| server.stall_timeout(TIMEOUT));
    for version in HTTP_VERSIONS {
        let (_sender, body) = create_body_channel();
        let response = fetch(
            server.address,
            version,
            create_request("POST", "/", &[], body),
        );
        assert_eq!(response.status, 408);
    }
}

#[test]
fn layer_around_a_router_runs_before_routing() {
    let layer = tower_http::normalize_path::NormalizePathLayer::trim_trailing_slash();
    let app = tambour::middleware::ServiceBuilder::new()
        .layer(wrap_layer(layer))
        .service(Router::new().route("/path", get(|| "found")));
    assert_eq!(TestServer::start(app).get("/path/"), "found");
}

#[test]
fn panic_passes_through_the_layer_as_a_500() {
    let layer = tower_http::cors::CorsLayer::permissive();
    let app = Router::new().route("/", get(|| -> () { panic!("expected") }));
    let server = TestServer::start(app.layer(wrap_layer(layer)));
    let response = server.send(create_request("GET", "/", &[], ()));
    assert_eq!(response.status, 500);
    assert_eq!(response.headers["access-control-allow-origin"], "*");
}

#[test]
fn axum_middleware_wraps_a_blocking_route() {
    let add_user = async |mut request: axum::extract::Request, next: axum::middleware::Next| {
        tokio::time::sleep(Duration::from_millis(1)).await;
        request.extensions_mut().insert("user");
        next.run(request).await
    };
    let app = Router::new().route("/", get(|Extension(user): Extension<&'static str>| user));
    let server = TestServer::start(app.layer(wrap_layer(axum::middleware::from_fn(add_user))));
    assert_eq!(server.get("/"), "user");
}

#[test]
fn handler_runs_in_the_layers_span() {
    run_isolated(|| {
        tracing_subscriber::fmt().init();
        let layer = tower_http::trace::TraceLayer::new_for_http()
            .make_span_with(|_: &axum::extract::Request| tracing::info_span!("from_layer"));
        let handler = || tracing::Span::current().metadata().unwrap().name();
        let app = Router::new().route("/", get(handler));
        assert_eq!(
            TestServer::start(app.layer(wrap_layer(layer))).get("/"),
            "from_layer"
        );
    });
}

#[test]
fn tower_sessions_keeps_a_session_for_each_client() {
    let count_visits = |Extension(session): Extension<Session>| {
        let count = block_on(session.get::<u32>("count")).unwrap().unwrap_or(0) + 1;
        block_on(session.insert("count", count)).unwrap();
        count.to_string()
    };
    let layer = wrap_layer(SessionManagerLayer::new(MemoryStore::default()));
    let server = TestServer::start(Router::new().route("/", get(count_visits)).layer(layer));
    let response = server.send(create_request("GET", "/", &[], ()));
    let cookie = response.headers["set-cookie"].to_str().unwrap();
    let headers = [("cookie", cookie.split(';').next().unwrap())];
    for expected in ["2", "3"] {
        assert_eq!(
            server.send(create_request("GET", "/", &headers, ())).body,
            expected
        );
    }
    assert_eq!(server.get("/"), "1");
}

#[test]
fn tower_governor_limits_by_peer_address() {
    let mut builder = tower_governor::governor::GovernorConfigBuilder::default();
    let config = builder.per_second(3600).burst_size(2).finish().unwrap();
    let layer = wrap_layer(tower_governor::GovernorLayer::new(config));
    let server = TestServer::start(Router::new().route("/", get(|| "")).layer(layer));
    let statuses = [(); 3].map(|()| server.send(create_request("GET", "/", &[], ())).status);
    assert_eq!(statuses, [200, 200, 429]);
}

#[test]
fn timeouts_answer_while_the_handler_still_blocks_or_spins() {
    let tower_http_layer =
        tower_http::timeout::TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, TIMEOUT);
    for occupy in [Latch::wait, Latch::spin] {
        let latch = Latch::default();
        let app = create_occupied_router(&latch, occupy);
        let tower_layer = tower::timeout::TimeoutLayer::new(TIMEOUT);
        let servers = [
            (
                TestServer::start(app.clone().layer(wrap_layer(tower_layer))),
                504,
            ),
            (
                TestServer::start(app.layer(wrap_layer(tower_http_layer))),
                408,
            ),
        ];
        for (server, status) in &servers {
            assert_response(server.start_get("/"), *status, "");
        }
        latch.open();
    }
}

#[test]
fn handler_is_cancelled_when_a_layer_drops_its_future() {
    let cancelled = Latch::default();
    let app = create_occupied_router(&cancelled, |cancelled| {
        tambour::sleep(Duration::from_secs(3600)).unwrap_err();
        cancelled.open();
    });
    let server =
        TestServer::start(app.layer(wrap_layer(tower::timeout::TimeoutLayer::new(TIMEOUT))));
    assert_response(server.start_get("/"), 504, "");
    wait_until("the handler is cancelled", || cancelled.is_open());
}

#[test]
fn half_closed_client_gets_its_response() {
    let latch = Latch::default();
    let app = create_occupied_router(&latch, Latch::wait);
    let server = TestServer::start(app.layer(wrap_layer(tower_http::cors::CorsLayer::new())));
    let stream = server.start_get("/");
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    latch.wait_for_arrivals(1);
    latch.open();
    assert_response(stream, 200, "finished");
}

#[test]
fn requests_wait_for_poll_ready() {
    let mutex = Arc::new(Mutex::new(()));
    let handler = move || {
        let _exclusive = mutex.try_lock().unwrap();
        std::thread::sleep(Duration::from_millis(2));
    };
    let layer = wrap_layer(tower::limit::GlobalConcurrencyLimitLayer::new(1));
    let server = TestServer::start(Router::new().route("/", get(handler)).layer(layer));
    for stream in [(); 20].map(|()| server.start_get("/")) {
        assert_response(stream, 200, "");
    }
}

#[test]
fn load_shed_gives_503_until_the_permit_is_released() {
    let latch = Latch::default();
    let layers = ServiceBuilder::new().load_shed().concurrency_limit(1);
    let server =
        TestServer::start(create_occupied_router(&latch, Latch::wait).layer(wrap_layer(layers)));
    let stream = server.start_get("/");
    latch.wait_for_arrivals(1);
    assert_response(server.start_get("/"), 503, "");
    latch.open();
    assert_response(stream, 200, "finished");
    assert_eq!(server.get("/"), "finished");
}

#[test]
fn buffer_shares_a_service_that_is_not_clone() {
    run_isolated(|| {
        let layers = ServiceBuilder::new().buffer(8).rate_limit(1, TIMEOUT);
        let server = TestServer::start(
            Router::new()
                .route("/", get(|| ""))
                .layer(wrap_layer(layers)),
        );
        let start = std::time::Instant::now();
        server.get("/");
        server.get("/");
        assert!(start.elapsed() >= TIMEOUT);
    });
}

#[test]
fn streamed_response_is_flushed_and_ends_when_the_client_leaves() {
    let (first_read, ended) = (Latch::default(), Latch::default());
    let latches = (first_read.clone(), ended.clone());
    let handler = move || {
        let (first_read, ended) = latches.clone();
        Body::stream(move |out| {
            out.write_all(b"first")?;
            out.flush()?;
            first_read.wait();
            let result = io::copy(&mut io::repeat(0), out);
            ended.open();
            result.map(drop)
        })
    };
    let app = Router::new().route("/", get(handler));
    let server = TestServer::start(app.layer(wrap_layer(tower_http::cors::CorsLayer::new())));
    let mut stream = server.start_get("/");
    read_until(&mut stream, "first");
    first_read.open();
    stream.read_exact(&mut vec![0; 1 << 20]).unwrap();
    drop(stream);
    wait_until("the producer ends", || ended.is_open());
}

#[test]
fn blocking_websocket_works_under_a_layer() {
    let handler = |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(|mut socket| {
            let message = socket.recv().unwrap().unwrap();
            socket.send(message).unwrap();
        })
    };
    let app = Router::new().route("/", get(handler));
    let server = TestServer::start(app.layer(wrap_layer(tower_http::cors::CorsLayer::new())));
    let mut socket = crate::upgrades::connect_websocket(server.address);
    socket.send("text".into()).unwrap();
    assert_eq!(socket.read().unwrap(), "text".into());
}
