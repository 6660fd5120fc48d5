//! Reading and setting cookies. Needs the `cookies` feature.

mod attributes;
mod keyed;

use std::convert::Infallible;

pub use ::cookie::{Cookie, Expiration, Key, SameSite, time};
use http::HeaderMap;
use http::header::{COOKIE, SET_COOKIE};
use http::request::Parts;
pub use keyed::{PrivateCookieJar, SignedCookieJar};

use super::FromRequestParts;
use crate::request::Routed;
use crate::response::{IntoResponseParts, InvalidHeader, ResponseParts, into_response_by_reply};
use attributes::{apply_prefix_rules, format_set_cookie, is_removal, is_same_cookie};

/// The request's cookies. Return it, in a tuple or alone, to send the changes made to it.
///
/// Values are percent-encoded in the response and decoded from the request, so they can hold any
/// text. A cookie whose name starts with `__Secure-`, `__Host-` or `__Http-` gets the attributes
/// that browsers require for that prefix.
///
/// ```
/// use tambour::extract::cookie::{Cookie, CookieJar};
/// use tambour::{Router, routing::get, test::TestClient};
///
/// fn visit(jar: CookieJar) -> (CookieJar, &'static str) {
///     let greeting = if jar.get("seen").is_some() { "welcome back" } else { "welcome" };
///     (jar.add(Cookie::build(("seen", "yes")).http_only(true)), greeting)
/// }
///
/// let client = TestClient::new(Router::new().route("/", get(visit)));
/// assert_eq!(client.get("/").send().headers()["set-cookie"], "seen=yes; HttpOnly");
/// assert_eq!(client.get("/").header("cookie", "seen=yes").send().text(), "welcome back");
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "changes reach the client only if the jar is returned"]
pub struct CookieJar {
    /// The request's cookies with `changes` applied, by name.
    current: ::cookie::CookieJar,
    /// The cookies to set or remove, in order, with one for each name and scope.
    changes: Vec<Cookie<'static>>,
}

impl CookieJar {
    /// An empty jar.
    pub fn new() -> Self {
        Self::default()
    }

    /// The cookies in `headers`.
    pub fn from_headers(headers: &HeaderMap) -> Self {
        Self::parse(headers.get_all(COOKIE).iter().map(|value| value.as_bytes()))
    }

    /// A malformed cookie, which another site on the domain may have set, is skipped.
    fn parse<'a>(lines: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut jar = ::cookie::CookieJar::new();
        let pairs = lines.flat_map(|line| line.split(|&byte| byte == b';'));
        for cookie in
            pairs.filter_map(|pair| Cookie::parse_encoded(str::from_utf8(pair).ok()?).ok())
        {
            // If two cookies have the same name, browsers send the one with the longer path first.
            if jar.get(cookie.name()).is_none() {
                jar.add_original(cookie.into_owned());
            }
        }
        Self {
            current: jar,
            changes: Vec::new(),
        }
    }

    /// The cookie named `name`.
    pub fn get(&self, name: &str) -> Option<&Cookie<'static>> {
        self.current.get(name)
    }

    /// Sets a cookie.
    #[allow(clippy::should_implement_trait)]
    pub fn add(mut self, cookie: impl Into<Cookie<'static>>) -> Self {
        self.record_change(cookie.into());
        self
    }

    /// Tells the client to delete a cookie. `cookie` must have the path and domain that it was set
    /// with, because a request does not carry them.
    pub fn remove(mut self, cookie: impl Into<Cookie<'static>>) -> Self {
        let mut cookie = cookie.into();
        cookie.make_removal();
        self.record_change(cookie);
        self
    }

    fn record_change(&mut self, mut cookie: Cookie<'static>) {
        apply_prefix_rules(&mut cookie);
        let name = cookie.name().to_owned();
        self.changes
            .retain(|change| !is_same_cookie(change, &cookie));
        self.changes.push(cookie);
        // A removal in one scope does not affect a cookie of the same name that was added in
        // another.
        match self
            .changes
            .iter()
            .rfind(|change| change.name() == name && !is_removal(change))
        {
            Some(added) => self.current.add_original(added.clone()),
            None => self.current.force_remove(name),
        }
    }

    /// Every cookie, in no particular order.
    pub fn iter(&self) -> impl Iterator<Item = &Cookie<'static>> {
        self.current.iter()
    }
}

impl<S> FromRequestParts<S> for CookieJar {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self::from_headers(&parts.headers))
    }

    fn from_routed_parts(routed: &mut Routed<'_, '_>, _: &S) -> Result<Self, Infallible> {
        Ok(Self::parse(routed.incoming.header_values("cookie")))
    }
}

impl IntoResponseParts for CookieJar {
    type Error = InvalidHeader;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, InvalidHeader> {
        for cookie in self.changes {
            parts
                .headers_mut()
                .append(SET_COOKIE, format_set_cookie(cookie)?);
        }
        Ok(parts)
    }
}

into_response_by_reply!(CookieJar, |jar| (jar, ()).into_reply());
