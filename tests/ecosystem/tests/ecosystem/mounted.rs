//! A mounted axum router, compared with the same router under `axum::serve`.

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, MatchedPath, NestedPath, OriginalUri, Path, Request};
use axum::http::{StatusCode, Uri, Version};
use axum::response::sse::{Event, Sse};
use axum::response::{AppendHeaders, IntoResponse, Redirect};
use axum::routing::{get, post};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tambour::tower::wrap_service;
use tambour_services::Latch;

use crate::support::*;

/// Serves `router` with `axum::serve` and with Tambour. The server must be kept alive.
pub fn start_both(router: Router) -> (TestServer, [SocketAddr; 2]) {
    let server = TestServer::start(wrap_service(router.clone()));
    let addresses = [start_axum(router), server.address];
    (server, addresses)
}

#[track_caller]
fn assert_same_response(
    addresses: [SocketAddr; 2],
    status: u16,
    create_request: impl Fn() -> Request,
) -> [FullResponse; 2] {
    HTTP_VERSIONS.map(|version| {
        let [expected, mut actual] =
            addresses.map(|address| fetch(address, version, create_request()));
        // On HTTP/2, hyper omits the length of an empty body.
        if actual.body.is_empty() && !expected.headers.contains_key("content-length") {
            actual.headers.remove("content-length");
        }
        assert_eq!(actual, expected, "{version:?} {:?}", create_request());
        assert_eq!(actual.status, status, "{actual:?}");
        actual
    })
}

fn create_slow_stream(chunks: &'static [&'static str]) -> Body {
    Body::from_stream(stream::iter(chunks).then(async |chunk| {
        tokio::time::sleep(Duration::from_millis(1)).await;
        io::Result::Ok(*chunk)
    }))
}

#[test]
fn responses_equal_those_of_axum_serve() {
    let cookies = AppendHeaders([("set-cookie", "a=1"), ("set-cookie", "b=2")]);
    let events =
        || stream::iter(["a", "b"]).map(|data| io::Result::Ok(Event::default().data(data)));
    let sized = async || ([("content-length", "2")], create_slow_stream(&["a", "b"]));
    let router = Router::new()
        .route("/", get("hello"))
        .route("/empty", get(()))
        .route("/redirect", get(Redirect::to("/")))
        .route("/cookies", get(cookies))
        .route("/large", get(async || vec![7_u8; 3 << 20]))
        .route("/stream", get(async || create_slow_stream(&["a", "", "b"])))
        .route("/sized", get(sized))
        .route("/events", get(move || async move { Sse::new(events()) }))
        .route("/number/{n}", get(async |Path(n): Path<u8>| n.to_string()))
        .route("/uri", get(async |uri: Uri| uri.to_string()))
        .route(
            "/ip",
            get(async |peer: ConnectInfo<SocketAddr>| peer.ip().to_string()),
        )
        .route("/text", post(async |text: String| text))
        .nest_service("/files", tower_http::services::ServeDir::new("."));
    let (_server, addresses) = start_both(router);
    for (line, status) in [
        ("GET /", 200),
        ("HEAD /", 200),
        ("DELETE /", 405),
        ("GET /missing", 404),
        ("GET /empty", 200),
        ("GET /redirect", 303),
        ("GET /cookies", 200),
        ("GET /large", 200),
        ("GET /stream", 200),
        ("GET /sized", 200),
        ("GET /events", 200),
        ("GET /number/7", 200),
        ("GET /number/700", 400),
        ("GET /uri?a=%20b", 200),
        ("GET /ip", 200),
        ("GET /files/Cargo.toml", 200),
        ("HEAD /files/Cargo.toml", 200),
    ] {
        let (method, path) = line.split_once(' ').unwrap();
        assert_same_response(addresses, status, || create_request(method, path, &[], ()));
    }
    let bodies: [fn() -> Body; 4] = [
        Body::empty,
        || "short".into(),
        || "long".repeat(200_000).into(),
        || create_slow_stream(&["a", "b", "c"]),
    ];
    for create_body in bodies {
        assert_same_response(addresses, 200, || {
            create_request("POST", "/text", &[], create_body())
        });
    }
}

#[test]
fn nested_router_sees_the_paths_and_parameters_that_axum_gives() {
    let describe = async |uri: Uri,
                          OriginalUri(original): OriginalUri,
                          matched: MatchedPath,
                          nested: NestedPath,
                          Path(parameters): Path<Vec<(String, String)>>| {
        format!("{uri} {original} {matched:?} {nested:?} {parameters:?}")
    };
    let inner = Router::new().route("/", get(describe));
    let inner = inner.clone().nest("/users/{id}", inner);
    let (mut reference, mut app) = (Router::new(), tambour::Router::new());
    let service = wrap_service(inner.clone());
    for prefix in ["/old", "/tenants/{tenant}"] {
        reference = reference.nest_service(prefix, inner.clone());
        app = app.nest_service(prefix, service.clone());
    }
    let server = TestServer::start(app);
    let addresses = [start_axum(reference), server.address];
    for (path, status) in [
        ("/old", 200),
        ("/old/?a=1", 200),
        ("/old/users/7?a=1", 200),
        ("/tenants/a%20b/users/7", 200),
        ("/old/missing", 404),
    ] {
        assert_same_response(addresses, status, || create_request("GET", path, &[], ()));
    }
}

