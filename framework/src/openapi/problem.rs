//! The description of [`ProblemDetails`].

use utoipa::openapi::schema::{ArrayBuilder, ObjectBuilder};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder, Responses, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::response::ProblemDetails;

impl PartialSchema for ProblemDetails {
    fn schema() -> RefOr<Schema> {
        let field_error = ObjectBuilder::new()
            .property("field", String::schema())
            .property("detail", String::schema())
            .required("field")
            .required("detail");
        ObjectBuilder::new()
            .description(Some("An error, in the format of RFC 9457."))
            .property("title", String::schema())
            .property("status", u16::schema())
            .property("detail", String::schema())
            .property("kind", String::schema())
            .property("errors", ArrayBuilder::new().items(field_error))
            .required("title")
            .required("status")
            .into()
    }
}

impl ToSchema for ProblemDetails {}

/// Describes the error statuses that `responses` does not.
pub(super) fn add_problem_responses(responses: &mut Responses) {
    for (range, description) in [
        ("4XX", "The request is refused"),
        ("5XX", "The server failed"),
    ] {
        let content = Content::new(Some(Ref::from_schema_name(ProblemDetails::name())));
        let response = ResponseBuilder::new()
            .description(description)
            .content("application/problem+json", content);
        let entry = responses.responses.entry(range.into());
        entry.or_insert(response.build().into());
    }
}
