//! Dumps, accounts, detectors, traces, profiles, metrics and injected faults, on real servers.

mod accounts;
mod concurrency_limit;
mod dashboard;
mod detectors;
mod dump;
mod faults;
mod logging;
mod metrics;
mod processes;
mod recordings;
mod request_lifetime;
mod walkthrough;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use tambour::observe::{Backtrace, Observer, ObserverBuilder};
use tambour::{Router, Runtime, Server, ServerHandle};
use tambour_services::{Postgres, TEST_TIMEOUT};

static DATABASE: LazyLock<Postgres> = LazyLock::new(Postgres::start);

/// How a backtrace names `Latch::wait`.
const LATCH_WAIT: &str = "Latch>::wait";

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn build_observed_runtime(observer: &Observer) -> Runtime {
    Runtime::builder()
        .workers(1)
        .observer(observer)
        .build()
        .unwrap()
}

/// An observer whose reports are retained and not logged.
fn create_quiet_builder() -> ObserverBuilder {
    Observer::builder().on_report(|_| ())
}

fn has_frame(backtrace: &Backtrace, function: &str) -> bool {
    backtrace
        .frames()
        .any(|frame| frame.function.contains(function))
}

/// `with_clones!(a, b => expression)` is a closure that owns clones of `a` and `b`.
macro_rules! with_clones {
    ($($name:ident),+ => $body:expr) => {{
        $(let $name = $name.clone();)+
        move || $body
    }};
}
use with_clones;

/// A server with one worker on a loopback port, which stops when this is dropped.
struct TestServer {
    address: SocketAddr,
    handle: ServerHandle,
}

impl TestServer {
    fn start(app: Router, observer: Option<&Observer>) -> Self {
        let server = Server::bind("127.0.0.1:0").unwrap().workers(1);
        let mut server = server.handle_signals(false);
        if let Some(observer) = observer {
            server = server.observer(observer);
        }
        let (address, handle) = (server.local_addr().unwrap(), server.handle());
        thread::spawn(move || server.serve(app).unwrap());
        Self { address, handle }
    }

    /// Sends `request`, and leaves the response unread.
    fn send_raw(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        stream.write_all(request.as_bytes()).unwrap();
        stream
    }

    fn send_get(&self, path: &str) -> TcpStream {
        self.send_raw(&format!("GET {path} HTTP/1.0\r\n\r\n"))
    }

    fn get(&self, path: &str) -> (u16, String) {
        read_response(self.send_get(path))
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.handle.shutdown();
    }
}

/// The status and the body.
fn read_response(mut stream: TcpStream) -> (u16, String) {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    let (head, body) = text.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), body.to_owned())
}

/// The value of the sample whose name and labels are `series`.
fn find_metric(text: &str, series: &str) -> Option<f64> {
    let parse_value = |line: &str| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok();
    text.lines().find_map(parse_value)
}