#[test]
fn trailers_pass_in_both_directions() {
    let echo_trailers = async |body: Body| {
        let trailers = body.collect().await.unwrap().trailers().cloned();
        let body = create_body_with_trailers("response", trailers.unwrap());
        ([("trailer", "x-checksum")], body)
    };
    let (_server, addresses) = start_both(Router::new().route("/", post(echo_trailers)));
    let trailers = create_header_map("x-checksum", "1234");
    let create_upload = |headers: &[_]| {
        let body = create_body_with_trailers("request", trailers.clone());
        create_request("POST", "/", headers, body)
    };
    let headers = [("trailer", "x-checksum"), ("te", "trailers")];
    for response in assert_same_response(addresses, 200, || create_upload(&headers)) {
        assert_eq!(response.trailers.as_ref(), Some(&trailers));
    }
    let [http1, _] = assert_same_response(addresses, 200, || create_upload(&headers[..1]));
    assert_eq!(http1.trailers, None);
}

#[test]
fn bodies_stream_in_both_directions_at_once() {
    let echo_from_task = async |body: Body| {
        let (sender, response_body) = create_body_channel();
        let forward = body.into_data_stream().for_each(move |chunk| {
            let _ = sender.send(str::from_utf8(&chunk.unwrap()).unwrap().to_owned().leak());
            async {}
        });
        tokio::spawn(forward);
        response_body
    };
    let router = Router::new()
        .route("/direct", post(async |body: Body| body))
        .route("/task", post(echo_from_task));
    let (_server, addresses) = start_both(router);
    let converse = async |address, version, path| {
        let (sender, body) = create_body_channel();
        let request = create_request("POST", path, &[], body);
        let mut response = send_request(address, version, request).await.unwrap();
        for chunk in ["one", "two"] {
            sender.send(chunk).unwrap();
            assert_eq!(read_chunk(response.body_mut()).await, chunk);
        }
        drop(sender);
        assert_eq!(response.collect().await.unwrap().to_bytes(), "");
    };
    for address in addresses {
        for version in HTTP_VERSIONS {
            run_client(converse(address, version, "/direct"));
            run_client(converse(address, version, "/task"));
        }
    }
}

