//! Opening a file without escaping a root directory.
//!
//! Each component is opened relative to the previous one with `O_NOFOLLOW`, so a link that is
//! created between a check and the open cannot lead outside the root. A path that contains a link
//! is canonicalized, checked again, and then opened in the same way.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path};

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
use libc::openat;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
use libc::openat64 as openat;

/// Without `O_NONBLOCK`, opening a FIFO would wait for a writer.
const OPEN_FLAGS: i32 = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_NOCTTY;

/// Opens `path` to be served, with additional `flags`.
pub(super) fn open_file(path: &Path, flags: i32) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags(OPEN_FLAGS | flags)
        .open(path)
}

fn open_at(directory: &File, name: &OsStr) -> io::Result<File> {
    let name = CString::new(name.as_bytes())?;
    // SAFETY: `name` is NUL-terminated, and nothing else owns the new descriptor. A crate for this
    // one call added 10% to a cold build.
    unsafe {
        match openat(
            directory.as_raw_fd(),
            name.as_ptr(),
            OPEN_FLAGS | libc::O_NOFOLLOW,
        ) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(File::from_raw_fd(fd)),
        }
    }
}

/// Opens `relative` inside `root`. A path that must not be served gives `NotFound`.
pub(super) fn open_beneath(
    root: &Path,
    relative: &Path,
    allows_dotfiles: bool,
) -> io::Result<File> {
    let is_public =
        |name: &[u8]| allows_dotfiles || !name.starts_with(b".") || name == b".well-known";
    check_components(relative, is_public)?;
    match open_without_links(root, relative) {
        Err(error) if error.raw_os_error() == Some(libc::ELOOP) => {}
        result => return result,
    }
    let open_link_target = || {
        let target = fs::canonicalize(root.join(relative))?;
        let target = target
            .strip_prefix(fs::canonicalize(root)?)
            .or(Err(ErrorKind::NotFound))?;
        // Kubernetes links each file of a volume into a directory named `..2027_01_07_12_00_00.1`.
        check_components(target, |name| is_public(name) || name.starts_with(b".."))?;
        open_without_links(root, target)
    };
    // A deployment may replace the link and delete its old target between the two steps.
    open_link_target().or_else(|_| open_link_target())
}

/// Fails unless `path` is relative, has no `..`, and has only names that `is_allowed` accepts.
fn check_components(path: &Path, is_allowed: impl Fn(&[u8]) -> bool) -> io::Result<()> {
    let is_valid = path.components().all(|component| match component {
        Component::Normal(name) => is_allowed(name.as_bytes()),
        Component::CurDir => true,
        _ => false,
    });
    is_valid.then_some(()).ok_or(ErrorKind::NotFound.into())
}

fn open_without_links(root: &Path, relative: &Path) -> io::Result<File> {
    let mut names = relative.iter().filter(|name| *name != ".");
    // The root itself may be a link: the final `.` prevents it from being the last component.
    let first = root.join(names.next().unwrap_or(".".as_ref()));
    names.try_fold(open_file(&first, libc::O_NOFOLLOW)?, |directory, name| {
        open_at(&directory, name)
    })
}

/// Whether `error` means that there is no file to serve (404), as opposed to a server error (500).
pub(super) fn is_not_found(error: &io::Error) -> bool {
    use ErrorKind::{InvalidFilename, InvalidInput, NotADirectory, NotFound, PermissionDenied};
    matches!(
        error.kind(),
        NotFound | NotADirectory | PermissionDenied | InvalidFilename | InvalidInput
    ) || matches!(error.raw_os_error(), Some(libc::ELOOP | libc::ENXIO))
}
