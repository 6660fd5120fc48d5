//! The bytes of a request or a response, in memory or streamed.

mod collect;
mod file;
mod lifetime;
mod limit;
mod pipe;
mod trailers;

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Write};
use std::task::{Context, Poll};
use std::{fmt, mem};

use bytes::Buf;
pub use bytes::Bytes;
pub(crate) use collect::TIMED_OUT_MESSAGE;
pub use collect::{BodyError, to_bytes};
pub(crate) use file::FileRange;
use http::HeaderMap;
use lifetime::TrackedBody;
pub(crate) use lifetime::{BodyLifetime, BodyOutcome};
pub(crate) use limit::limit_body;
use pipe::{Pipe, Producer};

/// The bytes of a streamed body that one read or write transfers.
pub(crate) const CHUNK_SIZE: usize = 64 * 1024;

/// The next size of a buffer that a read filled to `filled_len`. A buffer above [`CHUNK_SIZE`]
/// saves system calls but needs newly mapped pages, so it is used only once `transferred_len` is 4
/// MiB.
pub(crate) fn get_next_buffer_size(filled_len: usize, transferred_len: u64) -> usize {
    let max_len = if transferred_len < 4 << 20 {
        CHUNK_SIZE
    } else {
        4 * CHUNK_SIZE
    };
    max_len.min(4 * filled_len)
}

/// The body of a request or a response.
///
/// It is an [`io::Read`], so a handler can stream an upload of any size in constant memory. Make
/// one from text or bytes with `into()`, or with [`Body::stream`], [`Body::from_reader`] or
/// [`Body::from_file`].
pub struct Body(pub(crate) BodyKind);

pub(crate) enum BodyKind {
    Static(&'static [u8]),
    /// Separate from `Shared`, since converting a `Vec` with spare capacity to `Bytes` allocates.
    Owned(Vec<u8>),
    Shared(Bytes),
    Source(Box<dyn BodySource>),
    Stream(Producer),
    File(Box<FileRange>),
    /// A response body whose end a layer waits for. Its inner body is of another kind.
    Tracked(Box<TrackedBody>),
}

/// A reader that backs a body, such as the connection of a request.
///
/// A source reports bad framing as `InvalidData`, a peer that disconnected as `UnexpectedEof`,
/// and a stalled peer as `TimedOut`.
#[doc(hidden)]
pub trait BodySource: Read + Send + 'static {
    /// The exact number of bytes left, if known.
    fn remaining(&self) -> Option<u64> {
        None
    }

    /// Appends the next bytes to the spare capacity of `buffer`, which must have some, and returns
    /// how many; 0 at the end.
    fn append_to(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        append_by_reading(self, buffer)
    }

    /// Writes the rest of the bytes to `output`, and flushes it before each wait for more.
    fn write_remaining(&mut self, output: &mut dyn Write) -> io::Result<()> {
        copy_chunks(self, output, true)
    }

    /// Takes the trailers, once a read has returned 0.
    fn take_trailers(&mut self) -> Option<HeaderMap> {
        None
    }

    /// Exempts a request body from the server's `min_data_rate`.
    fn disable_min_data_rate(&mut self) {}

    /// Called before the whole body is read into memory, which shows that it is no open-ended stream.
    fn prepare_to_buffer(&mut self) {}

    /// This source's interface for futures, if it has one.
    fn as_pollable(&mut self) -> Option<&mut dyn PollableSource> {
        None
    }
}

/// A [`BodySource`] that can also be read without blocking.
#[doc(hidden)]
pub trait PollableSource {
    /// Returns the next bytes, or `None` at the end.
    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>>;
}

/// [`BodySource::append_to`] for a reader that needs initialised memory.
pub(crate) fn append_by_reading(
    reader: &mut (impl Read + ?Sized),
    buffer: &mut Vec<u8>,
) -> io::Result<usize> {
    let start = buffer.len();
    buffer.resize(buffer.capacity().min(start + CHUNK_SIZE), 0);
    let result = loop {
        match reader.read(&mut buffer[start..]) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => break result,
        }
    };
    buffer.truncate(start + result.as_ref().map_or(0, |count| *count));
    result
}

struct ReaderSource<R>(R);

impl<R: Read> Read for ReaderSource<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl<R: Read + Send + 'static> BodySource for ReaderSource<R> {}

impl Body {
    /// A body of no bytes.
    #[inline]
    pub const fn empty() -> Self {
        Self(BodyKind::Static(&[]))
    }

    /// A body that `producer` writes after the response head is sent.
    ///
    /// Small writes are buffered; `flush` sends them at once. A write blocks while the client is
    /// slow and fails once it has disconnected. If `producer` fails or panics, the client sees an
    /// incomplete response.
    ///
    /// ```
    /// let body = tambour::Body::stream(|out| {
    ///     out.write_all(b"first")?;
    ///     out.flush()?;
    ///     out.write_all(b"second")
    /// });
    /// assert_eq!(std::io::read_to_string(body).unwrap(), "firstsecond");
    /// ```
    pub fn stream(
        producer: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
    ) -> Self {
        Self(BodyKind::Stream(Box::new(producer)))
    }

    /// A body of all that `reader` yields. Each chunk is sent as soon as it is read.
    pub fn from_reader(reader: impl Read + Send + 'static) -> Self {
        Self::from_source(ReaderSource(reader))
    }

    /// A body of `len` bytes of `file` from `offset`, sent with `sendfile` where possible.
    ///
    /// If the file ends before `offset + len`, the client sees an incomplete response.
    pub fn from_file(file: File, offset: u64, len: u64) -> Self {
        Self(BodyKind::File(Box::new(FileRange { file, offset, len })))
    }

