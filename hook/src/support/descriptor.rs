//! Cached facts about a descriptor, and the kernel queries that refresh them.
//!
//! The cached facts are *hints*: the descriptor's kind, its blocking mode and its socket timeouts.
//! Hooks update them when they see the descriptor opened or reconfigured. A raw system call, a
//! duplicate or another process can make them stale. That may cost time but never changes a result,
//! because a wait that depends on a hint verifies it with the kernel (see `retry`).

use super::call::call_directly;
use super::cloned_child::is_cloned_child;
use super::errno::{Errno, Result, check_status};
use super::real;
use super::timeout::convert_timeval;
use libc::{c_int, c_short};
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tambour_reactor::{FdState, FdWatch, Interest};

/// Determines how a call on a descriptor is attempted without blocking.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum FdKind {
    /// `MSG_DONTWAIT`. A short read has drained the socket.
    Tcp = 1,
    /// `MSG_DONTWAIT`. A read is also short when it reaches ancillary data.
    Stream,
    /// `MSG_DONTWAIT`, one whole message at a time.
    Datagram,
    /// `RWF_NOWAIT`.
    Pipe,
    /// A pipe that rejects `RWF_NOWAIT`: poll first, and write `PIPE_BUF` bytes at a time.
    Fifo,
    /// Terminals, event descriptors and other devices: poll first.
    Device,
    /// Always ready.
    File,
}

impl FdKind {
    pub fn from_socket(domain: c_int, socket_type: c_int, protocol: c_int) -> Self {
        let is_tcp = matches!(domain, libc::AF_INET | libc::AF_INET6)
            && matches!(protocol, 0 | libc::IPPROTO_TCP);
        match socket_type & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
            libc::SOCK_STREAM if is_tcp => Self::Tcp,
            libc::SOCK_STREAM => Self::Stream,
            _ => Self::Datagram,
        }
    }

    pub fn is_socket(self) -> bool {
        matches!(self, Self::Tcp | Self::Stream | Self::Datagram)
    }
}

// `FdHints::flags` holds the kind in its low bits, and these flags above it.
const KIND_MASK: u32 = 7;
pub const BLOCKING: u32 = 1 << 3;
pub const NONBLOCKING: u32 = 1 << 4;
/// Created by this process and never duplicated, so nothing else observes its status flags.
pub const UNSHARED: u32 = 1 << 6;
/// It has a duplicate, through which its status flags may change.
pub const DUPLICATED: u32 = 1 << 7;
/// Recent reads had to park, so the read after a short read probably will too.
pub const READS_PARK: u32 = 1 << 8;
/// An epoll instance whose registrations are all edge-triggered.
pub const EDGE_TRIGGERED_ONLY: u32 = 1 << 9;
/// It has `SO_RCVLOWAT`, which a non-blocking read ignores.
pub const HAS_LOW_WATERMARK: u32 = 1 << 10;
/// A hook saw the call that set `O_NONBLOCK`, rather than finding it set by a query.
pub const NONBLOCKING_SET_BY_HOOK: u32 = 1 << 11;
/// Cancellation shut it down, and the next read that reaches the end must fail with `ECONNRESET`.
pub const RESET_PENDING: u32 = 1 << 12;
/// A device such as `/dev/urandom`, on which a signal shortens a transfer.
pub const MEMORY_DEVICE: u32 = 1 << 13;

pub fn get_mode_flag(is_nonblocking: bool) -> u32 {
    if is_nonblocking {
        NONBLOCKING
    } else {
        BLOCKING
    }
}

/// The type of a socket option.
///
/// # Safety
/// Every bit pattern is a valid value of the type.
pub unsafe trait OptionValue: Copy {}
// SAFETY: an integer.
unsafe impl OptionValue for c_int {}
// SAFETY: two integers.
unsafe impl OptionValue for libc::timeval {}

/// A descriptor number, with its hints.
#[derive(Clone, Copy)]
pub struct Descriptor {
    pub fd: c_int,
    pub state: &'static FdState,
}

impl Descriptor {
    #[inline]
    pub fn new(fd: c_int) -> Result<Self> {
        let state = FdState::get_or_create(fd).ok_or(Errno::BADF)?;
        Ok(Self { fd, state })
    }

    /// Replaces the state of an `fd` that the kernel has just allocated. Ignores -1.
    pub fn register_fd(fd: c_int, kind: Option<FdKind>, flags: u32) -> Option<Self> {
        let descriptor = Self::new(fd).ok().filter(|_| !is_cloned_child())?;
        descriptor.state.reset();
        descriptor.update_flags(!0, kind.map_or(0, |kind| kind as u32) | flags);
        Some(descriptor)
    }

