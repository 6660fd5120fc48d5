//! The `Date` field of responses.

use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use httpdate::HttpDate;
use tambour_reactor::{MonotonicTime, get_cached_time};

/// `date: `, the 29 bytes of an HTTP date, and CRLF.
pub(crate) type DateLine = [u8; 37];

/// The current [`DateLine`], formatted once a second.
pub(crate) struct DateCache {
    line: DateLine,
    expires_at: MonotonicTime,
}

impl DateCache {
    #[cold]
    #[inline(never)]
    pub(crate) fn new() -> Self {
        let since_epoch = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let (date, mut line) = (
            HttpDate::from(UNIX_EPOCH + since_epoch),
            [0; size_of::<DateLine>()],
        );
        write!(&mut line[..], "date: {date}\r\n").expect("an HTTP date has a fixed length");
        let rest_of_second = Duration::new(0, 1_000_000_000 - since_epoch.subsec_nanos());
        Self {
            line,
            expires_at: MonotonicTime::now() + rest_of_second,
        }
    }

    #[inline]
    pub(crate) fn get_line(&mut self) -> &DateLine {
        if get_cached_time() >= self.expires_at {
            *self = Self::new();
        }
        &self.line
    }
}