    #[doc(hidden)]
    pub fn from_source(source: impl BodySource) -> Self {
        Self(BodyKind::Source(Box::new(source)))
    }

    /// The number of bytes left, if it is known without reading them.
    pub fn exact_len(&self) -> Option<u64> {
        match &self.0 {
            BodyKind::Source(source) => source.remaining(),
            BodyKind::File(range) => Some(range.len),
            BodyKind::Tracked(tracked) => tracked.remaining(),
            _ => self.as_bytes().map(|bytes| bytes.len() as u64),
        }
    }

    /// The bytes left, if all of them are in memory.
    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match &self.0 {
            BodyKind::Static(bytes) => Some(bytes),
            BodyKind::Owned(bytes) => Some(bytes),
            BodyKind::Shared(bytes) => Some(bytes),
            BodyKind::Tracked(tracked) => tracked.as_bytes(),
            BodyKind::Source(_) | BodyKind::Stream(_) | BodyKind::File(_) => None,
        }
    }

    /// Exempts this request body from the server's [`min_data_rate`](crate::Server::min_data_rate),
    /// for a protocol in which the client sends small messages at long intervals. The stall timeout
    /// still applies.
    #[must_use]
    pub fn without_min_data_rate(mut self) -> Self {
        if let BodyKind::Source(source) = &mut self.0 {
            source.disable_min_data_rate();
        }
        self
    }

    /// Writes the whole body to `output`, flushing wherever the body's producer flushed or may
    /// block. For a large upload this saves the copy that `io::copy` makes.
    pub fn write_to(self, output: &mut dyn Write) -> io::Result<()> {
        self.write_with_trailers(output).map(drop)
    }

    /// As [`Body::write_to`], and returns the trailers.
    pub(crate) fn write_with_trailers(
        self,
        output: &mut dyn Write,
    ) -> io::Result<Option<HeaderMap>> {
        let result = match self.0 {
            BodyKind::Static(bytes) => output.write_all(bytes),
            BodyKind::Owned(bytes) => output.write_all(&bytes),
            BodyKind::Shared(bytes) => output.write_all(&bytes),
            BodyKind::Stream(producer) => producer(output),
            BodyKind::File(mut range) => copy_chunks(&mut *range, output, false),
            BodyKind::Source(mut source) => {
                source.write_remaining(output)?;
                return Ok(source.take_trailers());
            }
            BodyKind::Tracked(tracked) => return tracked.write_with_trailers(output),
        };
        result.map(|()| None)
    }

    /// Converts the variants that cannot be read incrementally.
    fn make_readable(&mut self) {
        self.0 = match mem::take(self).0 {
            BodyKind::Owned(bytes) => BodyKind::Shared(bytes.into()),
            BodyKind::Stream(producer) => BodyKind::Source(Box::new(Pipe::start(producer))),
            BodyKind::Tracked(tracked) => tracked.into_readable(),
            other => other,
        };
    }
}

fn copy_chunks(
    source: &mut (impl BodySource + ?Sized),
    output: &mut dyn Write,
    may_block: bool,
) -> io::Result<()> {
    // `chunk` grows only while `source` fills it, so that a slow stream holds little memory.
    let (mut chunk, mut transferred_len) = (Vec::with_capacity(4096), 0);
    while source.append_to(&mut chunk)? > 0 {
        output.write_all(&chunk)?;
        if may_block {
            output.flush()?;
        }
        let filled_len = chunk.len();
        transferred_len += filled_len as u64;
        chunk.clear();
        if filled_len == chunk.capacity() {
            chunk.reserve_exact(get_next_buffer_size(filled_len, transferred_len));
        }
    }
    Ok(())
}

impl Read for Body {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.0 {
            BodyKind::Static(bytes) => bytes.read(buffer),
            BodyKind::Shared(bytes) => bytes.reader().read(buffer),
            BodyKind::Source(source) => source.read(buffer),
            BodyKind::File(range) => range.read(buffer),
            BodyKind::Owned(_) | BodyKind::Stream(_) | BodyKind::Tracked(_) => {
                self.make_readable();
                self.read(buffer)
            }
        }
    }
}

impl Default for Body {
    #[inline]
    fn default() -> Self {
        Self::empty()
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Body")
            .field("len", &self.exact_len())
            .finish()
    }
}

macro_rules! body_from {
    ($($type:ty => |$value:pat_param| $kind:expr;)+) => {$(
        impl From<$type> for Body {
            #[inline]
            fn from($value: $type) -> Self {
                Self($kind)
            }
        }
    )+};
}

body_from! {
    () => |()| BodyKind::Static(&[]);
    &'static [u8] => |bytes| BodyKind::Static(bytes);
    &'static str => |text| BodyKind::Static(text.as_bytes());
    Vec<u8> => |bytes| BodyKind::Owned(bytes);
    String => |text| BodyKind::Owned(text.into_bytes());
    Bytes => |bytes| BodyKind::Shared(bytes);
    Cow<'static, [u8]> => |bytes| match bytes {
        Cow::Borrowed(bytes) => BodyKind::Static(bytes),
        Cow::Owned(bytes) => BodyKind::Owned(bytes),
    };
    Cow<'static, str> => |text| match text {
        Cow::Borrowed(text) => BodyKind::Static(text.as_bytes()),
        Cow::Owned(text) => BodyKind::Owned(text.into_bytes()),
    };
}