    /// Registers a duplicate of `self`, or a connection that it accepted. Both inherit its options.
    pub fn register_derived_fd(self, fd: c_int, kind: Option<FdKind>, flags: u32) {
        let hints = &self.state.hints;
        let inherited_flags = hints.flags.load(Relaxed) & HAS_LOW_WATERMARK;
        if let Some(derived) = Self::register_fd(fd, kind, flags | inherited_flags) {
            for (copy, timeout) in
                (derived.state.hints.timeout_millis.iter()).zip(&hints.timeout_millis)
            {
                copy.store(timeout.load(Relaxed), Relaxed);
            }
        }
    }

    /// Must be called before `fd` is closed or overwritten.
    #[inline]
    pub fn unregister_fd(fd: c_int) {
        if let Some(state) = FdState::get(fd).filter(|_| !is_cloned_child()) {
            state.reset();
        }
    }

    #[inline]
    pub fn has_flag(self, flag: u32) -> bool {
        self.state.hints.flags.load(Relaxed) & flag != 0
    }

    pub fn update_flags(self, clear: u32, set: u32) {
        let update = |old: u32| Some(old & !clear | set).filter(|&new| new != old);
        let _ = self.state.hints.flags.try_update(Relaxed, Relaxed, update);
    }

    /// Records that the application has just set or cleared `O_NONBLOCK`.
    pub fn record_nonblocking(self, is_nonblocking: bool) {
        let flags = if is_nonblocking {
            NONBLOCKING | NONBLOCKING_SET_BY_HOOK
        } else {
            BLOCKING
        };
        self.update_flags(BLOCKING | NONBLOCKING | NONBLOCKING_SET_BY_HOOK, flags);
    }

    pub fn record_kind(self, kind: FdKind) {
        self.update_flags(KIND_MASK, kind as u32);
    }

    /// Records a socket timeout. Zero means none.
    pub fn record_timeout(self, interest: Interest, timeout: Duration) {
        let millis = u32::try_from(timeout.as_micros().div_ceil(1000)).unwrap_or(u32::MAX);
        self.state.hints.timeout_millis[interest as usize].store(millis, Relaxed);
    }

    #[inline]
    pub fn get_cached_timeout(self, interest: Interest) -> Option<Duration> {
        let millis = self.state.hints.timeout_millis[interest as usize].load(Relaxed);
        (millis != 0).then(|| Duration::from_millis(millis.into()))
    }

    pub fn create_watch(self, interest: Interest) -> FdWatch {
        FdWatch {
            fd_state: self.state,
            interest,
            edge_count: 0,
        }
    }

    #[inline]
    pub fn get_cached_kind(self) -> Option<FdKind> {
        use FdKind::*;
        let index = (self.state.hints.flags.load(Relaxed) & KIND_MASK).checked_sub(1)?;
        Some([Tcp, Stream, Datagram, Pipe, Fifo, Device, File][index as usize])
    }

    #[inline]
    pub fn get_kind(self) -> Result<FdKind> {
        self.get_cached_kind().map_or_else(|| self.query_kind(), Ok)
    }

    pub fn query_metadata(self) -> Result<libc::stat64> {
        // SAFETY: `stat64` is plain data, and `fstat64` writes one.
        unsafe {
            let mut metadata: libc::stat64 = mem::zeroed();
            check_status(libc::fstat64(self.fd, &mut metadata)).map(|_| metadata)
        }
    }

    #[cold]
    pub fn query_kind(self) -> Result<FdKind> {
        /// The major device number of `/dev/null`, `/dev/zero` and `/dev/urandom`.
        const MEMORY_DEVICE_MAJOR: u32 = 1;
        let metadata = self.query_metadata()?;
        let kind = match metadata.st_mode & libc::S_IFMT {
            libc::S_IFSOCK => FdKind::from_socket(
                self.query_option(libc::SO_DOMAIN)?,
                self.query_option(libc::SO_TYPE)?,
                self.query_option(libc::SO_PROTOCOL)?,
            ),
            libc::S_IFIFO => FdKind::Pipe,
            libc::S_IFREG | libc::S_IFDIR | libc::S_IFBLK => FdKind::File,
            libc::S_IFCHR if libc::major(metadata.st_rdev) == MEMORY_DEVICE_MAJOR => {
                self.update_flags(0, MEMORY_DEVICE);
                FdKind::File
            }
            _ => FdKind::Device,
        };
        self.record_kind(kind);
        Ok(kind)
    }

    /// Returns the file status flags, and refreshes the hint about `O_NONBLOCK`.
    pub fn query_status_flags(self) -> Result<c_int> {
        // SAFETY: `F_GETFL` takes no argument.
        let flags = check_status(unsafe { real::fcntl()(self.fd, libc::F_GETFL) })?;
        match flags & libc::O_NONBLOCK {
            0 => self.record_nonblocking(false),
            _ => self.update_flags(BLOCKING, NONBLOCKING),
        }
        Ok(flags)
    }

