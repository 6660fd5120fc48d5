//! Why the server turned a request or a connection away, for `tambour_refusals_total`.

use tambour_reactor::metrics::increment_counter;

macro_rules! define_reasons {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        /// A variant's discriminant is the index of its counter in the runtime.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum RefusalReason {
            $($(#[$doc])* $variant,)*
        }

        /// The metric's `reason` label, by discriminant.
        pub(crate) const REFUSAL_REASON_NAMES: &[&str] = &[$($name),*];
    };
}

define_reasons! {
    /// The server has `max_connections` connections.
    MaxConnections = "max_connections",
    /// The request did not start within its queue's timeout.
    QueueTimeout = "queue_timeout",
    /// The request's queue has its maximum length.
    QueueFull = "queue_full",
    /// The client disconnected before the request started.
    ClientGone = "client_disconnected",
    /// Stacks, threads, descriptors or memory are exhausted.
    ResourceShortage = "resource_shortage",
    /// A `ConcurrencyLimitLayer` and its queue are full.
    ConcurrencyLimit = "concurrency_limit",
    /// The client exceeded a `RateLimitLayer`.
    #[cfg_attr(not(feature = "rate-limit"), expect(dead_code))]
    RateLimit = "rate_limit",
    /// The client sent data below the minimum rate.
    SlowClient = "slow_client",
}

/// Counts a refusal, if the caller is a task or a session of an observed runtime.
#[cold]
pub(crate) fn count_refusal(reason: RefusalReason) {
    increment_counter(reason as usize);
}
