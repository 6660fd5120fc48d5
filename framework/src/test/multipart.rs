use std::hash::{BuildHasher, RandomState};

/// A `multipart/form-data` body for [`TestRequest::multipart`](super::TestRequest::multipart),
/// encoded as a browser encodes it.
///
/// ```
/// use tambour::test::MultipartForm;
///
/// let form = MultipartForm::new().text("title", "Q1").file("report", "q1.csv", "text/csv", "a,b\n");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MultipartForm {
    boundary: String,
    /// The parts so far, without the closing boundary.
    parts: Vec<u8>,
}

impl MultipartForm {
    /// A form with no fields and a random boundary.
    pub fn new() -> Self {
        let boundary = format!("tambour-{:016x}", RandomState::new().hash_one(()));
        Self {
            boundary,
            parts: Vec::new(),
        }
    }

    /// Adds a text field.
    pub fn text(self, name: &str, value: impl AsRef<str>) -> Self {
        self.add_part(name, "", value.as_ref().as_bytes())
    }

    /// Adds a file.
    pub fn file(
        self,
        name: &str,
        file_name: &str,
        content_type: &str,
        content: impl AsRef<[u8]>,
    ) -> Self {
        let header_suffix = format!(
            "; filename=\"{}\"\r\nContent-Type: {content_type}",
            escape_name(file_name)
        );
        self.add_part(name, &header_suffix, content.as_ref())
    }

    fn add_part(mut self, name: &str, header_suffix: &str, content: &[u8]) -> Self {
        let (boundary, name) = (&self.boundary, escape_name(name));
        let head = format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"{header_suffix}\r\n\r\n"
        );
        for bytes in [head.as_bytes(), content, b"\r\n"] {
            self.parts.extend_from_slice(bytes);
        }
        self
    }

    /// The `Content-Type` and the body.
    pub(super) fn finish(mut self) -> (String, Vec<u8>) {
        self.parts
            .extend(format!("--{}--\r\n", self.boundary).bytes());
        (
            format!("multipart/form-data; boundary={}", self.boundary),
            self.parts,
        )
    }
}

impl Default for MultipartForm {
    fn default() -> Self {
        Self::new()
    }
}

fn escape_name(name: &str) -> String {
    name.replace('"', "%22")
        .replace('\r', "%0D")
        .replace('\n', "%0A")
}
