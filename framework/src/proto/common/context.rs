//! The state that all HTTP connections of one server share.

use std::mem::DropGuard;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use slab::Slab;
use tambour_reactor::{MonotonicTime, Socket};

use super::admission::Admission;
use super::{Incoming, Limits, Reply};
use crate::transport::reset_connection;

/// While draining, how long a silent client has to finish a handshake or to close.
pub(crate) const DRAIN_IDLE_TIMEOUT: Duration = Duration::from_millis(500);

/// While draining, how long an idle HTTP/1 connection stays open after the last response on any
/// connection, and the limit of that extension.
const DRAIN_KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DRAIN_KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(5);

/// When idle HTTP/1 connections close during shutdown.
///
/// HTTP/1 cannot announce the close of an idle connection, and a proxy may be sending a request on
/// it at that moment, which is lost. So idle connections stay open, and a request on one is answered
/// with `Connection: close`. Each such response extends the period for all the others, so a proxy
/// that has traffic uses up its whole pool, and any that remain close while it has none.
struct KeepAliveDrain {
    timeout: Duration,
    deadline: MonotonicTime,
    max_deadline: MonotonicTime,
}

/// The application, as the protocols call it.
pub(crate) trait Dispatch: Send + Sync + 'static {
    /// Runs the handler of `request`. It may block or panic.
    fn dispatch(&self, request: &mut Incoming<'_>) -> Reply;
}

/// Aligned, so that the fields that each request reads share no cache line with the reference count
/// of the enclosing `Arc`.
#[repr(align(128))]
pub(crate) struct ProtocolContext {
    pub(crate) dispatcher: Arc<dyn Dispatch>,
    pub(crate) admission: Box<dyn Admission>,
    pub(crate) limits: Limits,
    is_draining: AtomicBool,
    /// Set before `is_draining`.
    keep_alive_drain: OnceLock<Box<Mutex<KeepAliveDrain>>>,
    /// The connections that are sending a close-delimited response, as HTTP/1.0 requires. Boxed,
    /// to keep writes to the lock off this cache line.
    close_delimited: Box<Mutex<Slab<Socket>>>,
}

impl ProtocolContext {
    pub(crate) fn new(
        dispatcher: Arc<dyn Dispatch>,
        admission: impl Admission,
        limits: Limits,
    ) -> Self {
        Self {
            dispatcher,
            admission: Box::new(admission),
            limits,
            is_draining: AtomicBool::new(false),
            keep_alive_drain: OnceLock::new(),
            close_delimited: Box::default(),
        }
    }

    /// Makes each connection close after its current request. The caller then wakes every session.
    pub(crate) fn start_drain(&self, shutdown_timeout: Duration) {
        // Idle connections must not make shutdown reach its timeout.
        let max_timeout = MAX_DRAIN_KEEP_ALIVE_TIMEOUT.min(shutdown_timeout / 2);
        let (now, timeout) = (
            MonotonicTime::now(),
            DRAIN_KEEP_ALIVE_TIMEOUT.min(max_timeout),
        );
        let drain = KeepAliveDrain {
            timeout,
            deadline: now + timeout,
            max_deadline: now + max_timeout,
        };
        let _ = self.keep_alive_drain.set(Box::new(Mutex::new(drain)));
        self.is_draining.store(true, Ordering::Release);
    }

    #[inline]
    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Acquire)
    }

    /// Records that a connection sent its last response. Does nothing unless draining.
    pub(crate) fn extend_keep_alive_drain(&self) {
        if let Some(mut drain) = self.lock_keep_alive_drain() {
            drain.deadline = drain.max_deadline.min(MonotonicTime::now() + drain.timeout);
        }
    }

    /// While draining, when to close an idle connection whose deadline so far is `deadline`.
    #[cold]
    pub(crate) fn get_keep_alive_deadline(&self, deadline: MonotonicTime) -> MonotonicTime {
        self.lock_keep_alive_drain().map_or(deadline, |drain| {
            deadline
                .min(MonotonicTime::now() + drain.timeout)
                .max(drain.deadline)
        })
    }

    fn lock_keep_alive_drain(&self) -> Option<MutexGuard<'_, KeepAliveDrain>> {
        let drain = self.keep_alive_drain.get()?;
        Some(drain.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Includes `socket` in [`Self::reset_close_delimited`] until the guard is dropped.
    pub(crate) fn track_close_delimited(&self, socket: &Socket) -> impl Drop {
        let key = self.lock_close_delimited().insert(socket.clone());
        DropGuard::new(key, |key| drop(self.lock_close_delimited().remove(key)))
    }

    /// Resets each connection on which a plain close would make a truncated response look complete.
    pub(crate) fn reset_close_delimited(&self) {
        for (_, socket) in &*self.lock_close_delimited() {
            reset_connection(socket);
        }
    }

    fn lock_close_delimited(&self) -> MutexGuard<'_, Slab<Socket>> {
        self.close_delimited
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
