//! Comments on an article.

use rusqlite::{Connection, Row};
use serde::Deserialize;
use serde_json::{Value, json};
use tambour::Json;
use tambour::extract::{Path, State};
use tambour::http::StatusCode;
use tambour::response::{IntoResponse, NoContent};

use crate::auth::CurrentUser;
use crate::error::{Error, Input, Result, reject_blank_fields};
use crate::profiles::profile;
use crate::{App, articles, query_rows};

#[derive(Deserialize)]
pub struct Envelope {
    comment: Draft,
}

#[derive(Deserialize)]
struct Draft {
    body: String,
}

fn comment(
    database: &Connection,
    row: &Row<'_>,
    viewer: Option<CurrentUser>,
) -> rusqlite::Result<Value> {
    let created: String = row.get("created_at")?;
    Ok(json!({
        "id": row.get::<_, i64>("id")?, "createdAt": created, "updatedAt": created,
        "body": row.get::<_, String>("body")?,
        "author": profile(database, row.get("author")?, viewer)?,
    }))
}

pub fn list(app: State<App>, viewer: Option<CurrentUser>, Path(slug): Path<String>) -> Result {
    let database = app.lock_database();
    let (sql, article) = (
        "SELECT * FROM comments WHERE article = ? ORDER BY id",
        articles::find(&database, &slug)?,
    );
    let comments = query_rows(&database, sql, [article], |row| {
        comment(&database, row, viewer)
    })?;
    Ok(Json(json!({ "comments": comments })))
}

pub fn create(
    app: State<App>,
    current_user: CurrentUser,
    Path(slug): Path<String>,
    Input(new): Input<Envelope>,
) -> Result<impl IntoResponse> {
    reject_blank_fields([("body", Some(&new.comment.body))])?;
    let database = app.lock_database();
    let created = database.query_row(
        "INSERT INTO comments (article, author, body) VALUES (?, ?, ?) RETURNING *",
        (
            articles::find(&database, &slug)?,
            current_user.0,
            new.comment.body,
        ),
        |row| comment(&database, row, Some(current_user)),
    )?;
    Ok((StatusCode::CREATED, Json(json!({ "comment": created }))))
}

pub fn delete(
    app: State<App>,
    current_user: CurrentUser,
    Path((slug, id)): Path<(String, i64)>,
) -> Result<NoContent> {
    let database = app.lock_database();
    let sql = "SELECT author FROM comments WHERE id = ? AND article = ?";
    let author: i64 = database.query_row(sql, [id, articles::find(&database, &slug)?], |row| {
        row.get(0)
    })?;
    if author != current_user.0 {
        return Err(Error::Forbidden);
    }
    database.execute("DELETE FROM comments WHERE id = ?", [id])?;
    Ok(NoContent)
}
