use crate::{CALL_COUNT, assert_calls_share_threads};
use diesel::sql_types::BigInt;
use diesel::{Connection, PgConnection, RunQueryDsl};
use postgres::{Client, NoTls};
use r2d2_postgres::PostgresConnectionManager;
use redis::Commands;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, LazyLock};
use std::time::Duration;
use tambour_services::{Postgres, Redis, TEST_TIMEOUT, wait_until};

pub static POSTGRES: LazyLock<Postgres> = LazyLock::new(Postgres::start);

fn connect_postgres() -> Client {
    Client::connect(&POSTGRES.url(), NoTls).unwrap()
}

/// Holds an advisory lock in the server, which blocks queries until this is dropped.
struct AdvisoryLock(Client, u32);

impl AdvisoryLock {
    fn acquire(key: u32) -> Self {
        let mut client = connect_postgres();
        client
            .batch_execute(&format!("SELECT pg_advisory_lock({key})"))
            .unwrap();
        Self(client, key)
    }

    fn wait_for_blocked_queries(&mut self, count: usize) {
        let blocked_query =
            "SELECT 1 FROM pg_locks WHERE objid = $1 AND locktype = 'advisory' AND NOT granted";
        wait_until("the queries block", || {
            self.0.query(blocked_query, &[&self.1]).unwrap().len() == count
        });
    }
}

/// An expression that waits for the advisory lock `key` and then returns `value`.
fn format_blocked_expression(key: u32, value: usize) -> String {
    format!("(SELECT {value}::int8 FROM pg_advisory_xact_lock_shared({key}))")
}

fn run_blocked_query(
    client: &mut Client,
    key: u32,
    value: usize,
) -> Result<usize, postgres::Error> {
    let row = client.query_one(
        &format!("SELECT {}", format_blocked_expression(key, value)),
        &[],
    )?;
    Ok(row.get::<_, i64>(0) as usize)
}

#[test]
fn postgres_queries_overlap() {
    let mut lock = AdvisoryLock::acquire(1);
    assert_calls_share_threads(
        |index| run_blocked_query(&mut connect_postgres(), 1, index).unwrap(),
        move || lock.wait_for_blocked_queries(CALL_COUNT),
    );
}

#[test]
fn an_r2d2_pool_serves_more_waiters_than_it_has_connections() {
    let (mut lock, arrival_count) = (AdvisoryLock::acquire(2), Arc::new(AtomicUsize::new(0)));
    let manager = PostgresConnectionManager::new(POSTGRES.url().parse().unwrap(), NoTls);
    let pool = r2d2::Pool::builder()
        .max_size(4)
        .connection_timeout(TEST_TIMEOUT)
        .build(manager)
        .unwrap();
    let counter = arrival_count.clone();
    let call = move |index| {
        counter.fetch_add(1, SeqCst);
        run_blocked_query(&mut pool.get().unwrap(), 2, index).unwrap()
    };
    assert_calls_share_threads(call, move || {
        lock.wait_for_blocked_queries(4);
        wait_until("every call starts", || {
            arrival_count.load(SeqCst) == CALL_COUNT
        });
    });
}

#[test]
fn diesel_queries_on_libpq_overlap() {
    let mut lock = AdvisoryLock::acquire(3);
    let call = |index| {
        let mut connection = PgConnection::establish(&POSTGRES.url()).unwrap();
        let select = diesel::select(diesel::dsl::sql::<BigInt>(&format_blocked_expression(
            3, index,
        )));
        select.get_result::<i64>(&mut connection).unwrap() as usize
    };
    assert_calls_share_threads(call, move || lock.wait_for_blocked_queries(CALL_COUNT));
}

fn wait_for_blocked_clients(control: &mut redis::Connection, count: usize) {
    let line = format!("blocked_clients:{count}\r");
    wait_until("the clients block", || {
        redis::cmd("INFO")
            .query::<String>(control)
            .unwrap()
            .contains(&line)
    });
}

#[test]
fn redis_commands_overlap() {
    let server = Redis::start();
    let client = redis::Client::open(server.url()).unwrap();
    let mut control = client.get_connection().unwrap();
    let call = move |index| {
        client
            .get_connection()
            .unwrap()
            .blpop::<_, (usize, usize)>(index, 0.0)
            .unwrap()
            .1
    };
    assert_calls_share_threads(call, || {
        wait_for_blocked_clients(&mut control, CALL_COUNT);
        (0..CALL_COUNT).for_each(|index| control.rpush(index, index).unwrap());
    });
}

#[test]
fn sqlite_transactions_wait_for_each_other() {
    let path = format!(
        "{}/counter-{}.sqlite",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    let open = {
        let path = path.clone();
        move || {
            let connection = rusqlite::Connection::open(&path).unwrap();
            connection.busy_timeout(TEST_TIMEOUT).unwrap();
            connection
                .execute_batch("PRAGMA synchronous = OFF")
                .unwrap();
            connection
        }
    };
    let (control, barrier) = (open(), Barrier::new(CALL_COUNT));
    control
        .execute_batch("CREATE TABLE counter AS SELECT 0 AS n")
        .unwrap();
    let count = |connection: &rusqlite::Connection| {
        connection
            .query_row("SELECT n FROM counter", [], |row| row.get::<_, i64>(0))
            .unwrap()
    };
    let call = move |index| {
        let connection = open();
        barrier.wait();
        connection.execute_batch("BEGIN IMMEDIATE").unwrap();
        let before = count(&connection);
        std::thread::sleep(Duration::from_millis(2));
        connection
            .execute_batch(&format!("UPDATE counter SET n = {before} + 1; COMMIT"))
            .unwrap();
        index
    };
    assert_calls_share_threads(call, || ());
    assert_eq!(count(&control), CALL_COUNT as i64);
    std::fs::remove_file(path).unwrap();
}
