//! What the kernel reports about another thread of this process.

use crate::sys::{self, syscall};
use std::io::Write;
use std::time::Duration;

/// Zero if the thread has exited.
pub(super) fn read_cpu_time(tid: i32) -> Duration {
    sys::read_clock(sys::to_thread_clock_id(tid))
}

/// Whether the thread is blocked in the kernel; `None` if /proc is unavailable.
pub(super) fn is_blocked(tid: i32) -> Option<bool> {
    let mut buffer = [0; 64];
    let text = read_task_file(tid, "stat", &mut buffer)?;
    // The format is "tid (name) state ...", and the name may contain parentheses.
    let name_end = text.iter().rposition(|&byte| byte == b')')?;
    Some(matches!(text.get(name_end + 2)?, b'S' | b'D'))
}

/// A system call in which a thread is blocked.
pub(super) struct BlockedCall {
    pub(super) number: libc::c_long,
    pub(super) first_argument: usize,
    pub(super) stack_pointer: usize,
    pub(super) return_address: usize,
}

pub(super) fn read_blocked_call(tid: i32) -> Option<BlockedCall> {
    let mut buffer = [0; 192];
    // The number, six arguments, the stack pointer and the program counter.
    let mut fields = str::from_utf8(read_task_file(tid, "syscall", &mut buffer)?)
        .ok()?
        .split_ascii_whitespace();
    let parse_hex = |field: &str| usize::from_str_radix(field.strip_prefix("0x")?, 16).ok();
    Some(BlockedCall {
        number: fields.next()?.parse().ok()?,
        first_argument: parse_hex(fields.next()?)?,
        stack_pointer: parse_hex(fields.nth(5)?)?,
        return_address: parse_hex(fields.next()?)?,
    })
}

/// Reads the start of a file in the thread's /proc directory. `buffer` is zeroed.
fn read_task_file<'a>(tid: i32, name: &str, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    write!(&mut buffer[..], "/proc/self/task/{tid}/{name}").ok()?;
    let flags = (libc::O_RDONLY | libc::O_CLOEXEC) as usize;
    // SAFETY: the path is NUL-terminated, the read fits `buffer`, and this function owns `fd`.
    let length = unsafe {
        let fd = syscall(
            libc::SYS_openat,
            [libc::AT_FDCWD as usize, buffer.as_ptr() as usize, flags],
        )
        .ok()?;
        let length = syscall(
            libc::SYS_read,
            [fd, buffer.as_mut_ptr() as usize, buffer.len()],
        );
        let _ = syscall(libc::SYS_close, [fd]);
        length.ok()?
    };
    buffer.get(..length)
}
