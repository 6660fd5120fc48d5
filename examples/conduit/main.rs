//! Conduit, the blogging API of the RealWorld project, on SQLite.
//!
//! `cargo run --release --example conduit`. Set `DATABASE` to a file to keep the data.

mod articles;
mod auth;
mod comments;
mod error;
mod profiles;
mod users;

use std::sync::{Arc, Mutex, MutexGuard};

use rusqlite::{Connection, OptionalExtension, Params, Row};
use tambour::middleware::CorsLayer;
use tambour::routing::{delete, get, post};
use tambour::{BoxError, Router};

#[derive(Clone)]
struct App {
    database: Arc<Mutex<Connection>>,
    signing_key: [u8; 32],
}

impl App {
    fn open(path: &str) -> Result<Self, BoxError> {
        let database = Connection::open(path)?;
        database.execute_batch(include_str!("schema.sql"))?;
        let stored = database.query_row("SELECT bytes FROM signing_key", [], |row| row.get(0));
        let mut signing_key = [0; 32];
        if let Some(stored) = stored.optional()? {
            signing_key = stored;
        } else {
            getrandom::fill(&mut signing_key).map_err(|error| error.to_string())?;
            database.execute("INSERT INTO signing_key VALUES (?)", [signing_key])?;
        }
        Ok(Self {
            database: Arc::new(Mutex::new(database)),
            signing_key,
        })
    }

    fn lock_database(&self) -> MutexGuard<'_, Connection> {
        self.database.lock().unwrap()
    }
}

/// Every row that `sql` gives, as `read` reads it.
fn query_rows<T>(
    database: &Connection,
    sql: &str,
    values: impl Params,
    read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
) -> rusqlite::Result<Vec<T>> {
    database.prepare(sql)?.query_map(values, read)?.collect()
}

fn main() -> Result<(), BoxError> {
    let api = Router::new()
        .route("/users", post(users::register))
        .route("/users/login", post(users::log_in))
        .route("/user", get(users::get_current_user).put(users::update))
        .route("/profiles/{username}", get(profiles::read))
        .route(
            "/profiles/{username}/follow",
            post(profiles::follow).delete(profiles::unfollow),
        )
        .route("/articles", get(articles::list).post(articles::create))
        .route("/articles/feed", get(articles::feed))
        .route(
            "/articles/{slug}",
            get(articles::read)
                .put(articles::update)
                .delete(articles::delete),
        )
        .route(
            "/articles/{slug}/favorite",
            post(articles::favorite).delete(articles::unfavorite),
        )
        .route(
            "/articles/{slug}/comments",
            get(comments::list).post(comments::create),
        )
        .route("/articles/{slug}/comments/{id}", delete(comments::delete))
        .route("/tags", get(articles::tags));

    let state = App::open(std::env::var("DATABASE").as_deref().unwrap_or(":memory:"))?;
    let app = Router::new()
        .nest("/api", api)
        .layer(CorsLayer::permissive())
        .with_state(state);
    Ok(tambour_examples::serve(app)?)
}
