//! The service as a process, with its database and a server that receives its deliveries and spans.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;

use r2d2_postgres::postgres::{Client, NoTls};
use serde_json::{Value, json};
use tambour::extract::Path;
use tambour::http::{HeaderMap, Request, Response, StatusCode};
use tambour::routing::post;
use tambour::{Bytes, Router, Server, ServerHandle};
use tambour_services::{Latch, Postgres, TEST_TIMEOUT};
use ureq::{Agent, Body};

pub const PASSWORD: &str = "correct horse";

/// Its endpoints are `/ok`, `/flaky`, which fails twice, `/redirect`, and `/slow`, which waits for
/// `latch`.
#[derive(Default)]
pub struct Receiver {
    /// The endpoint's name, the headers and the body of each delivery.
    pub requests: Mutex<Vec<(String, HeaderMap, String)>>,
    pub exported_spans: Mutex<Vec<u8>>,
    pub latch: Latch,
}

impl Receiver {
    pub fn count_requests(&self, endpoint: &str) -> usize {
        let requests = self.requests.lock().unwrap();
        requests
            .iter()
            .filter(|request| request.0 == endpoint)
            .count()
    }

    fn receive_event(&self, endpoint: &str, headers: HeaderMap, body: String) -> StatusCode {
        self.requests
            .lock()
            .unwrap()
            .push((endpoint.into(), headers, body));
        match endpoint {
            "flaky" if self.count_requests(endpoint) <= 2 => return StatusCode::BAD_GATEWAY,
            "redirect" => return StatusCode::SEE_OTHER,
            "slow" => self.latch.wait(),
            _ => {}
        }
        StatusCode::OK
    }

    fn start_server(self: Arc<Self>) -> (String, ServerHandle) {
        let collector = self.clone();
        let receive_spans =
            move |body: Bytes| collector.exported_spans.lock().unwrap().extend(body);
        let receive_event = move |Path(name): Path<String>, headers: HeaderMap, body: String| {
            (
                self.receive_event(&name, headers, body),
                [("location", "/ok")],
            )
        };
        let router = Router::new()
            .route("/v1/traces", post(receive_spans))
            .route("/{name}", post(receive_event));
        let server = Server::bind("127.0.0.1:0")
            .unwrap()
            .workers(1)
            .handle_signals(false);
        let started = (
            format!("http://{}", server.local_addr().unwrap()),
            server.handle(),
        );
        thread::spawn(|| server.serve(router));
        started
    }
}

pub struct TestService {
    pub process: Child,
    pub url: String,
    pub admin_url: String,
    pub receiver: Arc<Receiver>,
    pub receiver_url: String,
    receiver_handle: ServerHandle,
    database: Postgres,
}

/// A client with fixed headers.
#[derive(Clone)]
pub struct ApiClient {
    pub url: String,
    pub headers: Vec<(&'static str, String)>,
}

impl TestService {
    pub fn start(settings: &[(&str, &str)]) -> Self {
        let (database, receiver) = (Postgres::start(), Arc::new(Receiver::default()));
        let (receiver_url, receiver_handle) = receiver.clone().start_server();
        let mut process = Command::new(env!("CARGO_BIN_EXE_webhooks"))
            .env("DATABASE_URL", database.url())
            .envs(["ADDRESS", "ADMIN_ADDRESS"].map(|name| (name, "127.0.0.1:0")))
            .envs(
                ["ALLOWED_ORIGINS", "OTEL_EXPORTER_OTLP_ENDPOINT"]
                    .map(|name| (name, &receiver_url)),
            )
            .envs([("NO_PROXY", "127.0.0.1"), ("RETRY_DELAY_MS", "1")])
            .envs(settings.iter().copied())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        // Through `eprintln!`, the log is shown only if the test fails.
        let log = BufReader::new(process.stderr.take().unwrap()).lines();
        thread::spawn(|| {
            log.map_while(Result::ok)
                .for_each(|line| eprintln!("{line}"))
        });
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut read_url = || {
            lines
                .next()
                .unwrap()
                .unwrap()
                .rsplit(' ')
                .next()
                .unwrap()
                .to_owned()
        };
        let (url, admin_url) = (read_url(), read_url());
        Self {
            process,
            url,
            admin_url,
            receiver,
            receiver_url,
            receiver_handle,
            database,
        }
    }

    pub fn connect_to_database(&self) -> Client {
        Client::connect(&self.database.url(), NoTls).unwrap()
    }

    pub fn create_anonymous_client(&self) -> ApiClient {
        ApiClient {
            url: self.url.clone(),
            headers: Vec::new(),
        }
    }

    pub fn get_metrics(&self) -> String {
        let client = ApiClient {
            url: self.admin_url.clone(),
            headers: Vec::new(),
        };
        client.get_text("/metrics")
    }

    /// Returns a client with the new tenant's API key.
    pub fn sign_up(&self, name: &str) -> ApiClient {
        let client = self.create_anonymous_client();
        let tenant = client.expect_json(
            "POST /v1/tenants",
            json!({"name": name, "password": PASSWORD}),
            201,
        );
        client.with_header(
            "authorization",
            &format!("Bearer {}", tenant["api_key"].as_str().unwrap()),
        )
    }

    pub fn add_endpoint(&self, tenant: &ApiClient, name: &str) -> Value {
        let url = format!("{}/{name}", self.receiver_url);
        tenant.expect_json("POST /v1/endpoints", json!({"url": url}), 201)
    }

    pub fn send_sigterm(&self) {
        let status = Command::new("sh")
            .args(["-c", &format!("kill {}", self.process.id())])
            .status();
        assert!(status.unwrap().success());
    }
}

impl Drop for TestService {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        self.receiver_handle.shutdown();
    }
}

impl ApiClient {
    pub fn with_header(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.headers.push((name, value.into()));
        client
    }

    /// `line` is a method and a path.
    pub fn send(&self, line: &str, content_type: &str, body: &str) -> Response<Body> {
        let (method, path) = line.split_once(' ').unwrap();
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url));
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        let config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false);
        let agent: Agent = config
            .timeout_recv_response(Some(TEST_TIMEOUT))
            .build()
            .into();
        agent
            .run(
                request
                    .header("content-type", content_type)
                    .body(body)
                    .unwrap(),
            )
            .unwrap()
    }

    pub fn get(&self, path: &str) -> Response<Body> {
        self.send(&format!("GET {path}"), "text/plain", "")
    }

    pub fn get_text(&self, path: &str) -> String {
        self.get(path).into_body().read_to_string().unwrap()
    }

    /// A null body stands for none, in both directions. Every error must be a problem document.
    #[track_caller]
    pub fn expect_json(&self, line: &str, body: Value, expected_status: u16) -> Value {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let mut response = self.send(line, "application/json", &body);
        let text = response.body_mut().read_to_string().unwrap();
        assert_eq!(response.status(), expected_status, "{line}: {text}");
        if expected_status >= 400 {
            assert_eq!(
                response.headers()["content-type"],
                "application/problem+json"
            );
        }
        serde_json::from_str(&text).unwrap_or_default()
    }

    /// Returns the path of the event's progress.
    pub fn publish_event(&self) -> String {
        let event = self.expect_json(
            "POST /v1/events",
            json!({"kind": "order.paid", "payload": [7]}),
            202,
        );
        format!("/v1/events/{}/progress", event["id"])
    }
}
