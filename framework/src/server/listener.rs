//! Opening listeners, with errors that name the address.

use std::fmt::{Debug, Display};
use std::fs;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{self, Path, PathBuf};

use socket2::{Domain, SockAddr, Socket, Type};

/// The kernel lowers this to its own maximum.
const BACKLOG: i32 = i32::MAX;

pub(super) struct Listener {
    pub(super) socket: Socket,
    /// `None` for a Unix socket.
    pub(super) address: Option<SocketAddr>,
    pub(super) endpoint: Endpoint,
}

/// How clients reach a listener.
pub(super) enum Endpoint {
    /// A TCP address that this server bound.
    Port,
    File(#[expect(dead_code, reason = "held for its destructor")] SocketFile),
    /// An abstract name, or a socket that another process may share.
    Other,
}

impl Endpoint {
    /// Makes new connections to `listener` fail, but keeps those in its backlog, which closing it
    /// would reset. A proxy retries a refused connection, but not a POST that it has already sent.
    pub(super) fn refuse_new_connections(self, listener: &impl AsFd) {
        match self {
            // No SYN matches a socket that is bound to a nonexistent interface, so the kernel refuses
            // it. Before Linux 5.7 this needs CAP_NET_RAW.
            #[cfg(target_os = "linux")]
            Self::Port => {
                let interface_index = std::num::NonZero::new(i32::MAX as u32);
                let _ = socket2::SockRef::from(listener).bind_device_by_index_v4(interface_index);
            }
            // Dropping a `SocketFile` removes it.
            _ => _ = listener,
        }
    }
}

/// Removes a Unix socket's file when dropped, unless another server has replaced it.
pub(super) struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// `advice` may be empty.
pub(super) fn describe_error(address: impl Display, error: io::Error, advice: &str) -> io::Error {
    let separator = if advice.is_empty() { "" } else { "; " };
    io::Error::new(
        error.kind(),
        format!("cannot listen on {address}: {error}{separator}{advice}"),
    )
}

const IN_USE_ADVICE: &str = "stop what is using it, or choose another address";

fn describe_tcp_error(address: SocketAddr, error: io::Error, listeners: &[Listener]) -> io::Error {
    let overlaps = |own: &SocketAddr| {
        own.port() == address.port()
            && (own.ip() == address.ip()
                || own.ip().is_unspecified()
                || address.ip().is_unspecified())
    };
    let own_address = listeners
        .iter()
        .filter_map(|listener| listener.address)
        .find(overlaps);
    let advice = match (error.kind(), own_address) {
        (ErrorKind::AddrInUse, Some(own)) if own.is_ipv6() && address.is_ipv4() => &format!(
            "this server already listens on {own}, which accepts IPv4 too; omit {address}, or bind it first"
        ),
        (ErrorKind::AddrInUse, Some(own)) => &format!("this server already listens on {own}"),
        (ErrorKind::AddrInUse, None) => IN_USE_ADVICE,
        (ErrorKind::AddrNotAvailable, _) => "this machine does not have that address",
        (ErrorKind::PermissionDenied, _) if address.port() < 1024 => {
            "a port below 1024 needs CAP_NET_BIND_SERVICE"
        }
        _ => "",
    };
    describe_error(address, error, advice)
}

/// Binds every address that `name` resolves to. Falling back to the next address would hide that one
/// is in use.
pub(super) fn bind_all(
    name: impl ToSocketAddrs + Debug,
    listeners: &mut Vec<Listener>,
) -> io::Result<()> {
    let describe_name_error = |error| {
        describe_error(
            format_args!("{name:?}"),
            error,
            "give a host and a port, as in \"127.0.0.1:8080\"",
        )
    };
    let addresses: Vec<_> = name
        .to_socket_addrs()
        .map_err(describe_name_error)?
        .collect();
    let mut failure = describe_name_error(io::Error::other("the name has no address"));
    let mut bound: Vec<SocketAddr> = Vec::new();
    for mut address in addresses.iter().copied() {
        let is_ipv4_on = |port| move |other: SocketAddr| other.is_ipv4() && other.port() == port;
        let is_ipv4_requested = addresses.iter().copied().any(is_ipv4_on(address.port()));
        if let (0, Some(first)) = (address.port(), bound.first()) {
            address.set_port(first.port());
        }
        if bound.contains(&address) {
            continue;
        }
        let is_ipv4_bound = listeners
            .iter()
            .filter_map(|other| other.address)
            .any(is_ipv4_on(address.port()));
        match bind_tcp(address, is_ipv4_requested || is_ipv4_bound) {
            Ok(listener) => {
                bound.extend(listener.address);
                listeners.push(listener);
            }
            // `localhost` resolves to `::1` even where IPv6 is off.
            Err(error)
                if matches!(
                    error.raw_os_error(),
                    Some(libc::EADDRNOTAVAIL | libc::EAFNOSUPPORT)
                ) =>
            {
                failure = describe_tcp_error(address, error, listeners);
            }
            Err(error) => return Err(describe_tcp_error(address, error, listeners)),
        }
    }
    if bound.is_empty() {
        Err(failure)
    } else {
        Ok(())
    }
}

/// There is no `SO_REUSEPORT`: with it, a second server would silently take half the traffic.
fn bind_tcp(address: SocketAddr, is_ipv6_only: bool) -> io::Result<Listener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(is_ipv6_only)?;
    }
    // Set before the first connection can queue, since each inherits it.
    socket.set_tcp_nodelay(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    create_listener(socket, Endpoint::Port)
}

