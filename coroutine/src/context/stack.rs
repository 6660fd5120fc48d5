//! Stack mappings: committed on demand, with a guard region below.

use crate::sys::{features, syscall};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{io, ptr};

/// A whole number of pages at any page size, and enough for C frames built without stack probes.
const GUARD_SIZE: usize = 64 << 10;
/// Marks pages as a guard without splitting the mapping (Linux 6.13), so that neighbouring stacks
/// merge and `vm.max_map_count` does not limit them.
const MADV_GUARD_INSTALL: i32 = 102;

static HAS_GUARD_MARKERS: AtomicBool = AtomicBool::new(false);

pub(crate) struct Stack {
    base: usize,
    size: usize,
}

impl Stack {
    pub(crate) fn new(size: usize) -> io::Result<Stack> {
        let stack = Stack::map_without_guard(size)?;
        // SAFETY: the guard is the unused bottom of our own mapping.
        let has_failed = unsafe {
            if HAS_GUARD_MARKERS.load(Relaxed) {
                libc::madvise(stack.base as _, GUARD_SIZE, MADV_GUARD_INSTALL) != 0
                    && stack.protect_guard() != 0
            } else {
                stack.protect_guard() != 0
            }
        };
        if has_failed {
            Err(io::Error::last_os_error())
        } else {
            Ok(stack)
        }
    }

    /// The fallback for older kernels and for `mlockall`ed mappings, which reject markers.
    fn protect_guard(&self) -> i32 {
        // SAFETY: the guard is the unused bottom of our own mapping.
        unsafe { libc::mprotect(self.base as _, GUARD_SIZE, libc::PROT_NONE) }
    }

    fn map_without_guard(size: usize) -> io::Result<Stack> {
        let size = size
            .max(GUARD_SIZE)
            .checked_next_multiple_of(GUARD_SIZE)
            .and_then(|size| size.checked_add(GUARD_SIZE));
        let size = size.ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
        // SAFETY: a new anonymous mapping, and advice on that mapping alone.
        unsafe {
            let base = libc::mmap(
                ptr::null_mut(),
                size,
                libc::PROT_READ | libc::PROT_WRITE,
                flags,
                -1,
                0,
            );
            if base == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            // A huge page would commit the whole stack at its first access.
            libc::madvise(base, size, libc::MADV_NOHUGEPAGE);
            Ok(Stack {
                base: base as usize,
                size,
            })
        }
    }

    pub(crate) fn usable_range(&self) -> Range<usize> {
        self.base + GUARD_SIZE..self.base + self.size
    }

    pub(crate) fn guard_range(&self) -> Range<usize> {
        self.base..self.base + GUARD_SIZE
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the owner drops a stack only when nothing runs on it.
        unsafe { libc::munmap(self.base as _, self.size) };
    }
}

/// Installs a guard marker and checks that reading it faults: emulators accept the advice and do nothing.
pub(crate) fn detect_guard_markers() -> io::Result<()> {
    let stack = Stack::map_without_guard(0)?;
    // SAFETY: the mapping is ours, and `faccessat` only reads a path from it.
    let read_result = unsafe {
        libc::madvise(stack.base as _, GUARD_SIZE, MADV_GUARD_INSTALL);
        syscall(
            libc::SYS_faccessat,
            [libc::AT_FDCWD as usize, stack.base, 0],
        )
    };
    let is_enforced = read_result.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT));
    HAS_GUARD_MARKERS.store(
        is_enforced && !features::is_disabled("guard-markers"),
        Relaxed,
    );
    Ok(())
}
