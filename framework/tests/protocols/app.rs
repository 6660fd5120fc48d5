//! One program for every protocol, and helpers that run its clients.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;
use std::{fs, thread};

use tambour::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use tambour::extract::{Client, Path};
use tambour::http::HeaderMap;
use tambour::middleware::TimeoutLayer;
use tambour::response::sse::{Event, KeepAlive, Sse};
use tambour::routing::{any, get, post};
use tambour::tls::Tls;
use tambour::{Body, Router, Server};
use tambour_services::Latch;

use crate::support::TestServer;

/// State that handlers share, and that clients can query.
#[derive(Default)]
struct HandlerState {
    latch: Latch,
    count: AtomicUsize,
    status: Mutex<String>,
}

fn echo_messages(mut socket: WebSocket) {
    while let Some(Ok(message)) = socket.recv() {
        match message.to_text() {
            Ok("panic") => panic!("simulated failure"),
            Ok("return") => return,
            Ok("close") => drop(socket.send(Message::close(4000, "simulated failure"))),
            Ok("long reason") => return drop(socket.send(Message::close(1011, "é".repeat(100)))),
            Ok("invalid code") => {
                return assert!(socket.send(Message::close(1006, "cause")).is_err());
            }
            Ok("wait") => {
                let waited = socket.recv_timeout(Duration::from_millis(5));
                drop(socket.send(format!("{:?}", waited.unwrap().unwrap_err().kind())));
            }
            _ if matches!(message, Message::Text(_) | Message::Binary(_)) => {
                drop(socket.send(message))
            }
            _ => {}
        }
    }
}

/// Returns at once, leaving a task to read and a thread to write.
fn relay_messages(socket: WebSocket) {
    let ((sender, receiver), (queue_sender, queue_receiver)) = (socket.split(), mpsc::channel());
    tambour::spawn(move || {
        receiver
            .flatten()
            .try_for_each(|message| queue_sender.send(message))
    });
    thread::spawn(move || {
        queue_receiver
            .into_iter()
            .try_for_each(|message| sender.send(message))
    });
}

fn create_router() -> Router {
    let state: &'static HandlerState = Box::leak(Box::default());
    let hold = move || {
        state.count.fetch_add(1, SeqCst);
        state.latch.wait();
        "held"
    };
    let spin = move || {
        state.latch.spin();
        "spun"
    };
    let set_status = move |text: &str| *state.status.lock().unwrap() = text.into();
    let infinite = move || {
        Body::stream(move |output| {
            while output.write_all(&[0; 1000]).is_ok() {
                state.count.fetch_add(1000, SeqCst);
            }
            set_status("ended");
            Ok(())
        })
    };
    let watch = move |client: Client| {
        set_status("watching");
        while !client.is_gone() {
            thread::sleep(Duration::from_millis(2));
        }
        set_status("ended");
    };
    let events = move || {
        let (sender, receiver) = mpsc::channel();
        let alive = Arc::new(());
        sender
            .send(Event::default().data("one\r\n\nevent: two"))
            .unwrap();
        let held = alive.clone();
        tambour::spawn(move || {
            while Arc::strong_count(&alive) > 1 {
                let _ = sender.send(Event::default().comment("tick"));
                thread::sleep(Duration::from_millis(50));
            }
            set_status("ended");
        });
        let events = receiver.into_iter().inspect(move |_| drop(held.clone()));
        Sse::new(events).keep_alive(
            KeepAlive::new()
                .interval(Duration::from_millis(5))
                .text("alive"),
        )
    };
    let field = |Path(name): Path<String>, headers: HeaderMap| headers[name].as_bytes().to_vec();
    let short = || {
        (
            [("content-length", "9")],
            Body::stream(|output| output.write_all(b"short")),
        )
    };
    let limited = |ws: WebSocketUpgrade| {
        ws.protocols(["b", "a"])
            .max_message_size(10)
            .on_upgrade(echo_messages)
    };
    let high_priority = tambour::middleware::PriorityLayer::new(tambour::Priority::High);
    Router::new()
        .route("/", get(|| "hello"))
        .route("/echo", post(|body: Body| body))
        .route("/text", post(|text: String| text))
        .route("/field/{name}", get(field))
        .route(
            "/hop",
            get(|| ([("connection", "close"), ("content-length", "1")], "hop")),
        )
        .route("/panic", get(|| -> () { panic!("simulated failure") }))
        .route(
            "/broken",
            get(|| Body::stream(|_| Err(io::Error::other("simulated failure")))),
        )
        .route("/short", get(short))
        .route("/hold", any(hold))
        .route(
            "/timeout",
            get(hold).layer(TimeoutLayer::new(Duration::from_millis(50))),
        )
        .route(
            "/hold-then-count",
            post(move |body: Body| {
                hold();
                body.into_vec(usize::MAX).unwrap().len().to_string()
            }),
        )
        .route("/ignore-body", post(|| "ignored"))
        .route("/spin", get(spin))
        .route("/open", get(move || state.latch.open()))
        .route("/count", get(move || state.count.load(SeqCst).to_string()))
        .route(
            "/priority-open",
            get(move || state.latch.open()).layer(high_priority),
        )
        .route(
            "/priority-count",
            get(move || state.count.load(SeqCst).to_string()).layer(high_priority),
        )
        .route("/status", get(move || state.status.lock().unwrap().clone()))
        .route("/infinite", get(infinite))
        .route("/watch", get(watch))
        .route("/events", get(events))
        .route(
            "/ws",
            get(|ws: WebSocketUpgrade| ws.on_upgrade(echo_messages)),
        )
        .route(
            "/relay",
            get(|ws: WebSocketUpgrade| ws.on_upgrade(relay_messages)),
        )
        .route(
            "/allow-list",
            get(|ws: WebSocketUpgrade| {
                ws.allow_origins(["HTTPS://b:443/"])
                    .on_upgrade(echo_messages)
            }),
        )
        .route(
            "/allow-any",
            get(|ws: WebSocketUpgrade| ws.allow_any_origin().on_upgrade(echo_messages)),
        )
        .route("/limited", get(limited))
}

