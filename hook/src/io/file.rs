//! File locks and flushes. No poller can wait for them, so they are handed off.

use super::dispatch::dispatch_io;
use crate::support::call::{Call, call_directly};
use crate::support::errno::{Errno, check_status};
use crate::support::real;
use libc::{EACCES, EAGAIN, LOCK_NB, c_int};

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fsync(fd: c_int) -> c_int {
    // SAFETY: forwards the caller's argument.
    let original = || unsafe { real::fsync()(fd) };
    dispatch_io(Call::new("fsync"), original, |call| call.hand_off(original))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fdatasync(fd: c_int) -> c_int {
    // SAFETY: forwards the caller's argument.
    let original = || unsafe { real::fdatasync()(fd) };
    dispatch_io(Call::new("fdatasync"), original, |call| {
        call.hand_off(original)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn flock(fd: c_int, operation: c_int) -> c_int {
    // SAFETY: both arguments are integers.
    let call_with = |operation| unsafe { real::flock()(fd, operation) };
    let original = || call_with(operation);
    dispatch_io(
        Call::with_fd("flock", fd),
        original,
        |call| match call_directly(|| call_with(operation | LOCK_NB)) {
            Err(Errno::AGAIN) if operation & LOCK_NB == 0 => call.hand_off(original),
            result => result,
        },
    )
}

/// The blocking forms of `fcntl`'s record locks. `try_lock` is the non-blocking form.
pub fn lock_record(
    fd: c_int,
    try_lock: impl FnOnce() -> c_int,
    original: impl Fn() -> c_int + Copy,
) -> c_int {
    Call::with_fd("fcntl", fd).dispatch(original, |call| match check_status(try_lock()) {
        Err(Errno(EAGAIN | EACCES)) => call.hand_off(original),
        result => result,
    })
}
