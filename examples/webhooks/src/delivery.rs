//! The workers that deliver events, at least once each.
//!
//! The queue is a table. A worker claims a delivery by moving its next attempt past the request's
//! timeout, so another replica retries it if this process is killed.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use opentelemetry::global::get_text_map_propagator;
use r2d2_postgres::postgres::Row;
use sha2::Sha256;
use tambour::http::Request;
use tambour::middleware::get_trace_headers;
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::{Pool, Result};

const MAX_ATTEMPT_COUNT: i32 = 5;
/// Shorter than both the claim and the server's `shutdown_timeout`.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

const CLAIM_SQL: &str = "
    WITH due AS (
        SELECT event_id, endpoint_id FROM deliveries WHERE status = 'pending' AND next_attempt_at <= now()
        ORDER BY next_attempt_at LIMIT 1 FOR UPDATE SKIP LOCKED
    ), claimed AS (
        UPDATE deliveries SET attempt_count = attempt_count + 1, next_attempt_at = now() + interval '1 minute'
        WHERE (event_id, endpoint_id) = (SELECT * FROM due) RETURNING *
    )
    SELECT event_id, endpoint_id, attempt_count, url, secret, body, trace_parent FROM claimed
    JOIN endpoints ON endpoints.id = endpoint_id
    JOIN events ON (events.tenant_id, events.id) = (endpoints.tenant_id, event_id)";

pub struct Dispatcher {
    pool: Pool,
    agent: ureq::Agent,
    retry_delay: Duration,
    success_count: AtomicU64,
    failure_count: AtomicU64,
}

impl Dispatcher {
    pub fn new(pool: Pool, retry_delay: Duration) -> Self {
        #[allow(
            deprecated,
            reason = "ring builds in seconds, and aws-lc-rs in minutes"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls =
            ureq::tls::TlsConfig::builder().unversioned_rustls_crypto_provider(provider.into());
        // A redirect could lead to an origin that is not allowed.
        let config = ureq::Agent::config_builder()
            .max_redirects(0)
            .tls_config(tls.build());
        Self {
            pool,
            agent: config.timeout_global(Some(REQUEST_TIMEOUT)).build().into(),
            retry_delay,
            success_count: AtomicU64::new(0),
            failure_count: AtomicU64::new(0),
        }
    }

    /// Runs until shutdown cancels the task. Cancellation interrupts only the sleep, so an attempt
    /// that has started is finished and recorded.
    pub fn run_worker(&self) {
        while !tambour::is_cancelled() {
            let has_attempted = self.attempt_next_delivery().unwrap_or_else(|error| {
                tracing::error!(error, "cannot use the delivery queue");
                false
            });
            if !has_attempted {
                let _ = tambour::sleep(POLL_INTERVAL);
            }
        }
    }

    /// Returns whether a delivery was due.
    fn attempt_next_delivery(&self) -> Result<bool> {
        let Some(delivery) = self.pool.get()?.query_opt(CLAIM_SQL, &[])? else {
            return Ok(false);
        };
        let [event_id, endpoint_id]: [i64; 2] =
            ["event_id", "endpoint_id"].map(|name| delivery.get(name));
        let attempt_count: i32 = delivery.get("attempt_count");

        // The span continues the trace of the request that published the event.
        let span = tracing::info_span!("deliver", event_id, endpoint_id, attempt_count);
        if let Some(trace_parent) = delivery.get("trace_parent") {
            let carrier = HashMap::<String, String>::from([("traceparent".into(), trace_parent)]);
            span.set_parent(get_text_map_propagator(|propagator| {
                propagator.extract(&carrier)
            }))?;
        }
        let _entered = span.enter();

        let status = match self.send_event(event_id, &delivery) {
            Ok(()) => {
                self.success_count.fetch_add(1, Relaxed);
                "delivered"
            }
            Err(error) => {
                tracing::warn!(error, "the attempt failed");
                self.failure_count.fetch_add(1, Relaxed);
                if attempt_count < MAX_ATTEMPT_COUNT {
                    "pending"
                } else {
                    "failed"
                }
            }
        };
        let delay_seconds = self.retry_delay.as_secs_f64() * 2_f64.powi(attempt_count - 1);
        let sql =
            "UPDATE deliveries SET status = $3, next_attempt_at = now() + make_interval(secs => $4)
                   WHERE event_id = $1 AND endpoint_id = $2";
        self.pool
            .get()?
            .execute(sql, &[&event_id, &endpoint_id, &status, &delay_seconds])?;
        Ok(true)
    }

    /// The signature is the HMAC-SHA256 of `id.timestamp.body`. A receiver uses the id to ignore
    /// duplicates.
    fn send_event(&self, event_id: i64, delivery: &Row) -> Result<()> {
        let [url, secret, body]: [&str; 3] =
            ["url", "secret", "body"].map(|name| delivery.get(name));
        let timestamp = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes())?;
        let signature = mac
            .chain_update(format!("{event_id}.{timestamp}.{body}"))
            .finalize();
        let mut request = Request::post(url)
            .header("content-type", "application/json")
            .header("webhook-id", event_id)
            .header("webhook-timestamp", timestamp)
            .header(
                "webhook-signature",
                BASE64_STANDARD.encode(signature.into_bytes()),
            )
            .body(body)?;
        request.headers_mut().extend(get_trace_headers());
        match self.agent.run(request)?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("the endpoint answered {status}").into()),
        }
    }

    pub fn format_metrics(&self) -> String {
        format!(
            "# HELP webhook_attempts_total Attempts to deliver an event.\n\
             # TYPE webhook_attempts_total counter\n\
             webhook_attempts_total{{outcome=\"success\"}} {}\n\
             webhook_attempts_total{{outcome=\"failure\"}} {}\n",
            self.success_count.load(Relaxed),
            self.failure_count.load(Relaxed),
        )
    }
}
