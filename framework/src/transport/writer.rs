//! Blocking writes on a non-blocking [`Transport`], with a timeout on lack of progress.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::time::Duration;

use tambour_reactor::{Interest, MonotonicTime, is_screening};

use super::{MinDataRate, Transport, discard_input};

/// A write fails once the peer has accepted no bytes for `timeout`, or is below `min_rate`.
pub(crate) struct BlockingWriter<'a, T: ?Sized> {
    pub(crate) transport: &'a T,
    pub(crate) timeout: Duration,
    min_rate: &'a MinDataRate,
    deficit: Cell<Duration>,
    /// Set when the rest of the input will not be used. Many clients read nothing until their upload
    /// is complete, so a large response would otherwise deadlock with that upload.
    pub(crate) discards_input: bool,
}

impl<'a, T: Transport + ?Sized> BlockingWriter<'a, T> {
    #[inline]
    pub(crate) fn new(transport: &'a T, timeout: Duration) -> Self {
        Self {
            transport,
            timeout,
            min_rate: &MinDataRate::NONE,
            deficit: Cell::default(),
            discards_input: false,
        }
    }

    #[inline]
    pub(crate) fn with_min_rate(self, min_rate: &'a MinDataRate) -> Self {
        Self { min_rate, ..self }
    }

    /// Sends and empties `bytes`.
    #[inline(always)]
    pub(crate) fn flush(&self, bytes: &mut Vec<u8>) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let result = match self.transport.try_write(&[IoSlice::new(bytes)]) {
            Ok(sent_len) if sent_len == bytes.len() => self.retry(|| self.transport.try_flush()),
            Ok(sent_len) => self.write_all(&mut [IoSlice::new(&bytes[sent_len..])]),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
            Err(_) => self.write_all(&mut [IoSlice::new(bytes)]),
        };
        bytes.clear();
        result
    }

    /// As [`Self::flush`], and then closes the write side. The last bytes share a packet with the FIN.
    #[inline(never)]
    pub(crate) fn flush_and_close(&self, bytes: &mut Vec<u8>) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if self.transport.is_plain() {
            let sent_len = self.transport.socket().try_send(bytes, libc::MSG_MORE);
            bytes.drain(..sent_len.unwrap_or(0));
        }
        self.flush(bytes).map(|()| self.transport.shutdown_write())
    }

    #[inline(never)]
    pub(crate) fn write_all(&self, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
        while !slices.is_empty() {
            let sent_len = self.retry(|| self.transport.try_write(slices))?;
            self.record_progress(Duration::ZERO, sent_len);
            IoSlice::advance_slices(&mut slices, sent_len);
        }
        self.retry(|| self.transport.try_flush())
    }

    /// Sends up to `len` bytes of `file` from `offset`. The transport must be plain.
    pub(crate) fn send_file(&self, file: &File, offset: u64, len: u64) -> io::Result<usize> {
        let len = len.min(1 << 30) as usize;
        self.retry(|| self.transport.socket().try_send_file(file, offset, len))
            .inspect(|&sent_len| self.record_progress(Duration::ZERO, sent_len))
    }

    fn record_progress(&self, wait_time: Duration, sent_len: usize) {
        self.deficit.update(|deficit| {
            self.min_rate
                .update_deficit(deficit, wait_time, sent_len as u64)
        });
    }

    #[inline]
    fn retry<R>(&self, mut attempt: impl FnMut() -> io::Result<R>) -> io::Result<R> {
        let mut deadline = None;
        loop {
            match attempt() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.wait_until_writable(&mut deadline)?
                }
                result => return result,
            }
        }
    }

    /// The kernel reports writability only once a third of the send buffer is free, which can take
    /// a slow reader minutes. So this returns after `retry_interval`, and the caller retries.
    #[cold]
    fn wait_until_writable(&self, deadline: &mut Option<MonotonicTime>) -> io::Result<()> {
        let (socket, now) = (self.transport.socket(), MonotonicTime::now());
        let mut retry_interval = self.timeout / 8;
        if self.discards_input {
            match discard_input(socket) {
                Ok(true) => retry_interval = Duration::from_millis(1),
                Ok(false) => retry_interval = retry_interval.min(Duration::from_millis(20)),
                Err(_) => {}
            }
        }
        // A screening holds reserved capacity, so it never waits for the client.
        let timeout = match is_screening() {
            true => Duration::ZERO,
            false => self.min_rate.get_timeout(self.deficit.get(), self.timeout),
        };
        if now >= *deadline.get_or_insert(now + timeout) {
            return Err(io::Error::new(
                ErrorKind::TimedOut,
                format!(
                    "write timed out: the client accepted no bytes within `stall_timeout` ({:?}), or fewer \
                     than `min_data_rate`",
                    self.timeout
                ),
            ));
        }
        let result = socket.wait_until_ready(Interest::Write, now + retry_interval);
        self.record_progress(MonotonicTime::now() - now, 0);
        match result {
            Err(error) if error.kind() != ErrorKind::TimedOut => Err(error),
            _ => Ok(()),
        }
    }
}
