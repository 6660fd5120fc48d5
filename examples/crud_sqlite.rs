//! A JSON service on SQLite, with its own error type.
//!
//! `cargo run --example crud_sqlite`, then `curl --json '{"title": "Tune"}' localhost:8080/todos`.
//! Set `DATABASE` to a file to keep the data.

use std::sync::{Arc, Mutex};

use rusqlite::{Connection, Row};
use serde::{Deserialize, Serialize};
use tambour::extract::{Path, State};
use tambour::http::StatusCode;
use tambour::response::{IntoResponse, NoContent, Response};
use tambour::routing::get;
use tambour::{BoxError, Json, Router};

type Database = State<Arc<Mutex<Connection>>>;

#[derive(Serialize, Deserialize)]
struct Todo {
    #[serde(skip_deserializing)]
    id: i64,
    title: String,
    #[serde(default)]
    done: bool,
}

fn todo(row: &Row<'_>) -> rusqlite::Result<Todo> {
    Ok(Todo {
        id: row.get("id")?,
        title: row.get("title")?,
        done: row.get("done")?,
    })
}

struct Error(rusqlite::Error);

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self(error)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        match self.0 {
            rusqlite::Error::QueryReturnedNoRows => StatusCode::NOT_FOUND.into_response(),
            other => BoxError::from(other).into_response(),
        }
    }
}

fn list(database: Database) -> Result<Json<Vec<Todo>>, Error> {
    let database = database.lock().unwrap();
    let mut query = database.prepare("SELECT * FROM todos ORDER BY id")?;
    Ok(Json(query.query_map([], todo)?.collect::<Result<_, _>>()?))
}

fn create(database: Database, Json(new): Json<Todo>) -> Result<impl IntoResponse, Error> {
    let sql = "INSERT INTO todos (title, done) VALUES (?, ?) RETURNING *";
    let created = database
        .lock()
        .unwrap()
        .query_row(sql, (new.title, new.done), todo)?;
    Ok((StatusCode::CREATED, Json(created)))
}

fn read(database: Database, Path(id): Path<i64>) -> Result<Json<Todo>, Error> {
    let sql = "SELECT * FROM todos WHERE id = ?";
    Ok(Json(database.lock().unwrap().query_row(sql, [id], todo)?))
}

fn update(
    database: Database,
    Path(id): Path<i64>,
    Json(new): Json<Todo>,
) -> Result<Json<Todo>, Error> {
    let sql = "UPDATE todos SET title = ?, done = ? WHERE id = ? RETURNING *";
    Ok(Json(database.lock().unwrap().query_row(
        sql,
        (new.title, new.done, id),
        todo,
    )?))
}

fn delete(database: Database, Path(id): Path<i64>) -> Result<NoContent, Error> {
    let sql = "DELETE FROM todos WHERE id = ? RETURNING id";
    Ok(database
        .lock()
        .unwrap()
        .query_row(sql, [id], |_| Ok(NoContent))?)
}

fn main() -> Result<(), BoxError> {
    let database = Connection::open(std::env::var("DATABASE").as_deref().unwrap_or(":memory:"))?;
    database
        .execute_batch("CREATE TABLE IF NOT EXISTS todos (id INTEGER PRIMARY KEY, title, done)")?;

    let app = Router::new()
        .route("/todos", get(list).post(create))
        .route("/todos/{id}", get(read).put(update).delete(delete))
        .with_state(Arc::new(Mutex::new(database)));
    Ok(tambour_examples::serve(app)?)
}
