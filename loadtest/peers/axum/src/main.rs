//! axum on tokio's default runtime, with blocking work sent to `spawn_blocking`.

mod protocols;

use axum::body::Body;
use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::{self, Next};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use futures_util::TryStreamExt;
use std::{io, sync::Arc};
use tokio::net::TcpSocket;
use tower_http::services::ServeDir;
use work::{Record, Search, database, hog};

async fn blocking<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(job).await.unwrap()
}

async fn query(job: fn() -> Result<String, String>) -> Result<String, (StatusCode, String)> {
    let result = blocking(job).await;
    result.map_err(|error| (StatusCode::BAD_GATEWAY, error))
}

async fn upload(body: Body) -> Result<String, StatusCode> {
    let chunks = body.into_data_stream();
    let length = chunks.try_fold(0, async |length, chunk| Ok(length + chunk.len()));
    let length = length.await.or(Err(StatusCode::BAD_REQUEST))?;
    Ok(length.to_string())
}

async fn search(
    State(site): State<Arc<String>>,
    Path(user): Path<u64>,
    Query(search): Query<Search>,
    headers: HeaderMap,
) -> String {
    search.describe(&site, user, headers["user-agent"].as_bytes())
}

fn layered() -> Router<Arc<String>> {
    let mut router = Router::new().route("/layered", get(async || work::HELLO));
    for name in work::LAYERS {
        let layer = move |request: Request, next: Next| async move {
            let mut response = next.run(request).await;
            let value = HeaderValue::from_static("1");
            response.headers_mut().insert(name, value);
            response
        };
        router = router.layer(middleware::from_fn(layer));
    }
    router
}

#[tokio::main]
async fn main() -> io::Result<()> {
    let sleep = async |Path(ms): Path<u64>| blocking(move || work::sleep(ms)).await;
    let hog = async |Path((kind, steps)): Path<(String, u64)>| {
        blocking(move || hog::run(&kind, steps)).await
    };
    let records = async |Json(records): Json<Vec<Record>>| Json(records);
    let mut app = Router::new()
        .route("/plaintext", get(async || work::HELLO))
        .route("/json", get(async || Json(work::MESSAGE)))
        .route("/sleep/{ms}", get(sleep))
        .route("/redis", get(|| query(database::redis_get)))
        .route("/postgres", get(|| query(database::postgres_query)))
        .route("/upload", post(upload))
        .route("/download", get(async || work::download()))
        .route("/hog/{kind}/{steps}", get(hog))
        .route("/progress", get(async || hog::progress()))
        .route("/users/{user}/search", get(search))
        .route("/records", post(records))
        .route("/echo", get(protocols::echo))
        .nest_service("/files", ServeDir::new(work::files()))
        .merge(layered());
    for n in 0..work::ROUTES {
        let handler = move |Path(id): Path<u64>| async move { format!("{n} {id}") };
        app = app.route(&format!("/api/resource{n}/{{id}}"), get(handler));
    }
    let app = app.with_state(Arc::new(String::from("shop")));

    let socket = TcpSocket::new_v4()?;
    socket.bind(work::address().parse().map_err(io::Error::other)?)?;
    let listener = socket.listen(work::BACKLOG)?;
    if let Some(pem) = work::tls_pem() {
        return protocols::serve_tls(listener, pem, app).await;
    }
    let listener = listener.tap_io(|stream| {
        let _ = stream.set_nodelay(true);
    });
    // Without `into_make_service`, axum copies all its routes for each connection.
    axum::serve(listener, app.into_make_service()).await
}
