//! `multipart/form-data`: forms with files, parsed incrementally.

mod disposition;
mod parser;

use std::fmt;
use std::io::{self, BufRead, Read};

use http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::body::is_identity_coding;
use super::charset::{decode_document, find_encoding};
use super::rejection::describe_content_type;
pub use super::rejection::{InvalidBoundary, MultipartError, MultipartRejection};
use super::traits::from_request_in_place;
use super::{OptionalFromRequest, Request};
use crate::Bytes;
use crate::body::{BodyError, limit_body};
use crate::request::media_type::MediaType;
use crate::response::HttpErrorKind;
use disposition::decode_parameter;
use parser::Parser;

/// The maximum size of a multipart body, unless a layer or the server sets another limit.
const DEFAULT_UPLOAD_LIMIT: usize = 64 * 1024 * 1024;
/// RFC 2046 allows 70 bytes, and some clients send more.
const MAX_BOUNDARY_LEN: usize = 256;

/// The fields of a `multipart/form-data` body, in order.
///
/// The body may be 64 MiB, or the server's `max_body_size` if that is larger. A field that is
/// streamed, through [`Read`] or [`Field::chunk`], takes constant memory. The buffered data, which
/// is every field's headers and the results of [`Field::bytes`] and [`Field::text`], shares
/// `max_body_size`. A [`DefaultBodyLimit`](super::DefaultBodyLimit) replaces both limits.
///
/// ```
/// use std::io;
/// use tambour::extract::Multipart;
///
/// fn upload(mut form: Multipart) -> io::Result<String> {
///     let mut total = 0;
///     while let Some(mut field) = form.next_field()? {
///         total += io::copy(&mut field, &mut io::sink())?;
///     }
///     Ok(format!("{total} bytes"))
/// }
/// # let _: tambour::routing::MethodRouter = tambour::routing::post(upload);
/// ```
pub struct Multipart {
    parser: Box<Parser>,
    buffer_limit: usize,
    buffered_len: usize,
}

from_request_in_place!([] Multipart, MultipartRejection, |routed| {
    let content_type = routed.content_type();
    let boundary = content_type
        .map(MediaType::new)
        .filter(|media_type| media_type.starts_with("multipart/"))
        .and_then(|media_type| media_type.find_parameter("boundary"))
        .filter(|boundary| (1..=MAX_BOUNDARY_LEN).contains(&boundary.len()))
        .ok_or_else(|| InvalidBoundary::new(describe_content_type(content_type)))?
        .into_owned();
    routed.check_content_encoding()?;

    let buffer_limit = routed.body_limit();
    let upload_limit = routed.layer_body_limit().unwrap_or(buffer_limit.max(DEFAULT_UPLOAD_LIMIT));
    let body = limit_body(routed.incoming.take_body(), upload_limit);
    Ok(Self { parser: Box::new(Parser::new(body, &boundary)), buffer_limit, buffered_len: 0 })
});

/// `None` when the request has no `Content-Type`.
impl<S> OptionalFromRequest<S> for Multipart {
    type Rejection = MultipartRejection;

    fn from_request(request: Request, state: &S) -> Result<Option<Self>, MultipartRejection> {
        super::body::extract_if_content_type(request, state)
    }
}

impl Multipart {
    /// The next field, after skipping the unread content of the previous field.
    pub fn next_field(&mut self) -> Result<Option<Field<'_>>, MultipartError> {
        let Some((headers, headers_len)) = self.parser.next_part()? else {
            return Ok(None);
        };
        self.count_buffered_bytes(headers_len)?;
        let disposition = headers.get(CONTENT_DISPOSITION);
        let disposition = MediaType::new(disposition.map_or(&[], |value| value.as_bytes()));
        Ok(Some(Field {
            name: decode_parameter(disposition, "name*"),
            file_name: decode_parameter(disposition, "filename*"),
            headers,
            multipart: self,
        }))
    }

    fn count_buffered_bytes(&mut self, count: usize) -> Result<(), BodyError> {
        self.buffered_len = self.buffered_len.saturating_add(count);
        if self.buffered_len > self.buffer_limit {
            Err(BodyError::TooLarge {
                limit: self.buffer_limit,
            })
        } else {
            Ok(())
        }
    }
}