    /// Whether the hints show that the original call cannot sleep, so that it can be made directly.
    #[inline]
    pub fn is_known_nonblocking(self) -> bool {
        self.has_flag(NONBLOCKING) && !self.has_flag(DUPLICATED)
    }

    /// Whether `O_NONBLOCK` is set. Queries the kernel unless the hints say "blocking", which the
    /// wait verifies later, or [`is_known_nonblocking`](Self::is_known_nonblocking) holds.
    pub fn is_nonblocking(self) -> Result<bool> {
        if self.has_flag(BLOCKING) || self.is_known_nonblocking() {
            return Ok(self.has_flag(NONBLOCKING));
        }
        Ok(self.query_status_flags()? & libc::O_NONBLOCK != 0)
    }

    /// `SO_RCVTIMEO` or `SO_SNDTIMEO`, if this is a socket and has one.
    pub fn query_timeout(self, interest: Interest) -> Option<Duration> {
        let name = match interest {
            Interest::Read => libc::SO_RCVTIMEO,
            Interest::Write => libc::SO_SNDTIMEO,
        };
        match self.query_option::<libc::timeval>(name) {
            Ok(timeout) => convert_timeval(timeout)
                .ok()
                .filter(|timeout| !timeout.is_zero()),
            // qemu-user 10 forwards the query, but returns a value of length zero.
            Err(Errno(libc::ENODATA)) => self.get_cached_timeout(interest),
            Err(_) => None,
        }
    }

    /// Reads an option at level `SOL_SOCKET`. Fails with `ENODATA` if the value is empty.
    pub fn query_option<T: OptionValue>(self, name: c_int) -> Result<T> {
        let mut length = size_of::<T>() as libc::socklen_t;
        // SAFETY: any bytes are a valid `T`, and the kernel writes at most `length` of them.
        let value = unsafe {
            let mut value: T = mem::zeroed();
            let output = (&raw mut value).cast();
            check_status(libc::getsockopt(
                self.fd,
                libc::SOL_SOCKET,
                name,
                output,
                &mut length,
            ))?;
            value
        };
        (length != 0).then_some(value).ok_or(Errno(libc::ENODATA))
    }

    /// The pending events among `interest`, errors and hang-ups.
    pub fn poll_events(self, interest: Interest) -> c_short {
        let events = match interest {
            Interest::Read => libc::POLLIN | libc::POLLRDHUP,
            Interest::Write => libc::POLLOUT,
        };
        let mut entry = libc::pollfd {
            fd: self.fd,
            events,
            revents: 0,
        };
        // SAFETY: `entry` is one valid `pollfd`.
        let _ = call_directly(|| unsafe { real::poll()(&mut entry, 1, 0) });
        entry.revents
    }

    /// Whether the next call in the direction of `interest` would return the socket's pending error.
    pub fn has_only_error_pending(self, interest: Interest) -> bool {
        const FAILURE_EVENTS: c_short = libc::POLLERR | libc::POLLHUP;
        if self.poll_events(interest) & FAILURE_EVENTS != FAILURE_EVENTS {
            return false;
        }
        let mut unread_count: c_int = 0;
        if interest == Interest::Read {
            // SAFETY: `FIONREAD` writes one integer.
            unsafe { real::ioctl()(self.fd, libc::FIONREAD, &raw mut unread_count) };
        }
        unread_count == 0
    }

    /// Dissolves a TCP socket's association with its peer. An open connection is reset.
    pub fn disconnect(self) {
        let address = libc::sockaddr {
            sa_family: libc::AF_UNSPEC as _,
            sa_data: [0; 14],
        };
        // SAFETY: `address` is readable for the given length.
        unsafe { real::connect()(self.fd, &address, size_of_val(&address) as libc::socklen_t) };
    }

    /// Whether this is a socket with a local or a peer address. That excludes socket pairs, which
    /// event loops use to wake themselves. Standard output and standard error are excluded too.
    pub fn is_network_socket(self) -> bool {
        if self.query_option::<c_int>(libc::SO_DOMAIN).is_err() || self.is_standard_stream() {
            return false;
        }
        [libc::getsockname, libc::getpeername]
            .iter()
            .any(|get_name| {
                let mut length = 0;
                // SAFETY: with a `length` of zero, the kernel writes only `length`.
                let status = unsafe { get_name(self.fd, std::ptr::null_mut(), &mut length) };
                status == 0 && length as usize > size_of::<libc::sa_family_t>()
            })
    }

    /// Whether this is standard output or standard error, on whose failure `println!` panics.
    pub fn is_standard_stream(self) -> bool {
        matches!(self.fd, libc::STDOUT_FILENO | libc::STDERR_FILENO)
    }
}
