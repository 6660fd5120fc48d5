//! Error messages from contexts that can neither lock nor allocate.

use super::platform::write_to_stderr;
use std::{fmt, io};

/// Writes a line to standard error without locking or allocating, truncated to 512 bytes.
#[cold]
#[inline(never)]
pub fn print_diagnostic(message: fmt::Arguments<'_>) {
    let mut line = io::Cursor::new([0; 512]);
    let _ = io::Write::write_fmt(&mut line, format_args!("tambour: {message}\n"));
    write_to_stderr(&line.get_ref()[..line.position() as usize]);
}
