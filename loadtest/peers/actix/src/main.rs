//! actix-web with its default workers, and blocking work sent to `web::block`.

use actix_web::error::ErrorBadGateway;
use actix_web::web::{self, Json, Path, Payload, get, post};
use actix_web::{App, HttpServer, Result, rt};
use futures_util::TryStreamExt;
use std::io;
use work::{database, hog};

async fn sleep(ms: Path<u64>) -> Result<&'static str> {
    Ok(web::block(move || work::sleep(*ms)).await?)
}

async fn hog(path: Path<(String, u64)>) -> Result<&'static str> {
    Ok(web::block(move || hog::run(&path.0, path.1)).await?)
}

async fn query(job: fn() -> Result<String, String>) -> Result<String> {
    web::block(job).await?.map_err(ErrorBadGateway)
}

async fn upload(body: Payload) -> Result<String> {
    let length = body.try_fold(0, async |length, chunk| Ok(length + chunk.len()));
    Ok(length.await?.to_string())
}

fn main() -> io::Result<()> {
    let server = HttpServer::new(|| {
        App::new()
            .route("/plaintext", get().to(async || work::HELLO))
            .route("/json", get().to(async || Json(work::MESSAGE)))
            .route("/sleep/{ms}", get().to(sleep))
            .route("/redis", get().to(|| query(database::redis_get)))
            .route("/postgres", get().to(|| query(database::postgres_query)))
            .route("/upload", post().to(upload))
            .route("/download", get().to(async || work::download()))
            .route("/hog/{kind}/{steps}", get().to(hog))
            .route("/progress", get().to(async || hog::progress()))
    });
    let server = server.backlog(work::BACKLOG).tcp_nodelay(true);
    // The load pauses while the other servers are measured, for longer than the defaults of 5 s.
    let timeout = std::time::Duration::from_secs(75);
    let server = server.keep_alive(timeout).client_request_timeout(timeout);
    rt::System::new().block_on(async { server.bind(work::address())?.run().await })
}
