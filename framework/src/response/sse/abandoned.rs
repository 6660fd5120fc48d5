//! Bounds the event sources that are still blocked after their stream has ended.
//!
//! Each holds a coroutine that no other limit counts, and a client can create one with every
//! reconnection. So new streams are refused while there are too many.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// About 1 GB of parked coroutines.
const MAX_ABANDONED_SOURCES: usize = 65_536;

static ABANDONED_COUNT: AtomicUsize = AtomicUsize::new(0);

pub(super) fn is_limit_reached() -> bool {
    ABANDONED_COUNT.load(Relaxed) >= MAX_ABANDONED_SOURCES
}

/// Shared by a stream's writer and its source's task. The source counts as abandoned from
/// [`end_stream`](Self::end_stream), which the writer must call once, until both have dropped this.
pub(super) struct SourceGuard;

impl SourceGuard {
    pub(super) fn end_stream(&self) {
        ABANDONED_COUNT.fetch_add(1, Relaxed);
    }
}

impl Drop for SourceGuard {
    fn drop(&mut self) {
        ABANDONED_COUNT.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use tambour_services::{Latch, wait_until};

    use super::*;
    use crate::response::IntoResponse;
    use crate::response::sse::{Event, KeepAlive, Sse};

    #[test]
    fn streams_are_refused_until_an_abandoned_source_returns() {
        ABANDONED_COUNT.fetch_add(MAX_ABANDONED_SOURCES - 1, Relaxed);
        let latch = Latch::default();
        let open_stream = || {
            let latch = latch.clone();
            let events = std::iter::once_with(move || {
                latch.wait();
                Event::default().data("late")
            });
            let keep_alive = KeepAlive::new().interval(std::time::Duration::from_millis(1));
            Sse::new(events).keep_alive(keep_alive).into_response()
        };
        let mut body = open_stream().into_body();
        body.read_exact(&mut [0]).unwrap();
        latch.wait_for_arrivals(1);
        assert_eq!(open_stream().status(), 200);

        drop(body);
        wait_until("the source is abandoned", is_limit_reached);
        let refusal = open_stream();
        assert_eq!(refusal.status(), 503);
        assert!(refusal.headers().contains_key("retry-after"));

        latch.open();
        wait_until("the source has returned", || !is_limit_reached());
        assert_eq!(open_stream().status(), 200);
    }
}
