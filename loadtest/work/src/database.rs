//! Queries through the blocking drivers, over connections that are opened on demand and kept.

use postgres::{Client, NoTls, Statement};
use redis::Commands;
use std::env;
use std::error::Error;
use std::sync::Mutex;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The key that is read from Redis.
pub const REDIS_KEY: &str = "greeting";
/// The statement that is run on PostgreSQL.
pub const POSTGRES_QUERY: &str = "SELECT typname FROM pg_type WHERE oid = $1";
/// Its parameter.
pub const POSTGRES_PARAMETER: u32 = 25;

/// Reads the key `greeting` from the Redis at `$REDIS_URL`.
///
/// # Errors
/// The driver's message.
pub fn redis_get() -> std::result::Result<String, String> {
    static IDLE: Mutex<Vec<redis::Connection>> = Mutex::new(Vec::new());
    let open = || Ok(redis::Client::open(env::var("REDIS_URL")?)?.get_connection()?);
    query_with_pool(&IDLE, open, |connection| Ok(connection.get(REDIS_KEY)?))
}

/// Looks up one row by index, with a prepared statement, in the PostgreSQL at `$POSTGRES_URL`.
///
/// # Errors
/// The driver's message.
pub fn postgres_query() -> std::result::Result<String, String> {
    static IDLE: Mutex<Vec<(Client, Statement)>> = Mutex::new(Vec::new());
    let open = || {
        let mut client = Client::connect(&env::var("POSTGRES_URL")?, NoTls)?;
        let statement = client.prepare(POSTGRES_QUERY)?;
        Ok((client, statement))
    };
    query_with_pool(&IDLE, open, |(client, statement)| {
        Ok(client
            .query_one(&*statement, &[&POSTGRES_PARAMETER])?
            .try_get(0)?)
    })
}

fn query_with_pool<C>(
    idle: &Mutex<Vec<C>>,
    open: impl FnOnce() -> Result<C>,
    query: impl FnOnce(&mut C) -> Result<String>,
) -> std::result::Result<String, String> {
    let run = || -> Result<String> {
        let idle_connection = idle.lock().unwrap().pop();
        let mut connection = idle_connection.map_or_else(open, Ok)?;
        let value = query(&mut connection)?;
        idle.lock().unwrap().push(connection);
        Ok(value)
    };
    run().map_err(|error| error.to_string())
}