/// A directory with `key.pem` and `cert.pem`, in which commands run.
pub struct CertificateDirectory(tempfile::TempDir);

impl CertificateDirectory {
    pub fn new() -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        directory.issue_certificate("ec -pkeyopt ec_paramgen_curve:P-256", "first");
        directory
    }

    pub fn issue_certificate(&self, kind: &str, name: &str) {
        self.run(&format!(
            "openssl req -x509 -newkey {kind} -nodes -keyout key.pem -out cert.pem -subj /CN={name} \
             -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
        ));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn load_tls(&self) -> Tls {
        Tls::from_pem_files(self.path("cert.pem"), self.path("key.pem")).unwrap()
    }

    pub fn run_for_output(&self, command: &str, input: &[u8]) -> Output {
        let mut child = Command::new("timeout")
            .args(["90", "sh", "-c", command])
            .current_dir(self.0.path())
            .env("no_proxy", "*")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        child.wait_with_output().unwrap()
    }

    #[track_caller]
    pub fn run_with_input(&self, command: &str, input: &str) -> String {
        let output = self.run_for_output(command, input.as_bytes());
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(
            output.status.success(),
            "{command}: {}\n{stdout}\n{stderr}",
            output.status
        );
        stdout.into()
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.run_with_input(command, "")
    }
}

pub struct TestSite {
    pub directory: CertificateDirectory,
    pub server: TestServer,
    pub https: String,
    pub http: String,
}

impl TestSite {
    pub fn start() -> Self {
        Self::start_with(|server| server)
    }

    pub fn start_with(configure: impl FnOnce(Server) -> Server) -> Self {
        let directory = CertificateDirectory::new();
        let tls = directory.load_tls();
        Self::serve(directory, tls, configure)
    }

    pub fn serve(
        directory: CertificateDirectory,
        tls: Tls,
        configure: impl FnOnce(Server) -> Server,
    ) -> Self {
        let server = Server::bind("127.0.0.1:0").unwrap().tls(tls);
        let server = configure(server.also_bind("127.0.0.1:0").unwrap());
        let (addresses, handle) = (server.local_addrs(), server.handle());
        let router = create_router().route("/stop", get(move || handle.shutdown()));
        Self {
            directory,
            server: TestServer::serve(server, router),
            https: format!("https://{}", addresses[0]),
            http: format!("http://{}", addresses[1]),
        }
    }

    #[track_caller]
    pub fn run_curl(&self, arguments: &str) -> String {
        self.directory
            .run(&format!("curl -sS --cacert cert.pem {arguments}"))
    }

    /// curl's arguments, up to the path, for each version of HTTP with TLS and without.
    pub fn list_protocol_arguments(&self) -> [String; 4] {
        let (https, http) = (&self.https, &self.http);
        [
            format!("--http1.1 {http}"),
            format!("--http1.1 {https}"),
            format!("--http2-prior-knowledge {http}"),
            format!("--http2 {https}"),
        ]
    }
}

/// A test for each function of a Python script, run with TLS and without.
macro_rules! python_tests {
    ($script:literal: $($name:ident $(($configure:expr))?),+ $(,)?) => {$(
        #[test]
        fn $name() {
            for secure in [false, true] {
                let site = $crate::app::TestSite::start_with(|server| { $(let server = $configure(server);)? server });
                let url = if secure { &site.https } else { &site.http };
                let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/protocols/", $script);
                site.directory.run(&format!("/usr/bin/python3 '{script}' {} {url}", stringify!($name)));
            }
        }
    )+};
}
pub(crate) use python_tests;
