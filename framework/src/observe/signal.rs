//! Writing a dump on a signal.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use signal_hook::consts::FORBIDDEN;
use signal_hook::low_level::pipe;

/// From now on, writes a [`dump`](super::dump) to standard error whenever the process gets `signal`,
/// such as `libc::SIGUSR1`. A thread of its own does that, so it works while every worker is stuck.
///
/// # Errors
///
/// If there is no such signal, or it cannot be handled.
pub fn dump_on_signal(signal: i32) -> io::Result<()> {
    let create_error = |cause: &dyn std::fmt::Display| {
        let message =
            format!("cannot dump on signal {signal}: {cause}; choose one such as SIGUSR1");
        io::Error::new(io::ErrorKind::InvalidInput, message)
    };
    if FORBIDDEN.contains(&signal) {
        return Err(create_error(&"it cannot be handled"));
    }
    let (writer, mut reader) = UnixStream::pair()?;
    pipe::register(signal, writer).map_err(|error| create_error(&error))?;
    let write_dumps = move || {
        tambour_reactor::coroutine::sys::block_all_signals();
        while reader.read_exact(&mut [0]).is_ok() {
            let _ = io::stderr().write_all(format!("tambour: {}", super::dump()).as_bytes());
        }
    };
    thread::Builder::new()
        .name("tambour-dump".into())
        .spawn(write_dumps)
        .map(drop)
}
