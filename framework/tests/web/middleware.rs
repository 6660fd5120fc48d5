use std::io::{self, Read};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tambour::extract::{MatchedPath, Path, Request, State};
use tambour::handler::Handler;
use tambour::http::{HeaderValue, Method, StatusCode, Uri, header};
use tambour::middleware::cors::Any;
use tambour::middleware::{self, *};
use tambour::response::{AppendHeaders, Response};
use tambour::routing::{any, get, post};
use tambour::test::{TestClient, TestRequest};
use tambour::{Body, Extension, Router};
use tambour_services::Latch;

use crate::{TEST_TIMEOUT, assert_error, assert_panics, assert_text, route_client};

fn create_marker_layer(name: &'static str) -> FromFnLayer {
    from_fn(move |request: Request, next: Next| {
        (AppendHeaders([("x-mark", name)]), next.run(request))
    })
}

/// The `x-mark` values, from the innermost layer to the outermost.
fn collect_markers(request: TestRequest) -> String {
    request
        .send()
        .headers()
        .get_all("x-mark")
        .iter()
        .map(|marker| marker.to_str().unwrap())
        .collect()
}

#[test]
fn layers_wrap_routes_added_before_them() {
    let client = TestClient::new(
        Router::new()
            .route(
                "/",
                get((|| ()).layer(create_marker_layer("a")))
                    .route_layer(create_marker_layer("b"))
                    .layer(create_marker_layer("c")),
            )
            .route_layer(create_marker_layer("d"))
            .layer((create_marker_layer("f"), create_marker_layer("e")))
            .route("/late", get(()))
            .layer(
                ServiceBuilder::new()
                    .layer(create_marker_layer("h"))
                    .layer(create_marker_layer("g")),
            ),
    );
    assert_eq!(collect_markers(client.get("/")), "abcdefgh");
    assert_eq!(collect_markers(client.head("/")), "abcdefgh");
    assert_eq!(collect_markers(client.post("/")), "cdefgh");
    assert_eq!(collect_markers(client.get("/nowhere")), "efgh");
    assert_eq!(collect_markers(client.get("/late")), "gh");
    assert_panics(
        || Router::<()>::new().route_layer(create_marker_layer("a")),
        &["add them first"],
    );
}

#[test]
fn middleware_extracts_rejects_and_adds_extensions() {
    fn require_owner(
        State(owner): State<u32>,
        Path(id): Path<u32>,
        mut request: Request,
        next: Next,
    ) -> Result<Response, StatusCode> {
        let route = request.extensions().get::<MatchedPath>().unwrap().as_str();
        let note = format!("{route} {}", request.uri());
        request.extensions_mut().insert(note);
        if id == owner {
            Ok(next.run(request))
        } else {
            Err(StatusCode::FORBIDDEN)
        }
    }
    let inner = Router::new()
        .route(
            "/{id}",
            get(|Extension(note): Extension<String>, Path(id): Path<u32>| format!("{note} {id}")),
        )
        .layer(from_fn_with_state(7_u32, require_owner));
    let client = TestClient::new(
        Router::new()
            .nest("/users", inner)
            .layer(create_marker_layer("outer")),
    );
    assert_text(client.get("/users/7"), "/users/{id} /7 7");
    assert_error(client.get("/users/8"), 403, &[]);
    assert_error(client.get("/users/x"), 400, &["id"]);
}

#[test]
fn requests_and_responses_can_be_mapped_even_before_routing() {
    let lowercase_path = |mut request: Request| {
        *request.uri_mut() = request.uri().path().to_lowercase().parse().unwrap();
        request
    };
    let routes = Router::new()
        .route("/page", get("page"))
        .route(
            "/{n}",
            get("number").layer(middleware::from_extractor::<Path<u8>>()),
        )
        .layer(map_response(|uri: Uri, response: Response| {
            ([("x-mark", uri.to_string())], response)
        }));
    let client = TestClient::new(
        Router::new().fallback_service(
            ServiceBuilder::new()
                .layer(map_request(lowercase_path))
                .service(routes),
        ),
    );
    assert_eq!(collect_markers(client.get("/PAGE")), "/page");
    assert_text(client.get("/7"), "number");
    assert_error(client.get("/x"), 400, &["`x`"]);
}

