//! Articles, their tags and who favours them.

use rusqlite::Connection;
use serde::Deserialize;
use serde_json::{Value, json};
use tambour::Json;
use tambour::extract::{Path, Query, State};
use tambour::http::StatusCode;
use tambour::response::{IntoResponse, NoContent};

use crate::auth::CurrentUser;
use crate::error::{Error, Input, Result, reject_blank_fields};
use crate::profiles::profile;
use crate::{App, query_rows};

#[derive(Deserialize)]
pub struct Envelope<T> {
    article: T,
}

#[derive(Deserialize)]
pub struct Draft {
    title: String,
    description: String,
    body: String,
    #[serde(default, rename = "tagList")]
    tags: Vec<String>,
}

#[derive(Deserialize)]
pub struct Changes {
    title: Option<String>,
    description: Option<String>,
    body: Option<String>,
    #[serde(rename = "tagList")]
    tags: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub struct Filter {
    tag: Option<String>,
    author: Option<String>,
    favorited: Option<String>,
    limit: Option<u32>,
    offset: Option<u32>,
}

/// An article as lists show it: without its body.
fn get_summary_json(
    database: &Connection,
    id: i64,
    viewer: Option<CurrentUser>,
) -> rusqlite::Result<Value> {
    let tags = "SELECT name FROM tags WHERE article = ? ORDER BY name";
    let tags: Vec<String> = query_rows(database, tags, [id], |row| row.get(0))?;
    let sql = "SELECT slug, title, description, created_at, updated_at, author,
                   EXISTS (SELECT 1 FROM favorites WHERE article = id AND user = ?),
                   (SELECT count(*) FROM favorites WHERE article = id)
               FROM articles WHERE id = ?";
    database.query_row(
        sql,
        (viewer.map(|current_user| current_user.0), id),
        |row| {
            let text = |column: usize| row.get::<_, String>(column);
            Ok(json!({
                "slug": text(0)?, "title": text(1)?, "description": text(2)?, "tagList": tags,
                "createdAt": text(3)?, "updatedAt": text(4)?,
                "author": profile(database, row.get(5)?, viewer)?,
                "favorited": row.get::<_, bool>(6)?, "favoritesCount": row.get::<_, i64>(7)?,
            }))
        },
    )
}

fn get_article_json(database: &Connection, id: i64, viewer: Option<CurrentUser>) -> Result {
    let mut article = get_summary_json(database, id, viewer)?;
    let body: String =
        database.query_row("SELECT body FROM articles WHERE id = ?", [id], |row| {
            row.get(0)
        })?;
    article["body"] = body.into();
    Ok(Json(json!({ "article": article })))
}

pub fn find(database: &Connection, slug: &str) -> rusqlite::Result<i64> {
    database.query_row("SELECT id FROM articles WHERE slug = ?", [slug], |row| {
        row.get(0)
    })
}

fn find_own(database: &Connection, slug: &str, current_user: CurrentUser) -> Result<i64> {
    let sql = "SELECT id, author FROM articles WHERE slug = ?";
    let (id, author): (i64, i64) = database.query_row(sql, [slug], |row| row.try_into())?;
    if author == current_user.0 {
        Ok(id)
    } else {
        Err(Error::Forbidden)
    }
}

/// The title's words, with a number if an article other than `own` has them already.
fn create_unique_slug(database: &Connection, title: &str, own: Option<i64>) -> String {
    let words = title
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty());
    let stem = words.collect::<Vec<_>>().join("-").to_lowercase();
    let is_free = |slug: &String| {
        !matches!(slug.as_str(), "" | "feed")
            && find(database, slug).ok().is_none_or(|id| Some(id) == own)
    };
    let numbered = (2_u64..).map(|number| format!("{stem}-{number}"));
    std::iter::once(stem.clone())
        .chain(numbered)
        .find(is_free)
        .expect("the numbers do not run out")
}

fn set_tags(database: &Connection, id: i64, tags: &[String]) -> rusqlite::Result<()> {
    database.execute("DELETE FROM tags WHERE article = ?", [id])?;
    for tag in tags
        .iter()
        .map(|tag| tag.trim())
        .filter(|tag| !tag.is_empty())
    {
        database.execute("INSERT OR IGNORE INTO tags VALUES (?, ?)", (id, tag))?;
    }
    Ok(())
}