/// A `path` that starts with a NUL byte is a name in Linux's abstract namespace, and has no file.
pub(super) fn bind_unix(path: &Path) -> io::Result<Listener> {
    let is_abstract = path.as_os_str().as_encoded_bytes().starts_with(&[0]);
    let is_socket = fs::symlink_metadata(path)
        .map(|file| file.file_type().is_socket())
        .ok();
    let bind = || {
        let is_refused = |error: io::Error| error.kind() == ErrorKind::ConnectionRefused;
        if is_socket == Some(true) && UnixStream::connect(path).is_err_and(is_refused) {
            fs::remove_file(path)?;
        }
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&SockAddr::unix(path)?)?;
        let endpoint = match is_abstract {
            true => Endpoint::Other,
            false => Endpoint::File(SocketFile {
                path: path::absolute(path)?,
                inode: fs::metadata(path)?.ino(),
            }),
        };
        socket.listen(BACKLOG)?;
        create_listener(socket, endpoint)
    };
    bind().map_err(|error: io::Error| {
        let advice = match error.kind() {
            ErrorKind::AddrInUse if is_socket == Some(false) => {
                "the file exists and is not a socket"
            }
            ErrorKind::AddrInUse => IN_USE_ADVICE,
            ErrorKind::NotFound => "create its directory first",
            ErrorKind::InvalidInput if error.raw_os_error().is_none() => {
                "use a shorter path, of at most 100 bytes"
            }
            _ => "",
        };
        // `@` is how `ss` and systemd show the NUL byte of an abstract name.
        describe_error(path.to_string_lossy().replace('\0', "@"), error, advice)
    })
}

pub(super) fn adopt_listener(descriptor: OwnedFd) -> io::Result<Listener> {
    let socket = Socket::from(descriptor);
    let adopt = || {
        #[cfg(target_os = "linux")]
        if !socket.is_listener()? {
            return Err(io::Error::other(
                "it is not listening; call listen on it first",
            ));
        }
        socket.set_cloexec(true)?;
        let listener = create_listener(socket, Endpoint::Other)?;
        if listener.address.is_some() {
            listener.socket.set_tcp_nodelay(true)?;
        }
        Ok(listener)
    };
    adopt().map_err(|error| describe_error("the given socket", error, ""))
}

fn create_listener(socket: Socket, endpoint: Endpoint) -> io::Result<Listener> {
    socket.set_nonblocking(true)?;
    Ok(Listener {
        address: socket.local_addr()?.as_socket(),
        socket,
        endpoint,
    })
}
