//! The server as its HTTP connections see it.

use std::sync::Arc;
use std::time::Duration;

use super::admission::HttpAdmission;
use crate::proto::common::{Dispatch, Incoming, Limits, ProtocolContext, Reply};
use crate::routing::App;
use crate::server::connection_limit::ConnectionKind;
use crate::server::lifecycle::{Drain, RunningServer};

/// How long a connection beyond `max_connections` may be idle, or take for a handshake or a head.
const EXCESS_CONNECTION_TIMEOUT: Duration = Duration::from_secs(1);

/// One context for each [`ConnectionKind`].
#[derive(Clone)]
pub(super) struct Contexts {
    regular: Arc<ProtocolContext>,
    excess: Arc<ProtocolContext>,
}

impl Contexts {
    pub(super) fn new(app: Arc<App>, limits: Limits, server: &RunningServer<'_>) -> Self {
        let create_context = |limits, connections| {
            let admission = HttpAdmission {
                app: app.clone(),
                controller: server.controller.clone(),
                connections,
            };
            Arc::new(ProtocolContext::new(app.clone(), admission, limits))
        };
        let excess_limits = Limits {
            head_timeout: limits.head_timeout.min(EXCESS_CONNECTION_TIMEOUT),
            idle_timeout: limits.idle_timeout.min(EXCESS_CONNECTION_TIMEOUT),
            ..limits
        };
        let connections = (
            server.state.connection_count.clone(),
            server.connection_limit,
        );
        Self {
            regular: create_context(limits, None),
            excess: create_context(excess_limits, Some(connections)),
        }
    }

    pub(super) fn get(&self, kind: ConnectionKind) -> Arc<ProtocolContext> {
        match kind {
            ConnectionKind::Regular => self.regular.clone(),
            ConnectionKind::Excess => self.excess.clone(),
        }
    }
}

impl Drain for Contexts {
    fn start_drain(&self, shutdown_timeout: Duration) {
        self.regular.start_drain(shutdown_timeout);
        self.excess.start_drain(shutdown_timeout);
    }

    fn abort_connections(&self) {
        self.regular.reset_close_delimited();
        self.excess.reset_close_delimited();
    }
}

impl Dispatch for App {
    fn dispatch(&self, request: &mut Incoming<'_>) -> Reply {
        self.call(request)
    }
}
