//! A JSON service on PostgreSQL, through the blocking `postgres` crate and an r2d2 pool. Waiting for
//! a connection or a query parks only the request.
//!
//! `DATABASE_URL=postgresql://user@localhost/name cargo run --example crud_postgres`

use r2d2_postgres::PostgresConnectionManager;
use r2d2_postgres::postgres::{NoTls, Row, types::ToSql};
use serde::{Deserialize, Serialize};
use tambour::extract::{Path, State};
use tambour::http::StatusCode;
use tambour::response::{NoContent, Result};
use tambour::routing::get;
use tambour::{BoxError, Json, Router};

#[derive(Clone)]
struct Todos(r2d2::Pool<PostgresConnectionManager<NoTls>>);

#[derive(Serialize, Deserialize)]
struct Todo {
    #[serde(skip_deserializing)]
    id: i64,
    title: String,
    #[serde(default)]
    done: bool,
}

impl Todos {
    fn all(&self, sql: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Vec<Todo>, BoxError> {
        let todo = |row: &Row| Todo {
            id: row.get("id"),
            title: row.get("title"),
            done: row.get("done"),
        };
        Ok(self.0.get()?.query(sql, values)?.iter().map(todo).collect())
    }

    fn one(&self, sql: &str, values: &[&(dyn ToSql + Sync)]) -> Result<Json<Todo>> {
        Ok(Json(
            self.all(sql, values)?.pop().ok_or(StatusCode::NOT_FOUND)?,
        ))
    }
}

fn list(todos: State<Todos>) -> Result<Json<Vec<Todo>>> {
    Ok(Json(todos.all("SELECT * FROM todos ORDER BY id", &[])?))
}

fn create(todos: State<Todos>, Json(new): Json<Todo>) -> Result<(StatusCode, Json<Todo>)> {
    let sql = "INSERT INTO todos (title, done) VALUES ($1, $2) RETURNING *";
    Ok((
        StatusCode::CREATED,
        todos.one(sql, &[&new.title, &new.done])?,
    ))
}

fn read(todos: State<Todos>, Path(id): Path<i64>) -> Result<Json<Todo>> {
    todos.one("SELECT * FROM todos WHERE id = $1", &[&id])
}

fn update(todos: State<Todos>, Path(id): Path<i64>, Json(new): Json<Todo>) -> Result<Json<Todo>> {
    let sql = "UPDATE todos SET title = $1, done = $2 WHERE id = $3 RETURNING *";
    todos.one(sql, &[&new.title, &new.done, &id])
}

fn delete(todos: State<Todos>, Path(id): Path<i64>) -> Result<NoContent> {
    todos
        .one("DELETE FROM todos WHERE id = $1 RETURNING *", &[&id])
        .map(|_| NoContent)
}

fn main() -> Result<(), BoxError> {
    let url = std::env::var("DATABASE_URL").or(Err("set DATABASE_URL to a postgresql:// URL"))?;
    let pool = r2d2::Pool::new(PostgresConnectionManager::new(url.parse()?, NoTls))?;
    pool.get()?.batch_execute(
        "CREATE TABLE IF NOT EXISTS todos (id bigserial PRIMARY KEY, title text, done boolean)",
    )?;

    let routes = Router::new()
        .route("/todos/{id}", get(read).put(update).delete(delete))
        .route("/todos", get(list).post(create));
    Ok(tambour_examples::serve(routes.with_state(Todos(pool)))?)
}
