use http::{HeaderValue, StatusCode};
use serde_json::{Map, Value, json};

use super::{HttpError, Json, into_response_by_reply};

/// An error response in the `application/problem+json` format of RFC 9457.
///
/// Converted from an [`HttpError`], it has the members `title`, `status`, `detail`, `kind` and, for
/// invalid fields, `errors`. `type` is absent, which means `about:blank`.
///
/// ```
/// use tambour::{Json, Router, response::ProblemDetails, routing::post, test::TestClient};
///
/// let app = Router::new().route("/", post(|_: Json<Vec<u8>>| ())).map_error(ProblemDetails::from);
///
/// let problem: serde_json::Value = TestClient::new(app).post("/").json(&[1, -1]).send().json();
/// assert_eq!(problem["status"], 422);
/// assert_eq!(problem["errors"][0]["field"], "[1]");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ProblemDetails {
    status: StatusCode,
    members: Map<String, Value>,
}

impl ProblemDetails {
    /// A problem with `status`, whose reason phrase is the `title`.
    pub fn new(status: StatusCode) -> Self {
        let members = Map::new();
        Self { status, members }
            .with("title", status.canonical_reason().unwrap_or_default())
            .with("status", status.as_u16())
    }

    /// Sets a member: `type`, `title`, `detail`, `instance` or an extension.
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.members.insert(name.into(), value.into());
        self
    }
}

impl From<HttpError> for ProblemDetails {
    fn from(error: HttpError) -> Self {
        let problem = Self::new(error.status())
            .with("detail", error.message())
            .with("kind", error.kind().as_str());
        if error.field_errors().is_empty() {
            return problem;
        }
        let field_errors = error.field_errors().iter();
        let field_errors =
            field_errors.map(|error| json!({"field": error.path, "detail": error.message}));
        problem.with("errors", field_errors.collect::<Value>())
    }
}

into_response_by_reply!(ProblemDetails, |problem| {
    static CONTENT_TYPE: HeaderValue = HeaderValue::from_static("application/problem+json");
    let mut reply = (problem.status, Json(problem.members)).into_reply();
    reply.set_content_type(&CONTENT_TYPE);
    reply
});
