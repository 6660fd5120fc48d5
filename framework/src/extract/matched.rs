//! Extractors for the result of routing.

use std::borrow::Cow;
use std::convert::Infallible;

use http::request::Parts;

use super::rejection::{MatchedPathMissing, MatchedPathRejection, NestedPathRejection};
use super::{FromRequestParts, OptionalFromRequestParts};
use crate::request::matched::{Matched, MatchedPath, OriginalUri};

impl<S> FromRequestParts<S> for MatchedPath {
    type Rejection = MatchedPathRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, MatchedPathRejection> {
        let matched_path = parts.extensions.get().cloned();
        matched_path.ok_or_else(|| MatchedPathMissing::new(parts.uri.path()).into())
    }
}

impl<S> OptionalFromRequestParts<S> for MatchedPath {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(parts.extensions.get().cloned())
    }
}

/// The prefix that the route is nested under, as it was written.
#[derive(Clone, Debug)]
pub struct NestedPath(Cow<'static, str>);

impl NestedPath {
    /// The prefixes of every `nest` around the route, joined.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl<S> FromRequestParts<S> for NestedPath {
    type Rejection = NestedPathRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, NestedPathRejection> {
        let prefix = Matched::of(&parts.extensions).and_then(Matched::prefix);
        prefix
            .map(Self)
            .ok_or_else(|| NestedPathRejection::new(parts.uri.path()))
    }
}

impl<S> FromRequestParts<S> for OriginalUri {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(parts.extensions.get().cloned().unwrap_or_else(|| {
            let matched = Matched::of(&parts.extensions);
            Self(matched.map_or(&parts.uri, |matched| &matched.uri).clone())
        }))
    }
}
