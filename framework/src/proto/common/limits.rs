//! The size limits and timeouts of HTTP connections. Each field has the name of its `Server` setter.

use std::io;
use std::time::Duration;

use crate::transport::MinDataRate;

pub(super) const DEFAULT_MAX_BODY_SIZE: usize = 2 * 1024 * 1024;

/// Well below the capacity at which `http::HeaderMap` panics.
const MAX_HEADER_FIELDS: usize = 16_384;
const MIN_HEAD_SIZE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) max_head_size: usize,
    pub(crate) max_header_fields: usize,
    pub(crate) max_body_size: usize,
    pub(crate) max_streams: u32,
    pub(crate) head_timeout: Duration,
    pub(crate) stall_timeout: Duration,
    pub(crate) idle_timeout: Duration,
    pub(crate) min_data_rate: MinDataRate,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_head_size: 64 * 1024,
            max_header_fields: 256,
            max_body_size: DEFAULT_MAX_BODY_SIZE,
            max_streams: 128,
            head_timeout: Duration::from_secs(10),
            stall_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(75),
            min_data_rate: MinDataRate::DEFAULT,
        }
    }
}

impl Limits {
    /// Fails with a message that names the first setting that is out of range.
    pub(crate) fn validate(&self) -> io::Result<()> {
        let timeouts = [
            ("head_timeout", self.head_timeout),
            ("stall_timeout", self.stall_timeout),
            ("idle_timeout", self.idle_timeout),
        ];
        let message = if let Some((name, _)) = timeouts.iter().find(|(_, value)| value.is_zero()) {
            format!("{name} is zero; use Duration::MAX for no limit")
        } else if !(1..=MAX_HEADER_FIELDS).contains(&self.max_header_fields) {
            format!(
                "max_header_fields is {}; use 1 to {MAX_HEADER_FIELDS}",
                self.max_header_fields
            )
        } else if self.min_data_rate.bytes_per_second > 0
            && self.min_data_rate.grace_period.is_zero()
        {
            "the grace period of min_data_rate is zero, so no request body could be awaited"
                .to_owned()
        } else if self.max_streams == 0 {
            "max_streams is zero, so no HTTP/2 request could be served".to_owned()
        } else if self.max_head_size < MIN_HEAD_SIZE {
            format!(
                "max_head_size is {} bytes; use at least {MIN_HEAD_SIZE}",
                self.max_head_size
            )
        } else {
            return Ok(());
        };
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    }
}
