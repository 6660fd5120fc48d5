//! State notifications for a systemd service of `Type=notify`; see `sd_notify(3)`.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::{env, ffi::OsString, io};

use socket2::{Domain, SockAddr, Socket, Type};

use crate::log;

/// Does nothing unless systemd has set `NOTIFY_SOCKET`.
pub(super) fn notify_systemd(message: &str) {
    let Some(name) = env::var_os("NOTIFY_SOCKET") else {
        return;
    };
    let path = match name.as_bytes() {
        [b'@', abstract_name @ ..] => OsString::from_vec([&[0], abstract_name].concat()),
        _ => name.clone(),
    };
    let send = || -> io::Result<usize> {
        let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
        // A full queue must not delay shutdown.
        socket.set_nonblocking(true)?;
        socket.send_to(message.as_bytes(), &SockAddr::unix(path)?)
    };
    if let Err(error) = send() {
        log::warning!(
            "cannot send {message} to NOTIFY_SOCKET {}: {error}",
            name.display()
        );
    }
}
