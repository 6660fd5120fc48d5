//! Bounds on the memory that one request can make the extractors and layers allocate.
//!
//! This is a program of its own with one test, because it counts the allocations of the whole
//! process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tambour::routing::post;
use tambour::test::TestClient;
use tambour::{Bytes, Form, Router};

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct CountingAllocator;

// SAFETY: every call is forwarded to `System` unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(
            ALLOCATED.fetch_add(layout.size(), SeqCst) + layout.size(),
            SeqCst,
        );
        // SAFETY: the caller upholds the contract of `alloc`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED.fetch_sub(layout.size(), SeqCst);
        // SAFETY: the caller upholds the contract of `dealloc`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

#[track_caller]
fn assert_peak_below(description: &str, limit: usize, run: impl FnOnce()) {
    let baseline = ALLOCATED.load(SeqCst);
    PEAK.store(baseline, SeqCst);
    run();
    let peak = PEAK.load(SeqCst).saturating_sub(baseline);
    println!("{description}: {peak} bytes");
    assert!(peak < limit, "{description}: {peak} bytes, limit {limit}");
}

#[test]
fn memory_is_bounded_by_the_bytes_received() {
    check_declared_length();
    check_large_forms();
    #[cfg(feature = "compression")]
    check_brotli_download();
}

/// Sends one byte of a body that declares 2 MB, and closes.
fn check_declared_length() {
    let app = Router::new().route("/bytes", post(|_: Bytes| ()));
    #[cfg(feature = "multipart")]
    let app = app.route(
        "/multipart",
        post(|mut form: tambour::extract::Multipart| form.next_field().map(drop)),
    );
    let server = tambour::Server::bind("127.0.0.1:0")
        .unwrap()
        .workers(1)
        .handle_signals(false);
    let (address, handle) = (server.local_addr().unwrap(), server.handle());
    let server_thread = std::thread::spawn(|| server.serve(app).unwrap());
    let send = |path: &str| {
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        let headers =
            "host: a\r\ncontent-type: multipart/form-data; boundary=b\r\ncontent-length: 2000000";
        write!(stream, "POST {path} HTTP/1.1\r\n{headers}\r\n\r\n-").unwrap();
        stream.shutdown(std::net::Shutdown::Write).unwrap();
        let response = io::read_to_string(stream).unwrap();
        assert!(response.starts_with("HTTP/1.1 400"), "{response}");
    };
    // The first request allocates the worker's buffers.
    send("/bytes");
    for path in ["/bytes"]
        .into_iter()
        .chain(cfg!(feature = "multipart").then_some("/multipart"))
    {
        assert_peak_below(path, 100_000, || send(path));
    }
    handle.shutdown();
    server_thread.join().unwrap();
}

fn check_large_forms() {
    #[derive(serde::Deserialize)]
    struct Empty {}
    let client = TestClient::new(Router::new().route("/", post(|_: Form<Empty>| ())));
    // The most pairs that are accepted, with keys that need decoding and regrouping.
    let largest: String = (0..1 << 17)
        .map(|index| format!("%41{:06}=%FF&", index % 130_000))
        .collect();
    for (description, body, expected_status) in [
        ("a million pairs", "a&".repeat(1_000_000), 413),
        ("131,072 pairs", largest, 200),
    ] {
        assert_peak_below(description, 16 * body.len(), || {
            let request = client
                .post("/")
                .header("content-type", "application/x-www-form-urlencoded");
            assert_eq!(request.body(body).send().status(), expected_status);
        });
    }
}

#[cfg(feature = "compression")]
fn check_brotli_download() {
    let mut file = tempfile::tempfile().unwrap();
    let text: String = (0..200_000_u64)
        .map(|index| format!("{:012x}\n", index.pow(3) % (1 << 48)))
        .collect();
    file.write_all(text.as_bytes()).unwrap();
    let body = tambour::Body::from_file(file, 0, text.len() as u64);
    let body = std::sync::Arc::new(std::sync::Mutex::new(body));
    let download = post(move || std::mem::take(&mut *body.lock().unwrap()));
    let app = Router::new()
        .route("/", download)
        .layer(tambour::middleware::CompressionLayer::new());
    let client = TestClient::new(app);
    assert_peak_below("a 2.6 MB file in brotli", 2 * text.len(), || {
        let response = client.post("/").header("accept-encoding", "br").send();
        assert_eq!(response.headers()["content-encoding"], "br");
        assert!(io::copy(&mut response.into_body(), &mut io::sink()).unwrap() > 0);
    });
}
