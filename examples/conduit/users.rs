//! Accounts. Hashing a password keeps the CPU for a while; it is simply called, and preempted.

use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use rusqlite::OptionalExtension;
use serde::{Deserialize, Deserializer};
use serde_json::json;
use tambour::extract::State;
use tambour::http::StatusCode;
use tambour::{Json, response::IntoResponse};

use crate::App;
use crate::auth::CurrentUser;
use crate::error::{Error, Input, Result, reject_blank_fields};

#[derive(Deserialize)]
pub struct Envelope<T> {
    user: T,
}

#[derive(Deserialize)]
pub struct Registration {
    username: String,
    email: String,
    password: String,
}

#[derive(Deserialize)]
pub struct Login {
    email: String,
    password: String,
}

#[derive(Deserialize)]
pub struct Changes {
    username: Option<String>,
    email: Option<String>,
    password: Option<String>,
    #[serde(default, deserialize_with = "deserialize_present")]
    bio: Option<Option<String>>,
    #[serde(default, deserialize_with = "deserialize_present")]
    image: Option<Option<String>>,
}

/// Tells `null`, which clears a field, from its absence.
fn deserialize_present<'de, D: Deserializer<'de>>(
    field: D,
) -> std::result::Result<Option<Option<String>>, D::Error> {
    Option::deserialize(field).map(Some)
}

fn hash_password(password: &str) -> Result<String> {
    let hash = Argon2::default().hash_password(password.as_bytes());
    hash.map(|hash| hash.to_string())
        .map_err(|error| Error::Internal(error.to_string().into()))
}

pub fn get_current_user(State(app): State<App>, current_user: CurrentUser) -> Result {
    let sql = "SELECT email, username, bio, image FROM users WHERE id = ?";
    let [email, username, bio, image]: [Option<String>; 4] = app
        .lock_database()
        .query_row(sql, [current_user.0], |row| <(_, _, _, _)>::try_from(row))?
        .into();
    let token = current_user.create_token(&app);
    Ok(Json(json!({ "user": {
        "email": email, "token": token, "username": username, "bio": bio, "image": image,
    }})))
}

pub fn register(
    app: State<App>,
    Input(Envelope { user }): Input<Envelope<Registration>>,
) -> Result<impl IntoResponse> {
    let Registration {
        username,
        email,
        password,
    } = &user;
    reject_blank_fields([
        ("username", Some(username)),
        ("email", Some(email)),
        ("password", Some(password)),
    ])?;
    let values = (username.trim(), email.trim(), hash_password(password)?);
    let sql = "INSERT INTO users (username, email, password_hash) VALUES (?, ?, ?) RETURNING id";
    let id = app
        .lock_database()
        .query_row(sql, values, |row| row.get(0))?;
    Ok((StatusCode::CREATED, get_current_user(app, CurrentUser(id))?))
}

pub fn log_in(app: State<App>, Input(Envelope { user }): Input<Envelope<Login>>) -> Result {
    let sql = "SELECT id, password_hash FROM users WHERE email = ?";
    let found = app
        .lock_database()
        .query_row(sql, [user.email.trim()], |row| row.try_into())
        .optional()?;
    let (id, hash): (i64, String) = found.ok_or(Error::Unauthorized)?;
    Argon2::default()
        .verify_password(user.password.as_bytes(), hash.as_str())
        .or(Err(Error::Unauthorized))?;
    get_current_user(app, CurrentUser(id))
}

pub fn update(
    app: State<App>,
    current_user: CurrentUser,
    Input(Envelope { user }): Input<Envelope<Changes>>,
) -> Result {
    let Changes {
        username,
        email,
        password,
        bio,
        image,
    } = user;
    reject_blank_fields([
        ("username", username.as_ref()),
        ("email", email.as_ref()),
        ("password", password.as_ref()),
    ])?;
    let hash = password.as_deref().map(hash_password).transpose()?;
    app.lock_database().execute(
        "UPDATE users SET username = coalesce(trim(?), username), email = coalesce(trim(?), email),
            password_hash = coalesce(?, password_hash), bio = iif(?, ?, bio), image = iif(?, ?, image)
         WHERE id = ?",
        (username, email, hash, bio.is_some(), &bio, image.is_some(), &image, current_user.0),
    )?;
    get_current_user(app, current_user)
}
