//! The lingering close (RFC 9112, 9.6).
//!
//! Closing a socket with unread input sends a reset, which can make the client discard the last
//! response. So the server closes only the write side, and discards input until the client closes,
//! is silent for a while, or has used up `stall_timeout`.

use std::time::Duration;

use tambour_reactor::{Interest, MonotonicTime, NextAction, Socket, get_cached_time};

use super::{DRAIN_IDLE_TIMEOUT, ProtocolContext};
use crate::transport::{Transport, discard_input};

const LINGER_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long to discard input that the server will not use.
pub(crate) struct LingerTimer {
    /// When to stop if no more input arrives.
    idle_deadline: MonotonicTime,
    /// When to stop even if input keeps arriving.
    final_deadline: MonotonicTime,
}

impl LingerTimer {
    pub(crate) fn start(context: &ProtocolContext) -> Self {
        let now = MonotonicTime::now();
        let final_deadline = now + context.limits.stall_timeout;
        Self {
            idle_deadline: final_deadline.min(now + get_idle_timeout(context)),
            final_deadline,
        }
    }

    /// Returns the new deadline, or `None` if it has passed.
    pub(crate) fn update(
        &mut self,
        has_input: bool,
        context: &ProtocolContext,
    ) -> Option<MonotonicTime> {
        let now = get_cached_time();
        let max_deadline = if has_input {
            self.final_deadline
        } else {
            self.idle_deadline
        };
        self.idle_deadline = max_deadline.min(now + get_idle_timeout(context));
        (now < self.idle_deadline).then_some(self.idle_deadline)
    }
}

pub(crate) struct LingeringClose(LingerTimer);

impl LingeringClose {
    /// Closes the write side of `transport`.
    pub(crate) fn start(transport: &impl Transport, context: &ProtocolContext) -> Self {
        transport.shutdown_write();
        Self(LingerTimer::start(context))
    }

    pub(crate) fn next_action(&self) -> NextAction {
        NextAction::Wait(Interest::Read, self.0.idle_deadline)
    }

    #[inline(never)]
    pub(crate) fn run(&mut self, socket: &Socket, context: &ProtocolContext) -> NextAction {
        match discard_input(socket).map(|has_input| self.0.update(has_input, context)) {
            Ok(Some(_)) => self.next_action(),
            Ok(None) | Err(_) => NextAction::Close,
        }
    }
}

fn get_idle_timeout(context: &ProtocolContext) -> Duration {
    if context.is_draining() {
        DRAIN_IDLE_TIMEOUT
    } else {
        LINGER_IDLE_TIMEOUT
    }
}
