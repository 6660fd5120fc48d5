//! Ending a connection whose descriptor belongs to code that cannot be interrupted.

use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{FromRawFd, RawFd};

/// Shuts down the connection at `fd` if its peer is `peer_addr`. If `fd` has been closed, or reused
/// for anything else, nothing is shut down.
pub fn shut_down_connection(fd: RawFd, peer_addr: SocketAddr) {
    // SAFETY: `sockaddr_storage` is plain data, and `getpeername` fails for anything but a connected
    // socket. It is checked first, because closing a duplicate of a file would release its locks.
    let is_connected = unsafe {
        let mut address: libc::sockaddr_storage = std::mem::zeroed();
        let mut len = size_of_val(&address) as libc::socklen_t;
        libc::getpeername(fd, (&raw mut address).cast(), &mut len) == 0
    };
    if !is_connected {
        return;
    }
    // SAFETY: no memory is passed. The duplicate cannot be closed or reused while it is examined.
    let duplicate = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
    if duplicate >= 0 {
        // SAFETY: `duplicate` is open, and has no other owner.
        let stream = unsafe { TcpStream::from_raw_fd(duplicate) };
        if stream.peer_addr().is_ok_and(|address| address == peer_addr) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
