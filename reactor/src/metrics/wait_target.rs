//! What a wait is for: a peer, a descriptor or a lock.

use crate::io::fd_state::FdState;
use crate::sync::mutex::Mutex;
use std::fmt;
use std::net::SocketAddr;
use std::os::fd::RawFd;

const PEER_CACHE_SIZE: usize = 1024;

/// What a coroutine waits on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum WaitTarget {
    /// Time, a task, or whatever the call's name says.
    #[default]
    None,
    /// The client whose request it serves.
    Client,
    /// A socket connected to this address, itself or through a driver's `epoll` set.
    Peer(SocketAddr),
    /// Any other descriptor. Of several, the first.
    Descriptor(RawFd),
    /// The lock, condition variable or channel at this address.
    Lock(usize),
}

impl fmt::Display for WaitTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            WaitTarget::None => Ok(()),
            WaitTarget::Client => formatter.write_str("the client"),
            WaitTarget::Peer(address) => address.fmt(formatter),
            WaitTarget::Descriptor(fd) => write!(formatter, "descriptor {fd}"),
            WaitTarget::Lock(address) => write!(formatter, "lock {address:#x}"),
        }
    }
}

/// A target as the wait recorded it, before the kernel is asked for a socket's peer.
#[derive(Clone, Copy, Default)]
pub(crate) enum RawWaitTarget {
    #[default]
    None,
    Fd(&'static FdState),
    Key(usize),
}

impl RawWaitTarget {
    pub(super) fn resolve(
        self,
        call: &str,
        get_peer: impl FnOnce(&FdState) -> Option<SocketAddr>,
    ) -> WaitTarget {
        match self {
            RawWaitTarget::None => WaitTarget::None,
            RawWaitTarget::Key(_) if call == "join" => WaitTarget::None,
            RawWaitTarget::Key(address) => WaitTarget::Lock(address),
            RawWaitTarget::Fd(fd_state) if fd_state.is_owned() => WaitTarget::Client,
            RawWaitTarget::Fd(fd_state) => {
                get_peer(fd_state).map_or(WaitTarget::Descriptor(fd_state.fd()), WaitTarget::Peer)
            }
        }
    }
}

/// The peers of descriptors, so that the kernel is asked once per connection and not once per wait.
pub(super) struct PeerCache(Box<[Mutex<Option<CacheEntry>>]>);

/// A descriptor, its generation, and its peer.
type CacheEntry = (RawFd, u32, Option<SocketAddr>);

impl PeerCache {
    pub(super) fn new() -> PeerCache {
        PeerCache((0..PEER_CACHE_SIZE).map(|_| Mutex::default()).collect())
    }

    pub(super) fn get_peer(&self, fd_state: &FdState) -> Option<SocketAddr> {
        let (fd, generation) = (fd_state.fd(), fd_state.generation());
        let slot = &self.0[fd as usize % self.0.len()];
        if let Some((cached_fd, cached_generation, peer)) = *slot.lock()
            && (cached_fd, cached_generation) == (fd, generation)
        {
            return peer;
        }
        let peer = find_peer(fd);
        *slot.lock() = Some((fd, generation, peer));
        peer
    }
}

/// The address that the socket `fd` is connected or connecting to. It does not change `errno`.
#[cfg(native)]
pub fn get_peer_address(fd: RawFd) -> Option<SocketAddr> {
    use tambour_coroutine::sys::syscall;
    // Unlike `getpeername`, this works during a `connect`, but only if the length is no greater
    // than the address's.
    let read_option = |mut length: u32| {
        let mut raw = [0_u8; size_of::<libc::sockaddr_in6>()];
        let (level, name) = (libc::SOL_SOCKET as usize, libc::SO_PEERNAME as usize);
        let (buffer, length) = (raw.as_mut_ptr() as usize, &raw mut length as usize);
        // SAFETY: the buffer holds either length.
        let result = unsafe {
            syscall(
                libc::SYS_getsockopt,
                [fd as usize, level, name, buffer, length],
            )
        };
        result.ok().map(|_| raw)
    };
    let [ipv6_len, ipv4_len] = [
        size_of::<libc::sockaddr_in6>(),
        size_of::<libc::sockaddr_in>(),
    ];
    parse_socket_address(&read_option(ipv6_len as u32).or_else(|| read_option(ipv4_len as u32))?)
}

/// The IP address and port in the bytes of a Linux `sockaddr`.
#[cfg(native)]
pub fn parse_socket_address(raw: &[u8]) -> Option<SocketAddr> {
    use std::net::IpAddr;
    let (family, rest) = raw.split_first_chunk()?;
    let (port, rest) = rest.split_first_chunk()?;
    let ip = match i32::from(u16::from_ne_bytes(*family)) {
        libc::AF_INET => IpAddr::from(*rest.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?).to_canonical(),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes(*port)))
}

/// As [`get_peer_address`], and for an `epoll` set that of its first socket, from the kernel's lines of the
/// form `tfd: 5 events: 19 ...`.
#[cfg(native)]
pub(super) fn find_peer(fd: RawFd) -> Option<SocketAddr> {
    use std::io::Write;
    use tambour_coroutine::sys::syscall;
    if let Some(peer) = get_peer_address(fd) {
        return Some(peer);
    }
    let mut text = [0; 1024];
    write!(&mut text[..], "/proc/self/fdinfo/{fd}").ok()?;
    let (buffer, flags) = (text.as_mut_ptr() as usize, libc::O_RDONLY | libc::O_CLOEXEC);
    // SAFETY: the path ends in a NUL, the read fits the buffer, and the descriptor is ours.
    let length = unsafe {
        let file = syscall(libc::SYS_openat, [0, buffer, flags as usize]).ok()?;
        let length = syscall(libc::SYS_read, [file, buffer, text.len()]);
        let _ = syscall(libc::SYS_close, [file]);
        length.ok()?
    };
    let parse_member_fd = |line: &str| {
        line.strip_prefix("tfd:")?
            .trim_start()
            .split_once(' ')?
            .0
            .parse()
            .ok()
    };
    let lines = str::from_utf8(&text[..length]).ok()?.lines();
    lines.filter_map(parse_member_fd).find_map(get_peer_address)
}

/// Only coroutines have wait targets, and this platform has none.
#[cfg(not(native))]
pub(super) fn find_peer(_: RawFd) -> Option<SocketAddr> {
    None
}
