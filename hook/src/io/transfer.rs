//! Reads and writes on a descriptor of any kind, with the semantics of a blocking call on a thread.
//!
//! The descriptor's `O_NONBLOCK` is never changed, because duplicates and other processes share it.
//! Each attempt is made non-blocking by a per-call flag instead: `MSG_DONTWAIT` on sockets and
//! `RWF_NOWAIT` on pipes. Descriptors that accept neither are polled first.
//!
//! A blocking read returns as soon as it has any data. A blocking write, or a read with
//! `MSG_WAITALL`, continues until every buffer is complete. Once some bytes are transferred, a
//! timeout, a signal or an error returns the partial count and leaves the error for the next call.

use super::dispatch::hand_off_io;
use super::random::run_whole_transfer;
use crate::support::call::{Call, call_directly};
use crate::support::descriptor::{
    BLOCKING, Descriptor, FdKind, HAS_LOW_WATERMARK, MEMORY_DEVICE, READS_PARK, RESET_PENDING,
};
use crate::support::errno::{Errno, Result, check_status};
use crate::support::real;
use crate::support::retry::{RetryLoop, WaitError, WaitResult, resolve_wait};
use libc::{MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, c_int, iovec};
use tambour_reactor::Interest;

/// One call of the `read` or `write` family.
pub struct Transfer<'a> {
    call: Call,
    interest: Interest,
    buffers: &'a [iovec],
    /// The caller's `MSG_` flags. `None` for the calls that accept any kind of descriptor.
    flags: Option<c_int>,
    has_ancillary_data: bool,
}

impl<'a> Transfer<'a> {
    /// # Safety
    /// Each of `buffers` is valid for the direction of `interest` while the transfer exists.
    #[inline]
    pub unsafe fn new(
        call: Call,
        interest: Interest,
        buffers: &'a [iovec],
        flags: Option<c_int>,
        has_ancillary_data: bool,
    ) -> Self {
        Self {
            call,
            interest,
            buffers,
            flags,
            has_ancillary_data,
        }
    }

    /// `call_with_flags` is the socket equivalent of `original`, with the given `MSG_` flags.
    #[inline]
    pub fn run(
        &self,
        original: impl Fn() -> isize,
        call_with_flags: impl Fn(c_int) -> isize,
    ) -> Result<isize> {
        #[cfg(feature = "faults")]
        if !self.has_ancillary_data
            && let Some(limit) = crate::fault::find_length_limit(self.call, || self.get_length())
        {
            return self.run_shortened(limit);
        }
        match self.run_by_kind(&original, &call_with_flags) {
            Ok(0) if self.is_read() && self.get_length() > 0 => self.report_end_of_input(),
            result => result,
        }
    }

    #[cold]
    fn report_end_of_input(&self) -> Result<isize> {
        let descriptor = Descriptor::new(self.call.fd)?;
        if !descriptor.has_flag(RESET_PENDING) {
            return Ok(0);
        }
        descriptor.update_flags(RESET_PENDING, 0);
        Err(Errno(libc::ECONNRESET))
    }

    /// Transfers at most `limit` bytes of the first non-empty buffer.
    #[cfg(feature = "faults")]
    #[inline(never)]
    fn run_shortened(&self, limit: usize) -> Result<isize> {
        let prefix = take_prefix(self.buffers, limit);
        let (fd, data, length) = (self.call.fd, prefix.iov_base, prefix.iov_len);
        // SAFETY: `prefix` is part of `self.buffers`.
        let call_with = |flags: Option<c_int>| unsafe {
            match (self.interest, flags) {
                (Interest::Read, None) => real::read()(fd, data, length),
                (Interest::Write, None) => real::write()(fd, data, length),
                (Interest::Read, Some(flags)) => real::recv()(fd, data, length, flags),
                (Interest::Write, Some(flags)) => real::send()(fd, data, length, flags),
            }
        };
        let shortened = Transfer {
            buffers: &[prefix],
            ..*self
        };
        let result =
            shortened.run_by_kind(&|| call_with(self.flags), &|flags| call_with(Some(flags)));
        crate::fault::retrigger_edge(fd, self.interest);
        result
    }