#[test]
fn request_ids_are_unique_and_a_valid_one_is_kept() {
    let client = route_client(
        "/",
        get(|id: RequestId| id.to_string()).layer(RequestIdLayer::new()),
    );
    let ids: std::collections::HashSet<_> =
        (0..200).map(|_| client.get("/").send().text()).collect();
    assert_eq!(ids.len(), 200);
    assert_text(client.get("/").header("x-request-id", "abc-1"), "abc-1");
    assert_eq!(
        client
            .get("/")
            .header("x-request-id", "a\" status=200")
            .send()
            .text()
            .len(),
        36
    );
}

#[test]
fn cors_allows_only_configured_origins() {
    let cors = CorsLayer::new()
        .allow_origin([HeaderValue::from_static("https://App.example/")])
        .allow_methods([Method::PUT, Method::GET])
        .allow_headers([header::AUTHORIZATION])
        .expose_headers([header::ETAG])
        .allow_credentials(true)
        .max_age(Duration::from_secs(60));
    let client = route_client("/", get("page").options("own").layer(cors));
    let list_cors_headers = |request: TestRequest| {
        let response = request.send();
        assert!(response.headers()["vary"].as_bytes().starts_with(b"origin"));
        let mut headers: Vec<_> = response
            .headers()
            .iter()
            .filter_map(|(name, value)| {
                Some(format!(
                    "{}={}",
                    name.as_str().strip_prefix("access-control-")?,
                    value.to_str().unwrap()
                ))
            })
            .collect();
        headers.sort();
        headers.join(" ")
    };
    let preflight = |origin| {
        client
            .options("/")
            .header("origin", origin)
            .header("access-control-request-method", "PUT")
    };
    assert_eq!(
        list_cors_headers(preflight("https://app.example")),
        "allow-credentials=true allow-headers=authorization allow-methods=PUT,GET allow-origin=https://app.example max-age=60"
    );
    assert_eq!(
        list_cors_headers(client.get("/").header("origin", "https://app.example")),
        "allow-credentials=true allow-origin=https://app.example expose-headers=etag"
    );
    assert_eq!(list_cors_headers(preflight("https://app.example.evil")), "");
    assert_eq!(list_cors_headers(client.get("/")), "");
    assert_text(client.options("/"), "own");

    let permissive = route_client("/", get(()).layer(CorsLayer::permissive()))
        .options("/")
        .header("access-control-request-method", "GET");
    let response = permissive
        .header("access-control-request-headers", "authorization")
        .send();
    assert_eq!(response.headers()["access-control-allow-origin"], "*");
    assert_eq!(
        response.headers()["access-control-allow-headers"],
        "authorization"
    );
    assert_panics(
        || {
            route_client(
                "/",
                get(()).layer(CorsLayer::new().allow_origin(Any).allow_credentials(true)),
            )
        },
        &["allow_origin"],
    );
}

#[test]
fn configured_cors_origins_are_normalized_or_rejected() {
    let build_layer = |origin| CorsLayer::new().allow_origin(HeaderValue::from_static(origin));
    for (configured, sent, is_allowed) in [
        ("https://app.example:443", "https://app.example", true),
        ("HTTP://app.example:80/", "http://app.example", true),
        ("http://app.example:443", "http://app.example", false),
        ("http://[0:0::1]:08080", "http://[::1]:8080", true),
        ("capacitor://localhost", "capacitor://localhost", true),
        ("null", "null", true),
    ] {
        let request = route_client("/", get(()).layer(build_layer(configured))).get("/");
        let response = request.header("origin", sent).send();
        let allowed = response.headers().get("access-control-allow-origin");
        assert_eq!(
            allowed.is_some_and(|origin| origin == sent),
            is_allowed,
            "{configured}"
        );
    }
    for origin in [
        "app.example",
        "localhost:3000",
        "https://app.example/login",
        "https://*.example",
        "https://user@app.example",
        "https://app.example:99999",
        "https://a.example, https://b.example",
    ] {
        assert_panics(|| build_layer(origin), &[origin]);
    }
}

