//! A socket that one core polls for as long as it is open.

#[cfg_attr(native, path = "native.rs")]
#[cfg_attr(not(native), path = "portable.rs")]
mod syscalls;

pub(super) use syscalls::send;

use super::Scheduler;
use super::core::Core;
use super::socket_slot::SocketSlot;
use crate::io::event::{BROKEN, Interest, READ_CLOSED, URGENT_DATA};
use crate::io::fd_state::FdState;
use crate::io::poller::REPORTS_HANG_UP;
use crate::task::cancellation::Cancelled;
use crate::task::wait::{FdWatch, Wait, WaitOutcome};
use crate::util::monotonic_time::MonotonicTime;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::{fmt, mem};

/// The kernel's `IOV_MAX`.
const MAX_IO_SLICES: usize = 1024;

const PROTOCOL_UNKNOWN: u8 = 0;
const PROTOCOL_TCP: u8 = 1;
const PROTOCOL_OTHER: u8 = 2;

/// A non-blocking socket that was given to [`register_session`](crate::register_session).
///
/// Any coroutine or thread may use it, and a reader and a writer may do so at once. The descriptor
/// is closed when the last clone is dropped.
#[derive(Clone)]
pub struct Socket(Arc<SocketInner>);

struct SocketInner {
    fd_state: &'static FdState,
    slot: &'static SocketSlot,
    scheduler: Arc<Scheduler>,
    fd: OwnedFd,
    core_index: u16,
    /// Queried at the first short read.
    protocol: AtomicU8,
}

impl Drop for SocketInner {
    fn drop(&mut self) {
        self.fd_state.release_ownership();
        let core = &self.scheduler.cores[usize::from(self.core_index)];
        core.socket_count.fetch_sub(1, Relaxed);
    }
}

impl Socket {
    /// Registers `fd` with the core that has the fewest sockets.
    pub(super) fn new(scheduler: &Arc<Scheduler>, fd: OwnedFd) -> io::Result<Socket> {
        let (fd_state, slot) = FdState::get_or_create(fd.as_raw_fd())
            .zip(SocketSlot::get_or_create(fd.as_raw_fd()))
            .ok_or(io::Error::from_raw_os_error(libc::EMFILE))?;
        let core = (scheduler.cores.iter())
            .min_by_key(|core| core.socket_count.load(Relaxed))
            .expect("a runtime has at least one core");
        core.socket_count.fetch_add(1, Relaxed);
        let socket = Socket(Arc::new(SocketInner {
            fd_state,
            slot,
            scheduler: scheduler.clone(),
            fd,
            core_index: core.index as u16,
            protocol: AtomicU8::new(PROTOCOL_UNKNOWN),
        }));
        fd_state.acquire_ownership(&core.poller)?;
        Ok(socket)
    }

