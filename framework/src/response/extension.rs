use std::convert::Infallible;

use super::{IntoResponseParts, ResponseParts, into_response_by_reply};

/// A value in the extensions of a request or response, keyed by its type.
///
/// As a layer it inserts the value into each request, as an extractor it reads it, and in a
/// response tuple it passes the value to outer middleware.
///
/// ```
/// use tambour::{Extension, Router, routing::get, test::TestClient};
///
/// #[derive(Clone)]
/// struct Region(&'static str);
///
/// let app = Router::new()
///     .route("/", get(|Extension(region): Extension<Region>| region.0))
///     .layer(Extension(Region("north")));
/// assert_eq!(TestClient::new(app).get("/").send().text(), "north");
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Extension<T>(pub T);

impl<T: Clone + Send + Sync + 'static> IntoResponseParts for Extension<T> {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self.0);
        Ok(parts)
    }
}

into_response_by_reply!([T: Clone + Send + Sync + 'static] Extension<T>, |extension| (extension, ()).into_reply());