#[test]
fn body_limit_applies_to_a_streaming_handler() {
    let read_body = |body: Body| io::read_to_string(body);
    let client = route_client("/", post(read_body).layer(RequestBodyLimitLayer::new(4)));
    let build_chunked_body = |len| Body::from_reader(io::repeat(b'x').take(len));
    assert_text(client.post("/").body(build_chunked_body(4)), "xxxx");
    assert_error(
        client.post("/").body(build_chunked_body(5)),
        413,
        &["4 bytes"],
    );
    assert_error(client.post("/").body("xxxxx"), 413, &["4 bytes"]);
}

#[test]
fn concurrency_limit_queues_and_then_sheds() {
    let latch = Latch::default();
    let handler_latch = latch.clone();
    let blocking_handler = move || handler_latch.wait();
    let app = Router::new()
        .route("/hold", get(blocking_handler))
        .route("/", get("free"))
        .route("/panic", get(|| "x".repeat(usize::MAX)));
    let client = TestClient::new(app.layer(ConcurrencyLimitLayer::new(1).queue(1)));
    assert_error(client.get("/panic"), 500, &[]);

    let (status_sender, statuses) = mpsc::channel();
    let start_request = |path| {
        let (request, status_sender) = (client.get(path), status_sender.clone());
        thread::spawn(move || status_sender.send(request.send().status().as_u16()));
    };
    start_request("/hold");
    latch.wait_for_arrivals(1);
    start_request("/");
    start_request("/");
    assert_eq!(statuses.recv_timeout(TEST_TIMEOUT), Ok(503));
    assert!(statuses.try_recv().is_err());
    latch.open();
    assert_eq!(
        [(); 2].map(|()| statuses.recv_timeout(TEST_TIMEOUT)),
        [Ok(200); 2]
    );
    assert_text(client.get("/"), "free");
}

#[test]
fn cross_origin_protection_rejects_unsafe_cross_origin_requests() {
    let protection = CrossOriginProtectionLayer::new().trust_origin("https://Admin.example:443");
    let client = route_client("/", any(()).layer(protection));
    for (method, site, origin, expected_status) in [
        ("GET", "cross-site", "https://evil.example", 200),
        ("OPTIONS", "cross-site", "https://evil.example", 200),
        ("POST", "", "", 200),
        ("POST", "same-origin", "https://public-name.example", 200),
        ("POST", "none", "", 200),
        ("POST", "cross-site", "https://admin.example", 200),
        ("POST", "", "https://admin.example", 200),
        ("POST", "", "http://app.example", 200),
        ("POST", "cross-site", "", 403),
        ("POST", "cross-site", "http://app.example", 403),
        ("DELETE", "same-site", "https://other.app.example", 403),
        ("PROPPATCH", "cross-site", "https://admin.example.evil", 403),
        ("POST", "", "http://app.example:8080", 403),
        ("POST", "", "null", 403),
    ] {
        let mut request = client
            .request(method.parse().unwrap(), "/")
            .header("host", "app.example");
        for (name, value) in [("sec-fetch-site", site), ("origin", origin)] {
            if !value.is_empty() {
                request = request.header(name, value);
            }
        }
        assert_eq!(
            request.send().status(),
            expected_status,
            "{method} {site} {origin}"
        );
    }
    for origin in ["null", "admin.example"] {
        assert_panics(
            || CrossOriginProtectionLayer::new().trust_origin(origin),
            &[origin],
        );
    }
}
