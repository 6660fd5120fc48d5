//! The attributes of a cookie that decide whether a browser stores it (RFC 6265bis).

use ::cookie::Cookie;
use http::HeaderValue;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::response::InvalidHeader;

fn has_prefix(cookie: &Cookie<'_>, prefix: &str) -> bool {
    let start = cookie.name().get(..prefix.len());
    start.is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}

/// Whether `cookie` expires immediately.
pub(super) fn is_removal(cookie: &Cookie<'_>) -> bool {
    cookie.max_age().is_some_and(|age| !age.is_positive())
}

/// Whether a browser would replace `a` with `b`.
pub(super) fn is_same_cookie(a: &Cookie<'_>, b: &Cookie<'_>) -> bool {
    (a.name(), a.path(), a.domain()) == (b.name(), b.path(), b.domain())
        && a.partitioned().unwrap_or(false) == b.partitioned().unwrap_or(false)
}

/// Adds the attributes without which browsers ignore a cookie with a prefixed name, or its removal.
pub(super) fn apply_prefix_rules(cookie: &mut Cookie<'_>) {
    if ["__Secure-", "__Host-", "__Http-"]
        .iter()
        .any(|prefix| has_prefix(cookie, prefix))
    {
        cookie.set_secure(true);
    }
    if has_prefix(cookie, "__Http-") || has_prefix(cookie, "__Host-Http-") {
        cookie.set_http_only(true);
    }
    // Such a cookie has only one valid scope. `format_set_cookie` rejects an addition to another.
    if has_prefix(cookie, "__Host-") {
        if is_removal(cookie) {
            cookie.unset_domain();
        }
        if is_removal(cookie) || cookie.path().is_none() {
            cookie.set_path("/");
        }
    }
}

pub(super) fn format_set_cookie(mut cookie: Cookie<'_>) -> Result<HeaderValue, InvalidHeader> {
    // Browsers match `Path` against the percent-encoded path of the URL.
    const PATH_ESCAPES: &AsciiSet = &CONTROLS.add(b' ');
    if let Some(path) = cookie.path() {
        cookie.set_path(utf8_percent_encode(path, PATH_ESCAPES).to_string());
    }
    let fail = |cause: &str| InvalidHeader(format!("cookie `{}`: {cause}", cookie.name()));
    if has_prefix(&cookie, "__Host-") && (cookie.domain().is_some() || cookie.path() != Some("/")) {
        return Err(fail(
            "the prefix `__Host-` allows no domain, and only the path `/`",
        ));
    }
    HeaderValue::try_from(cookie.encoded().to_string()).map_err(|cause| fail(&cause.to_string()))
}
