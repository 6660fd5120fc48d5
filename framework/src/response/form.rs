use http::{HeaderValue, StatusCode};
use serde::Serialize;

use super::{into_response_by_reply, report_internal_error};
use crate::Reply;

pub(crate) const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

/// An HTML form: the body, or the query string of a `GET` or `HEAD`. Also a response.
///
/// Fields are parsed as for [`Query`](crate::extract::Query), in the charset that the request
/// declares. Another content type or a `Content-Encoding` gets 415, and a body that does not match
/// `T` gets 422, with the field's name. A body may have one field for each 16 bytes of the body
/// limit, and at least 131,072; more get 413.
///
/// ```
/// use tambour::{Form, Router, routing::post, test::TestClient};
///
/// #[derive(serde::Deserialize)]
/// struct SignUp { name: String, age: Option<u8> }
///
/// let sign_up = |Form(form): Form<SignUp>| format!("{} {:?}", form.name, form.age);
/// let client = TestClient::new(Router::new().route("/", post(sign_up)));
/// assert_eq!(client.post("/").form(&[("name", "Zoë"), ("age", "")]).send().text(), "Zoë None");
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Form<T>(pub T);

into_response_by_reply!([T: Serialize] Form<T>, |this| {
    static HEADER_VALUE: HeaderValue = HeaderValue::from_static(FORM_CONTENT_TYPE);
    match serde_html_form::to_string(&this.0) {
        Ok(text) => Reply::new(StatusCode::OK, Some(&HEADER_VALUE), text.into()),
        Err(cause) => report_internal_error(format!("cannot serialize the response as a form: {cause}")),
    }
});
