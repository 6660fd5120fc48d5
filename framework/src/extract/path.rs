use http::request::Parts;
use serde::de::DeserializeOwned;

use super::charset::decode_substring;
use super::de::{self, Pair, PairSource};
use super::rejection::{FailedToDeserializePathParams, MissingPathParams, PathRejection};
use super::traits::deref_to_inner;
use super::{FromRequestParts, Matched, OptionalFromRequestParts};
use crate::request::Routed;
use crate::request::pattern::Pattern;

/// The route's parameters, percent-decoded: one value, a tuple in order, or a struct or map by
/// name.
///
/// A value that does not parse gets 400, with the parameter's name.
///
/// ```
/// use tambour::{Router, extract::Path, routing::get, test::TestClient};
///
/// fn page(Path((book, page)): Path<(String, u32)>) -> String {
///     format!("page {page} of {book}")
/// }
///
/// let client = TestClient::new(Router::new().route("/{book}/{page}", get(page)));
/// assert_eq!(client.get("/Moby%20Dick/3").send().text(), "page 3 of Moby Dick");
/// assert_eq!(client.get("/Emma/last").send().status(), 400);
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Path<T>(pub T);

deref_to_inner!(Path);

fn decode_captures<'a>(
    pattern: &'static Pattern,
    path: &'a str,
) -> impl Iterator<Item = Result<Pair<'a>, PathRejection>> {
    pattern
        .captures(path)
        .map(|(name, value)| match decode_substring(path, value) {
            Ok(value) => Ok(Pair::new(Ok(name.into()), Ok(value))),
            Err(cause) => Err(build_rejection(de::Error::new(cause).in_field(name))),
        })
}

/// The parameters of every router that has matched the request, outermost first.
fn collect_pairs(matched: &Matched) -> Result<Vec<Pair<'_>>, PathRejection> {
    let mut collected = matched
        .outer
        .as_deref()
        .map_or(Ok(Vec::new()), collect_pairs)?;
    for pair in decode_captures(matched.pattern, matched.uri.path()) {
        collected.push(pair?);
    }
    Ok(collected)
}

fn collect_request_pairs(parts: &Parts) -> Result<Vec<Pair<'_>>, PathRejection> {
    collect_pairs(Matched::of(&parts.extensions).ok_or_else(|| MissingPathParams::new("Path"))?)
}

#[cold]
fn build_rejection(error: de::Error) -> PathRejection {
    if error.is_type_mismatch {
        FailedToDeserializePathParams::from_type_mismatch(error).into()
    } else {
        FailedToDeserializePathParams::from_de_error(error).into()
    }
}

impl<T: DeserializeOwned> Path<T> {
    /// Deserializes at most `N` parameters without an allocation. Not inlined, so that a route uses
    /// only the stack that its own `N` needs.
    #[inline(never)]
    fn from_captures<const N: usize>(
        pattern: &'static Pattern,
        path: &str,
    ) -> Result<Self, PathRejection> {
        let mut pairs: [Pair<'_>; N] = std::array::from_fn(|_| Pair::default());
        for (slot, pair) in pairs.iter_mut().zip(decode_captures(pattern, path)) {
            *slot = pair?;
        }
        Self::from_pairs(&mut pairs[..pattern.parameter_count()])
    }

    #[inline(never)]
    fn from_built_parts(routed: &mut Routed<'_, '_>) -> Result<Self, PathRejection> {
        Self::from_pairs(&mut collect_request_pairs(routed.parts())?)
    }

    fn from_pairs(pairs: &mut [Pair<'_>]) -> Result<Self, PathRejection> {
        de::from_pairs(pairs, PairSource::Path)
            .map(Self)
            .map_err(build_rejection)
    }
}

impl<S, T: DeserializeOwned> FromRequestParts<S> for Path<T> {
    type Rejection = PathRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, PathRejection> {
        Self::from_pairs(&mut collect_request_pairs(parts)?)
    }

    fn from_routed_parts(routed: &mut Routed<'_, '_>, _: &S) -> Result<Self, PathRejection> {
        match routed.borrowed_match() {
            Some((pattern, path)) if pattern.parameter_count() <= 1 => {
                Self::from_captures::<1>(pattern, path)
            }
            Some((pattern, path)) if pattern.parameter_count() <= 3 => {
                Self::from_captures::<3>(pattern, path)
            }
            _ => Self::from_built_parts(routed),
        }
    }
}

/// `None` on a route with no parameters.
impl<S, T: DeserializeOwned> OptionalFromRequestParts<S> for Path<T> {
    type Rejection = PathRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, PathRejection> {
        let mut pairs = collect_request_pairs(parts)?;
        (!pairs.is_empty())
            .then(|| Self::from_pairs(&mut pairs))
            .transpose()
    }
}

/// The route's parameters as text, percent-decoded, in order.
#[derive(Clone, Debug)]
pub struct RawPathParams(Vec<(String, String)>);

impl RawPathParams {
    /// Each name and value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.into_iter()
    }
}

impl<'a> IntoIterator for &'a RawPathParams {
    type Item = (&'a str, &'a str);
    type IntoIter = Box<dyn Iterator<Item = Self::Item> + 'a>;

    fn into_iter(self) -> Self::IntoIter {
        Box::new(self.0.iter().map(|(name, value)| (&**name, &**value)))
    }
}

impl<S> FromRequestParts<S> for RawPathParams {
    type Rejection = PathRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, PathRejection> {
        Path::from_pairs(&mut collect_request_pairs(parts)?).map(|Path(pairs)| Self(pairs))
    }
}
