//! The rules for a request's target and `Host` field, which are the same in every HTTP version.

use http::{Method, Uri};

use super::error::RequestError;
use super::syntax::is_valid_host;

/// Accepts the origin form, `*` for OPTIONS, and an `http` or `https` URI with a host and no user
/// information (RFC 9110, 4.2 and 7.1).
pub(crate) fn validate_uri(uri: &Uri, method: &Method) -> Result<(), RequestError> {
    let has_valid_authority = match (uri.scheme_str(), uri.authority()) {
        (Some("http" | "https"), Some(authority)) => {
            let authority = authority.as_str().as_bytes();
            is_valid_host(authority) && !matches!(authority, [] | [b':', ..])
        }
        (None, None) => true,
        _ => false,
    };
    let has_valid_path = uri.path().starts_with('/')
        || (uri.path() == "*" && uri.query().is_none() && method == Method::OPTIONS);
    if has_valid_authority && has_valid_path {
        Ok(())
    } else {
        Err(RequestError::INVALID_TARGET)
    }
}

/// Validates the `Host` fields of one request.
#[derive(Default)]
pub(crate) struct HostValidator {
    has_host: bool,
}

impl HostValidator {
    #[inline(always)]
    pub(crate) fn record_field(&mut self, value: &[u8]) -> Result<(), RequestError> {
        if std::mem::replace(&mut self.has_host, true) {
            Err(RequestError::bad_request(
                "there is more than one Host field",
            ))
        } else if is_valid_host(value) {
            Ok(())
        } else {
            Err(RequestError::bad_request(
                "the Host field is not a host and port",
            ))
        }
    }

    #[inline]
    pub(crate) fn has_host(&self) -> bool {
        self.has_host
    }
}