    fn run_by_kind(
        &self,
        original: &dyn Fn() -> isize,
        call_with_flags: &dyn Fn(c_int) -> isize,
    ) -> Result<isize> {
        let descriptor = Descriptor::new(self.call.fd)?;
        if descriptor.is_known_nonblocking() || self.never_waits() {
            return call_directly(original);
        }
        let kind = match self.flags {
            // The call takes only sockets, so its own error covers every other kind.
            Some(_) => FdKind::Stream,
            None => descriptor.get_kind()?,
        };
        let result = match kind {
            FdKind::File if descriptor.has_flag(MEMORY_DEVICE) => {
                return call_directly(|| run_whole_transfer(self.get_length(), original));
            }
            FdKind::File => return call_directly(original),
            FdKind::Tcp | FdKind::Stream | FdKind::Datagram => {
                self.run_on_socket(descriptor, call_with_flags)
            }
            FdKind::Pipe | FdKind::Fifo => self.run_on_pipe(descriptor),
            FdKind::Device if descriptor.is_nonblocking()? => return call_directly(original),
            FdKind::Device => {
                (self.create_retry_loop(descriptor)).call_when_ready(|| call_directly(original))
            }
        };
        if self.flags.is_none() && result == Err(Errno(libc::ENOTSOCK).into()) {
            // A raw system call closed and reused the number. If this call sleeps, the monitor
            // hands the core off.
            descriptor.state.reset();
            return call_directly(original);
        }
        resolve_wait(result, Err(Errno::AGAIN), || {
            hand_off_io(self.call, original)
        })
    }

    fn is_read(&self) -> bool {
        self.interest == Interest::Read
    }

    fn get_length(&self) -> usize {
        let lengths = self.buffers.iter().map(|buffer| buffer.iov_len);
        lengths.fold(0, usize::saturating_add)
    }