fn search(app: &App, filter: &Filter, viewer: Option<CurrentUser>, only_followed: bool) -> Result {
    const MATCHING: &str = "FROM articles
        WHERE (?1 IS NULL OR id IN (SELECT article FROM tags WHERE name = ?1))
          AND (?2 IS NULL OR author IN (SELECT id FROM users WHERE username = ?2))
          AND (?3 IS NULL OR id IN (SELECT article FROM favorites JOIN users ON user = users.id WHERE username = ?3))
          AND (?4 IS NULL OR author IN (SELECT followed FROM follows WHERE follower = ?4))";
    let follower = viewer
        .filter(|_| only_followed)
        .map(|current_user| current_user.0);
    let values = (&filter.tag, &filter.author, &filter.favorited, follower);
    let (limit, offset) = (filter.limit.unwrap_or(20), filter.offset.unwrap_or(0));

    let database = app.lock_database();
    let count: i64 = database.query_row(&format!("SELECT count(*) {MATCHING}"), values, |row| {
        row.get(0)
    })?;
    let page = format!("SELECT id {MATCHING} ORDER BY id DESC LIMIT {limit} OFFSET {offset}");
    let articles = query_rows(&database, &page, values, |row| {
        get_summary_json(&database, row.get(0)?, viewer)
    })?;
    Ok(Json(
        json!({ "articles": articles, "articlesCount": count }),
    ))
}

pub fn list(app: State<App>, viewer: Option<CurrentUser>, Query(filter): Query<Filter>) -> Result {
    search(&app, &filter, viewer, false)
}

pub fn feed(app: State<App>, current_user: CurrentUser, Query(filter): Query<Filter>) -> Result {
    search(&app, &filter, Some(current_user), true)
}

pub fn read(app: State<App>, viewer: Option<CurrentUser>, Path(slug): Path<String>) -> Result {
    let database = app.lock_database();
    get_article_json(&database, find(&database, &slug)?, viewer)
}

pub fn create(
    app: State<App>,
    current_user: CurrentUser,
    Input(draft): Input<Envelope<Draft>>,
) -> Result<impl IntoResponse> {
    let Draft {
        title,
        description,
        body,
        tags,
    } = &draft.article;
    reject_blank_fields([
        ("title", Some(title)),
        ("description", Some(description)),
        ("body", Some(body)),
    ])?;
    let mut database = app.lock_database();
    let change = database.transaction()?;
    let id = change.query_row(
        "INSERT INTO articles (author, slug, title, description, body) VALUES (?, ?, ?, ?, ?) RETURNING id",
        (current_user.0, create_unique_slug(&change, title, None), title, description, body),
        |row| row.get(0),
    )?;
    set_tags(&change, id, tags)?;
    change.commit()?;
    Ok((
        StatusCode::CREATED,
        get_article_json(&database, id, Some(current_user))?,
    ))
}

pub fn update(
    app: State<App>,
    current_user: CurrentUser,
    Path(old): Path<String>,
    Input(changes): Input<Envelope<Changes>>,
) -> Result {
    let Changes {
        title,
        description,
        body,
        tags,
    } = changes.article;
    reject_blank_fields([
        ("title", title.as_ref()),
        ("description", description.as_ref()),
        ("body", body.as_ref()),
    ])?;
    let mut database = app.lock_database();
    let change = database.transaction()?;
    let id = find_own(&change, &old, current_user)?;
    change.execute(
        "UPDATE articles SET slug = coalesce(?, slug), title = coalesce(?, title),
            description = coalesce(?, description), body = coalesce(?, body),
            updated_at = strftime('%Y-%m-%dT%H:%M:%fZ')
         WHERE id = ?",
        (
            title
                .as_ref()
                .map(|title| create_unique_slug(&change, title, Some(id))),
            &title,
            description,
            body,
            id,
        ),
    )?;
    if let Some(tags) = tags {
        set_tags(&change, id, &tags)?;
    }
    change.commit()?;
    get_article_json(&database, id, Some(current_user))
}

pub fn delete(
    app: State<App>,
    current_user: CurrentUser,
    Path(slug): Path<String>,
) -> Result<NoContent> {
    let database = app.lock_database();
    database.execute(
        "DELETE FROM articles WHERE id = ?",
        [find_own(&database, &slug, current_user)?],
    )?;
    Ok(NoContent)
}

pub fn favorite(app: State<App>, current_user: CurrentUser, Path(slug): Path<String>) -> Result {
    update_favorite(
        "INSERT OR IGNORE INTO favorites VALUES (?, ?)",
        &app.lock_database(),
        current_user,
        &slug,
    )
}

pub fn unfavorite(app: State<App>, current_user: CurrentUser, Path(slug): Path<String>) -> Result {
    update_favorite(
        "DELETE FROM favorites WHERE article = ? AND user = ?",
        &app.lock_database(),
        current_user,
        &slug,
    )
}

fn update_favorite(
    sql: &str,
    database: &Connection,
    current_user: CurrentUser,
    slug: &str,
) -> Result {
    let id = find(database, slug)?;
    database.execute(sql, [id, current_user.0])?;
    get_article_json(database, id, Some(current_user))
}

pub fn tags(app: State<App>) -> Result {
    let sql = "SELECT name FROM tags GROUP BY name ORDER BY count(*) DESC, name";
    let tags: Vec<String> = query_rows(&app.lock_database(), sql, [], |row| row.get(0))?;
    Ok(Json(json!({ "tags": tags })))
}
