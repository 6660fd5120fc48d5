//! An observer's settings.

use std::time::Duration;
use std::{fmt, io};

use super::detectors::{self, DetectorSettings};
use super::{Observer, Report};
use crate::log;

/// Configures an [`Observer`]. `Duration::MAX` turns a detector's threshold off.
#[must_use]
pub struct ObserverBuilder {
    detectors: DetectorSettings,
    allowed_hosts: Vec<String>,
}

impl Default for ObserverBuilder {
    fn default() -> Self {
        Self {
            detectors: DetectorSettings {
                parked_after: Duration::from_secs(30),
                starved_after: Duration::from_secs(5),
                hog_after: Duration::from_secs(1),
                report_every: Duration::from_secs(60),
                on_report: Box::new(|report| log::warning!("{report}")),
            },
            allowed_hosts: Vec::new(),
        }
    }
}

impl ObserverBuilder {
    /// Reports a wait that lasts for `threshold`. Default: 30 s.
    pub fn parked_after(mut self, threshold: Duration) -> Self {
        self.detectors.parked_after = threshold;
        self
    }

    /// Reports a runnable coroutine that is not resumed for `threshold`. Default: 5 s.
    pub fn starved_after(mut self, threshold: Duration) -> Self {
        self.detectors.starved_after = threshold;
        self
    }

    /// Reports a coroutine that computes for `threshold` without waiting. Default: 1 s.
    pub fn hog_after(mut self, threshold: Duration) -> Self {
        self.detectors.hog_after = threshold;
        self
    }

    /// Makes at most one report per `interval` for each kind of finding and route, and counts the
    /// rest. Default: 60 s.
    pub fn report_every(mut self, interval: Duration) -> Self {
        self.detectors.report_every = interval;
        self
    }

    /// Calls `callback` for each report, on the detectors' thread. Default: it is logged as a
    /// warning.
    pub fn on_report(mut self, callback: impl Fn(&Report) + Send + 'static) -> Self {
        self.detectors.on_report = Box::new(callback);
        self
    }

    /// Serves the live page under the name `host`, such as `admin.internal`, on any port.
    /// `localhost` and IP addresses are always allowed, and `/metrics` is served under any name.
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.allowed_hosts.push(host.into());
        self
    }

    /// Creates the observer and starts its detectors' thread, which exits once the observer, its
    /// clones and its runtimes are dropped.
    ///
    /// # Errors
    ///
    /// If an [allowed host](Self::allow_host) is not a host name, or no thread can be started.
    pub fn build(self) -> io::Result<Observer> {
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
        let is_invalid = |host: &&String| host.is_empty() || !host.bytes().all(is_name_byte);
        if let Some(host) = self.allowed_hosts.iter().find(is_invalid) {
            let message = format!(
                "`allow_host` got {host:?}; pass a name such as \"admin.internal\", with no scheme, \
                 port or wildcard"
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let observer = Observer::with_allowed_hosts(self.allowed_hosts);
        let reports = observer.state.reports.clone();
        detectors::start_thread(self.detectors, observer.registry.clone(), reports)?;
        Ok(observer)
    }
}

impl fmt::Debug for ObserverBuilder {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("ObserverBuilder")
            .finish_non_exhaustive()
    }
}