    fn never_waits(&self) -> bool {
        match self.flags {
            None => self.get_length() == 0,
            Some(flags) if self.is_read() => {
                flags & (MSG_DONTWAIT | libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0
            }
            Some(flags) => flags & MSG_DONTWAIT != 0,
        }
    }

    fn create_retry_loop(&self, descriptor: Descriptor) -> RetryLoop {
        RetryLoop::with_descriptor(self.call, descriptor, self.interest)
    }

    #[inline]
    fn run_on_socket(
        &self,
        socket: Descriptor,
        call_with_flags: impl Fn(c_int) -> isize,
    ) -> WaitResult<isize> {
        let flags = self.flags.unwrap_or(0);
        let must_complete = !self.is_read() || flags & MSG_WAITALL != 0;
        // A sequence of non-blocking calls cannot reproduce these cases.
        if match self.interest {
            Interest::Read if must_complete => flags & MSG_PEEK != 0 || self.has_ancillary_data,
            Interest::Read => socket.has_flag(HAS_LOW_WATERMARK),
            Interest::Write => flags & libc::MSG_FASTOPEN != 0,
        } {
            return Err(WaitError::NotPollable);
        }

        // In a request-response protocol the first attempt almost always fails, so it is omitted.
        let expects_park =
            self.is_read() && socket.has_flag(READS_PARK) && socket.has_flag(BLOCKING);
        let mut retry = self
            .create_retry_loop(socket)
            .skip_attempt_if_drained(expects_park);
        let mut watches = [socket.create_watch(self.interest)];
        let count = retry.run(&mut watches, || {
            match check_status(call_with_flags(flags | MSG_DONTWAIT)) {
                // With `TCP_FASTOPEN_CONNECT`, the first write starts the handshake.
                Err(Errno(libc::EINPROGRESS)) => Err(Errno::AGAIN),
                result => result,
            }
        })?;

        if self.is_read() && retry.has_parked() && socket.get_kind() == Ok(FdKind::Tcp) {
            // For a wait that reaches verification, one omitted attempt saves nothing measurable.
            socket.update_flags(READS_PARK, if retry.is_verified() { 0 } else { READS_PARK });
        }
        if count == 0 || count as usize >= self.get_length() {
            return Ok(count);
        }
        if !must_complete {
            if flags == 0 && !self.has_ancillary_data && socket.has_flag(READS_PARK) {
                socket
                    .state
                    .set_drained(Interest::Read, watches[0].edge_count);
            }
            return Ok(count);
        }
        // `MSG_WAITALL` has no effect on a socket that preserves message boundaries.
        if self.is_read() && socket.query_option(libc::SO_TYPE) != Ok(libc::SOCK_STREAM) {
            return Ok(count);
        }
        // The kernel raises no `SIGPIPE` after a partial write.
        let signal_flag = if self.is_read() {
            0
        } else {
            libc::MSG_NOSIGNAL
        };
        let flags = flags | MSG_DONTWAIT | signal_flag;
        Ok(
            self.transfer_remainder(socket, &mut retry, count, |retry, buffers| {
                retry.run(&mut watches, || {
                    self.continue_on_socket(socket, buffers, flags)
                })
            }),
        )
    }

    fn continue_on_socket(
        &self,
        socket: Descriptor,
        buffers: &[iovec],
        flags: c_int,
    ) -> Result<isize> {
        // An attempt would consume the error, which the caller's next call must receive.
        if socket.has_only_error_pending(self.interest) {
            return Ok(0);
        }
        let mut message = create_msghdr(buffers.as_ptr(), buffers.len());
        // SAFETY: `buffers` is part of `self.buffers`.
        check_status(unsafe {
            match self.interest {
                Interest::Read => real::recvmsg()(socket.fd, &mut message, flags),
                Interest::Write => real::sendmsg()(socket.fd, &message, flags),
            }
        })
    }

    fn run_on_pipe(&self, pipe: Descriptor) -> WaitResult<isize> {
        let mut retry = self.create_retry_loop(pipe);
        let transfer_next =
            |retry: &mut RetryLoop, buffers: &[iovec]| self.continue_on_pipe(pipe, retry, buffers);
        let count = transfer_next(&mut retry, self.buffers).inspect_err(|error| {
            if *error == WaitError::NotPollable {
                // The number may have been reused for a regular file.
                let _ = pipe.query_kind();
            }
        })?;
        if self.is_read() {
            return Ok(count);
        }
        Ok(self.transfer_remainder(pipe, &mut retry, count, transfer_next))
    }

    fn continue_on_pipe(
        &self,
        pipe: Descriptor,
        retry: &mut RetryLoop,
        buffers: &[iovec],
    ) -> WaitResult<isize> {
        // By system call number, because glibc has `preadv2` and `pwritev2` only since 2.26.
        let (nowait_number, blocking_call) = match self.interest {
            Interest::Read => (libc::SYS_preadv2, real::readv()),
            Interest::Write => (libc::SYS_pwritev2, real::writev()),
        };
        if pipe.get_cached_kind() != Some(FdKind::Fifo) {
            let (fd, vector, count) = (pipe.fd, buffers.as_ptr(), buffers.len());
            // An offset of -1, passed as two halves, selects the current position.
            let (offset, flags) = (-1isize, libc::RWF_NOWAIT);
            // SAFETY: `buffers` is part of `self.buffers`.
            let attempt = || unsafe {
                check_status(real::syscall()(
                    nowait_number,
                    fd,
                    vector,
                    count,
                    offset,
                    offset,
                    flags,
                ) as isize)
            };
            match retry.run(&mut [pipe.create_watch(self.interest)], attempt) {
                Err(WaitError::Failed(Errno(libc::EOPNOTSUPP | libc::ENOSYS | libc::EINVAL))) => {
                    pipe.record_kind(FdKind::Fifo);
                }
                result => return result,
            }
        }
        // A pipe that polls writable is guaranteed to accept only `PIPE_BUF` bytes.
        let buffers = match !self.is_read() && self.get_length() > libc::PIPE_BUF {
            true => &[take_prefix(buffers, libc::PIPE_BUF)],
            false => buffers,
        };
        let (vector, count) = (buffers.as_ptr(), buffers.len() as c_int);
        // SAFETY: `buffers` is part of `self.buffers`.
        let call = || call_directly(|| unsafe { blocking_call(pipe.fd, vector, count) });
        if pipe.is_nonblocking()? {
            return Ok(call()?);
        }
        retry.call_when_ready(call)
    }

    /// Transfers what follows the first `total` bytes. Returns the new total, whatever ends the loop.
    fn transfer_remainder(
        &self,
        descriptor: Descriptor,
        retry: &mut RetryLoop,
        mut total: isize,
        mut transfer_next: impl FnMut(&mut RetryLoop, &[iovec]) -> WaitResult<isize>,
    ) -> isize {
        let restarts_timeout = !self.is_read() && descriptor.get_kind() != Ok(FdKind::Tcp);
        let (mut buffers, mut offset) = (self.buffers, total as usize);
        loop {
            while let [first, tail @ ..] = buffers
                && offset >= first.iov_len
            {
                (buffers, offset) = (tail, offset - first.iov_len);
            }
            let Some(first) = buffers.first() else {
                return total;
            };
            let suffix = [create_iovec(
                first.iov_base.wrapping_byte_add(offset),
                first.iov_len - offset,
            )];
            retry.record_progress(restarts_timeout);
            match transfer_next(retry, if offset == 0 { buffers } else { &suffix }) {
                Ok(count @ 1..) => (total, offset) = (total + count, offset + count as usize),
                _ => return total,
            }
        }
    }
}

/// At most `limit` bytes from the start of the first non-empty one of `buffers`.
fn take_prefix(buffers: &[iovec], limit: usize) -> iovec {
    match buffers.iter().find(|buffer| buffer.iov_len > 0) {
        Some(first) => create_iovec(first.iov_base, first.iov_len.min(limit)),
        None => create_iovec(std::ptr::null(), 0),
    }
}

pub fn create_iovec(data: *const libc::c_void, length: usize) -> iovec {
    iovec {
        iov_base: data.cast_mut(),
        iov_len: length,
    }
}

/// A message with no address and no ancillary data.
pub fn create_msghdr(buffers: *const iovec, count: usize) -> libc::msghdr {
    // SAFETY: `msghdr` is plain data.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = buffers.cast_mut();
    message.msg_iovlen = count;
    message
}
