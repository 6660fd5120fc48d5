use std::{io, sync::Arc, thread, time::Duration};
use tambour::extract::{Path, Query, State};
use tambour::http::{HeaderMap, StatusCode}; // the `http` crate, re-exported
use tambour::routing::{any, get, post};
use tambour::{Body, Bytes, Json, Router, Server};

#[derive(serde::Serialize, serde::Deserialize)]
struct Greeting { name: String }

fn main() -> io::Result<()> {
    let app = Router::new()
        .route("/", get(|| "Hello, World!"))
        .route("/sleep/{ms}", get(|Path(ms): Path<u64>| {
            thread::sleep(Duration::from_millis(ms)); // parks this request only
            format!("slept {ms} ms")
        }))
        .route("/greet", get(|Query(greeting): Query<Greeting>| Json(greeting)))
        .route("/motto", get(|State(motto): State<Arc<String>>| motto.to_string()))
        .route("/headers", any(|headers: HeaderMap| headers.len().to_string()))
        .route("/echo", post(|body: Bytes| (StatusCode::CREATED, body)))
        .route("/count", post(|mut body: Body| -> io::Result<String> { // Body: io::Read
            Ok(io::copy(&mut body, &mut io::sink())?.to_string())
        }))
        .route("/stream", get(|| Body::stream(|out| { // out: &mut dyn Write
            out.write_all(b"first")?;
            out.flush()?;
            out.write_all(b"second")
        })))
        .with_state(Arc::new(String::from("block freely")));
    Server::bind("127.0.0.1:8080")?.workers(2).serve(app) // default: one worker per usable core
}
