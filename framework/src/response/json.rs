use http::{HeaderValue, StatusCode};
use serde::Serialize;

use super::{into_response_by_reply, report_internal_error};
use crate::Reply;

/// A JSON body, in a request or a response.
///
/// The request must declare `application/json` or a `+json` type, or it gets 415. Invalid syntax
/// gets 400, and JSON that does not match `T` gets 422, with the path to the field.
///
/// ```
/// use tambour::{Json, Router, routing::post, test::TestClient};
///
/// let sum = |Json(terms): Json<Vec<i64>>| Json(terms.iter().sum::<i64>());
/// let client = TestClient::new(Router::new().route("/sum", post(sum)));
/// assert_eq!(client.post("/sum").json(&[40, 2]).send().json::<i64>(), 42);
/// assert_eq!(client.post("/sum").json(&["forty"]).send().status(), 422);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Json<T>(pub T);

impl<T> From<T> for Json<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

into_response_by_reply!([T: Serialize] Json<T>, |this| {
    static CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/json");
    match serde_json::to_vec(&this.0) {
        Ok(bytes) => Reply::new(StatusCode::OK, Some(&CONTENT_TYPE), bytes.into()),
        Err(cause) => report_internal_error(format!("cannot serialize the response as JSON: {cause}")),
    }
});
