//! The handle through which a server or a runtime is observed.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::{fmt, io};

use tambour_reactor::metrics::MetricsRegistry;

use super::detectors::ReportHistory;
use super::totals::convert_totals;
use super::{ObserverBuilder, Report, Totals, lock_ignoring_poison};
use crate::coroutine::Listener;
use crate::routing::App;
use crate::routing::request_metrics::encode_detail_code;

/// Success, and the statuses with which the framework answers a burst of failures.
const PRESET_STATUSES: [u16; 4] = [200, 500, 503, 504];

/// Keeps accounts and metrics, runs detectors, and records traces and profiles, for the servers and
/// runtimes that it is given to. Clones share all of that.
///
/// ```
/// use tambour::{Router, Server, observe::Observer, routing::get};
///
/// let observer = Observer::new()?;
/// let server = Server::bind("127.0.0.1:0")?.observer(&observer);
/// # server.handle().shutdown();
/// server.serve(Router::new().route("/", get(|| "Hello, World!")))?;
/// print!("{}", observer.metrics());
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct Observer {
    pub(super) registry: MetricsRegistry,
    pub(super) state: Arc<ObserverState>,
}

type MetricsSource = dyn Fn() -> String + Send + Sync;

#[derive(Default)]
pub(super) struct ObserverState {
    pub(super) reports: ReportHistory,
    /// Held during a trace or a profile, since a registry records one of each at a time.
    pub(super) trace_lock: Mutex<()>,
    pub(super) profile_lock: Mutex<()>,
    #[cfg_attr(not(feature = "dashboard"), expect(dead_code))]
    pub(super) allowed_hosts: Vec<String>,
    pub(super) metrics_sources: Mutex<Vec<Arc<MetricsSource>>>,
    /// One for each running server.
    connection_counts: Mutex<Vec<Weak<AtomicUsize>>>,
}

impl Observer {
    /// An observer whose detectors have their default settings.
    pub fn new() -> io::Result<Self> {
        Self::builder().build()
    }

    /// The default settings, to change before building.
    pub fn builder() -> ObserverBuilder {
        ObserverBuilder::default()
    }

    pub(super) fn with_allowed_hosts(allowed_hosts: Vec<String>) -> Self {
        Self {
            registry: MetricsRegistry::new(),
            state: Arc::new(ObserverState {
                allowed_hosts,
                ..ObserverState::default()
            }),
        }
    }

    /// The counters behind [`metrics`](Self::metrics).
    pub fn totals(&self) -> Totals {
        convert_totals(self.registry.collect_totals())
    }

    /// The detectors' last hundred reports, the oldest first.
    pub fn reports(&self) -> Vec<Report> {
        let history = lock_ignoring_poison(&self.state.reports);
        history.iter().cloned().collect()
    }

    /// A listener that reports illegal state transitions, for a bare coroutine or a scheduler of
    /// your own. An observed runtime needs none.
    pub fn state_checker(&self) -> impl Listener + use<> {
        let registry = self.registry.clone();
        move |change| registry.check_transition(change)
    }

    /// The number of open connections in its servers.
    pub fn connections(&self) -> usize {
        let counts = lock_ignoring_poison(&self.state.connection_counts);
        let running = counts.iter().filter_map(Weak::upgrade);
        running.map(|count| count.load(Relaxed)).sum()
    }

    /// Makes the counters of `app`'s routes appear, as zeros, before its first request.
    pub(crate) fn register_routes(&self, app: &App) {
        for (label, mut methods) in app.list_routes() {
            // Every route with `GET` has `HEAD` too, and few clients use it.
            methods.retain(|&method| method != "HEAD");
            if methods.is_empty() {
                methods.push("GET");
            }
            let encode_codes =
                |method| PRESET_STATUSES.map(|status| encode_detail_code(method, status));
            self.registry
                .register_label(label, methods.into_iter().flat_map(encode_codes));
        }
    }

    pub(crate) fn count_connections_of(&self, count: &Arc<AtomicUsize>) {
        let mut counts = lock_ignoring_poison(&self.state.connection_counts);
        counts.retain(|count| count.strong_count() > 0);
        counts.push(Arc::downgrade(count));
    }
}

impl AsRef<MetricsRegistry> for Observer {
    fn as_ref(&self) -> &MetricsRegistry {
        &self.registry
    }
}

impl fmt::Debug for Observer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Observer").finish_non_exhaustive()
    }
}
