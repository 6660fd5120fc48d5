//! What is measured. A new scenario is one entry in one of the groups, and a route in each
//! server that it names.

use anyhow::{Result, bail};
use std::time::Duration;
use work::HELLO;

const ALL_SERVERS: &[&str] = &["tambour", "axum", "actix", "may", "go", "threads", "floor"];
const ROUTING_SERVERS: &[&str] = &["tambour", "axum", "actix", "may", "go", "threads"];
const CLOSING_SERVERS: &[&str] = &["tambour", "axum", "actix", "go", "threads", "floor"];
const BLOCKING_SERVERS: &[&str] = &["tambour", "axum", "actix", "go", "threads"];
const BLOCKING_RUST_SERVERS: &[&str] = &["tambour", "axum", "actix", "threads"];
const SLEEPING_SERVERS: &[&str] = &["tambour", "axum-async", "axum", "actix", "go", "threads"];
const DATABASE_SERVERS: &[&str] = &[
    "tambour",
    "tambour-async",
    "axum-async",
    "axum",
    "actix",
    "go",
    "threads",
];
const SERVICE_SERVERS: &[&str] = &["tambour", "axum-async"];
const UPSTREAM_SERVERS: &[&str] = &["tambour", "tambour-async", "axum-async"];
const MOUNTING_SERVERS: &[&str] = &["tambour-axum", "axum-async"];
const TAMBOUR_AND_AXUM: &[&str] = &["tambour", "axum"];

const MIB: usize = 1 << 20;

