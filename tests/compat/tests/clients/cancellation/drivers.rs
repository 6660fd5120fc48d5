//! Pooled drivers behind one interface: a query that waits in the server and then returns a value.

use super::{get_postgres_url, start_server};
use diesel::r2d2::ConnectionManager;
use diesel::sql_types::BigInt;
use diesel::{PgConnection, RunQueryDsl};
use postgres::NoTls;
use r2d2::{ManageConnection, Pool};
use r2d2_postgres::PostgresConnectionManager;
use std::sync::Arc;
use std::time::Duration;
use tambour::extract::Path;
use tambour::routing::get;
use tambour::{BoxError, Router};
use tambour_services::{Redis, TEST_TIMEOUT};

/// Takes a connection from the pool, calls the third argument while holding it, and then queries.
pub type Driver = Arc<dyn Fn(i64, Duration, &dyn Fn()) -> Result<i64, BoxError> + Send + Sync>;

fn create_pool<M: ManageConnection>(manager: M, size: u32) -> Pool<M> {
    let builder = Pool::builder()
        .max_size(size)
        .connection_timeout(TEST_TIMEOUT);
    builder.build(manager).unwrap()
}

fn format_delayed_value(value: i64, delay: Duration) -> String {
    format!(
        "(SELECT {value}::int8 FROM pg_sleep({}))",
        delay.as_secs_f64()
    )
}

pub fn create_postgres_driver(pool_size: u32) -> Driver {
    let manager = PostgresConnectionManager::new(get_postgres_url().parse().unwrap(), NoTls);
    let pool = create_pool(manager, pool_size);
    Arc::new(move |value, delay, before_query| {
        let mut client = pool.get()?;
        before_query();
        let query = format!("SELECT {}", format_delayed_value(value, delay));
        Ok(client.query_one(&query, &[])?.get(0))
    })
}

pub fn create_diesel_driver(pool_size: u32) -> Driver {
    let pool = create_pool(
        ConnectionManager::<PgConnection>::new(get_postgres_url()),
        pool_size,
    );
    Arc::new(move |value, delay, before_query| {
        let mut connection = pool.get()?;
        before_query();
        let expression = diesel::dsl::sql::<BigInt>(&format_delayed_value(value, delay));
        Ok(diesel::select(expression).get_result(&mut *connection)?)
    })
}

pub fn create_redis_driver(pool_size: u32) -> Driver {
    let server = Redis::start();
    let pool = create_pool(redis::Client::open(server.url()).unwrap(), pool_size);
    Arc::new(move |value, delay, before_query| {
        let (_server, mut connection) = (&server, pool.get()?);
        before_query();
        let mut pipeline = redis::pipe();
        if !delay.is_zero() {
            pipeline
                .cmd("BLPOP")
                .arg("missing")
                .arg(delay.as_secs_f64())
                .ignore();
        }
        Ok(pipeline
            .cmd("ECHO")
            .arg(value)
            .query::<(i64,)>(&mut *connection)?
            .0)
    })
}

/// The agent keeps its connections to the upstream server in a pool.
pub fn create_ureq_driver() -> Driver {
    let echo = |Path((value, millis)): Path<(String, u64)>| {
        std::thread::sleep(Duration::from_millis(millis));
        value
    };
    let address = start_server(Router::new().route("/{value}/{millis}", get(echo)));
    let agent = ureq::Agent::config_builder()
        .proxy(None)
        .build()
        .new_agent();
    Arc::new(move |value, delay, before_query| {
        before_query();
        let mut response = agent
            .get(format!("http://{address}/{value}/{}", delay.as_millis()))
            .call()?;
        Ok(response.body_mut().read_to_string()?.parse()?)
    })
}

pub fn assert_next_users_get_own_results(driver: &Driver) {
    let driver = driver.clone();
    let query = move |value| driver(value, Duration::ZERO, &|| ()).unwrap();
    let results = tambour::spawn(|| Vec::from_iter((1..=100).map(query)))
        .join()
        .unwrap();
    assert_eq!(results, Vec::from_iter(1..=100));
}
