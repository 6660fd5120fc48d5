//! A socket's system calls on targets without hooks, where libc's can be used.

use crate::io::event::{BROKEN, READ_CLOSED};
use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;

/// How much of a file is read for one write.
const CHUNK_SIZE: usize = 64 << 10;

fn to_io_result(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// # Safety
/// `len` bytes at `buffer` are writable.
pub(super) unsafe fn receive(
    fd: RawFd,
    buffer: *mut u8,
    len: usize,
    flags: i32,
) -> io::Result<usize> {
    // SAFETY: the caller's contract.
    to_io_result(unsafe { libc::recv(fd, buffer.cast(), len, flags) })
}

pub(crate) fn send(fd: RawFd, bytes: &[u8], flags: i32) -> io::Result<usize> {
    // macOS refuses a longer write.
    let len = bytes.len().min(i32::MAX as usize);
    // SAFETY: the slice is readable.
    to_io_result(unsafe { libc::send(fd, bytes.as_ptr().cast(), len, flags | libc::MSG_NOSIGNAL) })
}

/// # Safety
/// All that `message` points to is readable.
pub(super) unsafe fn send_message(fd: RawFd, message: &libc::msghdr) -> io::Result<usize> {
    // SAFETY: the caller's contract.
    to_io_result(unsafe { libc::sendmsg(fd, message, libc::MSG_NOSIGNAL) })
}

pub(super) fn send_file(fd: RawFd, file: &File, offset: u64, len: usize) -> io::Result<usize> {
    let mut chunk = vec![0; len.min(CHUNK_SIZE)];
    let read_len = file.read_at(&mut chunk, offset)?;
    send(fd, &chunk[..read_len], 0)
}

/// Only the handling of short reads asks this, and it needs a poller that reports hang-ups.
pub(super) fn is_tcp(_: RawFd) -> bool {
    false
}

/// Asks the kernel for `READ_CLOSED` and `BROKEN`.
pub(super) fn poll_conditions(fd: RawFd) -> u8 {
    // Other systems report a half-close as `POLLHUP`, to a caller that asks for input.
    let (events, broken_events) = cfg_select! {
        target_os = "linux" => (libc::POLLRDHUP, libc::POLLERR | libc::POLLHUP),
        _ => (libc::POLLIN, libc::POLLERR),
    };
    let mut entry = libc::pollfd {
        fd,
        events,
        revents: 0,
    };
    // SAFETY: `entry` is an array of one.
    unsafe { libc::poll(&mut entry, 1, 0) };
    (u8::from(entry.revents & !libc::POLLIN != 0) * READ_CLOSED)
        | (u8::from(entry.revents & broken_events != 0) * BROKEN)
}
