//! The hooks' part of `abort_io_on_cancel`: resetting the connections that a cancelled task waits on.
//!
//! The call itself is never failed. The connection is reset in the kernel, and the call then returns
//! what it would return on a thread whose peer had reset the connection. The reset belongs to the
//! socket, so it also applies to duplicates, to other tasks and to every later call.
//!
//! A parked task resets its own connections when cancellation wakes it (see `retry`). A task that
//! sleeps in the kernel cannot, so the cancelling thread does it for that task.

use super::descriptor::{Descriptor, FdKind, RESET_PENDING};
use libc::c_int;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Wake, Waker};
use std::{fs, mem};
use tambour_reactor::{CancellationToken, is_io_abortable};

/// Resets `fd` if it is a connection, or every connection in its set if it is an epoll instance.
#[cold]
pub fn reset_connections(fd: c_int) {
    let Ok(descriptor) = Descriptor::new(fd) else {
        return;
    };
    match descriptor.query_kind() {
        // The kernel limits the nesting of epoll instances, and so this recursion.
        Ok(FdKind::Device) => list_epoll_targets(fd)
            .into_iter()
            .for_each(reset_connections),
        Ok(kind) if kind.is_socket() && is_connection(descriptor) => {
            match kind {
                FdKind::Tcp => descriptor.disconnect(),
                // Other sockets can only be shut down, which a reader would take for a complete
                // response. The flag turns that end of input into `ECONNRESET`.
                _ => descriptor.update_flags(0, RESET_PENDING),
            }
            // After the pending error, reads return 0 and writes `EPIPE`, as after a peer's reset.
            // SAFETY: both arguments are integers.
            unsafe { libc::shutdown(fd, libc::SHUT_RDWR) };
        }
        _ => {}
    }
}

fn is_connection(socket: Descriptor) -> bool {
    let socket_type = socket.query_option(libc::SO_TYPE);
    matches!(socket_type, Ok(libc::SOCK_STREAM | libc::SOCK_SEQPACKET))
        && socket.query_option(libc::SO_ACCEPTCONN) == Ok(0)
        && socket.is_network_socket()
}

/// Parses the kernel's lines of the form `tfd: 5 events: 19 data: 2a pos:0 ino:4c1f sdev:8`.
fn list_epoll_targets(epoll_fd: c_int) -> Vec<c_int> {
    let parse_line = |line: &str| {
        let mut fields = line.strip_prefix("tfd:")?.split_whitespace();
        let fd = fields.next()?.parse().ok()?;
        let inode = u64::from_str_radix(fields.find_map(|field| field.strip_prefix("ino:"))?, 16);
        // A registration outlives its number while a duplicate is open, and the number may be reused.
        (inode.ok()? == Descriptor::new(fd).ok()?.query_metadata().ok()?.st_ino).then_some(fd)
    };
    let listing = fs::read_to_string(format!("/proc/self/fdinfo/{epoll_fd}"));
    listing
        .unwrap_or_default()
        .lines()
        .filter_map(parse_line)
        .collect()
}

/// The descriptors of a call that is in progress. The lock orders a reset before the call's return,
/// after which their numbers may be reused.
struct ResetOnWake(Mutex<Vec<c_int>>);

impl ResetOnWake {
    fn drain_fds(&self, consume: impl FnMut(c_int)) {
        let mut fds = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        fds.drain(..).for_each(consume);
    }
}

impl Wake for ResetOnWake {
    fn wake(self: Arc<Self>) {
        self.drain_fds(reset_connections);
    }
}

/// Runs `blocking_call`, which sleeps in the kernel until one of `fds` is ready. Inside
/// `abort_io_on_cancel`, cancellation resets their connections.
pub fn run_abortable<T>(
    fds: impl IntoIterator<Item = c_int>,
    blocking_call: impl FnOnce() -> T,
) -> T {
    let Some(token) = is_io_abortable().then(CancellationToken::current).flatten() else {
        return blocking_call();
    };
    let reset = Arc::new(ResetOnWake(Mutex::new(Vec::from_iter(fds))));
    let _listener = token.register_waker(&Waker::from(reset.clone()));
    let _disarm = mem::DropGuard::new(reset, |reset| reset.drain_fds(drop));
    blocking_call()
}
