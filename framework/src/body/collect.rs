//! Buffering a whole body in memory, up to a limit.

use std::io::{self, ErrorKind};
use std::{error, fmt};

use http::StatusCode;

use super::{Body, BodyKind, BodySource, Bytes};

/// The most that is allocated for a declared length before its bytes arrive.
const MAX_PREALLOCATION: u64 = 16 * 1024;

pub(crate) const TIMED_OUT_MESSAGE: &str =
    "read timed out: no body bytes arrived within `stall_timeout`, or fewer than `min_data_rate`";

/// Why a body could not be buffered.
#[derive(Debug)]
#[non_exhaustive]
pub enum BodyError {
    /// The body is longer than the limit.
    TooLarge {
        /// The limit, in bytes.
        limit: usize,
    },
    /// The client sent nothing within the server's `stall_timeout`, or less than `min_data_rate`.
    TimedOut,
    /// The body's framing is invalid, or the client disconnected before its end.
    Malformed(io::Error),
    /// Reading failed for another reason.
    Io(io::Error),
}

impl BodyError {
    /// The response status for a request whose body failed with this error.
    pub fn status(&self) -> StatusCode {
        match self {
            Self::TooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            // A limit whose value is unknown here, such as a tower layer's.
            Self::Io(cause) if cause.kind() == ErrorKind::FileTooLarge => {
                StatusCode::PAYLOAD_TOO_LARGE
            }
            Self::TimedOut => StatusCode::REQUEST_TIMEOUT,
            Self::Malformed(_) | Self::Io(_) => StatusCode::BAD_REQUEST,
        }
    }
}

impl fmt::Display for BodyError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooLarge { limit } => {
                write!(
                    formatter,
                    "the body is larger than the limit of {limit} bytes"
                )
            }
            Self::TimedOut => formatter.write_str(TIMED_OUT_MESSAGE),
            Self::Malformed(cause) => write!(formatter, "the body is malformed: {cause}"),
            Self::Io(cause) => write!(formatter, "the body could not be read: {cause}"),
        }
    }
}

impl error::Error for BodyError {}

impl From<io::Error> for BodyError {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(|error| match error.kind() {
            ErrorKind::TimedOut => Self::TimedOut,
            ErrorKind::InvalidData | ErrorKind::UnexpectedEof => Self::Malformed(error),
            _ => Self::Io(error),
        })
    }
}

impl From<BodyError> for io::Error {
    fn from(error: BodyError) -> Self {
        let kind = match &error {
            BodyError::TooLarge { .. } => ErrorKind::FileTooLarge,
            BodyError::TimedOut => ErrorKind::TimedOut,
            BodyError::Malformed(cause) | BodyError::Io(cause) => cause.kind(),
        };
        Self::new(kind, error)
    }
}

/// Buffers `body` in memory, unless it is longer than `limit` bytes.
///
/// A body that declares a longer length is refused without being read.
///
/// ```
/// use tambour::body::{Body, to_bytes};
///
/// assert_eq!(to_bytes(Body::from("four"), 4).unwrap(), "four");
/// assert!(to_bytes(Body::from("seven"), 4).is_err());
/// ```
pub fn to_bytes(body: Body, limit: usize) -> Result<Bytes, BodyError> {
    match body.0 {
        BodyKind::Static(bytes) if bytes.len() <= limit => Ok(Bytes::from_static(bytes)),
        BodyKind::Shared(bytes) if bytes.len() <= limit => Ok(bytes),
        _ => body.into_vec(limit).map(Bytes::from),
    }
}

impl Body {
    /// As [`to_bytes`], but returns a `Vec`.
    pub fn into_vec(mut self, limit: usize) -> Result<Vec<u8>, BodyError> {
        if self.exact_len().is_some_and(|len| len > limit as u64) {
            return Err(BodyError::TooLarge { limit });
        }
        match self.0 {
            BodyKind::Static(bytes) => Ok(bytes.to_vec()),
            BodyKind::Owned(bytes) => Ok(bytes),
            BodyKind::Shared(bytes) => Ok(bytes.into()),
            BodyKind::Source(mut source) => collect_source(&mut *source, limit),
            BodyKind::File(mut range) => collect_source(&mut *range, limit),
            BodyKind::Stream(_) | BodyKind::Tracked(_) => {
                self.make_readable();
                self.into_vec(limit)
            }
        }
    }
}

fn collect_source(source: &mut dyn BodySource, limit: usize) -> Result<Vec<u8>, BodyError> {
    source.prepare_to_buffer();
    let initial_capacity = source
        .remaining()
        .map_or(1024, |len| len.min(MAX_PREALLOCATION));
    let mut bytes = Vec::with_capacity(initial_capacity as usize);
    while source.remaining() != Some(0) {
        if bytes.len() == bytes.capacity() {
            // One byte past the limit is enough to learn that the body is too large.
            let max_additional = (limit - bytes.len()).saturating_add(1) as u64;
            // With a declared length the buffer ends at its exact size, so it can grow faster.
            let additional = match source.remaining() {
                Some(remaining_len) => remaining_len.min(3 * bytes.len() as u64),
                None => bytes.len() as u64,
            };
            bytes.reserve_exact(additional.min(max_additional) as usize);
        }
        if source.append_to(&mut bytes)? == 0 {
            break;
        }
        if bytes.len() > limit {
            return Err(BodyError::TooLarge { limit });
        }
    }
    Ok(bytes)
}
