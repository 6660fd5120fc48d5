//! The runtime's counters in HTTP's terms: its labels are routes, and its outcomes status classes.

use std::collections::BTreeMap;
use std::time::Duration;

use tambour_reactor::metrics::{LabelTotals, MetricsTotals};

use super::Histogram;
use crate::refusal::REFUSAL_REASON_NAMES;
use crate::routing::request_metrics::decode_detail_code;
use crate::timed_out::{FINISHED_COUNTER_INDEX, TIMED_OUT_COUNTER_INDEX};

/// The counters of the observed runtimes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// By matched route or task name. Other work is under the empty name.
    pub routes: BTreeMap<&'static str, RouteTotals>,
    /// How long new and woken work waited for a worker.
    pub queue_delay: Histogram,
    /// Hand-offs for a call that cannot be polled, for a blocking call that no hook saw, and for
    /// code that could not be preempted.
    pub hand_offs: [u64; 3],
    /// Refused requests and connections, by reason.
    pub refusals: BTreeMap<&'static str, u64>,
    /// Handlers that have exceeded a timeout.
    pub handler_timeouts: u64,
    /// Those among them that still run.
    pub timed_out_handlers: u64,
}

/// The counters of one route.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RouteTotals {
    /// Requests answered with 1xx, 2xx, 3xx, 4xx and 5xx.
    pub requests: [u64; 5],
    /// The same requests by method and status. A method outside HTTP's standard is `other`, and the
    /// pairs past a worker's first 64 for this route are under `("other", 0)`.
    pub responses: BTreeMap<(&'static str, u16), u64>,
    /// From when a worker started on the request until its response body ended.
    pub latency: Histogram,
    /// Time on a worker.
    pub cpu: Duration,
    /// Time in blocking calls that have returned.
    pub parked: Duration,
    /// Time spent waiting for a worker after a wait, a yield or a preemption.
    pub queued: Duration,
    /// The number of preemptions.
    pub preemptions: u64,
}

pub(super) fn convert_totals(totals: MetricsTotals) -> Totals {
    let convert_route = |(name, totals): (&'static str, LabelTotals)| {
        let decode = |(code, count): (Option<u16>, u64)| {
            (code.map_or(("other", 0), decode_detail_code), count)
        };
        let route = RouteTotals {
            requests: totals.outcomes,
            responses: totals.details.into_iter().map(decode).collect(),
            latency: totals.latency,
            cpu: totals.cpu,
            parked: totals.parked,
            queued: totals.queued,
            preemptions: totals.preemptions,
        };
        (name, route)
    };
    let handler_timeouts = totals.custom_counters[TIMED_OUT_COUNTER_INDEX];
    Totals {
        handler_timeouts,
        // The workers' counters are not read at one instant.
        timed_out_handlers: handler_timeouts
            .saturating_sub(totals.custom_counters[FINISHED_COUNTER_INDEX]),
        routes: totals.labels.into_iter().map(convert_route).collect(),
        queue_delay: totals.queue_delay,
        hand_offs: totals.hand_offs,
        refusals: REFUSAL_REASON_NAMES
            .iter()
            .copied()
            .zip(totals.custom_counters)
            .collect(),
    }
}
