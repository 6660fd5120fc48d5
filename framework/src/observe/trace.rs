//! A record of every state transition, in the JSON trace format that Perfetto opens.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Write};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use tambour_reactor::metrics::TraceSpan;

use super::dump::get_state_name;
use super::{NO_ROUTE, Observer, lock_ignoring_poison};
use crate::coroutine::State;

/// A trace keeps this many spans, about 60 MB, and counts the rest as dropped.
const MAX_SPAN_COUNT: usize = 1 << 20;
/// A worker's ring buffer holds the spans of several intervals.
const DRAIN_INTERVAL: Duration = Duration::from_millis(10);

/// What the coroutines did during [`Observer::trace`].
#[derive(Debug)]
pub struct Trace {
    spans: Vec<TraceSpan>,
    dropped: u64,
}

impl Observer {
    /// Records, for `duration`, each interval that a coroutine spends running, parked or queued. If
    /// another trace is being recorded, this one follows it.
    pub fn trace(&self, duration: Duration) -> Trace {
        let _guard = lock_ignoring_poison(&self.state.trace_lock);
        let (mut spans, mut dropped, start) = (Vec::new(), 0, Instant::now());
        self.registry.set_tracing(true);
        loop {
            let remaining = duration.saturating_sub(start.elapsed());
            if remaining.is_zero() {
                self.registry.set_tracing(false);
            }
            let overflow_count = self.registry.drain_spans(|span| match spans.len() {
                MAX_SPAN_COUNT => dropped += 1,
                _ => spans.push(span),
            });
            dropped += overflow_count;
            if remaining.is_zero() {
                return Trace { spans, dropped };
            }
            thread::sleep(remaining.min(DRAIN_INTERVAL));
        }
    }
}

impl Trace {
    /// How many intervals were recorded.
    pub fn recorded(&self) -> usize {
        self.spans.len()
    }

    /// How many were not, because a worker's ring buffer or the trace was full.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Writes it as a file for <https://ui.perfetto.dev>, with a track for each coroutine.
    pub fn write_to(&self, writer: impl Write) -> io::Result<()> {
        let mut writer = BufWriter::new(writer);
        let name = json!({"name": format!("Tambour ({} spans dropped)", self.dropped)});
        let process = json!({"ph": "M", "name": "process_name", "pid": 1, "args": name});
        write!(
            writer,
            "{{\"dropped\":{},\"traceEvents\":[\n{process}",
            self.dropped
        )?;
        let coroutine_ids: BTreeSet<_> = self.spans.iter().map(|span| span.task_id).collect();
        for id in coroutine_ids {
            let name = json!({"name": "coroutine"});
            let track =
                json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": id, "args": name});
            write!(writer, ",\n{track}")?;
        }
        for span in &self.spans {
            write_span(&mut writer, span)?;
        }
        writer.write_all(b"\n]}\n")?;
        writer.flush()
    }
}

fn write_span(writer: &mut impl Write, span: &TraceSpan) -> io::Result<()> {
    let TraceSpan {
        task_id,
        worker_index,
        state,
        ..
    } = *span;
    let route = span.label.map_or(NO_ROUTE, |label| label.name());
    let name = match state {
        State::Running => route,
        State::Syscall { call } => call,
        state => get_state_name(state),
    };
    let split_micros = |nanos: u64| (nanos / 1000, nanos % 1000);
    let ((start, start_nanos), (duration, duration_nanos)) = (
        split_micros(span.start_nanos),
        split_micros(span.duration_nanos),
    );
    write!(
        writer,
        ",\n{{\"ph\":\"X\",\"pid\":1,\"tid\":{task_id},\"ts\":{start}.{start_nanos:03},\
         \"dur\":{duration}.{duration_nanos:03},\"cat\":\"{}\",\"name\":",
        get_state_name(state),
    )?;
    serde_json::to_writer(&mut *writer, name)?;
    write!(writer, ",\"args\":{{\"worker\":{worker_index},\"route\":")?;
    serde_json::to_writer(&mut *writer, route)?;
    writer.write_all(b"}}")
}
