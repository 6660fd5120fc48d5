//! A CPU-bound route beside a light one, on a single worker. The heavy one never yields; it is
//! preempted, so the light one keeps answering.
//!
//! `cargo run --release --example cpu_bound`, then `curl localhost:8080/fibonacci/48 &` and
//! `curl localhost:8080/busy`.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tambour::extract::Path;
use tambour::routing::get;
use tambour::{Router, Server};

static RUNNING_COUNT: AtomicU32 = AtomicU32::new(0);

fn fibonacci(n: u8) -> u64 {
    if n < 2 {
        n.into()
    } else {
        fibonacci(n - 1) + fibonacci(n - 2)
    }
}

fn get_fibonacci(Path(n): Path<u8>) -> String {
    RUNNING_COUNT.fetch_add(1, Relaxed);
    let answer = fibonacci(n);
    RUNNING_COUNT.fetch_sub(1, Relaxed);
    answer.to_string()
}

fn main() -> std::io::Result<()> {
    let app = Router::new()
        .route("/fibonacci/{n}", get(get_fibonacci))
        .route(
            "/busy",
            get(|| format!("{} computing", RUNNING_COUNT.load(Relaxed))),
        );

    let server = Server::bind(tambour_examples::address())?.workers(1);
    println!("Listening on http://{}", server.local_addr()?);
    server.serve(app)
}
