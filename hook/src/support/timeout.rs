//! Conversion of libc's timeouts into the runtime's deadlines.

use super::errno::{Errno, Result};
use libc::{CLOCK_MONOTONIC, CLOCK_REALTIME, c_int, clockid_t, timespec, timeval};
use std::time::{Duration, SystemTime};
use tambour_reactor::MonotonicTime;

const NANOS_PER_SECOND: i64 = 1_000_000_000;

pub const NO_TIMEOUT: *const timespec = std::ptr::null();

/// Seconds and a fraction of a second, in any of C's layouts.
pub trait TimeValue: Copy {
    const MAX_SECONDS: i64;

    fn to_parts(self) -> [i64; 2];
    fn from_parts(parts: [i64; 2]) -> Self;

    /// Valid only for a layout whose fraction is in nanoseconds.
    fn from_duration(duration: Duration) -> Self {
        let seconds = duration.as_secs().min(Self::MAX_SECONDS as u64);
        Self::from_parts([seconds as i64, duration.subsec_nanos().into()])
    }
}

macro_rules! impl_time_value {
    ($($type:ident: $fraction:ident;)*) => {$(
        #[allow(clippy::unnecessary_cast, reason = "the casts widen on 32-bit targets")]
        impl TimeValue for $type {
            const MAX_SECONDS: i64 = libc::time_t::MAX as i64;

            fn to_parts(self) -> [i64; 2] {
                [self.tv_sec as i64, self.$fraction as i64]
            }

            fn from_parts([seconds, fraction]: [i64; 2]) -> Self {
                $type { tv_sec: seconds as _, $fraction: fraction as _ }
            }
        }
    )*};
}

impl_time_value! {
    timespec: tv_nsec;
    timeval: tv_usec;
}

impl TimeValue for [i64; 2] {
    const MAX_SECONDS: i64 = i64::MAX;

    fn to_parts(self) -> Self {
        self
    }

    fn from_parts(parts: Self) -> Self {
        parts
    }
}

/// glibc's `timespec` with a 64-bit `time_t` on a 32-bit target.
#[cfg(target_pointer_width = "32")]
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Timespec64 {
    seconds: i64,
    nanos: i32,
    padding: std::mem::MaybeUninit<i32>,
}

#[cfg(target_pointer_width = "32")]
impl TimeValue for Timespec64 {
    const MAX_SECONDS: i64 = i64::MAX;

    fn to_parts(self) -> [i64; 2] {
        [self.seconds, self.nanos.into()]
    }

    fn from_parts([seconds, nanos]: [i64; 2]) -> Self {
        Self {
            seconds,
            nanos: nanos as i32,
            padding: std::mem::MaybeUninit::new(0),
        }
    }
}

/// Fails with `EINVAL` for the values that the kernel rejects.
fn validate_duration([seconds, nanos]: [i64; 2]) -> Result<Duration> {
    if seconds < 0 || !(0..NANOS_PER_SECOND).contains(&nanos) {
        return Err(Errno::INVAL);
    }
    Ok(Duration::new(seconds as u64, nanos as u32))
}

/// Reads a timeout whose fraction is in nanoseconds. Null means no timeout.
///
/// # Safety
/// `time` is null or readable.
pub unsafe fn read_timeout(time: *const impl TimeValue) -> Result<Option<Duration>> {
    // SAFETY: the caller guarantees that `time` is null or readable.
    let time = unsafe { time.as_ref() };
    time.map(|time| validate_duration(time.to_parts()))
        .transpose()
}

/// A negative `millis` means no timeout.
pub fn convert_millis(millis: c_int) -> Option<Duration> {
    u64::try_from(millis).ok().map(Duration::from_millis)
}

/// Converts a time whose fraction is in microseconds.
pub fn convert_timeval(time: impl TimeValue) -> Result<Duration> {
    match time.to_parts().map(u64::try_from) {
        [Ok(secs), Ok(micros)] => Ok(Duration::from_secs(secs) + Duration::from_micros(micros)),
        _ => Err(Errno::INVAL),
    }
}

pub fn compute_deadline(timeout: Option<Duration>) -> MonotonicTime {
    timeout.map_or(MonotonicTime::NEVER, |timeout| {
        MonotonicTime::now() + timeout
    })
}

/// An absolute deadline on the monotonic or the real-time clock, or none.
#[derive(Clone, Copy)]
pub struct ClockDeadline(Option<(clockid_t, Duration)>);

impl ClockDeadline {
    /// A `time` before the clock's epoch counts as passed, as in the pthread functions.
    ///
    /// # Safety
    /// `time` is null, for no deadline, or readable.
    pub unsafe fn new(clock: clockid_t, time: *const impl TimeValue) -> Result<Self> {
        // SAFETY: the caller guarantees that `time` is null or readable.
        let Some([seconds, nanos]) = unsafe { time.as_ref() }.map(|time| time.to_parts()) else {
            return Ok(Self(None));
        };
        if !matches!(clock, CLOCK_MONOTONIC | CLOCK_REALTIME) {
            return Err(Errno::INVAL);
        }
        let since_epoch = validate_duration([seconds.max(0), nanos])?;
        Ok(Self(Some((clock, since_epoch))))
    }

    /// When the deadline will pass, provided that the clock is not set in the meantime.
    pub fn to_monotonic(self) -> MonotonicTime {
        compute_deadline(self.get_remaining())
    }

    /// False after [`to_monotonic`](Self::to_monotonic) only if the clock was set back.
    pub fn has_passed(self) -> bool {
        self.get_remaining() == Some(Duration::ZERO)
    }

    pub fn get_remaining(self) -> Option<Duration> {
        Some(match self.0? {
            (CLOCK_MONOTONIC, time) => MonotonicTime::from_monotonic(time) - MonotonicTime::now(),
            // std reads the real-time clock correctly after 2038 on 32-bit targets too.
            (_, time) => time.saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()),
        })
    }
}
