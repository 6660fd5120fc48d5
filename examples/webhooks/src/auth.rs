//! Tenants and their credentials: an API key for programs, and a session cookie for browsers.

use std::time::Duration;

use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::{Deserialize, Serialize};
use tambour::extract::cookie::{Cookie, CookieJar, SameSite};
use tambour::extract::{Request, State, Valid};
use tambour::headers::{Authorization, HeaderMapExt, authorization::Bearer};
use tambour::http::{StatusCode, header::WWW_AUTHENTICATE};
use tambour::middleware::Next;
use tambour::response::{IntoResponse, Response};
use tambour::{Json, Semaphore};
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};
use utoipa::{Modify, ToSchema};
use validator::{Validate, ValidationError};

use crate::{Pool, Result, create_error};

const SESSION_COOKIE: &str = "__Host-session";
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60 * 60);

/// Each hash takes 19 MiB.
static PASSWORD_HASHES: Semaphore = Semaphore::new(4);

/// The authenticated tenant, in the request's extensions.
#[derive(Clone, Copy, Hash)]
pub struct TenantId(pub i64);

#[derive(Deserialize, ToSchema, Validate)]
pub struct Login {
    #[schema(pattern = "^[a-z0-9._-]{1,64}$")]
    #[validate(custom(function = validate_name))]
    name: String,
    #[schema(min_length = 8, max_length = 128)]
    #[validate(length(min = 8, max = 128))]
    password: String,
}

#[derive(Serialize, ToSchema)]
pub struct NewTenant {
    /// It is shown only once.
    api_key: String,
}

pub struct SecuritySchemes;

impl Modify for SecuritySchemes {
    fn modify(&self, api: &mut utoipa::openapi::OpenApi) {
        let cookie = ApiKey::Cookie(ApiKeyValue::new(SESSION_COOKIE));
        api.components
            .get_or_insert_default()
            .add_security_schemes_from_iter([
                (
                    "api_key",
                    SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)),
                ),
                ("session", SecurityScheme::ApiKey(cookie)),
            ]);
    }
}

pub fn validate_name(name: &str) -> std::result::Result<(), ValidationError> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-');
    if (1..=64).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    let message = "must be 1 to 64 lowercase letters, digits, `.`, `_` or `-`";
    Err(ValidationError::new("name").with_message(message.into()))
}

pub fn generate_token() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

/// Create a tenant.
#[utoipa::path(post, path = "/tenants", security(()), request_body = Login, responses((status = CREATED, body = NewTenant)))]
pub fn sign_up(
    State(pool): State<Pool>,
    Valid(Json(login)): Valid<Json<Login>>,
) -> Result<impl IntoResponse> {
    let password_hash = {
        let _permit = PASSWORD_HASHES.acquire()?;
        Argon2::default()
            .hash_password(login.password.as_bytes())?
            .to_string()
    };
    let api_key = generate_token()?;
    let sql = "WITH tenant AS (
                   INSERT INTO tenants (name, password_hash) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING id
               )
               INSERT INTO credentials SELECT sha256($3), id, 'infinity' FROM tenant";
    if pool
        .get()?
        .execute(sql, &[&login.name, &password_hash, &api_key.as_bytes()])?
        == 0
    {
        let error = create_error(StatusCode::CONFLICT, "A tenant with this name exists");
        return Err(error.with_field("name", "is already in use").into());
    }
    Ok((StatusCode::CREATED, Json(NewTenant { api_key })))
}

/// Start a session of 12 hours.
#[utoipa::path(post, path = "/session", security(()), request_body = Login, responses((status = NO_CONTENT)))]
pub fn log_in(
    State(pool): State<Pool>,
    jar: CookieJar,
    Valid(Json(login)): Valid<Json<Login>>,
) -> Result<impl IntoResponse> {
    let sql = "SELECT id, password_hash FROM tenants WHERE name = $1";
    let tenant = pool.get()?.query_opt(sql, &[&login.name])?;
    let permit = PASSWORD_HASHES.acquire()?;
    let tenant = tenant.filter(|row| {
        let password_hash: &str = row.get("password_hash");
        Argon2::default()
            .verify_password(login.password.as_bytes(), password_hash)
            .is_ok()
    });
    drop(permit);
    let tenant = tenant.ok_or_else(|| {
        create_error(
            StatusCode::FORBIDDEN,
            "The name or the password is incorrect",
        )
    })?;

    let (tenant_id, token) = (tenant.get::<_, i64>("id"), generate_token()?);
    let sql = "INSERT INTO credentials VALUES (sha256($1), $2, now() + interval '12 hours')";
    pool.get()?.execute(sql, &[&token.as_bytes(), &tenant_id])?;
    let cookie = Cookie::build((SESSION_COOKIE, token))
        .http_only(true)
        .same_site(SameSite::Lax);
    Ok((jar.add(cookie), StatusCode::NO_CONTENT))
}

/// End the session.
#[utoipa::path(delete, path = "/session", security(()), responses((status = NO_CONTENT)))]
pub fn log_out(State(pool): State<Pool>, jar: CookieJar) -> Result<impl IntoResponse> {
    if let Some(cookie) = jar.get(SESSION_COOKIE) {
        let sql = "DELETE FROM credentials WHERE token_hash = sha256($1)";
        pool.get()?.execute(sql, &[&cookie.value().as_bytes()])?;
    }
    Ok((jar.remove(SESSION_COOKIE), StatusCode::NO_CONTENT))
}

pub fn authenticate(
    State(pool): State<Pool>,
    jar: CookieJar,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let bearer = request.headers().typed_get::<Authorization<Bearer>>();
    let token = bearer.as_ref().map(Authorization::<Bearer>::token);
    let token = token.or(jar.get(SESSION_COOKIE).map(Cookie::value));
    let sql =
        "SELECT tenant_id FROM credentials WHERE token_hash = sha256($1) AND expires_at > now()";
    let Some(row) = pool.get()?.query_opt(sql, &[&token.map(str::as_bytes)])? else {
        let error = create_error(StatusCode::UNAUTHORIZED, "Send a valid API key, or log in");
        return Ok(([(WWW_AUTHENTICATE, "Bearer")], error).into_response());
    };
    request
        .extensions_mut()
        .insert(TenantId(row.get("tenant_id")));
    Ok(next.run(request))
}

/// Deletes expired sessions until shutdown.
pub fn run_session_cleanup(pool: &Pool) {
    let delete_expired = || -> Result<u64> {
        Ok(pool
            .get()?
            .execute("DELETE FROM credentials WHERE expires_at < now()", &[])?)
    };
    while tambour::sleep(CLEANUP_INTERVAL).is_ok() {
        if let Err(error) = delete_expired() {
            tracing::error!(error, "cannot delete expired sessions");
        }
    }
}
