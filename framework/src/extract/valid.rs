//! Validation of extracted values. Needs the `validator` feature.

use std::fmt;
use std::ops::Deref;

use http::StatusCode;
use http::request::Parts;
use validator::{Validate, ValidationError, ValidationErrors, ValidationErrorsKind};

use super::traits::deref_to_inner;
use super::{FromRequest, FromRequestParts, Request};
use crate::request::Routed;
use crate::response::{HttpError, HttpErrorKind, IntoResponse, into_response_by_reply};

/// Runs the extractor `E`, such as `Json<T>`, `Form<T>`, `Query<T>` or `Path<T>`, and validates its
/// `T` with the `validator` crate. Needs the `validator` feature.
///
/// A value that violates a rule gets 422, with the path of every invalid field. The response never
/// repeats the value, which may be a password.
///
/// ```
/// use tambour::{Json, Router, extract::Valid, routing::post, test::TestClient};
/// use validator::{Validate, ValidationError, ValidationErrors};
///
/// #[derive(serde::Deserialize)]
/// struct User { name: String }
///
/// // Usually `#[derive(Validate)]`, with `#[validate(length(min = 1))]` on the field.
/// impl Validate for User {
///     fn validate(&self) -> Result<(), ValidationErrors> {
///         let mut errors = ValidationErrors::new();
///         if self.name.is_empty() {
///             errors.add("name", ValidationError::new("length"));
///         }
///         if errors.is_empty() { Ok(()) } else { Err(errors) }
///     }
/// }
///
/// let app = Router::new().route("/", post(|Valid(Json(user)): Valid<Json<User>>| user.name));
/// let response = TestClient::new(app).post("/").json(&serde_json::json!({"name": ""})).send();
/// assert_eq!(response.status(), 422);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Valid<E>(pub E);

deref_to_inner!(Valid);

/// The rejection of [`Valid`].
#[derive(Debug)]
pub enum ValidRejection<R> {
    /// The inner extractor failed.
    Inner(R),
    /// The value violates a rule (422). The error's source is the `ValidationErrors`.
    Invalid(HttpError),
}

impl<R: fmt::Display> fmt::Display for ValidRejection<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inner(rejection) => rejection.fmt(f),
            Self::Invalid(error) => error.fmt(f),
        }
    }
}

impl<R: std::error::Error> std::error::Error for ValidRejection<R> {}

into_response_by_reply!([R: IntoResponse] ValidRejection<R>, |rejection| match rejection {
    Self::Inner(rejection) => rejection.into_reply(),
    Self::Invalid(error) => error.into_reply(),
});

impl<E: Deref<Target: Validate>> Valid<E> {
    fn check<R>(extracted: Result<E, R>) -> Result<Self, ValidRejection<R>> {
        let extracted = extracted.map_err(ValidRejection::Inner)?;
        match extracted.validate() {
            Ok(()) => Ok(Self(extracted)),
            Err(errors) => Err(ValidRejection::Invalid(build_error(errors))),
        }
    }
}

impl<S, E: FromRequestParts<S> + Deref<Target: Validate>> FromRequestParts<S> for Valid<E> {
    type Rejection = ValidRejection<E::Rejection>;

    fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Self::Rejection> {
        Self::check(E::from_request_parts(parts, state))
    }

    fn from_routed_parts(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, Self::Rejection> {
        Self::check(E::from_routed_parts(routed, state))
    }
}

impl<S, E: FromRequest<S> + Deref<Target: Validate>> FromRequest<S> for Valid<E> {
    type Rejection = ValidRejection<E::Rejection>;

    fn from_request(request: Request, state: &S) -> Result<Self, Self::Rejection> {
        Self::check(E::from_request(request, state))
    }

    fn from_routed(routed: &mut Routed<'_, '_>, state: &S) -> Result<Self, Self::Rejection> {
        Self::check(E::from_routed(routed, state))
    }
}

/// Limits the size of the response when every element of a long list is invalid.
const MAX_FIELD_ERROR_COUNT: usize = 100;

#[cold]
fn build_error(errors: ValidationErrors) -> HttpError {
    let mut field_errors = Vec::new();
    collect_field_errors(&errors, "", &mut field_errors);
    field_errors.truncate(MAX_FIELD_ERROR_COUNT);
    let descriptions: Vec<String> = field_errors
        .iter()
        .map(|(path, message)| {
            if path.is_empty() {
                message.clone()
            } else {
                format!("{path}: {message}")
            }
        })
        .collect();
    let message = format!("Invalid value: {}", descriptions.join("; "));
    let error = HttpError::new(
        StatusCode::UNPROCESSABLE_ENTITY,
        HttpErrorKind::Validation,
        message,
    );
    field_errors
        .into_iter()
        .fold(error, |error, (path, message)| {
            error.with_field(path, message)
        })
        .with_source(errors)
}

/// Appends the path and message of each error under `parent_path`, sorted by field name.
fn collect_field_errors(
    errors: &ValidationErrors,
    parent_path: &str,
    output: &mut Vec<(String, String)>,
) {
    let mut fields: Vec<_> = errors.errors().iter().collect();
    fields.sort_by_key(|(name, _)| *name);
    for (name, kind) in fields {
        let path = match (parent_path, &**name) {
            // The keys of an error of the whole struct, and of a top-level list.
            (_, "__all__" | "_tmp_validator") => parent_path.to_owned(),
            ("", name) => name.to_owned(),
            (_, name) => format!("{parent_path}.{name}"),
        };
        match kind {
            ValidationErrorsKind::Field(errors) => {
                output.extend(
                    errors
                        .iter()
                        .map(|error| (path.clone(), describe_rule(error))),
                );
            }
            ValidationErrorsKind::Struct(errors) => collect_field_errors(errors, &path, output),
            ValidationErrorsKind::List(elements) => {
                for (index, errors) in elements.iter().take(MAX_FIELD_ERROR_COUNT) {
                    collect_field_errors(errors, &format!("{path}[{index}]"), output);
                }
            }
        }
    }
}

/// The rule's own message, or its code and bounds. Other parameters hold the client's values.
fn describe_rule(error: &ValidationError) -> String {
    if let Some(message) = &error.message {
        return message.to_string();
    }
    let mut description = format!("violates the rule `{}`", error.code);
    for name in ["min", "exclusive_min", "max", "exclusive_max", "equal"] {
        description.extend(
            error
                .params
                .get(name)
                .map(|bound| format!(", {name} = {bound}")),
        );
    }
    description
}
