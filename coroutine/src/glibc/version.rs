//! The minimum glibc version.

use std::ffi::CStr;
use std::io;

/// Fails before 2.28, whose `raise` and `abort` may signal the synthetic id in the control block.
pub(crate) fn check_version() -> io::Result<()> {
    // SAFETY: it returns a static string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) }.to_string_lossy();
    let components = version
        .split('.')
        .map_while(|component| component.parse::<u32>().ok());
    if components.ge([2, 28]) {
        return Ok(());
    }
    let reason = format!("coroutines need glibc 2.28 or later, and this is {version}");
    Err(io::Error::new(io::ErrorKind::Unsupported, reason))
}