    #[inline]
    pub(super) fn fd_state(&self) -> &'static FdState {
        self.0.fd_state
    }

    #[inline]
    pub(super) fn slot(&self) -> &'static SocketSlot {
        self.0.slot
    }

    #[inline]
    pub(super) fn owner_core(&self) -> &Core {
        &self.0.scheduler.cores[usize::from(self.0.core_index)]
    }

    /// Makes a non-blocking call, unless it is known to fail with `WouldBlock`.
    #[inline]
    pub fn try_io<T>(
        &self,
        interest: Interest,
        call: impl FnOnce(BorrowedFd<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        self.try_io_with(interest, call, |_| false)
    }

    /// `is_exhausted`: whether a successful result shows that the next call would block.
    #[inline(always)]
    fn try_io_with<T>(
        &self,
        interest: Interest,
        call: impl FnOnce(BorrowedFd<'_>) -> io::Result<T>,
        is_exhausted: impl FnOnce(&T) -> bool,
    ) -> io::Result<T> {
        let fd_state = self.fd_state();
        let edge_count = fd_state.edge_count(interest);
        // Writability is reported only once it has been waited for, so a write is always tried.
        if interest == Interest::Read && fd_state.is_drained(interest) {
            return Err(ErrorKind::WouldBlock.into());
        }
        let result = call(self.as_fd());
        if (result.as_ref())
            .map_or_else(|error| error.kind() == ErrorKind::WouldBlock, is_exhausted)
        {
            fd_state.set_drained(interest, edge_count);
        }
        result
    }

    /// # Safety
    /// `len` bytes at `buffer` are writable.
    #[inline]
    unsafe fn receive(&self, buffer: *mut u8, len: usize) -> io::Result<usize> {
        // SAFETY: the caller's contract.
        let call =
            |fd: BorrowedFd<'_>| unsafe { syscalls::receive(fd.as_raw_fd(), buffer, len, 0) };
        self.try_io_with(Interest::Read, call, |read_len| {
            (1..len).contains(read_len) && self.does_short_read_drain()
        })
    }

    /// A read also stops short at the end of a datagram, at ancillary data, at TCP's urgent mark,
    /// and before a FIN, so a short one proves nothing unless the poller reports the last two.
    #[inline]
    fn does_short_read_drain(&self) -> bool {
        let is_tcp = || match self.0.protocol.load(Relaxed) {
            PROTOCOL_UNKNOWN => self.query_is_tcp(),
            protocol => protocol == PROTOCOL_TCP,
        };
        REPORTS_HANG_UP && !self.fd_state().has_condition(URGENT_DATA) && is_tcp()
    }

    #[cold]
    fn query_is_tcp(&self) -> bool {
        let is_tcp = syscalls::is_tcp(self.as_raw_fd());
        let protocol = if is_tcp { PROTOCOL_TCP } else { PROTOCOL_OTHER };
        self.0.protocol.store(protocol, Relaxed);
        is_tcp
    }

    /// Reads what has arrived. After a short read from a TCP socket, the next fails with `WouldBlock`,
    /// without a system call, until more arrives.
    #[inline]
    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: the slice is writable.
        unsafe { self.receive(buffer.as_mut_ptr(), buffer.len()) }
    }

    /// As [`Socket::try_read`], appending within the vector's capacity.
    #[inline]
    pub fn try_read_spare(&self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let spare = buffer.spare_capacity_mut();
        // SAFETY: the spare capacity is writable, and the kernel fills what it reports.
        unsafe {
            let read_len = self.receive(spare.as_mut_ptr().cast(), spare.len())?;
            buffer.set_len(buffer.len() + read_len);
            Ok(read_len)
        }
    }

    /// Writes what the send buffer has room for. It never raises `SIGPIPE`.
    #[inline]
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        self.try_send(bytes, 0)
    }

    /// As [`Socket::try_write`], with `MSG_` flags.
    #[inline]
    pub fn try_send(&self, bytes: &[u8], flags: i32) -> io::Result<usize> {
        self.try_io(Interest::Write, |fd| send(fd.as_raw_fd(), bytes, flags))
    }

    /// One `recv` with `MSG_` flags. Unlike [`Socket::try_read`] it always calls the kernel, and
    /// leaves the recorded readiness unchanged.
    pub fn recv(&self, buffer: &mut [u8], flags: i32) -> io::Result<usize> {
        // SAFETY: the slice is writable.
        unsafe { syscalls::receive(self.as_raw_fd(), buffer.as_mut_ptr(), buffer.len(), flags) }
    }

    /// As [`Socket::try_write`], from several slices.
    pub fn try_write_vectored(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // SAFETY: zero is an empty message, and `IoSlice` is laid out as `iovec`.
        self.try_io(Interest::Write, |fd| unsafe {
            let mut message: libc::msghdr = mem::zeroed();
            message.msg_iov = slices.as_ptr().cast_mut().cast();
            message.msg_iovlen = slices.len().min(MAX_IO_SLICES) as _;
            syscalls::send_message(fd.as_raw_fd(), &message)
        })
    }

    /// Sends up to `len` bytes of `file` from `offset`. Where there are coroutines, they are not
    /// copied through the process.
    pub fn try_send_file(&self, file: &File, offset: u64, len: usize) -> io::Result<usize> {
        self.try_io(Interest::Write, |fd| {
            syscalls::send_file(fd.as_raw_fd(), file, offset, len)
        })
    }

    /// Waits until a try may succeed. Fails with `TimedOut` at `deadline`, and with [`Cancelled`] when
    /// the calling task is cancelled.
    pub fn wait_until_ready(&self, interest: Interest, deadline: MonotonicTime) -> io::Result<()> {
        let fd_state = self.fd_state();
        fd_state.arm(&self.owner_core().poller, interest)?;
        let call = match interest {
            Interest::Read => "recv",
            Interest::Write => "send",
        };
        let wait = Wait::new(call).until(deadline).cancellable();
        loop {
            let watch = FdWatch {
                fd_state,
                interest,
                edge_count: fd_state.edge_count(interest),
            };
            if !fd_state.is_drained(interest) {
                return Ok(());
            }
            match wait.wait_for_edge(&[watch]) {
                WaitOutcome::TimedOut if fd_state.is_drained(interest) => {
                    return Err(ErrorKind::TimedOut.into());
                }
                WaitOutcome::Cancelled => {
                    return Err(Cancelled.into());
                }
                _ => {}
            }
        }
    }

    /// A key for [`Wait::wait_for_notification`] that is woken at each edge and hang-up.
    pub fn get_wait_key(&self) -> usize {
        self.fd_state().get_wait_key()
    }

    /// Whether the peer has closed its sending side, or the connection is broken.
    #[inline]
    pub fn is_peer_closed(&self) -> bool {
        self.has_condition(READ_CLOSED)
    }

    /// Whether the connection was reset, so that no reply can reach the peer. A half-close is not.
    #[inline]
    pub fn is_connection_reset(&self) -> bool {
        self.has_condition(BROKEN)
    }

    #[inline]
    fn has_condition(&self, condition: u8) -> bool {
        #[cfg(not(native))]
        if syscalls::poll_conditions(self.as_raw_fd()) & condition != 0 {
            return true;
        }
        self.fd_state().has_condition(condition)
    }

    /// Makes the socket's session run once more.
    #[inline]
    pub fn wake_session(&self) {
        self.slot().wake_session();
    }

    /// Closes the connection now, whoever still holds a clone, without the orderly FIN of a
    /// shutdown. The descriptor number stays open, on a socket that has no peer.
    pub fn abort_connection(&self) -> io::Result<()> {
        // Its peer is dropped at once, so it reads the end of input and fails to write.
        let (replacement, _) = UnixStream::pair()?;
        replacement.set_nonblocking(true)?;
        // SAFETY: both descriptors are open, and the socket's own stays so.
        if unsafe { libc::dup2(replacement.as_raw_fd(), self.as_raw_fd()) } < 0 {
            return Err(io::Error::last_os_error());
        }
        self.fd_state().mark_broken();
        Ok(())
    }

    /// Shuts down one direction, or both.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        let how = match how {
            Shutdown::Read => libc::SHUT_RD,
            Shutdown::Write => libc::SHUT_WR,
            Shutdown::Both => libc::SHUT_RDWR,
        };
        shut_down(self.as_raw_fd(), how)
    }
}

fn shut_down(fd: RawFd, how: i32) -> io::Result<()> {
    // SAFETY: no memory is passed.
    match unsafe { libc::shutdown(fd, how) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A listener is left as it is, since another process may share it.
pub(super) fn shut_down_if_connected(fd: RawFd) {
    // macOS has no `SO_ACCEPTCONN`, but only a connection has a peer.
    // SAFETY: no byte of the address is requested.
    if unsafe { libc::getpeername(fd, &mut mem::zeroed(), &mut 0) } == 0 {
        let _ = shut_down(fd, libc::SHUT_RDWR);
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}

impl AsRawFd for Socket {
    #[inline]
    fn as_raw_fd(&self) -> RawFd {
        self.0.fd.as_raw_fd()
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Socket").field(&self.as_raw_fd()).finish()
    }
}
