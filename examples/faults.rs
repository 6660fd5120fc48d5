//! The unmodified `postgres` crate meets a slow database, and then a dead one.
//!
//! `cargo run --example faults --features faults`. It starts a temporary PostgreSQL server.

use postgres::{Client, NoTls};
use std::time::{Duration, Instant};
use tambour::BoxError;
use tambour::fault::{Faults, Rule};
use tambour_services::Postgres;

fn run_query(state: &str, client: &mut Client) {
    let start = Instant::now();
    match client.query_one("SELECT 6 * 7", &[]) {
        Ok(row) => println!(
            "{state}: {} in {:.1?}",
            row.get::<_, i32>(0),
            start.elapsed()
        ),
        Err(error) => println!("{state}: {error}"),
    }
}

fn main() -> Result<(), BoxError> {
    let database = Postgres::start();
    let (url, peer) = (database.url(), ([127, 0, 0, 1], database.port()));

    // Fault rules apply in coroutines: in handlers, and in tasks such as this.
    let task = tambour::spawn(move || {
        let mut client = Client::connect(&url, NoTls)?;
        run_query("healthy", &mut client);

        let slow = Rule::delay(Duration::from_millis(100)).reads().peer(peer);
        let injection = Faults::seeded(1).rule(slow).inject()?;
        run_query("slow", &mut client);
        drop(injection);

        let injection = Faults::seeded(1)
            .rule(Rule::error(libc::ECONNRESET).reads().writes().peer(peer))
            .rule(Rule::error(libc::ECONNREFUSED).call("connect").peer(peer))
            .inject()?;
        run_query("dead", &mut client);
        if let Err(error) = Client::connect(&url, NoTls) {
            println!("still dead: {error}");
        }
        drop(injection);

        run_query("recovered", &mut Client::connect(&url, NoTls)?);
        Ok(())
    });
    task.join().expect("the task panicked")
}
