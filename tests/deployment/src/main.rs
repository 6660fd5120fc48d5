//! A server whose `main` is a recipe from `docs/deploying.md`. Arguments: an address, and for the
//! Kubernetes recipe a PostgreSQL URL.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, io};

use r2d2_postgres::{PostgresConnectionManager, postgres::NoTls};
use tambour::extract::State;
use tambour::extract::ws::{WebSocket, WebSocketUpgrade};
use tambour::http::{HeaderMap, StatusCode};
use tambour::middleware::TimeoutLayer;
use tambour::routing::{get, post};
use tambour::{Body, BoxError, Bytes, Router, Server};

type Pool = r2d2::Pool<PostgresConnectionManager<NoTls>>;

fn main() -> Result<(), BoxError> {
    let mut arguments = env::args().skip(1);
    let address = arguments.next().ok_or("the first argument is an address")?;
    let app = create_router();
    let result: io::Result<()> = match arguments.next() {
        None => include!(concat!(env!("OUT_DIR"), "/socket-activation.rust")),
        Some(database_url) => {
            let manager = PostgresConnectionManager::new(database_url.parse()?, NoTls);
            let pool = Pool::builder().max_size(1).build(manager)?;
            let backend_routes = Router::new().route("/backend-pid", get(query_backend_pid));
            let app = app.merge(backend_routes.with_state(pool.clone()));
            include!(concat!(env!("OUT_DIR"), "/kubernetes.rust"))
        }
    };
    Ok(result?)
}

fn create_router() -> Router {
    let get_forwarded_for = |headers: HeaderMap| headers["x-forwarded-for"].as_bytes().to_vec();
    let count_streamed =
        |mut body: Body| io::copy(&mut body, &mut io::sink()).map(|len| len.to_string());
    Router::new()
        .route("/", get(|| "hello"))
        .route("/forwarded-for", get(get_forwarded_for))
        .route("/buffered", post(|body: Bytes| body.len().to_string()))
        .route("/streamed", post(count_streamed))
        .route("/child-descriptors", get(list_child_descriptors))
        .route(
            "/echo",
            get(|upgrade: WebSocketUpgrade| upgrade.on_upgrade(echo_messages)),
        )
}

fn echo_messages(mut socket: WebSocket) {
    while let Some(Ok(message)) = socket.recv() {
        let _ = socket.send(message);
    }
}

fn list_child_descriptors() -> io::Result<Vec<u8>> {
    let mut command = Command::new("ls");
    command
        .args(["-l", "/proc/self/fd/"])
        .stdin(Stdio::inherit());
    Ok(command.output()?.stdout)
}

fn query_backend_pid(State(pool): State<Pool>) -> Result<String, BoxError> {
    let row = pool.get()?.query_one("select pg_backend_pid()", &[])?;
    Ok(row.get::<_, i32>(0).to_string())
}
