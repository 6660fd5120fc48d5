//! Sleeping, database and CPU-bound routes side by side. `cargo run --release` starts it.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rusqlite::Connection;
use tambour::extract::{Client, Path, State};
use tambour::response::Html;
use tambour::routing::get;
use tambour::{BoxError, Router};

fn main() -> Result<(), BoxError> {
    let database = Connection::open_in_memory()?;
    database.execute_batch("CREATE TABLE visits (count); INSERT INTO visits VALUES (0)")?;

    let app = Router::new()
        .route("/", get(|| Html(include_str!("index.html"))))
        .route("/hello", get(|| "Hello, World!"))
        .route("/sleep/{ms}", get(sleep))
        .route("/visits", get(visits))
        .route("/primes/{below}", get(primes))
        .with_state(Arc::new(Mutex::new(database)));
    Ok(tambour_examples::serve(app)?)
}

fn sleep(Path(ms): Path<u16>) -> String {
    thread::sleep(Duration::from_millis(ms.into()));
    format!("slept {ms} ms\n")
}

fn visits(State(database): State<Arc<Mutex<Connection>>>) -> Result<String, BoxError> {
    let database = database.lock().unwrap();
    let update = "UPDATE visits SET count = count + 1 RETURNING count";
    let count: i64 = database.query_row(update, [], |row| row.get(0))?;
    Ok(format!("visit {count}\n"))
}

fn primes(Path(below): Path<u32>, client: Client) -> String {
    let candidates = (2..below).take_while(|_| !client.is_gone());
    let count = candidates
        .filter(|n| (2..=n.isqrt()).all(|d| n % d != 0))
        .count();
    format!("{count} primes below {below}\n")
}
