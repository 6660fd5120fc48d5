//! Sending a body that is not in memory, so that a failure never looks like a complete reply.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use http::HeaderMap;

use super::buffers::OUTPUT_BUFFER_SIZE;
use super::encode::BodyLength;
use crate::body::{Body, BodyKind, BodyLifetime, BodyOutcome, FileRange};
use crate::proto::common::reply_rules::{BodyProgress, BodyWriteError};
use crate::transport::{BlockingWriter, Transport};

/// Sends `output`, which ends with the head, and then the body.
pub(super) fn send_body<T: Transport>(
    writer: &BlockingWriter<'_, T>,
    output: &mut Vec<u8>,
    body: Body,
    length: BodyLength,
    lifetime: &mut BodyLifetime,
    encode_trailers: impl FnOnce(HeaderMap) -> Vec<u8>,
) -> Result<(), BodyWriteError> {
    let body = match body.0 {
        BodyKind::File(range) if range.len <= OUTPUT_BUFFER_SIZE as u64 => {
            return append_file(output, *range);
        }
        BodyKind::File(range) if writer.transport.is_plain() => {
            return send_file(writer, output, *range);
        }
        other => Body(other),
    };
    // The producer may block, and the client should receive the head meanwhile.
    writer.flush(output).map_err(|_| BodyWriteError::Client)?;
    let content_length = match length {
        BodyLength::Exact(length) => Some(length),
        _ => None,
    };
    let mut body_writer = BodyWriter {
        writer,
        buffer: output,
        is_chunked: length == BodyLength::Chunked,
        progress: BodyProgress::new(content_length),
    };
    let result = catch_unwind(AssertUnwindSafe(|| {
        body.write_with_trailers(&mut body_writer)
    }));
    let had_write_error = body_writer.progress.record_write(0).is_err();
    match body_writer.progress.finish(result) {
        Ok(trailers) => {
            // Before the last write, so that the client's next request finds its permit released.
            lifetime.end(BodyOutcome::Complete);
            let trailer_lines = trailers.map(encode_trailers).unwrap_or_default();
            body_writer
                .send_buffered(&[], Some(&trailer_lines))
                .map_err(|_| BodyWriteError::Client)
        }
        Err(error) => {
            // The client still gets the valid prefix that the producer wrote before it failed.
            if !had_write_error && matches!(error, BodyWriteError::Producer(_)) {
                let _ = body_writer.flush();
            }
            output.clear();
            Err(error)
        }
    }
}

/// Copies a small file after its head, so that both take one write.
fn append_file(output: &mut Vec<u8>, mut range: FileRange) -> Result<(), BodyWriteError> {
    let start = output.len();
    output.resize(start + range.len as usize, 0);
    range.read_exact(&mut output[start..]).map_err(|error| {
        output.truncate(start);
        BodyWriteError::Producer(error.to_string())
    })
}

fn send_file<T: Transport>(
    writer: &BlockingWriter<'_, T>,
    output: &mut Vec<u8>,
    mut range: FileRange,
) -> Result<(), BodyWriteError> {
    use ErrorKind::{BrokenPipe, ConnectionReset, TimedOut};
    writer.flush(output).map_err(|_| BodyWriteError::Client)?;
    while range.len > 0 {
        let sent = writer.send_file(&range.file, range.offset, range.len);
        sent.and_then(|count| range.advance(count))
            .map_err(|error| match error.kind() {
                BrokenPipe | ConnectionReset | TimedOut => BodyWriteError::Client,
                _ => BodyWriteError::Producer(error.to_string()),
            })?;
    }
    Ok(())
}

struct BodyWriter<'a, T> {
    writer: &'a BlockingWriter<'a, T>,
    buffer: &'a mut Vec<u8>,
    is_chunked: bool,
    progress: BodyProgress,
}

impl<T: Transport> BodyWriter<'_, T> {
    /// Sends `buffer` and then `extra`, as one chunk if chunked. `trailer_lines` ends the body.
    fn send_buffered(&mut self, extra: &[u8], trailer_lines: Option<&[u8]>) -> io::Result<()> {
        let mut data = [&self.buffer[..], extra];
        // The last byte of a declared length waits until the producer has succeeded.
        let mut withheld_byte = None;
        if self.progress.is_complete() && trailer_lines.is_none() {
            withheld_byte = data[usize::from(!extra.is_empty())]
                .split_off_last()
                .copied();
        }
        let size = data[0].len() + data[1].len();
        let mut size_line = io::Cursor::new([0; 18]);
        let mut suffix: [&[u8]; 4] = [b""; 4];
        if self.is_chunked && size > 0 {
            write!(size_line, "{size:x}\r\n")?;
            suffix[0] = b"\r\n";
        }
        if let Some(trailer_lines) = trailer_lines.filter(|_| self.is_chunked) {
            suffix[1..].copy_from_slice(&[b"0\r\n", trailer_lines, b"\r\n"]);
        }
        let size_line = &size_line.get_ref()[..size_line.position() as usize];
        let mut result = Ok(());
        let parts = [
            size_line, data[0], data[1], suffix[0], suffix[1], suffix[2], suffix[3],
        ];
        if parts.iter().any(|part| !part.is_empty()) {
            result = self.writer.write_all(&mut parts.map(IoSlice::new));
        }
        self.buffer.clear();
        self.buffer.extend(withheld_byte);
        result.inspect_err(|_| self.progress.record_client_error())
    }
}

impl<T: Transport> Write for BodyWriter<'_, T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.progress.record_write(bytes.len())?;
        if self.buffer.len() + bytes.len() < OUTPUT_BUFFER_SIZE {
            self.buffer.extend_from_slice(bytes);
        } else {
            self.send_buffered(bytes, None)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.progress.record_write(0)?;
        self.send_buffered(&[], None)
    }
}