/// The scenarios of a run with no flags.
#[rustfmt::skip]
fn list_default_scenarios() -> Vec<Scenario> {
    vec![
        hello("plaintext", "Plain text").on(ALL_SERVERS),
        hello("pipelined", "Pipelined, 16 deep").on(ALL_SERVERS).pipeline(16),
        get("json", "JSON", "/json", r#"{"message":"Hello, World!"}"#).on(ROUTING_SERVERS),
        get("sleep", "10 ms sleep", "/sleep/10", "slept").on(SLEEPING_SERVERS).connections(4000),
        get("redis", "Redis GET", "/redis", HELLO).on(DATABASE_SERVERS).depends_on(Dependency::Redis),
        get("postgres", "PostgreSQL query, pooled", "/postgres", "text").on(DATABASE_SERVERS).depends_on(Dependency::Postgres),
        upload("upload", "1 MiB up", MIB).on(ROUTING_SERVERS),
        get("download", "1 MiB down", "/download", Body::Alphabet(MIB)).on(ROUTING_SERVERS),
        hello("connect", "A new connection per request").on(CLOSING_SERVERS).headers("Connection: close\r\n"),
        hogs("hog-spin", "Light requests beside spinning hogs", "/hog/spin").on(BLOCKING_SERVERS),
        hello("idle", "Memory per idle connection").on(ROUTING_SERVERS).kind(Kind::Idle).connections(4000),
        get("parked", "Memory per parked request", "/sleep/600000", "slept").on(SLEEPING_SERVERS).kind(Kind::Parked).connections(4000),
    ]
}

/// Further scenarios, mostly beside axum alone.
#[rustfmt::skip]
fn list_wide_scenarios() -> Vec<Scenario> {
    let search = "/users/42/search?term=red+shoes&page=3";
    vec![
        hello("latency", "Light requests alone").on(ALL_SERVERS).kind(Kind::Latency { hog_path: None }).connections(0),
        hogs("hog-memcpy", "Light requests beside hogs in 4 MiB memcpys", "/hog/memcpy").on(BLOCKING_RUST_SERVERS),
        hogs("hog-alloc", "Light requests beside allocating hogs", "/hog/alloc").on(BLOCKING_RUST_SERVERS),
        hogs("hog-syscall", "Light requests beside hogs in a raw system call", "/hog/syscall").on(BLOCKING_RUST_SERVERS),
        hello("browser", "A browser's 15 headers and 1 KB of cookies").headers(&build_browser_headers()),
        get("extractors", "Path, query, headers and state", search, "shop: user 42, page 3 of red shoes, for wrk").headers("User-Agent: wrk\r\n"),
        get("middleware", "Five middleware layers", "/layered", HELLO).reply_headers(&["x-one", "x-two", "x-three", "x-four", "x-five"]),
        get("routes", "One of 1,000 routes", "/api/resource777/42", "777 42"),
        records("json-100b", "100 B of JSON in and out", 1),
        records("json-1mib", "1 MiB of JSON in and out", MIB / 100).connections(16),
        upload("upload-100mib", "100 MiB up", 100 * MIB).connections(2),
        file("file-1kib", "A static file of 1 KiB", 1024),
        file("file-100mib", "A static file of 100 MiB", 100 * MIB).connections(2),
        hello("one-connection", "Plain text, one connection").connections(1),
        hello("many-connections", "Plain text, many connections").connections(10_000),
        hello("two-workers", "Plain text, two server cores").cores(2),
    ]
}

/// TLS, HTTP/2 and WebSocket beside axum, and a TCP server beside tokio.
#[rustfmt::skip]
fn list_protocol_scenarios() -> Vec<Scenario> {
    vec![
        hello("https", "HTTPS, keep-alive").kind(Kind::Protocol(Protocol::Https)).depends_on(Dependency::Tls),
        hello("handshakes", "A full TLS handshake per request").kind(Kind::Protocol(Protocol::Handshakes)).depends_on(Dependency::Tls).connections(16),
        hello("http2", "HTTP/2 over TLS, 100 streams a connection").kind(Kind::Protocol(Protocol::Http2)).depends_on(Dependency::Tls).connections(4),
        get("websocket", "WebSocket echo", "/echo", HELLO).kind(Kind::Protocol(Protocol::Echo)),
        hello("resp", "A key-value GET over RESP").kind(Kind::Protocol(Protocol::Resp)).on(&["tambour-resp", "tokio-resp"]),
        get("websockets", "Memory per open WebSocket", "/echo", HELLO).kind(Kind::Protocol(Protocol::OpenWebSockets)).connections(10_000),
    ]
}

/// A real service, and a mounted axum router, beside axum with async drivers and tower-http.
#[rustfmt::skip]
fn list_async_scenarios() -> Vec<Scenario> {
    vec![
        orders("service", "Five layers around 4 KB of JSON, a browser's codings", "gzip, deflate, br, zstd"),
        orders("service-gzip", "Five layers around 4 KB of JSON, gzip", "gzip"),
        orders("service-identity", "Five layers around 4 KB of JSON, uncompressed", "identity"),
        get("timeout", "Plain text under a timeout", "/timeout", HELLO).on(SERVICE_SERVERS),
        get("postgres-pipelined", "PostgreSQL query, pipelined on one connection", "/postgres-pipelined", "text").on(&["tambour-async", "axum-async"]).depends_on(Dependency::Postgres),
        get("upstream", "One upstream HTTP call", "/upstream", HELLO).on(UPSTREAM_SERVERS).depends_on(Dependency::Upstream),
        get("upstream-4", "Four upstream HTTP calls in parallel", "/upstream-4", &*HELLO.repeat(4)).on(UPSTREAM_SERVERS).depends_on(Dependency::Upstream),
        hello("mounted", "Plain text from a mounted axum router").on(MOUNTING_SERVERS),
        hogs("mounted-hogs", "Light requests beside hogs in async functions", "/hog/spin").on(MOUNTING_SERVERS),
    ]
}

/// A 20 ms CPU-bound handler, under loads from half its capacity to ten times it.
fn list_overload_scenarios() -> Vec<Scenario> {
    let loads = [
        ("overload-0.5", "Arrivals at 0.5× capacity", 0.5),
        ("overload-1", "Arrivals at 1× capacity", 1.0),
        ("overload-2", "Arrivals at 2× capacity", 2.0),
        ("overload-5", "Arrivals at 5× capacity", 5.0),
        ("overload-10", "Arrivals at 10× capacity", 10.0),
    ];
    let build_scenario = |(name, title, load_factor)| -> Scenario {
        let scenario = hello(name, title).kind(Kind::Overload { load_factor });
        scenario.on(&["tambour", "axum", "go"]).connections(0)
    };
    loads.map(build_scenario).into()
}

/// Every scenario, under the name of its group.
pub fn list_groups() -> [(&'static str, Vec<Scenario>); 5] {
    [
        ("default", list_default_scenarios()),
        ("wide", list_wide_scenarios()),
        ("protocols", list_protocol_scenarios()),
        ("async", list_async_scenarios()),
        ("overload", list_overload_scenarios()),
    ]
}

/// The scenarios with these names or in these groups, each once.
pub fn select(names: &[String]) -> Result<Vec<Scenario>> {
    let mut selected = Vec::new();
    let mut unused: Vec<_> = names.iter().collect();
    for (group, scenarios) in list_groups() {
        for scenario in scenarios {
            let selects = |name: &String| {
                let name = name.trim().to_lowercase();
                [scenario.name, group, "all"].contains(&name.as_str())
            };
            unused.retain(|name| !selects(name));
            if names.iter().any(selects) {
                selected.push(scenario);
            }
        }
    }
    if let Some(name) = unused.first() {
        bail!("there is no scenario {name:?}; --list shows them");
    }
    Ok(selected)
}

/// One request, its right reply, and how to load a server with it.
#[derive(Clone)]
pub struct Scenario {
    pub name: &'static str,
    pub title: &'static str,
    pub servers: &'static [&'static str],
    pub kind: Kind,
    pub connections: u32,
    pub pipeline: usize,
    pub cores: usize,
    pub dependency: Option<Dependency>,
    pub path: String,
    /// Whole lines, each ending in CRLF.
    pub headers: String,
    /// If there is one, the method is POST.
    pub body: Option<Body>,
    pub reply: Body,
    pub reply_headers: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// As many requests as wrk can send.
    Throughput,
    /// Requests on a fixed schedule, while each of the scenario's connections keeps a hog busy.
    Latency { hog_path: Option<&'static str> },
    /// Open-loop arrivals at `load_factor` times the capacity of the server's core.
    Overload { load_factor: f64 },
    /// Memory held for connections that have had their reply.
    Idle,
    /// Memory held for connections whose handler is blocked.
    Parked,
    /// Load that wrk cannot make.
    Protocol(Protocol),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Https,
    Handshakes,
    Http2,
    Echo,
    Resp,
    OpenWebSockets,
}

/// What must exist before the server starts.
#[derive(Clone, Copy, PartialEq)]
pub enum Dependency {
    Redis,
    Postgres,
    /// `$UPSTREAM_URL`, an HTTP server that answers `HELLO`.
    Upstream,
    /// `$TLS_PEM`, a key and a certificate to speak TLS with.
    Tls,
    /// `$FILES/{length}.bin`, holding that much of the alphabet.
    File(usize),
}

/// Large bodies are described, and made only when they are used.
#[derive(Clone)]
pub enum Body {
    Text(String),
    Alphabet(usize),
}

impl Body {
    fn len(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Alphabet(length) => *length,
        }
    }

    pub fn bytes(&self) -> Vec<u8> {
        match self {
            Self::Text(text) => text.clone().into_bytes(),
            Self::Alphabet(length) => {
                let mut bytes = b"abcdefghijklmnopqrstuvwxyz".repeat(length.div_ceil(26));
                bytes.truncate(*length);
                bytes
            }
        }
    }
}

impl From<&str> for Body {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

fn get(name: &'static str, title: &'static str, path: &str, reply: impl Into<Body>) -> Scenario {
    Scenario {
        name,
        title,
        servers: TAMBOUR_AND_AXUM,
        kind: Kind::Throughput,
        connections: 64,
        pipeline: 1,
        cores: 1,
        dependency: None,
        path: path.into(),
        headers: String::new(),
        body: None,
        reply: reply.into(),
        reply_headers: &[],
    }
}

fn hello(name: &'static str, title: &'static str) -> Scenario {
    get(name, title, "/plaintext", HELLO)
}

fn hogs(name: &'static str, title: &'static str, hog_path: &'static str) -> Scenario {
    let kind = Kind::Latency {
        hog_path: Some(hog_path),
    };
    hello(name, title).kind(kind).connections(16)
}

fn orders(name: &'static str, title: &'static str, codings: &str) -> Scenario {
    let json = serde_json::to_string(work::service::get_orders()).expect("orders serialize");
    let headers = format!("Origin: https://shop.example\r\nAccept-Encoding: {codings}\r\n");
    let scenario = get(name, title, "/orders", &*json).on(SERVICE_SERVERS);
    scenario
        .headers(&headers)
        .reply_headers(&["x-request-id", "access-control-allow-origin"])
}

fn upload(name: &'static str, title: &'static str, length: usize) -> Scenario {
    get(name, title, "/upload", &*length.to_string()).body(Body::Alphabet(length))
}

fn file(name: &'static str, title: &'static str, length: usize) -> Scenario {
    let path = format!("/files/{length}.bin");
    get(name, title, &path, Body::Alphabet(length)).depends_on(Dependency::File(length))
}

/// An array of records, 100 bytes each with their separators, that the server parses and returns.
fn records(name: &'static str, title: &'static str, count: usize) -> Scenario {
    let record = |id| {
        format!(
            r#"{{"id":{id},"name":"user {id}","email":"user{id}@example.com","active":true,"tags":["new","paid"]}}"#
        )
    };
    let records: Vec<_> = (10_000..10_000 + count).map(record).collect();
    let json = Body::Text(format!("[{}]", records.join(",")));
    let scenario = get(name, title, "/records", json.clone()).body(json);
    scenario.headers("Content-Type: application/json\r\n")
}

/// With `Host`, these make fifteen.
fn build_browser_headers() -> String {
    let cookie = |n| format!("cookie{n}={}", "0123456789abcdef".repeat(6));
    let cookies: Vec<_> = (0..10).map(cookie).collect();
    let lines = [
        "Connection: keep-alive",
        r#"sec-ch-ua: "Chromium";v="140", "Not=A?Brand";v="24""#,
        "sec-ch-ua-mobile: ?0",
        r#"sec-ch-ua-platform: "Linux""#,
        "Upgrade-Insecure-Requests: 1",
        "User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
        "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
        "Sec-Fetch-Site: same-origin",
        "Sec-Fetch-Mode: navigate",
        "Sec-Fetch-User: ?1",
        "Sec-Fetch-Dest: document",
        "Accept-Encoding: gzip, deflate, br, zstd",
        "Accept-Language: en-GB,en;q=0.9",
        &format!("Cookie: {}", cookies.join("; ")),
    ];
    lines.join("\r\n") + "\r\n"
}

impl Scenario {
    /// How long one server is measured before the next is. `None` if the figure is not a rate.
    pub fn get_window(&self) -> Option<Duration> {
        match self.kind {
            // A window has to span several requests of every connection.
            Kind::Throughput => {
                let is_large = |body: &Body| body.len() >= MIB / 2;
                let has_large_body = is_large(&self.reply) || self.body.iter().any(is_large);
                let min_window = Duration::from_millis(if has_large_body { 250 } else { 100 });
                Some(min_window.max(Duration::from_micros(60) * self.connections))
            }
            Kind::Protocol(Protocol::Handshakes | Protocol::Echo | Protocol::Resp) => {
                Some(Duration::from_millis(100))
            }
            // One run of h2load takes about this long.
            Kind::Protocol(Protocol::Https | Protocol::Http2) => Some(Duration::from_millis(400)),
            _ => None,
        }
    }

    fn on(self, servers: &'static [&'static str]) -> Self {
        Self { servers, ..self }
    }

    fn kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    fn connections(mut self, connections: u32) -> Self {
        self.connections = connections;
        self
    }

    fn pipeline(self, pipeline: usize) -> Self {
        Self { pipeline, ..self }
    }

    fn cores(self, cores: usize) -> Self {
        Self { cores, ..self }
    }

    fn depends_on(mut self, dependency: Dependency) -> Self {
        self.dependency = Some(dependency);
        self
    }

    fn headers(mut self, headers: &str) -> Self {
        self.headers = headers.into();
        self
    }

    fn body(mut self, body: Body) -> Self {
        self.body = Some(body);
        self
    }

    fn reply_headers(mut self, names: &'static [&'static str]) -> Self {
        self.reply_headers = names;
        self
    }
}
