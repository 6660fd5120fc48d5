//! A socket's system calls, made directly so that they pass no hook.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use tambour_coroutine::sys::syscall;

/// The form that takes a 64-bit offset.
#[cfg(target_pointer_width = "32")]
const SYS_SENDFILE: libc::c_long = libc::SYS_sendfile64;
#[cfg(target_pointer_width = "64")]
const SYS_SENDFILE: libc::c_long = libc::SYS_sendfile;

/// # Safety
/// `len` bytes at `buffer` are writable.
#[inline]
pub(super) unsafe fn receive(
    fd: RawFd,
    buffer: *mut u8,
    len: usize,
    flags: i32,
) -> io::Result<usize> {
    // SAFETY: the caller's contract.
    unsafe {
        syscall(
            libc::SYS_recvfrom,
            [fd as usize, buffer as usize, len, flags as usize],
        )
    }
}

#[inline]
pub(crate) fn send(fd: RawFd, bytes: &[u8], flags: i32) -> io::Result<usize> {
    let arguments = [
        fd as usize,
        bytes.as_ptr() as usize,
        bytes.len(),
        (flags | libc::MSG_NOSIGNAL) as usize,
    ];
    // SAFETY: the slice is readable.
    unsafe { syscall(libc::SYS_sendto, arguments) }
}

/// # Safety
/// All that `message` points to is readable.
pub(super) unsafe fn send_message(fd: RawFd, message: &libc::msghdr) -> io::Result<usize> {
    let arguments = [
        fd as usize,
        &raw const *message as usize,
        libc::MSG_NOSIGNAL as usize,
    ];
    // SAFETY: the caller's contract.
    unsafe { syscall(libc::SYS_sendmsg, arguments) }
}

pub(super) fn send_file(fd: RawFd, file: &File, mut offset: u64, len: usize) -> io::Result<usize> {
    let arguments = [
        fd as usize,
        file.as_raw_fd() as usize,
        &raw mut offset as usize,
        len,
    ];
    // SAFETY: the kernel updates `offset` and touches no other memory.
    unsafe { syscall(SYS_SENDFILE, arguments) }
}

pub(super) fn is_tcp(fd: RawFd) -> bool {
    let (mut protocol, mut len) = (0_i32, size_of::<i32>() as libc::socklen_t);
    let arguments = [
        fd as usize,
        libc::SOL_SOCKET as usize,
        libc::SO_PROTOCOL as usize,
        &raw mut protocol as usize,
        &raw mut len as usize,
    ];
    // SAFETY: the kernel writes at most `len` bytes to `protocol`.
    unsafe { syscall(libc::SYS_getsockopt, arguments) }.is_ok() && protocol == libc::IPPROTO_TCP
}
