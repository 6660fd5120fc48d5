//! The response for an opened file.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::header::{
    ACCEPT_RANGES, ALLOW, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_TYPE, ETAG, LAST_MODIFIED, VARY,
};
use http::{HeaderValue, Method, StatusCode};

use super::conditions::{Evaluation, Validators};
use super::content_type::find_media_type;
use super::fingerprint::get_fingerprint;
use crate::request::accept_encoding::{Coding, CodingSet};
use crate::response::{HttpError, HttpErrorKind, IntoResponse, build_method_not_allowed_reply};
use crate::{Body, Incoming, Reply};

/// 2001-01-01. Reproducible builds set an earlier modification time on every version of a file (Nix
/// 1970, ZIP 1980, npm 1985, Bazel 2000), so such a time says nothing about the content.
const MIN_PLAUSIBLE_MTIME: u64 = 978_307_200;

pub(super) struct OpenFile {
    file: File,
    pub(super) metadata: Metadata,
}

impl OpenFile {
    pub(super) fn new(file: File) -> io::Result<Self> {
        Ok(Self {
            metadata: file.metadata()?,
            file,
        })
    }

    /// The modification time in whole seconds, unless it is a build's constant or in the future.
    fn find_last_modified(&self) -> Option<SystemTime> {
        let seconds = u64::try_from(self.metadata.mtime()).ok()?;
        let time = UNIX_EPOCH.checked_add(Duration::from_secs(seconds))?;
        (seconds >= MIN_PLAUSIBLE_MTIME && time <= SystemTime::now()).then_some(time)
    }
}

/// A 405 response, unless the method is `GET` or `HEAD`.
pub(super) fn check_method(request: &Incoming<'_>) -> Result<(), Reply> {
    if matches!(*request.method(), Method::GET | Method::HEAD) {
        return Ok(());
    }
    let mut reply = build_method_not_allowed_reply();
    reply
        .headers_mut()
        .insert(ALLOW, HeaderValue::from_static("GET,HEAD"));
    Err(reply)
}

/// The response for `original`, which is at `path`, or for a precompressed file next to it.
pub(super) fn build_file_reply(
    request: &Incoming<'_>,
    original: OpenFile,
    path: &Path,
    codings: CodingSet,
    open: impl Fn(&Path) -> io::Result<OpenFile>,
) -> io::Result<Reply> {
    if !original.metadata.is_file() {
        return Err(io::ErrorKind::NotFound.into());
    }
    let mut fingerprint = get_fingerprint(&original.file, &original.metadata)?;
    // A charset in the header would override the one that the document declares.
    let content_type = match find_media_type(path) {
        media_type if media_type.starts_with("text/") && fingerprint.is_utf8 => {
            to_header_value([media_type, "; charset=utf-8"].concat())
        }
        media_type => HeaderValue::from_static(media_type),
    };
    let (selected, coding) = match open_precompressed(request, path, codings, open) {
        Some((compressed, coding)) => {
            fingerprint = get_fingerprint(&compressed.file, &compressed.metadata)?;
            (compressed, Some(coding))
        }
        None => (original, None),
    };

    let (len, last_modified) = (selected.metadata.len(), selected.find_last_modified());
    let etag = to_header_value(format!("\"{:016x}-{len:x}\"", fingerprint.hash));
    let is_negotiated = codings != CodingSet::default();
    let validators = Validators {
        etag: etag.as_bytes(),
        last_modified,
        is_date_weak: is_negotiated,
        len,
    };
    let build_body = |offset, len| Body::from_file(selected.file, offset, len);
    let build_error = |status| HttpError::new(status, HttpErrorKind::Precondition, "");
    let mut reply = match validators.evaluate(request) {
        Evaluation::Full => build_body(0, len).into_reply(),
        Evaluation::Partial(range) => {
            let content_range = format!("bytes {}-{}/{len}", range.start, range.end - 1);
            let body = build_body(range.start, range.end - range.start);
            (
                StatusCode::PARTIAL_CONTENT,
                [(CONTENT_RANGE, content_range)],
                body,
            )
                .into_reply()
        }
        Evaluation::NotModified => StatusCode::NOT_MODIFIED.into_reply(),
        Evaluation::PreconditionFailed => build_error(StatusCode::PRECONDITION_FAILED).into_reply(),
        Evaluation::Unsatisfiable => {
            let error = build_error(StatusCode::RANGE_NOT_SATISFIABLE);
            ([(CONTENT_RANGE, format!("bytes */{len}"))], error).into_reply()
        }
    };

    let has_content = reply.status.is_success();
    let headers = reply.headers_mut();
    headers.insert(ETAG, etag);
    headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    if let Some(time) = last_modified {
        headers.insert(
            LAST_MODIFIED,
            to_header_value(httpdate::fmt_http_date(time)),
        );
    }
    if is_negotiated {
        headers.insert(VARY, HeaderValue::from_static("accept-encoding"));
    }
    if has_content {
        headers.insert(CONTENT_TYPE, content_type);
        headers.extend(coding.map(|coding| (CONTENT_ENCODING, coding.header_value())));
    }
    Ok(reply)
}

/// Opens the existing precompressed version of `path` that the client prefers.
fn open_precompressed(
    request: &Incoming<'_>,
    path: &Path,
    mut codings: CodingSet,
    open: impl Fn(&Path) -> io::Result<OpenFile>,
) -> Option<(OpenFile, Coding)> {
    while codings != CodingSet::default() {
        let coding = codings.negotiate(request)?;
        match open(&path.with_added_extension(["gz", "br", "zst"][coding as usize])) {
            Ok(compressed) if compressed.metadata.is_file() => return Some((compressed, coding)),
            _ => codings = codings.with(coding, false),
        }
    }
    None
}

fn to_header_value(ascii: String) -> HeaderValue {
    ascii
        .try_into()
        .expect("printable ASCII is valid in a header")
}

/// Defines the methods that enable precompressed files, for a type with a `codings` field.
macro_rules! define_precompressed_methods {
    () => {
        define_precompressed_methods!(precompressed_gzip Gzip "gz", precompressed_br Brotli "br", precompressed_zstd Zstd "zst");
    };
    ($($name:ident $coding:ident $extension:literal),*) => {$(
        #[doc = concat!("Sends `name.", $extension, "` instead of `name`, if it exists and the client accepts it.")]
        pub fn $name(self) -> Self {
            Self { codings: self.codings.with(crate::request::accept_encoding::Coding::$coding, true), ..self }
        }
    )*};
}

pub(super) use define_precompressed_methods;
