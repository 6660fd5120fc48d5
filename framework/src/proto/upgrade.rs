//! Taking over a connection after `101 Switching Protocols`.
//!
//! ```
//! use tambour::http::{Response, StatusCode, header};
//! use tambour::{Body, upgrade::OnUpgrade};
//!
//! fn echo() -> Response<Body> {
//!     Response::builder()
//!         .status(StatusCode::SWITCHING_PROTOCOLS)
//!         .header(header::CONNECTION, "upgrade")
//!         .header(header::UPGRADE, "echo")
//!         .extension(OnUpgrade::new(|stream| {
//!             let _ = std::io::copy(&mut &stream, &mut &stream);
//!         }))
//!         .body(Body::empty())
//!         .unwrap()
//! }
//! ```

use std::collections::VecDeque;
use std::fmt;
use std::io::{self, IoSlice, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tambour_reactor::set_load_group;

use super::common::ProtocolContext;
use crate::log;
use crate::transport::{BlockingWriter, Transport, read_with_timeout};

pub(crate) type UpgradeCallback = Box<dyn FnOnce(Upgraded) + Send>;

/// In the extensions of a 101 response: what to run on the connection once the head is sent.
///
/// The connection closes when the callback returns.
#[derive(Clone)]
pub struct OnUpgrade(Arc<Mutex<Option<UpgradeCallback>>>);

impl OnUpgrade {
    /// Wraps `callback`, which may block indefinitely.
    pub fn new(callback: impl FnOnce(Upgraded) + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(Some(Box::new(callback)))))
    }

    pub(crate) fn take_callback(&self) -> Option<UpgradeCallback> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl fmt::Debug for OnUpgrade {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("OnUpgrade")
    }
}

/// A connection that has left HTTP. As with a `TcpStream`, a shared reference reads and writes.
///
/// A read waits without limit; a write fails after the server's stall timeout.
pub struct Upgraded {
    pub(crate) transport: Box<dyn Transport>,
    /// Input that was read together with the request.
    pub(crate) buffered: Mutex<VecDeque<u8>>,
    pub(crate) context: Arc<ProtocolContext>,
}

/// Runs `callback` on `transport`, whose first bytes are `buffered`, and logs its panic.
#[inline(never)]
pub(super) fn run_upgrade_callback(
    callback: UpgradeCallback,
    transport: Box<dyn Transport>,
    buffered: Vec<u8>,
    context: &Arc<ProtocolContext>,
) {
    // What the callback computes says nothing about the cost of its route's requests.
    set_load_group(0);
    let upgraded = Upgraded {
        transport,
        buffered: Mutex::new(buffered.into()),
        context: context.clone(),
    };
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| callback(upgraded))) {
        log::error!(
            "an upgraded connection's callback {}",
            log::describe_panic(&*panic)
        );
    }
}

impl Read for &Upgraded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let buffered_len = self
            .buffered
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .read(buffer)?;
        if buffered_len > 0 || buffer.is_empty() {
            return Ok(buffered_len);
        }
        read_with_timeout(self.transport.socket(), Duration::MAX, || {
            self.transport.try_read(buffer)
        })
    }
}

impl Write for &Upgraded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let writer = BlockingWriter::new(&*self.transport, self.context.limits.stall_timeout);
        writer
            .write_all(&mut [IoSlice::new(bytes)])
            .map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for Upgraded {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for Upgraded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Upgraded {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Upgraded")
    }
}
