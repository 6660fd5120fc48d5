//! Origins, in the form that browsers send (RFC 6454, section 6.2).

use std::net::Ipv6Addr;

/// `origin` in lower case, without a trailing slash or its scheme's default port.
///
/// # Panics
/// If no browser can send `origin`, so that it would never match.
#[track_caller]
pub(crate) fn normalize_origin(origin: &str) -> String {
    match parse_origin(&origin.to_ascii_lowercase()) {
        Some(normalized) => normalized,
        None => panic!(
            "`{origin}` is not an origin: expected `scheme://host` or `scheme://host:port`, with an \
             ASCII (Punycode) host and no wildcard, user or path"
        ),
    }
}

/// Whether the `Origin` header `origin` names the host and port of the `Host` header `host`. The
/// scheme is not compared, because a proxy may have terminated TLS.
pub(crate) fn is_same_host(origin: &[u8], host: &[u8]) -> bool {
    let origin = String::from_utf8_lossy(origin).to_ascii_lowercase();
    let host = String::from_utf8_lossy(host).to_ascii_lowercase();
    let Some((scheme, _)) = origin.split_once("://") else {
        return false;
    };
    parse_origin(&origin)
        .is_some_and(|origin| parse_origin(&format!("{scheme}://{host}")) == Some(origin))
}

fn parse_origin(origin: &str) -> Option<String> {
    if origin == "null" {
        return Some(origin.to_owned());
    }
    let is_name = |name: &str| {
        !name.is_empty()
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-._+".contains(&byte))
    };
    let (scheme, authority) = origin
        .split_once("://")
        .filter(|(scheme, _)| is_name(scheme))?;
    let authority = authority.strip_suffix('/').unwrap_or(authority);
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, Some(port.parse::<u16>().ok()?)),
        _ => (authority, None),
    };
    let host = match host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
    {
        Some(address) => format!("[{}]", address.parse::<Ipv6Addr>().ok()?),
        None => is_name(host).then(|| host.to_owned())?,
    };
    Some(match (scheme, port) {
        (_, None) | ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{host}"),
        (_, Some(port)) => format!("{scheme}://{host}:{port}"),
    })
}
