//! The checked variants that `_FORTIFY_SOURCE` substitutes for the plain calls. glibc's own would
//! call its internal functions and bypass the hooks.

use super::{poll, read_write};
use libc::{c_int, c_void, nfds_t, pollfd, sigset_t, sockaddr, socklen_t, timespec};

unsafe extern "C" {
    safe fn __chk_fail() -> !;
}

pub fn check_capacity(length: usize, capacity: usize) {
    if length > capacity {
        __chk_fail();
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __read_chk(
    fd: c_int,
    buffer: *mut c_void,
    length: usize,
    capacity: usize,
) -> isize {
    check_capacity(length, capacity);
    // SAFETY: forwards the caller's arguments.
    unsafe { read_write::read(fd, buffer, length) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __recv_chk(
    fd: c_int,
    buffer: *mut c_void,
    length: usize,
    capacity: usize,
    flags: c_int,
) -> isize {
    check_capacity(length, capacity);
    // SAFETY: forwards the caller's arguments.
    unsafe { read_write::recv(fd, buffer, length, flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __recvfrom_chk(
    fd: c_int,
    buffer: *mut c_void,
    length: usize,
    capacity: usize,
    flags: c_int,
    peer: *mut sockaddr,
    peer_length: *mut socklen_t,
) -> isize {
    check_capacity(length, capacity);
    // SAFETY: forwards the caller's arguments.
    unsafe { read_write::recvfrom(fd, buffer, length, flags, peer, peer_length) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __poll_chk(
    entries: *mut pollfd,
    count: nfds_t,
    millis: c_int,
    capacity: usize,
) -> c_int {
    check_capacity(count as usize, capacity / size_of::<pollfd>());
    // SAFETY: forwards the caller's arguments.
    unsafe { poll::poll(entries, count, millis) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __ppoll_chk(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: *const timespec,
    mask: *const sigset_t,
    capacity: usize,
) -> c_int {
    check_capacity(count as usize, capacity / size_of::<pollfd>());
    // SAFETY: forwards the caller's arguments.
    unsafe { poll::ppoll(entries, count, timeout, mask) }
}
