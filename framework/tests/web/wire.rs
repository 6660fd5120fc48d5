//! Over a socket, extractors read the connection's buffer; under `TestClient`, the request's parts.
//! Both must give the same result.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tambour::extract::{
    Client, ConnectInfo, DefaultBodyLimit, MatchedPath, OriginalUri, Path, Query, Request,
};
use tambour::http::{Method, Uri};
use tambour::middleware::{CorsLayer, Next, TimeoutLayer, from_fn};
use tambour::response::sse::{Event, KeepAlive, Sse};
use tambour::routing::{any, get, post};
use tambour::{Bytes, Form, Json, Router, Server, ServerHandle, test::TestClient};

use crate::TEST_TIMEOUT;

/// A server with one worker.
pub struct TestServer(pub SocketAddr, ServerHandle);

impl TestServer {
    pub fn start(app: Router) -> Self {
        Self::start_with(app, |server| server)
    }

    pub fn start_with(app: Router, configure: impl FnOnce(Server) -> Server) -> Self {
        let server = Server::bind("127.0.0.1:0")
            .unwrap()
            .workers(1)
            .handle_signals(false);
        let server = configure(server);
        let test_server = Self(server.local_addr().unwrap(), server.handle());
        thread::spawn(|| server.serve(app).unwrap());
        test_server
    }

    pub fn send(&self, request_line: &str, headers: &[(&str, &str)], body: &str) -> TcpStream {
        let headers: String = headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}\r\n"))
            .collect();
        let len = body.len();
        let request = format!(
            "{request_line} HTTP/1.1\r\nhost: test\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n{body}"
        );
        self.send_raw(&request)
    }

    pub fn send_raw(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    pub fn get(&self, path: &str) -> String {
        read_response(self.send(&format!("GET {path}"), &[], ""))
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.1.shutdown();
    }
}

/// Reads the response, and formats it as the status code, a space and the body.
pub fn read_response(stream: TcpStream) -> String {
    let text = std::io::read_to_string(stream).unwrap();
    format!(
        "{} {}",
        &text[9..12],
        text.split_once("\r\n\r\n").unwrap().1
    )
}

fn build_app() -> Router {
    type Map = BTreeMap<String, String>;
    let show_all = |Path(path): Path<Map>,
                    uri: Uri,
                    OriginalUri(original): OriginalUri,
                    route: MatchedPath,
                    Path(second_path): Path<Map>| {
        format!(
            "{path:?} {uri} {original} {} {second_path:?}",
            route.as_str()
        )
    };
    let routes = Router::new()
        .route("/all/{a}/x{b}y/{*c}", get(show_all))
        .route(
            "/five/{a}/{b}/{c}/{d}/{e}",
            get(|Path(values): Path<Vec<u8>>| Json(values)),
        )
        .route(
            "/query",
            any(|method: Method, Query(map): Query<Map>| format!("{method} {map:?}")),
        )
        .route(
            "/peer",
            get(|ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.ip().to_string()),
        )
        .route("/json", post(|Json(numbers): Json<Vec<u8>>| Json(numbers)))
        .route("/form", any(|Form(map): Form<Map>| Json(map)))
        .route(
            "/bytes",
            post(|body: Bytes| body).layer(DefaultBodyLimit::max(3)),
        )
        .route(
            "/text",
            post(|body: String| body).layer(CorsLayer::permissive()),
        );
    #[cfg(feature = "fs")]
    let routes = routes.nest_service("/files", tambour::services::ServeDir::new("."));
    let parts_layer = from_fn(|request: Request, next: Next| next.run(request));
    let layered = routes.clone().layer(parts_layer.clone());
    routes
        .clone()
        .nest("/nested/{n}", routes.clone())
        .nest("/layered", layered.clone())
        .nest(
            "/timed",
            routes.clone().layer(TimeoutLayer::new(TEST_TIMEOUT)),
        )
        .nest(
            "/timed-parts",
            layered.layer((parts_layer, TimeoutLayer::new(TEST_TIMEOUT))),
        )
        .nest_service("/service", routes)
}

#[test]
fn socket_and_test_client_get_identical_responses() {
    const FORM: &str = "application/x-www-form-urlencoded";
    let (server, client) = (TestServer::start(build_app()), TestClient::new(build_app()));
    for prefix in [
        "",
        "/nested/1",
        "/layered",
        "/timed",
        "/timed-parts",
        "/service",
    ] {
        for (method, path, content_type, body, status) in [
            ("GET", "/all/%C3%A9/x%2Fy/a/b?q", "", "", 200),
            ("GET", "/all/%FF/x1y/a", "", "", 400),
            ("GET", "/five/1/2/3/4/5", "", "", 200),
            ("PUT", "/query?a=1+2&b=", "", "", 200),
            ("GET", "/peer", "", "", 200),
            ("POST", "/json", "application/ld+json", "[1]", 200),
            ("POST", "/json", "application/json", "[-1]", 422),
            ("POST", "/json", FORM, "[1]", 415),
            ("GET", "/json", "", "", 405),
            ("GET", "/form?a=1", "", "", 200),
            ("POST", "/form?a=1", FORM, "b=2", 200),
            ("POST", "/bytes", "", "abc", 200),
            ("POST", "/bytes", "", "abcd", 413),
            ("POST", "/text", "text/plain", "é", 200),
            (
                "GET",
                "/files/Cargo.toml",
                "",
                "",
                if cfg!(feature = "fs") { 200 } else { 404 },
            ),
            ("GET", "/files/../Cargo.toml", "", "", 404),
        ] {
            let uri = format!("{prefix}{path}");
            let in_process = client
                .request(method.parse().unwrap(), &uri)
                .header("content-type", content_type)
                .body(body)
                .send();
            assert_eq!(in_process.status(), status, "{uri}");
            let over_socket = read_response(server.send(
                &format!("{method} {uri}"),
                &[("Content-Type", content_type)],
                body,
            ));
            assert_eq!(
                over_socket,
                format!("{status} {}", in_process.text()),
                "{uri}"
            );
        }
    }
}

#[test]
fn handler_observes_disconnect_without_cancellation() {
    let (sender, receiver) = mpsc::channel();
    let wait_for_disconnect = move |client: Client| {
        sender.send(client.is_gone()).unwrap();
        while !client.is_gone() {
            std::hint::spin_loop();
        }
        sender.send(tambour::is_cancelled()).unwrap();
    };
    let server = TestServer::start(Router::new().route("/", get(wait_for_disconnect)));
    let stream = server.send("GET /", &[], "");
    assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Ok(false));
    drop(stream);
    assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Ok(false));
}

#[test]
fn idle_event_source_is_cancelled_on_disconnect() {
    let (sender, receiver) = mpsc::channel();
    let stream_events = move || {
        let events = std::iter::from_fn(move || {
            sender.send(crate::read_until_cancelled()).unwrap();
            None::<Event>
        });
        Sse::new(events).keep_alive(KeepAlive::new().interval(Duration::from_millis(5)))
    };
    let server = TestServer::start(Router::new().route("/", get(stream_events)));
    server.send("GET /", &[], "").read_exact(&mut [0]).unwrap();
    assert_eq!(receiver.recv_timeout(TEST_TIMEOUT), Ok(true));
}
