//! What a poller is asked for, and what it reports.

use crate::util::fd_table::FD_BITS;
use std::os::fd::RawFd;

/// A direction of I/O.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interest {
    /// Data, urgent data, a connection to accept, or the end of input.
    Read,
    /// Space in the send buffer, or the completion of a `connect`.
    Write,
}

impl Interest {
    pub(crate) const fn to_bit(self) -> u8 {
        1 << self as u8
    }
}

// The bits of `Event::flags`. The first two are edges; the others are conditions that last.
pub(crate) const READABLE: u8 = Interest::Read.to_bit();
pub(crate) const WRITABLE: u8 = Interest::Write.to_bit();
/// The peer has closed its sending side, or the connection is broken.
pub(crate) const READ_CLOSED: u8 = 1 << 2;
/// The connection was reset, or is closed in both directions.
pub(crate) const BROKEN: u8 = 1 << 3;
/// TCP urgent data has arrived, and reads stop short at its mark.
pub(crate) const URGENT_DATA: u8 = 1 << 4;

/// A descriptor number and the generation in which it was registered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Token(pub(super) u64);

impl Token {
    pub(crate) fn new(fd: RawFd, generation: u32) -> Token {
        Token(u64::from(generation) << FD_BITS | fd as u64)
    }

    #[inline]
    pub(crate) fn fd(self) -> RawFd {
        (self.0 % (1 << FD_BITS)) as RawFd
    }

    #[inline]
    pub(crate) fn has_generation(self, generation: u32) -> bool {
        let expected = Token::new(self.fd(), generation).0;
        // A key that passes through `polling` is cut to a `usize`.
        match cfg!(native) {
            true => self.0 == expected,
            false => self.0 as usize == expected as usize,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub(crate) token: Token,
    pub(crate) flags: u8,
}
