//! A shop with three planted faults, and the live page that finds them.
//!
//! `cargo run --example observe --features dashboard`, open <http://127.0.0.1:9090>, then
//! `curl localhost:8080/buy & curl localhost:8080/refund`, `/totals` and `/discount`.
//! `/totals` needs the PostgreSQL server at `$DATABASE_URL`.

use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};
use tambour::observe::Observer;
use tambour::routing::get;
use tambour::{BoxError, Router, Server};

static STOCK: Mutex<()> = Mutex::new(());
static LEDGER: Mutex<()> = Mutex::new(());

fn buy() {
    let _stock = STOCK.lock();
    thread::sleep(Duration::from_secs(1));
    let _ledger = LEDGER.lock();
}

fn refund() {
    let _ledger = LEDGER.lock();
    thread::sleep(Duration::from_secs(1));
    let _stock = STOCK.lock();
}

fn monthly_totals() -> Result<(), BoxError> {
    let mut database = postgres::Client::connect(&env::var("DATABASE_URL")?, postgres::NoTls)?;
    Ok(database.batch_execute("SELECT pg_sleep(3)")?)
}

fn find_discount() {
    let start = Instant::now();
    while black_box(start.elapsed()) < Duration::from_secs(10) {}
}

fn main() -> std::io::Result<()> {
    let observer = Observer::builder()
        .parked_after(Duration::from_secs(2))
        .build()?;

    // The page has a listener and a worker of its own, on loopback.
    let (admin, pages) = (
        Server::bind("127.0.0.1:9090")?.workers(1),
        observer.router(),
    );
    thread::spawn(move || admin.serve(pages));

    let app = Router::new()
        .route("/buy", get(buy))
        .route("/refund", get(refund))
        .route("/totals", get(monthly_totals))
        .route("/discount", get(find_discount));
    let server = Server::bind(tambour_examples::address())?.observer(&observer);
    println!("Listening on http://{}", server.local_addr()?);
    server.serve(app)
}
