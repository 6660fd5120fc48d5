//! Failures, in the shape that the specification gives them.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tambour::extract::{FromRequest, Request};
use tambour::http::StatusCode;
use tambour::response::{IntoResponse, Response};
use tambour::{BoxError, Json};

pub type Result<T = Json<Value>> = std::result::Result<T, Error>;

pub enum Error {
    Unauthorized,
    Forbidden,
    NotFound,
    /// A field, and what is wrong with it.
    Invalid(&'static str, &'static str),
    Unreadable(StatusCode, String),
    Internal(BoxError),
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let is_taken =
            |field: &&str| error.to_string() == format!("UNIQUE constraint failed: users.{field}");
        match ["username", "email"].into_iter().find(is_taken) {
            Some(field) => Self::Invalid(field, "has already been taken"),
            None if error == rusqlite::Error::QueryReturnedNoRows => Self::NotFound,
            None => Self::Internal(error.into()),
        }
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let (status, field, problem) = match &self {
            Self::Unauthorized => (
                StatusCode::UNAUTHORIZED,
                "credentials",
                "are missing or wrong",
            ),
            Self::Forbidden => (StatusCode::FORBIDDEN, "resource", "belongs to someone else"),
            Self::NotFound => (StatusCode::NOT_FOUND, "resource", "does not exist"),
            Self::Invalid(field, problem) => (StatusCode::UNPROCESSABLE_ENTITY, *field, *problem),
            Self::Unreadable(status, problem) => (*status, "body", problem.as_str()),
            Self::Internal(cause) => return BoxError::from(cause.to_string()).into_response(),
        };
        (status, Json(json!({ "errors": { field: [problem] } }))).into_response()
    }
}

/// A JSON body whose rejection is an [`Error`].
pub struct Input<T>(pub T);

impl<S, T: DeserializeOwned> FromRequest<S> for Input<T> {
    type Rejection = Error;

    fn from_request(request: Request, state: &S) -> Result<Self> {
        match Json::from_request(request, state) {
            Ok(Json(value)) => Ok(Self(value)),
            Err(rejection) => Err(Error::Unreadable(rejection.status(), rejection.body_text())),
        }
    }
}

/// Refuses any field that is given but blank.
pub fn reject_blank_fields<const N: usize>(
    fields: [(&'static str, Option<&String>); N],
) -> Result<()> {
    let blank = fields
        .iter()
        .find(|(_, text)| text.is_some_and(|text| text.trim().is_empty()));
    blank.map_or(Ok(()), |(field, _)| {
        Err(Error::Invalid(field, "can't be empty"))
    })
}
