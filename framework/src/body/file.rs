//! A body that is a range of a file.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use super::BodySource;

/// The part of a file that is still to be sent.
pub(crate) struct FileRange {
    pub(crate) file: File,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

impl FileRange {
    /// Records that a read or send of a non-empty part of the range transferred `count` bytes.
    pub(crate) fn advance(&mut self, count: usize) -> io::Result<usize> {
        if count == 0 {
            let message = format!(
                "the file ended with {} bytes of the body remaining",
                self.len
            );
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        self.offset += count as u64;
        self.len -= count as u64;
        Ok(count)
    }
}

impl Read for FileRange {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let requested_len = self.len.min(buffer.len() as u64) as usize;
        if requested_len == 0 {
            return Ok(0);
        }
        let count = self
            .file
            .read_at(&mut buffer[..requested_len], self.offset)?;
        self.advance(count)
    }
}

impl BodySource for FileRange {
    fn remaining(&self) -> Option<u64> {
        Some(self.len)
    }
}