impl fmt::Debug for Multipart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Multipart").finish_non_exhaustive()
    }
}

/// One field of a form. Its content is a [`Read`].
#[derive(Debug)]
pub struct Field<'a> {
    multipart: &'a mut Multipart,
    headers: HeaderMap,
    name: Option<String>,
    file_name: Option<String>,
}

impl Field<'_> {
    /// The field's name in the form.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The file's name as the client sent it, which may be empty or contain a path. To save the
    /// file, use [`safe_file_name`](Self::safe_file_name).
    pub fn file_name(&self) -> Option<&str> {
        self.file_name.as_deref()
    }

    /// The last component of the file's name, which can be joined to a directory without escaping
    /// it. `None` if it is empty, starts with a dot or has a control character.
    pub fn safe_file_name(&self) -> Option<&str> {
        let name = self.file_name()?.rsplit(['/', '\\']).next()?;
        (!name.is_empty() && !name.starts_with('.') && !name.contains(char::is_control))
            .then_some(name)
    }

    /// The content type that the client declared.
    pub fn content_type(&self) -> Option<&str> {
        str::from_utf8(self.headers.get(CONTENT_TYPE)?.as_bytes()).ok()
    }

    /// The field's headers.
    pub fn headers(&self) -> &HeaderMap {
        &self.headers
    }

    /// The next chunk of the content; `None` at its end.
    pub fn chunk(&mut self) -> Result<Option<Bytes>, MultipartError> {
        let chunk = self.multipart.parser.take_content()?;
        Ok((!chunk.is_empty()).then_some(chunk))
    }

    /// The whole content, exactly as it was sent.
    pub fn bytes(self) -> Result<Bytes, MultipartError> {
        let mut content = Vec::new();
        while let chunk @ [_, ..] = self.multipart.parser.peek_content()? {
            let count = chunk.len();
            content.extend_from_slice(chunk);
            self.multipart.parser.consume(count);
            self.multipart.count_buffered_bytes(count)?;
        }
        Ok(content.into())
    }

    /// The whole content as text, decoded in the charset that the field declares (UTF-8 by
    /// default). A byte order mark is removed, and takes priority over the declaration.
    pub fn text(mut self) -> Result<String, MultipartError> {
        let name = self.name.take().unwrap_or_default();
        let build_unsupported = |cause: &dyn fmt::Display| {
            let (status, kind) = (
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                HttpErrorKind::UnsupportedMediaType,
            );
            MultipartError::for_field(status, kind, &name, cause)
        };
        if let Some(coding) = self.find_coding() {
            return Err(build_unsupported(&format_args!(
                "the encoding {coding:?} is not supported"
            )));
        }
        let content_type = self.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
        let encoding = find_encoding(content_type).map_err(|cause| build_unsupported(&cause))?;
        match decode_document(Vec::from(self.bytes()?).into(), encoding) {
            Ok(text) => Ok(text.into_owned()),
            Err(cause) => Err(MultipartError::for_field(
                StatusCode::BAD_REQUEST,
                HttpErrorKind::InvalidBody,
                &name,
                cause,
            )),
        }
    }

    /// The transfer or content coding that the client applied to the field, if any.
    fn find_coding(&self) -> Option<&HeaderValue> {
        let transfer_coding = self
            .headers
            .get("content-transfer-encoding")
            .filter(|coding| {
                [&b"base64"[..], b"quoted-printable"]
                    .iter()
                    .any(|name| name.eq_ignore_ascii_case(coding.as_bytes()))
            });
        let content_coding = self.headers.get(CONTENT_ENCODING);
        transfer_coding.or(content_coding.filter(|coding| !is_identity_coding(coding.as_bytes())))
    }
}

impl Read for Field<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl BufRead for Field<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        Ok(self.multipart.parser.peek_content()?)
    }

    fn consume(&mut self, count: usize) {
        self.multipart.parser.consume(count);
    }
}

/// If a handler returns the result, the response has the status and text of the `MultipartError`.
impl From<MultipartError> for io::Error {
    fn from(error: MultipartError) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}
