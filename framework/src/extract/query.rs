use std::convert::Infallible;

use http::Uri;
use http::request::Parts;
use serde::de::DeserializeOwned;

use super::de::urlencoded;
use super::rejection::{FailedToDeserializeQueryString, QueryRejection};
use super::traits::deref_to_inner;
use super::{FromRequestParts, OptionalFromRequestParts};
use crate::request::Routed;

/// The query string, as a struct, a map or a list of pairs.
///
/// | sent | field | value |
/// |---|---|---|
/// | `q=a+b%21` | `String` | `"a b!"` |
/// | `tag=a&tag=b`, `tag[]=a&tag[]=b`, `tag[0]=a&tag[1]=b` | `Vec<String>` | `["a", "b"]` |
/// | `page[size]=5`, `items[0][id]=5` | a struct or map; a `Vec` of them | nested up to 32 levels |
/// | `page=`, or nothing | `Option<_>` | `None` |
/// | `all=on`, `true`, `1`, `yes`, in any case | `bool` | `true` |
///
/// A value that does not parse, or is repeated where a single value is expected, gets 400 with the
/// field's name. A pair that `T` does not use is ignored, even if it is not UTF-8. Mark a list or
/// checkbox that may be absent `#[serde(default)]`.
///
/// ```
/// use tambour::{Router, extract::Query, routing::get, test::TestClient};
///
/// #[derive(serde::Deserialize)]
/// struct Search { tag: Vec<String>, page: Option<u32> }
///
/// let search = |Query(search): Query<Search>| format!("{:?} {:?}", search.tag, search.page);
/// let client = TestClient::new(Router::new().route("/", get(search)));
/// assert_eq!(client.get("/?tag=a&tag=b&page=").send().text(), r#"["a", "b"] None"#);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Query<T>(pub T);

deref_to_inner!(Query);

impl<T: DeserializeOwned> Query<T> {
    /// Parses the query string of `uri`.
    pub fn try_from_uri(uri: &Uri) -> Result<Self, QueryRejection> {
        Self::parse(uri.query())
    }

    fn parse(query: Option<&str>) -> Result<Self, QueryRejection> {
        let parsed = urlencoded::from_str(query.unwrap_or(""));
        Ok(Self(
            parsed.map_err(FailedToDeserializeQueryString::from_de_error)?,
        ))
    }
}

impl<S, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = QueryRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, QueryRejection> {
        Self::try_from_uri(&parts.uri)
    }

    fn from_routed_parts(routed: &mut Routed<'_, '_>, _: &S) -> Result<Self, QueryRejection> {
        Self::parse(routed.incoming.query())
    }
}

/// `None` when the query string is absent or empty.
impl<S, T: DeserializeOwned> OptionalFromRequestParts<S> for Query<T> {
    type Rejection = QueryRejection;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Option<Self>, QueryRejection> {
        let query = parts.uri.query().filter(|query| !query.is_empty());
        query.map(|query| Self::parse(Some(query))).transpose()
    }
}

/// The query string, not parsed.
#[derive(Clone, Debug)]
pub struct RawQuery(pub Option<String>);

impl<S> FromRequestParts<S> for RawQuery {
    type Rejection = Infallible;

    fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(parts.uri.query().map(str::to_owned)))
    }
}
