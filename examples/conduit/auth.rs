//! Authentication: `Authorization: Token <JWT>`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;
use tambour::extract::{FromRequestParts, OptionalFromRequestParts};
use tambour::http::{header::AUTHORIZATION, request::Parts};

use crate::App;
use crate::error::{Error, Result};

const LIFETIME: Duration = Duration::from_secs(14 * 24 * 60 * 60);

/// The signed-in user's id. As `Option<CurrentUser>`, signing in is optional.
#[derive(Clone, Copy)]
pub struct CurrentUser(pub i64);

fn get_unix_time() -> Duration {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
}

fn compute_signature(app: &App, signed: &str) -> Hmac<Sha256> {
    Hmac::<Sha256>::new_from_slice(&app.signing_key)
        .expect("any key length will do")
        .chain_update(signed)
}

impl CurrentUser {
    pub fn create_token(self, app: &App) -> String {
        let header = json!({ "alg": "HS256", "typ": "JWT" });
        let claims =
            json!({ "sub": self.0.to_string(), "exp": (get_unix_time() + LIFETIME).as_secs() });
        let signed = [header, claims]
            .map(|part| BASE64.encode(part.to_string()))
            .join(".");
        format!(
            "{signed}.{}",
            BASE64.encode(compute_signature(app, &signed).finalize().into_bytes())
        )
    }

    fn verify(app: &App, header: &str) -> Option<Self> {
        let (scheme, token) = header.split_once(' ')?;
        let (signed, given) = token
            .rsplit_once('.')
            .filter(|_| scheme.eq_ignore_ascii_case("token"))?;
        compute_signature(app, signed)
            .verify_slice(&BASE64.decode(given).ok()?)
            .ok()?;
        let claims: Value =
            serde_json::from_slice(&BASE64.decode(signed.split_once('.')?.1).ok()?).ok()?;
        let id = claims["sub"].as_str()?.parse().ok()?;
        (claims["exp"].as_u64()? > get_unix_time().as_secs()).then_some(Self(id))
    }
}

impl FromRequestParts<App> for CurrentUser {
    type Rejection = Error;

    fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self> {
        Option::<Self>::from_request_parts(parts, app)?.ok_or(Error::Unauthorized)
    }
}

impl OptionalFromRequestParts<App> for CurrentUser {
    type Rejection = Error;

    fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Option<Self>> {
        let header = parts
            .headers
            .get(AUTHORIZATION)
            .map(|header| header.to_str().unwrap_or(""));
        header
            .map(|header| Self::verify(app, header).ok_or(Error::Unauthorized))
            .transpose()
    }
}