#[test]
fn timeout_fires_while_the_request_body_is_pending() {
    let handler = async |body: Body| {
        let result = tokio::time::timeout(Duration::from_millis(5), body.collect()).await;
        result.map(drop).map_err(|_| StatusCode::REQUEST_TIMEOUT)
    };
    let server = TestServer::start(wrap_service(Router::new().route("/", post(handler))));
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
fn connection_is_reused_after_an_upload_that_waited_for_continue() {
    let (_server, addresses) =
        start_both(Router::new().route("/", post(async |text: String| text)));
    let head = "POST / HTTP/1.1\r\nhost: test\r\nexpect: 100-continue\r\ncontent-length: 4\r\n\r\n";
    for address in addresses {
        let mut stream = send_raw(address, "");
        for body in ["1st!", "2nd!"] {
            stream.write_all(head.as_bytes()).unwrap();
            read_until(&mut stream, "100 Continue\r\n\r\n");
            stream.write_all(body.as_bytes()).unwrap();
            read_until(&mut stream, body);
        }
    }
}

#[test]
fn failed_response_body_never_looks_complete() {
    let chunks = || stream::iter([Ok("partial"), Err(io::Error::other("expected"))]);
    let router = Router::new().route("/", get(move || async move { Body::from_stream(chunks()) }));
    let (_server, addresses) = start_both(router);
    for address in addresses {
        for version in HTTP_VERSIONS {
            try_fetch(address, version, create_request("GET", "/", &[], ())).unwrap_err();
        }
    }
}

/// `/handler` never responds, and `/events` sends one event and never another.
fn create_pending_router(probe: &DropProbe) -> Router {
    let send_events = async |probe: axum::extract::State<DropProbe>| {
        let event = || Ok::<_, Infallible>(Event::default().data("first"));
        let never = stream::once(probe.0.wait_forever()).map(move |()| event());
        Sse::new(stream::iter([event()]).chain(never))
    };
    let wait = async |probe: axum::extract::State<DropProbe>| probe.0.wait_forever().await;
    let router = Router::new().route("/events", get(send_events));
    router
        .route("/handler", get(wait))
        .with_state(probe.clone())
}

#[test]
fn future_and_body_are_dropped_when_the_client_disconnects() {
    for path in ["/handler", "/events"] {
        for server_index in 0..2 {
            let probe = DropProbe::default();
            let (_server, addresses) = start_both(create_pending_router(&probe));
            let request = format!("GET {path} HTTP/1.1\r\nhost: test\r\n\r\n");
            let stream = send_raw(addresses[server_index], &request);
            probe.wait_until_started();
            drop(stream);
            probe.wait_until_dropped();
        }
    }
}

#[test]
fn future_and_body_are_dropped_when_the_client_resets_its_stream() {
    for path in ["/handler", "/events"] {
        for server_index in 0..2 {
            let probe = DropProbe::default();
            let (_server, addresses) = start_both(create_pending_router(&probe));
            let request = create_request("GET", path, &[], ());
            let response = send_request(addresses[server_index], Version::HTTP_2, request);
            let client = CLIENT_RUNTIME.spawn(async { response.await?.collect().await });
            probe.wait_until_started();
            client.abort();
            probe.wait_until_dropped();
        }
    }
}

#[test]
fn future_is_dropped_at_tambours_timeout() {
    let probe = DropProbe::default();
    let app = tambour::Router::from(wrap_service(create_pending_router(&probe)));
    let layer = tambour::middleware::TimeoutLayer::new(Duration::from_millis(300));
    let server = TestServer::start(app.layer(layer));
    let mut stream = send_raw(
        server.address,
        "GET /handler HTTP/1.1\r\nhost: test\r\n\r\n",
    );
    read_until(&mut stream, "HTTP/1.1 504");
    probe.wait_until_dropped();
}

#[test]
fn shutdown_ends_an_event_stream_and_finishes_other_responses() {
    let (probe, (sender, body)) = (DropProbe::default(), create_body_channel());
    let body = Arc::new(std::sync::Mutex::new(Some(body)));
    let download = move || async move { body.lock().unwrap().take().unwrap() };
    let router = create_pending_router(&probe).route("/download", get(download));
    let server = TestServer::start(wrap_service(router));
    let [mut events, mut download] = ["/events", "/download"].map(|path| server.start_get(path));
    read_until(&mut events, "data: first\n\n");
    read_until(&mut download, "\r\n\r\n");
    server.handle.shutdown();
    read_until(&mut events, "0\r\n\r\n");
    sender.send("last").unwrap();
    drop(sender);
    read_until(&mut download, "last\r\n0\r\n\r\n");
}

#[test]
fn async_handler_that_blocks_or_spins_delays_no_other_request() {
    for occupy in [Latch::wait, Latch::spin] {
        let latch = Latch::default();
        let handler_latch = latch.clone();
        let hog = move || async move {
            occupy(&handler_latch);
            "finished"
        };
        let light = async || create_slow_stream(&["light"]);
        let router = Router::new().route("/hog", get(hog)).route("/", get(light));
        let server = TestServer::start(wrap_service(router));
        let streams = [(); 2].map(|()| server.start_get("/hog"));
        latch.wait_for_arrivals(2);
        assert_eq!(server.get("/"), "light");
        latch.open();
        for stream in streams {
            assert_response(stream, 200, "finished");
        }
    }
}

#[test]
fn routers_layers_are_built_once() {
    let build_count = Arc::new(AtomicUsize::new(0));
    let layer_count = build_count.clone();
    let layer = tower::layer::layer_fn(move |inner| {
        layer_count.fetch_add(1, SeqCst);
        inner
    });
    let server = TestServer::start(wrap_service(Router::new().route("/", get("")).layer(layer)));
    let initial_count = build_count.load(SeqCst);
    server.get("/");
    assert_eq!(build_count.load(SeqCst), initial_count);
}

#[test]
fn error_or_panic_of_any_service_gives_500() {
    let service = tower::service_fn(async |request: Request| match request.uri().path() {
        "/error" => Err(io::Error::other("secret")),
        "/panic" => panic!("expected"),
        _ => Ok("success".into_response()),
    });
    let server = TestServer::start(wrap_service(service));
    for path in ["/error", "/panic"] {
        assert_response(server.start_get(path), 500, "Internal Server Error");
        assert_eq!(server.get("/"), "success");
    }
}

#[test]
fn test_client_calls_a_mounted_router() {
    let handler = async |text: String| ([("x-text", text)], create_slow_stream(&["a", "b"]));
    let service = wrap_service(Router::new().route("/", post(handler)));
    let response = tambour::test::TestClient::new(service)
        .post("/")
        .body("text")
        .send();
    assert_eq!(response.headers()["x-text"], "text");
    assert_eq!(response.text(), "ab");
}
