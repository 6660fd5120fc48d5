//! Counting requests by status class, and by method and exact status.
//!
//! The runtime's counters take opaque numbers: the class is the outcome index, and the method and
//! status are packed into the detail code.

use http::Method;
use tambour_reactor::metrics::Operation;

use crate::Reply;
use crate::body::BodyOutcome;

/// Any other method is counted as the last, so that a client cannot add series.
const METHOD_NAMES: [&str; 10] = [
    "GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "TRACE", "CONNECT", "other",
];

pub(crate) fn encode_detail_code(method: &str, status: u16) -> u16 {
    let index = METHOD_NAMES.iter().position(|&name| name == method);
    index.unwrap_or(METHOD_NAMES.len() - 1) as u16 * 1000 + status
}

/// The method and the status.
pub(crate) fn decode_detail_code(code: u16) -> (&'static str, u16) {
    (METHOD_NAMES[usize::from(code / 1000)], code % 1000)
}

/// Counts `operation` when the body of `reply` ends: under its status, or as a 500 if it fails.
pub(super) fn record_request(operation: Operation, method: Method, reply: &mut Reply) {
    let reply_status = reply.status.as_u16();
    reply.body.call_on_end(move |outcome| {
        let status = match outcome {
            BodyOutcome::Failed(_) => 500,
            _ => reply_status,
        };
        let class_index = usize::from(status / 100).clamp(1, 5) - 1;
        operation.finish(class_index, encode_detail_code(method.as_str(), status));
    });
}
