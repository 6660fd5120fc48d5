//! The result of routing, as it is stored in a request's extensions.

use std::borrow::Cow;

use http::request::Parts;
use http::{Extensions, Uri};

use super::pattern::{Pattern, join_paths};

/// The result of routing. The extensions hold it inside [`MatchedPath`], or directly for a
/// fallback.
#[derive(Clone, Debug)]
pub(crate) struct Matched {
    pub(crate) pattern: &'static Pattern,
    /// The URI at the time of the match.
    pub(crate) uri: Uri,
    /// The match of the router that passed the request to this one as a service.
    pub(crate) outer: Option<Box<Matched>>,
}

impl Matched {
    pub(crate) fn record(pattern: &'static Pattern, parts: &mut Parts) {
        let extensions = &mut parts.extensions;
        let outer = extensions.remove::<MatchedPath>().map(|path| path.matched);
        let outer = outer.or_else(|| extensions.remove()).map(Box::new);
        let matched = Self {
            pattern,
            uri: parts.uri.clone(),
            outer,
        };
        if pattern.is_fallback {
            extensions.insert(matched);
        } else {
            extensions.insert(MatchedPath {
                text: matched.join_to_outer_prefix(pattern.text),
                matched,
            });
        }
    }

    pub(crate) fn of(extensions: &Extensions) -> Option<&Self> {
        extensions
            .get::<MatchedPath>()
            .map(|path| &path.matched)
            .or_else(|| extensions.get())
    }

    fn join_to_outer_prefix(&self, path: &'static str) -> Cow<'static, str> {
        match self.outer.as_ref().and_then(|outer| outer.prefix()) {
            Some(prefix) => join_paths(&prefix, path).into(),
            None => path.into(),
        }
    }

    pub(crate) fn prefix(&self) -> Option<Cow<'static, str>> {
        let prefix = self.join_to_outer_prefix(self.pattern.nested_prefix.unwrap_or(""));
        (!prefix.is_empty()).then_some(prefix)
    }
}

/// The route that matched, as it was written: `/users/{id}`. Its cardinality suits a metric label.
///
/// ```
/// use tambour::{Router, extract::MatchedPath, routing::get, test::TestClient};
///
/// let app = Router::new().route("/users/{id}", get(|path: MatchedPath| path.as_str().to_owned()));
/// assert_eq!(TestClient::new(app).get("/users/7").send().text(), "/users/{id}");
/// ```
#[derive(Clone, Debug)]
pub struct MatchedPath {
    text: Cow<'static, str>,
    matched: Matched,
}

impl MatchedPath {
    /// The route's path, with the prefixes that it is nested under.
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

/// The URI as the client sent it. `Uri` lacks the prefix of a nested router, and has unreserved
/// characters such as `%7E` decoded.
#[derive(Clone, Debug)]
pub struct OriginalUri(pub Uri);

impl std::ops::Deref for OriginalUri {
    type Target = Uri;

    fn deref(&self) -> &Uri {
        &self.0
    }
}
