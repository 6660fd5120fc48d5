//! A second server that runs, on a thread of its own, until the main one has shut down.

use std::mem::DropGuard;
use std::{io, thread};

use super::ServerHandle;
use crate::log;

pub(super) struct Companion {
    handle: ServerHandle,
    serve: Box<dyn FnOnce() -> io::Result<()> + Send>,
}

impl Companion {
    pub(super) fn new(
        handle: ServerHandle,
        serve: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) -> Self {
        Self {
            handle,
            serve: Box::new(serve),
        }
    }

    /// Dropping the guard stops the server, and waits for that.
    pub(super) fn start(self) -> io::Result<impl Drop> {
        let serve = move || {
            if let Err(error) = (self.serve)() {
                log::error!("the admin server failed: {error}");
            }
        };
        thread::Builder::new()
            .name("tambour-admin".to_owned())
            .spawn(serve)?;
        Ok(DropGuard::new(self.handle, |handle| {
            handle.shutdown();
            handle.wait();
        }))
    }
}
