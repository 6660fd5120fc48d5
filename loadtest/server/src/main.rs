//! The load test's routes on Tambour, with public names and default settings.

mod service;

use std::{io, sync::Arc};
use tambour::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use tambour::extract::{Path, Query, Request, State};
use tambour::http::{HeaderMap, HeaderValue, StatusCode};
use tambour::middleware::{self, Next};
use tambour::routing::{get, post};
use tambour::services::ServeDir;
use tambour::tls::Tls;
use tambour::{Body, Json, Router, Server};
use work::{Record, Search, database, hog};

fn query(job: fn() -> Result<String, String>) -> Result<String, (StatusCode, String)> {
    job().map_err(|error| (StatusCode::BAD_GATEWAY, error))
}

/// Takes each piece's length where it lies, as the peers do; `io::copy` would copy it first.
fn upload(body: Body) -> io::Result<String> {
    struct Counter(usize);
    impl io::Write for Counter {
        fn write(&mut self, piece: &[u8]) -> io::Result<usize> {
            self.0 += piece.len();
            Ok(piece.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let mut counter = Counter(0);
    body.write_to(&mut counter)?;
    Ok(counter.0.to_string())
}

fn search(
    State(site): State<Arc<String>>,
    Path(user): Path<u64>,
    Query(search): Query<Search>,
    headers: HeaderMap,
) -> String {
    search.describe(&site, user, headers["user-agent"].as_bytes())
}

fn echo(mut socket: WebSocket) {
    while let Some(Ok(message @ Message::Text(_))) = socket.recv() {
        if socket.send(message).is_err() {
            break;
        }
    }
}

fn layered() -> Router<Arc<String>> {
    let mut router = Router::new().route("/layered", get(|| work::HELLO));
    for name in work::LAYERS {
        let layer = move |request: Request, next: Next| {
            let mut response = next.run(request);
            let value = HeaderValue::from_static("1");
            response.headers_mut().insert(name, value);
            response
        };
        router = router.layer(middleware::from_fn(layer));
    }
    router
}

fn main() -> io::Result<()> {
    let hog = |Path((kind, steps)): Path<(String, u64)>| hog::run(&kind, steps);
    let records = |Json(records): Json<Vec<Record>>| Json(records);
    let mut app = Router::new()
        .route("/plaintext", get(|| work::HELLO))
        .route("/json", get(|| Json(work::MESSAGE)))
        .route("/sleep/{ms}", get(|Path(ms): Path<u64>| work::sleep(ms)))
        .route("/redis", get(|| query(database::redis_get)))
        .route("/postgres", get(|| query(database::postgres_query)))
        .route("/upload", post(upload))
        .route("/download", get(work::download))
        .route("/hog/{kind}/{steps}", get(hog))
        .route("/progress", get(hog::progress))
        .route("/users/{user}/search", get(search))
        .route("/records", post(records))
        .route("/echo", get(|ws: WebSocketUpgrade| ws.on_upgrade(echo)))
        .nest_service("/files", ServeDir::new(work::files()))
        .merge(layered())
        .merge(service::build_router());
    for n in 0..work::ROUTES {
        let handler = move |Path(id): Path<u64>| format!("{n} {id}");
        app = app.route(&format!("/api/resource{n}/{{id}}"), get(handler));
    }
    let mut server = Server::bind(work::address())?;
    if let Some(pem) = work::tls_pem() {
        server = server.tls(Tls::from_pem(&pem, &pem)?);
    }
    server.serve(app.with_state(Arc::new(String::from("shop"))))
}
