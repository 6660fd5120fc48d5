//! Response heads. The server alone writes the fields that frame a message, so a handler cannot
//! make them disagree with the body.

use core::fmt::NumBuffer;

use http::header::{CONNECTION, CONTENT_LENGTH, DATE, TRAILER, TRANSFER_ENCODING};
use http::{HeaderMap, StatusCode};

use crate::proto::common::Reply;
use crate::proto::common::date::DateLine;
use crate::proto::common::syntax::split_list;

/// The field that frames the body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BodyLength {
    Exact(u64),
    Chunked,
    Unspecified,
}

/// The `Connection` field.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Persistence {
    /// No field: HTTP/1.1 connections are persistent by default.
    Implied,
    KeepAlive,
    Close,
}

#[inline]
pub(crate) fn write_head(
    output: &mut Vec<u8>,
    reply: &Reply,
    length: BodyLength,
    persistence: Persistence,
    date: &DateLine,
) {
    if reply.status == StatusCode::OK {
        output.extend_from_slice(b"HTTP/1.1 200 OK\r\n");
    } else {
        write_status_line(output, reply.status);
    }
    if let Some(headers) = reply.headers() {
        write_fields(output, headers, date);
    } else {
        if let Some(content_type) = reply.content_type() {
            output.extend_from_slice(b"content-type: ");
            output.extend_from_slice(content_type.as_bytes());
            output.extend_from_slice(b"\r\n");
        }
        output.extend_from_slice(date);
    }
    match persistence {
        Persistence::Implied => {}
        Persistence::KeepAlive => output.extend_from_slice(b"connection: keep-alive\r\n"),
        Persistence::Close => output.extend_from_slice(b"connection: close\r\n"),
    }
    match length {
        BodyLength::Exact(length) => {
            output.extend_from_slice(b"content-length: ");
            output.extend_from_slice(length.format_into(&mut NumBuffer::new()).as_bytes());
            output.extend_from_slice(b"\r\n\r\n");
        }
        BodyLength::Chunked => output.extend_from_slice(b"transfer-encoding: chunked\r\n\r\n"),
        BodyLength::Unspecified => output.extend_from_slice(b"\r\n"),
    }
}

fn write_status_line(output: &mut Vec<u8>, status: StatusCode) {
    let reason = status.canonical_reason().unwrap_or_default();
    for part in ["HTTP/1.1 ", status.as_str(), " ", reason, "\r\n"] {
        output.extend_from_slice(part.as_bytes());
    }
}

/// `HeaderName` and `HeaderValue` cannot hold a line break, so they are written as they are.
#[inline]
fn write_field(output: &mut Vec<u8>, name: &str, value: &[u8]) {
    output.extend_from_slice(name.as_bytes());
    output.extend_from_slice(b": ");
    output.extend_from_slice(value);
    output.extend_from_slice(b"\r\n");
}

fn write_fields(output: &mut Vec<u8>, headers: &HeaderMap, date: &DateLine) {
    let mut has_date = false;
    for (name, value) in headers {
        has_date |= name == DATE;
        if name == CONNECTION {
            split_list(value.as_bytes())
                .filter(|option| !option.eq_ignore_ascii_case(b"close"))
                .filter(|option| !option.eq_ignore_ascii_case(b"keep-alive"))
                .for_each(|option| write_field(output, "connection", option));
        } else if name != CONTENT_LENGTH && name != TRANSFER_ENCODING {
            write_field(output, name.as_str(), value.as_bytes());
        }
    }
    if !has_date {
        output.extend_from_slice(date);
    }
}

/// Encodes the fields of `trailers` that the `Trailer` field in `headers` names.
pub(crate) fn encode_trailers(trailers: &HeaderMap, headers: &HeaderMap) -> Vec<u8> {
    let mut output = Vec::new();
    for (name, value) in trailers {
        let lists = headers.get_all(TRAILER).into_iter();
        let mut declared_names = lists.flat_map(|list| split_list(list.as_bytes()));
        if declared_names.any(|declared| declared.eq_ignore_ascii_case(name.as_ref())) {
            write_field(&mut output, name.as_str(), value.as_bytes());
        }
    }
    output
}

/// Whether the handler set `Connection: close`.
#[inline]
pub(crate) fn has_connection_close(reply: &Reply) -> bool {
    reply.headers().is_some_and(|headers| {
        let values = headers.get_all(CONNECTION).into_iter();
        let mut options = values.flat_map(|value| split_list(value.as_bytes()));
        options.any(|option| option.eq_ignore_ascii_case(b"close"))
    })
}
