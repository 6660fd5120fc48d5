//! The entry point of every hook that may wait, and the ways to make a real call from a coroutine.

use super::errno::{Errno, Result, Status, check_status, preserve_errno};
use super::signal_count::get_handler_count;
use libc::c_int;
use tambour_reactor::{can_park, run_blocking, run_uninterrupted};

/// A libc call that the application made.
#[derive(Clone, Copy)]
pub struct Call {
    pub name: &'static str,
    /// The descriptor that it waits on, or -1 if it waits on none or on several.
    pub fd: c_int,
}

impl Call {
    pub const fn new(name: &'static str) -> Self {
        Self { name, fd: -1 }
    }

    pub const fn with_fd(name: &'static str, fd: c_int) -> Self {
        Self { name, fd }
    }

    /// Runs `parking` in a runtime coroutine, and `original` anywhere else.
    #[inline(always)]
    pub fn dispatch<T: Status>(
        self,
        original: impl FnOnce() -> T,
        parking: impl FnOnce(Self) -> Result<T>,
    ) -> T {
        if can_park() {
            self.run_parking(parking)
        } else {
            run_uninterrupted(original)
        }
    }

    /// Runs `parking`, and returns its result in libc's convention: `errno` changes only on failure.
    /// Not inlined, so that the path for real threads sets up no stack frame for it.
    #[inline(never)]
    pub fn run_parking<T: Status>(self, parking: impl FnOnce(Self) -> Result<T>) -> T {
        preserve_errno(|| parking(self)).unwrap_or_else(|errno| {
            errno.store();
            T::from(-1)
        })
    }

    /// Makes a call that has no readiness to wait for, while a spare thread runs the core.
    pub fn hand_off<T: Status>(self, original: impl FnOnce() -> T) -> Result<T> {
        check_status(run_blocking(self.name, original))
    }

    /// Hands off a call that swaps the signal mask atomically, which only the kernel can do. The new
    /// mask may unblock a preemption signal that is already pending.
    pub fn hand_off_with_mask<T: Status>(self, original: impl Fn() -> T) -> Result<T> {
        call_directly(|| run_blocking(self.name, &original))
    }
}

/// Makes a real call that is not expected to sleep. If it does, the monitor hands the core off.
/// Repeats it after an `EINTR` for which no application handler ran, since preemption caused that.
#[inline]
pub fn call_directly<T: Status>(mut real_call: impl FnMut() -> T) -> Result<T> {
    loop {
        let handler_count = get_handler_count();
        match check_status(real_call()) {
            Err(Errno::INTR) if get_handler_count() == handler_count => {}
            result => return result,
        }
    }
}
