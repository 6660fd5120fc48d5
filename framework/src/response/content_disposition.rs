use std::convert::Infallible;

use http::HeaderValue;
use http::header::CONTENT_DISPOSITION;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{IntoResponseParts, ResponseParts};

/// The `Content-Disposition` header of a download (RFC 6266). The file name may be any text.
///
/// ```
/// use tambour::response::{ContentDisposition, IntoResponse};
///
/// let response = (ContentDisposition::attachment("résumé.csv"), "name\nAda\n").into_response();
/// assert_eq!(
///     response.headers()["content-disposition"],
///     "attachment; filename=\"r_sum_.csv\"; filename*=UTF-8''r%C3%A9sum%C3%A9.csv"
/// );
/// ```
#[derive(Clone, Debug)]
#[must_use = "return it in a response tuple"]
pub struct ContentDisposition(HeaderValue);

impl ContentDisposition {
    /// Tells a browser to save the body as `file_name`.
    pub fn attachment(file_name: impl AsRef<str>) -> Self {
        Self::new("attachment", file_name.as_ref())
    }

    /// Tells a browser to display the body, and to propose `file_name` if the user saves it.
    pub fn inline(file_name: impl AsRef<str>) -> Self {
        Self::new("inline", file_name.as_ref())
    }

    fn new(disposition: &str, file_name: &str) -> Self {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
        // Clients disagree on `\`, `%`, `;` and non-ASCII text in `filename`. All that read
        // `filename*` prefer it, and the others get an ASCII approximation.
        let is_unsafe =
            |character| !matches!(character, ' '..='~') || "\"\\%;?".contains(character);
        let ascii_name = file_name.replace(is_unsafe, "_");
        let mut value = format!("{disposition}; filename=\"{ascii_name}\"");
        if ascii_name != file_name {
            value.push_str("; filename*=UTF-8''");
            value.extend(utf8_percent_encode(file_name, ESCAPED));
        }
        Self(value.try_into().expect("the value is printable ASCII"))
    }
}

impl From<ContentDisposition> for HeaderValue {
    fn from(disposition: ContentDisposition) -> Self {
        disposition.0
    }
}

impl IntoResponseParts for ContentDisposition {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.headers_mut().insert(CONTENT_DISPOSITION, self.0);
        Ok(parts)
    }
}
