//! Users as others see them.

use rusqlite::Connection;
use serde_json::{Value, json};
use tambour::Json;
use tambour::extract::{Path, State};

use crate::App;
use crate::auth::CurrentUser;
use crate::error::Result;

pub fn profile(
    database: &Connection,
    user: i64,
    viewer: Option<CurrentUser>,
) -> rusqlite::Result<Value> {
    let sql = "SELECT username, bio, image,
                   EXISTS (SELECT 1 FROM follows WHERE follower = ? AND followed = id)
               FROM users WHERE id = ?";
    let (username, bio, image, following): (String, Option<String>, Option<String>, bool) =
        database.query_row(
            sql,
            (viewer.map(|current_user| current_user.0), user),
            |row| row.try_into(),
        )?;
    Ok(json!({ "username": username, "bio": bio, "image": image, "following": following }))
}

fn find(database: &Connection, username: &str) -> rusqlite::Result<i64> {
    database.query_row(
        "SELECT id FROM users WHERE username = ?",
        [username],
        |row| row.get(0),
    )
}

pub fn read(app: State<App>, viewer: Option<CurrentUser>, Path(username): Path<String>) -> Result {
    let database = app.lock_database();
    Ok(Json(
        json!({ "profile": profile(&database, find(&database, &username)?, viewer)? }),
    ))
}

pub fn follow(app: State<App>, current_user: CurrentUser, username: Path<String>) -> Result {
    update_following(
        "INSERT OR IGNORE INTO follows VALUES (?, ?)",
        app,
        current_user,
        username,
    )
}

pub fn unfollow(app: State<App>, current_user: CurrentUser, username: Path<String>) -> Result {
    update_following(
        "DELETE FROM follows WHERE follower = ? AND followed = ?",
        app,
        current_user,
        username,
    )
}

fn update_following(
    sql: &str,
    app: State<App>,
    current_user: CurrentUser,
    username: Path<String>,
) -> Result {
    let other = find(&app.lock_database(), &username)?;
    app.lock_database().execute(sql, [current_user.0, other])?;
    read(app, Some(current_user), username)
}
