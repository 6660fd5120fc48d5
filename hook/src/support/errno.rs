//! `errno`, and conversion between libc's status codes and `Result`.

use libc::c_int;

/// A value of `errno`.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    pub const AGAIN: Self = Self(libc::EAGAIN);
    pub const BADF: Self = Self(libc::EBADF);
    pub const INTR: Self = Self(libc::EINTR);
    pub const INVAL: Self = Self(libc::EINVAL);
    pub const TIMEDOUT: Self = Self(libc::ETIMEDOUT);

    /// Reads the caller's `errno`.
    #[inline]
    pub fn load() -> Self {
        // SAFETY: the pointer is to the caller's own `errno`.
        Self(unsafe { *libc::__errno_location() })
    }

    /// Writes the caller's `errno`.
    #[inline]
    pub fn store(self) {
        // SAFETY: as in `load`.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

/// An integer that libc returns, which is -1 on failure.
pub trait Status: Copy + PartialEq + From<i8> {}
impl<T: Copy + PartialEq + From<i8>> Status for T {}

/// Converts a `status` of -1 into the current `errno`.
#[inline]
pub fn check_status<T: Status>(status: T) -> Result<T> {
    if status == T::from(-1) {
        return Err(Errno::load());
    }
    Ok(status)
}

/// Converts a `count` of zero into `EAGAIN`, on which the retry loop parks.
pub fn require_nonzero(count: c_int) -> Result<c_int> {
    match count {
        0 => Err(Errno::AGAIN),
        _ => Ok(count),
    }
}

/// Runs `f`, then restores `errno`.
#[inline]
pub fn preserve_errno<T>(f: impl FnOnce() -> T) -> T {
    let saved_errno = Errno::load();
    let result = f();
    saved_errno.store();
    result
}
