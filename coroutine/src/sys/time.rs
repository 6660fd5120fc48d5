//! Clocks and `timespec`.

use std::mem;
use std::time::Duration;

/// Converts `duration`, saturating at the largest number of seconds that the kernel accepts.
pub fn to_timespec(duration: Duration) -> libc::timespec {
    // SAFETY: zero is a valid time. Some targets have private padding, which rules out a literal.
    let mut time: libc::timespec = unsafe { mem::zeroed() };
    time.tv_sec = duration.as_secs().min(libc::c_long::MAX as u64) as _;
    time.tv_nsec = duration.subsec_nanos() as _;
    time
}

/// Reads clock `id`. Returns zero for an invalid clock, such as that of a thread that has exited.
pub fn read_clock(id: libc::clockid_t) -> Duration {
    let mut time = to_timespec(Duration::ZERO);
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(id, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
