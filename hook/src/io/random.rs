//! The kernel's random source, which returns a short count if any signal arrives during a read.

use crate::support::real;
use libc::{c_uint, c_void};
use tambour_reactor::run_uninterrupted;

/// The kernel does not check for signals within this many bytes.
const MAX_ATOMIC_LENGTH: usize = 256;

/// Makes a call that transfers `length` bytes to or from a memory device such as `/dev/urandom`.
pub fn run_whole_transfer<R>(length: usize, original: impl FnOnce() -> R) -> R {
    match length > MAX_ATOMIC_LENGTH {
        true => run_uninterrupted(original),
        false => original(),
    }
}

pub mod wrapped {
    use super::*;
    crate::support::symbol::declare_real_functions! {
        getrandom(*mut c_void, usize, c_uint) -> isize = emulate_getrandom;
    }
}

unsafe extern "C-unwind" fn emulate_getrandom(
    data: *mut c_void,
    length: usize,
    flags: c_uint,
) -> isize {
    // SAFETY: forwards the caller's arguments.
    unsafe { real::syscall()(libc::SYS_getrandom, data, length, flags) as isize }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn getrandom(data: *mut c_void, length: usize, flags: c_uint) -> isize {
    // SAFETY: forwards the caller's arguments.
    run_whole_transfer(length, || unsafe {
        wrapped::getrandom()(data, length, flags)
    })
}
