//! Rate limiting by key.
//!
//! governor decides each request from one timestamp for its key: the time at which that key's
//! allowance is full again. The timestamps are in a fixed-size, set-associative table, indexed by a
//! keyed hash, so memory depends on neither the number nor the length of the keys.

use std::fmt;
use std::hash::{BuildHasher, Hash, RandomState};
use std::net::IpAddr;
use std::num::NonZero;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use governor::clock::{Clock, MonotonicClock};
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::StateStore;
use governor::{Quota, RateLimiter};
use http::StatusCode;
use http::header::RETRY_AFTER;

use super::Layer;
use crate::extract::{ClientIp, Request};
use crate::refusal::{RefusalReason, count_refusal};
use crate::response::{HttpError, HttpErrorKind, IntoResponse};
use crate::routing::{Route, Service};

const DEFAULT_MAX_KEYS: usize = 65_536;
const ENTRIES_PER_SET: usize = 16;

type Limiter = RateLimiter<u64, TimestampTable, MonotonicClock, NoOpMiddleware<std::time::Instant>>;
type HashKeyFn = dyn Fn(&Request) -> u64 + Send + Sync;

/// Limits the request rate of each client, and rejects the excess with 429 and `Retry-After`. Needs
/// the `rate-limit` feature.
///
/// By default a client is its [`ClientIp`], and an IPv6 client its /64 network. The allowance is
/// shared by every route that the layer, or a clone of it, wraps.
///
/// ```
/// use std::time::Duration;
/// use tambour::{Router, middleware::RateLimitLayer, routing::get, test::TestClient};
///
/// let per_api_key = RateLimitLayer::new(1, Duration::from_secs(60))
///     .key_by(|request| request.headers().get("x-api-key").cloned());
/// let client = TestClient::new(Router::new().route("/", get(|| "ok")).layer(per_api_key));
///
/// let send = |key| client.get("/").header("x-api-key", key).send().status();
/// assert_eq!([send("a"), send("a"), send("b")], [200, 429, 200]);
/// ```
#[derive(Clone)]
#[must_use]
pub struct RateLimitLayer {
    quota: Quota,
    max_keys: usize,
    hash_key: Arc<HashKeyFn>,
    /// Created on first use, and replaced by each setter.
    limiter: Arc<OnceLock<Limiter>>,
}

impl RateLimitLayer {
    /// Allows each key `request_count` requests at once, and replenishes them evenly over `period`.
    ///
    /// # Panics
    /// If `request_count` or `period` is zero.
    #[track_caller]
    pub fn new(request_count: u32, period: Duration) -> Self {
        let quota = period
            .checked_div(request_count)
            .and_then(Quota::with_period);
        let Some(quota) = quota else {
            panic!(
                "invalid rate limit: {request_count} requests in {period:?}; both must be positive"
            );
        };
        Self {
            quota,
            max_keys: DEFAULT_MAX_KEYS,
            hash_key: build_hasher(find_client_network),
            limiter: Arc::default(),
        }
        .burst(request_count)
    }

    /// Sets how many requests an idle key may make at once, without changing the sustained rate.
    ///
    /// # Panics
    /// If `request_count` is zero.
    #[track_caller]
    pub fn burst(self, request_count: u32) -> Self {
        let request_count = NonZero::new(request_count).expect("`burst` must be positive");
        Self {
            quota: self.quota.allow_burst(request_count),
            limiter: Arc::default(),
            ..self
        }
    }

    /// Identifies a client by the value that `get_key` returns, such as a tenant's id. Requests for
    /// which it returns `None` share one allowance, as do all requests if it returns `()`.
    pub fn key_by<K: Hash>(self, get_key: impl Fn(&Request) -> K + Send + Sync + 'static) -> Self {
        Self {
            hash_key: build_hasher(get_key),
            limiter: Arc::default(),
            ..self
        }
    }

    /// Sets how many keys are tracked, at about 17 bytes each; 65,536 by default. When a new key
    /// needs an entry, it replaces one of those that have used the least of their allowance.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self {
            max_keys,
            limiter: Arc::default(),
            ..self
        }
    }

    /// Counts `request`, or returns the time until its key may make another.
    fn check_request(&self, request: &Request) -> Result<(), Duration> {
        let limiter = self.limiter.get_or_init(|| {
            RateLimiter::new(
                self.quota,
                TimestampTable::new(self.max_keys),
                MonotonicClock,
            )
        });
        let result = limiter.check_key(&(self.hash_key)(request));
        result.map_err(|denial| denial.wait_time_from(MonotonicClock.now()))
    }
}

fn build_hasher<K: Hash>(
    get_key: impl Fn(&Request) -> K + Send + Sync + 'static,
) -> Arc<HashKeyFn> {
    let hasher = RandomState::new();
    Arc::new(move |request| hasher.hash_one(get_key(request)))
}

/// One IPv6 subscriber usually has a whole /64, and could otherwise use a new address each time.
fn find_client_network(request: &Request) -> Option<IpAddr> {
    Some(match ClientIp::from_extensions(request.extensions())?.0 {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    })
}

impl Layer for RateLimitLayer {
    fn layer(&self, inner: Route) -> Route {
        let limit = self.clone();
        Route::from_fn(move |request| match limit.check_request(&request) {
            Ok(()) => inner.call(request),
            Err(delay) => {
                count_refusal(RefusalReason::RateLimit);
                // Rounded up, so that a client that waits this long is accepted.
                let seconds = delay.as_secs() + 1;
                let message = format!("Rate limit exceeded; retry in {seconds} s");
                let error = HttpError::new(
                    StatusCode::TOO_MANY_REQUESTS,
                    HttpErrorKind::RateLimited,
                    message,
                );
                ([(RETRY_AFTER, seconds)], error).into_response()
            }
        })
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer")
            .field("quota", &self.quota)
            .field("max_keys", &self.max_keys)
            .finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Default)]
struct TableEntry {
    key_hash: u64,
    /// When the key's allowance is full again, in nanoseconds since the limiter's creation.
    full_at: u64,
}

struct TimestampTable(Box<[Mutex<[TableEntry; ENTRIES_PER_SET]>]>);

impl TimestampTable {
    fn new(max_keys: usize) -> Self {
        let set_count = max_keys.div_ceil(ENTRIES_PER_SET).max(1);
        Self((0..set_count).map(|_| Mutex::default()).collect())
    }
}

impl StateStore for TimestampTable {
    type Key = u64;

    fn measure_and_replace<T, F, E>(&self, &key_hash: &u64, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let set = &self.0[key_hash as usize % self.0.len()];
        let mut entries = set.lock().unwrap_or_else(PoisonError::into_inner);
        // The key's own entry, or else the one that is full soonest. A flood of new keys therefore
        // evicts other new keys before it evicts a key that is at its limit.
        let entry = entries
            .iter_mut()
            .min_by_key(|entry| (entry.key_hash != key_hash, entry.full_at));
        let entry = entry.expect("a set is not empty");
        let (outcome, full_at) =
            decide((entry.key_hash == key_hash).then(|| entry.full_at.into()))?;
        *entry = TableEntry {
            key_hash,
            full_at: full_at.into(),
        };
        Ok(outcome)
    }
}
