//! What the Rust servers of the load test do behind their routes. They share this code, so that
//! they differ only in how they serve it.

#[cfg(feature = "database")]
pub mod database;
pub mod hog;
pub mod service;

use serde::{Deserialize, Serialize};
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, thread};

/// The plaintext reply.
pub const HELLO: &str = "Hello, World!";
/// The listen queue, long enough for thousands of connections opened at once.
pub const BACKLOG: u32 = 4096;
/// How many `/api/resourceN/{id}` routes there are.
pub const ROUTES: usize = 1000;
/// The header that each middleware layer adds.
pub const LAYERS: [&str; 5] = ["x-one", "x-two", "x-three", "x-four", "x-five"];

/// Where to listen: `$ADDRESS`, or port 8080 on loopback.
pub fn address() -> String {
    env::var("ADDRESS").unwrap_or_else(|_| "127.0.0.1:8080".into())
}

/// The directory of static files: `$FILES`, or `files`.
pub fn files() -> String {
    env::var("FILES").unwrap_or_else(|_| "files".into())
}

/// The HTTP service that the upstream routes call: `$UPSTREAM_URL`.
pub fn get_upstream_url() -> String {
    env::var("UPSTREAM_URL").unwrap_or_default()
}

/// A key and its certificate from `$TLS_PEM`, if the server should speak TLS.
pub fn tls_pem() -> Option<String> {
    env::var("TLS_PEM").ok()
}

/// 1 MiB of the alphabet, over and over.
pub fn download() -> &'static [u8] {
    static BYTES: LazyLock<Vec<u8>> =
        LazyLock::new(|| (b'a'..=b'z').cycle().take(1 << 20).collect());
    &BYTES
}

/// Blocks, then gives the reply.
pub fn sleep(milliseconds: u64) -> &'static str {
    thread::sleep(Duration::from_millis(milliseconds));
    "slept"
}

/// The JSON reply.
#[derive(Serialize)]
pub struct Message {
    message: &'static str,
}

/// `{"message":"Hello, World!"}`
pub const MESSAGE: Message = Message { message: HELLO };

/// One record of the JSON that is parsed and sent back.
#[derive(Serialize, Deserialize)]
pub struct Record {
    id: u64,
    name: String,
    email: String,
    active: bool,
    tags: Vec<String>,
}

/// The query string of the route that uses extractors.
#[derive(Deserialize)]
pub struct Search {
    term: String,
    page: u32,
}

impl Search {
    /// A reply that depends on everything extracted.
    pub fn describe(&self, site: &str, user: u64, agent: &[u8]) -> String {
        let (Self { term, page }, agent) = (self, String::from_utf8_lossy(agent));
        format!("{site}: user {user}, page {page} of {term}, for {agent}")
    }
}
