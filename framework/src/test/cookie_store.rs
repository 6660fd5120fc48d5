//! The cookies of a [`TestClient`](super::TestClient): RFC 6265 for a single secure origin.

use std::cmp::Reverse;

use cookie::Cookie;
use cookie::time::OffsetDateTime;
use http::header::{COOKIE, SET_COOKIE};
use http::{HeaderMap, HeaderValue};

use crate::extract::Request;

/// Each cookie has an explicit path, and its `Max-Age` converted to `Expires`.
#[derive(Default)]
pub(super) struct CookieStore(Vec<Cookie<'static>>);

impl CookieStore {
    /// Applies the `Set-Cookie` headers of the response to a request for `request_path`.
    pub(super) fn store_cookies(&mut self, request_path: &str, headers: &HeaderMap) {
        let default_path = request_path
            .rsplit_once('/')
            .map_or("", |(directory, _)| directory)
            .max("/");
        let values = headers.get_all(SET_COOKIE).iter();
        for mut cookie in values.filter_map(|value| {
            Cookie::parse(String::from_utf8(value.as_bytes().into()).ok()?).ok()
        }) {
            if !cookie.path().is_some_and(|path| path.starts_with('/')) {
                cookie.set_path(default_path.to_owned());
            }
            if let Some(max_age) = cookie.max_age() {
                cookie.set_expires(OffsetDateTime::now_utc().saturating_add(max_age));
            }
            let get_identity = |cookie: &Cookie<'_>| {
                [Some(cookie.name()), cookie.path(), cookie.domain()]
                    .map(|part| part.map(str::to_owned))
            };
            self.0
                .retain(|stored| get_identity(stored) != get_identity(&cookie));
            self.0.push(cookie);
        }
    }

    /// Adds the cookies that match the path of `request`, after any `Cookie` header that it has.
    pub(super) fn add_cookies(&mut self, request: &mut Request) {
        let now = OffsetDateTime::now_utc();
        self.0
            .retain(|cookie| cookie.expires_datetime().is_none_or(|time| time > now));
        self.0
            .sort_by_key(|cookie| Reverse(cookie.path().map(str::len)));
        let pairs: Vec<String> = self
            .0
            .iter()
            .filter(|cookie| matches_path(cookie.path().unwrap_or("/"), request.uri().path()))
            .map(|cookie| cookie.stripped().to_string())
            .collect();
        if !pairs.is_empty() {
            let value = HeaderValue::from_bytes(pairs.join("; ").as_bytes());
            request
                .headers_mut()
                .append(COOKIE, value.expect("each pair came from a header"));
        }
    }
}

fn matches_path(cookie_path: &str, request_path: &str) -> bool {
    let suffix = request_path.strip_prefix(cookie_path);
    suffix.is_some_and(|suffix| {
        suffix.is_empty() || suffix.starts_with('/') || cookie_path.ends_with('/')
    })
}
