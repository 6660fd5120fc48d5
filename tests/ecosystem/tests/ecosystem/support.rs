//! Servers and clients that the tests share.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, io, thread};

use axum::body::Body;
use axum::http::{HeaderMap, Request, Response, Version};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tambour::{Router, Server, ServerHandle};
use tambour_services::{Latch, TEST_TIMEOUT};

pub const HTTP_VERSIONS: [Version; 2] = [Version::HTTP_11, Version::HTTP_2];

/// Runs the clients and the reference servers, independently of `tambour::block_on`.
pub static CLIENT_RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

pub fn run_client<F: Future>(future: F) -> F::Output {
    let limited = async { tokio::time::timeout(TEST_TIMEOUT, future).await };
    CLIENT_RUNTIME
        .block_on(limited)
        .expect("the client timed out")
}

/// A server on a free port, with one worker unless configured otherwise. Dropping it shuts it down.
pub struct TestServer {
    pub address: SocketAddr,
    pub handle: ServerHandle,
    thread: Option<thread::JoinHandle<io::Result<()>>>,
}

impl TestServer {
    pub fn start(app: impl Into<Router>) -> Self {
        Self::start_with(app, |server| server)
    }

    pub fn start_with(app: impl Into<Router>, configure: impl FnOnce(Server) -> Server) -> Self {
        let server = Server::bind("127.0.0.1:0").unwrap();
        // Longer than `TEST_TIMEOUT`, so that a request that delays shutdown fails its test.
        let server = server.shutdown_timeout(2 * TEST_TIMEOUT);
        let server = configure(server.workers(1).handle_signals(false));
        let app = app.into();
        Self {
            address: server.local_addr().unwrap(),
            handle: server.handle(),
            thread: Some(thread::spawn(move || server.serve(app))),
        }
    }

    /// The body of the response to `GET path`, which must have status 200.
    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        let response = self.send(create_request("GET", path, &[], ()));
        assert_eq!(response.status, 200, "{response:?}");
        response.get_text().to_owned()
    }

    pub fn send(&self, request: Request<Body>) -> FullResponse {
        fetch(self.address, Version::HTTP_11, request)
    }

    /// Sends `GET path` on a new connection, and leaves the response unread.
    pub fn start_get(&self, path: &str) -> TcpStream {
        let request = format!("GET {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n");
        send_raw(self.address, &request)
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.handle.shutdown();
        if !thread::panicking() {
            let thread = self.thread.take().unwrap();
            tambour_services::wait_until("`serve` returns", || thread.is_finished());
            thread.join().unwrap().unwrap();
        }
    }
}

/// Serves `router` with `axum::serve`, the reference for a mounted router.
pub fn start_axum(router: axum::Router) -> SocketAddr {
    let listener = run_client(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    let service = router.into_make_service_with_connect_info::<SocketAddr>();
    CLIENT_RUNTIME.spawn(async { axum::serve(listener, service).await });
    address
}

pub fn send_raw(address: SocketAddr, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

/// Reads up to and including `suffix`.
#[track_caller]
pub fn read_until(stream: &mut TcpStream, suffix: &str) -> String {
    let mut text = String::new();
    while !text.ends_with(suffix) {
        let mut byte = [0];
        let result = stream.read_exact(&mut byte);
        assert!(result.is_ok(), "{result:?} after {text:?}");
        text.push(byte[0].into());
    }
    text
}

#[track_caller]
pub fn assert_response(stream: TcpStream, status: u16, body: &str) {
    let response = io::read_to_string(stream).unwrap();
    let has_status = response.starts_with(&format!("HTTP/1.1 {status} "));
    assert!(has_status && response.ends_with(body), "{response}");
}

pub fn create_request(
    method: &str,
    path: &str,
    headers: &[(&str, &str)],
    body: impl Into<Body>,
) -> Request<Body> {
    let mut request = Request::builder().method(method).uri(path);
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    request.body(body.into()).unwrap()
}

pub fn create_header_map(name: &'static str, value: &str) -> HeaderMap {
    HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())])
}

/// A body of unknown length that ends with `trailers`.
pub fn create_body_with_trailers(text: &'static str, trailers: HeaderMap) -> Body {
    let chunks = futures_util::stream::iter([io::Result::Ok(text)]);
    Body::new(Body::from_stream(chunks).with_trailers(async { Some(Ok(trailers)) }))
}

/// A body that yields what is sent to it, and ends when the sender is dropped.
pub fn create_body_channel() -> (tokio::sync::mpsc::UnboundedSender<&'static str>, Body) {
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let chunks = futures_util::stream::poll_fn(move |context| {
        let chunk = receiver.poll_recv(context);
        chunk.map(|chunk| chunk.map(io::Result::Ok))
    });
    (sender, Body::from_stream(chunks))
}

pub async fn read_chunk(body: &mut Incoming) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

/// Sends `request` on a new connection, and returns at the response's head.
pub async fn send_request(
    address: SocketAddr,
    version: Version,
    mut request: Request<Body>,
) -> hyper::Result<Response<Incoming>> {
    let stream = TokioIo::new(tokio::net::TcpStream::connect(address).await.unwrap());
    if version == Version::HTTP_2 {
        *request.uri_mut() = format!("http://test{}", request.uri()).parse().unwrap();
        let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
        tokio::spawn(connection);
        sender.send_request(request).await
    } else {
        request
            .headers_mut()
            .extend(create_header_map("host", "test"));
        let (mut sender, connection) = http1::handshake(stream).await?;
        tokio::spawn(connection);
        sender.send_request(request).await
    }
}

/// Everything in a response except its date.
#[derive(Debug, PartialEq)]
pub struct FullResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl FullResponse {
    pub fn get_text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

pub fn try_fetch(
    address: SocketAddr,
    version: Version,
    request: Request<Body>,
) -> hyper::Result<FullResponse> {
    run_client(async {
        let (mut head, body) = send_request(address, version, request).await?.into_parts();
        head.headers.remove("date").unwrap();
        let body = body.collect().await?;
        Ok(FullResponse {
            status: head.status.as_u16(),
            headers: head.headers,
            trailers: body.trailers().cloned(),
            body: body.to_bytes(),
        })
    })
}

#[track_caller]
pub fn fetch(address: SocketAddr, version: Version, request: Request<Body>) -> FullResponse {
    try_fetch(address, version, request).unwrap()
}

/// Shows when a future starts and when it is dropped.
#[derive(Clone, Default)]
pub struct DropProbe {
    started: Latch,
    dropped: Latch,
}

impl DropProbe {
    pub async fn wait_forever(self) {
        let _guard = std::mem::DropGuard::new(self.dropped, |dropped| dropped.open());
        self.started.open();
        std::future::pending().await
    }

    #[track_caller]
    pub fn wait_until_started(&self) {
        tambour_services::wait_until("the future starts", || self.started.is_open());
        assert!(!self.dropped.is_open());
    }

    #[track_caller]
    pub fn wait_until_dropped(&self) {
        tambour_services::wait_until("the future is dropped", || self.dropped.is_open());
    }
}

pub fn create_test_command() -> Command {
    Command::new(env::current_exe().unwrap())
}

#[track_caller]
pub fn assert_succeeds(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(String::from_utf8_lossy_owned);
    assert!(output.status.success(), "{stdout}\n{stderr}");
    stdout
}

/// Runs the calling test alone in a new process, because tokio's drivers are process-wide.
pub fn run_isolated(test: impl FnOnce()) {
    tambour_services::run_in_subprocess(&[], test);
}
