//! Blocking handlers on an async driver. `tambour::block_on` parks only the request, and one pool
//! serves every worker.
//!
//! `DATABASE_URL=postgresql://user@localhost/name cargo run -p tambour-ecosystem --example async_sqlx`

use sqlx::PgPool;
use tambour::extract::State;
use tambour::http::StatusCode;
use tambour::routing::get;
use tambour::{BoxError, Json, Router, block_on};

fn list_notes(State(pool): State<PgPool>) -> Result<Json<Vec<String>>, BoxError> {
    let query = sqlx::query_scalar("SELECT text FROM notes ORDER BY id");
    Ok(Json(block_on(query.fetch_all(&pool))?))
}

fn create_note(State(pool): State<PgPool>, text: String) -> Result<StatusCode, BoxError> {
    let mut transaction = block_on(pool.begin())?;
    let query = sqlx::query("INSERT INTO notes (text) VALUES ($1)").bind(text);
    block_on(query.execute(&mut *transaction))?;
    block_on(transaction.commit())?;
    Ok(StatusCode::CREATED)
}

fn main() -> Result<(), BoxError> {
    let url = std::env::var("DATABASE_URL").or(Err("set DATABASE_URL to a postgresql:// URL"))?;
    let pool = block_on(PgPool::connect(&url))?;
    let schema = "CREATE TABLE IF NOT EXISTS notes (id bigserial PRIMARY KEY, text text NOT NULL)";
    block_on(sqlx::query(schema).execute(&pool))?;

    let routes = Router::new().route("/notes", get(list_notes).post(create_note));
    tambour_examples::serve(routes.with_state(pool.clone()))?;
    block_on(pool.close());
    Ok(())
}
