//! Where each route computes and where it waits.
//!
//! On-CPU samples come from a signal to each running coroutine, once per [`SAMPLE_INTERVAL`]. A
//! parked coroutine is not disturbed: it samples itself when its wait ends, weighted by the wait's
//! duration. Waits that outlast the profile are read from one snapshot at its end.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use tambour_reactor::metrics::{ProfileSample, snapshot_tasks};

use super::{Backtrace, NO_ROUTE, Observer, WaitCause, WaitTarget, lock_ignoring_poison};
use crate::coroutine::State;

/// Not a multiple of the time slice, so that samples do not correlate with preemptions.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(1900);
/// The interval for sampling waits grows by this for each task, which bounds the cost.
const WAIT_INTERVAL_PER_TASK: Duration = Duration::from_micros(200);
/// A profile keeps this many distinct stacks of each kind, about 16 MB before they are resolved.
const MAX_STACK_COUNT: usize = 1 << 14;

/// The result of [`Observer::profile`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// Where coroutines computed.
    pub on_cpu: Stacks,
    /// Where they were parked. Each stack ends in its call and peer.
    pub off_cpu: Stacks,
    /// Samples that were dropped because a worker's ring buffer or the profile was full.
    pub dropped: u64,
}

/// Time by route and stack. It displays as folded stacks, one per line and weighted in
/// microseconds, which flame graph tools and speedscope read.
#[derive(Clone, Debug, Default)]
pub struct Stacks(BTreeMap<String, Duration>);

#[derive(PartialEq, Eq, Hash)]
struct StackKey {
    route: Option<&'static str>,
    return_addresses: Vec<usize>,
    cause: Option<WaitCause>,
}

/// Time by unresolved stack.
#[derive(Default)]
struct StackTable {
    times: HashMap<StackKey, Duration>,
    dropped_count: u64,
}

impl Observer {
    /// Samples stacks for `duration`. If another profile is being recorded, this one follows it.
    pub fn profile(&self, duration: Duration) -> Profile {
        let guard = lock_ignoring_poison(&self.state.profile_lock);
        let (mut on_cpu, mut off_cpu) = (StackTable::default(), StackTable::default());
        let mut add_sample = |sample: ProfileSample| {
            let (route, addresses) = (sample.label, sample.backtrace.addresses().to_vec());
            match sample.wait {
                None => on_cpu.add_time(route, addresses, None, SAMPLE_INTERVAL),
                Some((cause, time)) => off_cpu.add_time(route, addresses, Some(cause), time),
            }
        };
        let task_count: usize = self.count_coroutines_by_state().values().sum();
        self.registry
            .start_profiling(SAMPLE_INTERVAL.max(WAIT_INTERVAL_PER_TASK * task_count as u32));
        let (start, mut round_count, mut overflow_count) = (Instant::now(), 0, 0);
        while start.elapsed() < duration {
            self.registry.sample_running();
            round_count += 1;
            thread::sleep(SAMPLE_INTERVAL);
            overflow_count += self.registry.drain_samples(&mut add_sample);
        }
        self.registry.stop_profiling();
        overflow_count += self.registry.drain_samples(&mut add_sample);
        let elapsed = start.elapsed();
        drop(guard);

        // Each round took somewhat longer than `SAMPLE_INTERVAL`.
        let scale = elapsed.div_duration_f64(SAMPLE_INTERVAL * round_count.max(1));
        for time in on_cpu.times.values_mut() {
            *time = time.mul_f64(scale);
        }
        let is_parked = |state| matches!(state, State::Syscall { .. });
        for task in snapshot_tasks(Some(&self.registry), |task| is_parked(task.state)) {
            if let State::Syscall { call } = task.state
                && !task.frames.is_empty()
            {
                let cause = Some(WaitCause { call, on: task.on });
                let time = task.unchanged_for.min(elapsed);
                off_cpu.add_time(task.route, task.frames, cause, time);
            }
        }
        Profile {
            dropped: overflow_count + on_cpu.dropped_count + off_cpu.dropped_count,
            on_cpu: on_cpu.fold_stacks(),
            off_cpu: off_cpu.fold_stacks(),
        }
    }
}

impl StackTable {
    fn add_time(
        &mut self,
        route: Option<&'static str>,
        return_addresses: Vec<usize>,
        mut cause: Option<WaitCause>,
        time: Duration,
    ) {
        // A lock's address or a descriptor's number would split waits that have the same stack.
        if let Some(cause) = &mut cause
            && !matches!(cause.on, WaitTarget::Peer(_) | WaitTarget::Client)
        {
            cause.on = WaitTarget::None;
        }
        let key = StackKey {
            route,
            return_addresses,
            cause,
        };
        if self.times.len() < MAX_STACK_COUNT || self.times.contains_key(&key) {
            *self.times.entry(key).or_default() += time;
        } else {
            self.dropped_count += 1;
        }
    }

    fn fold_stacks(self) -> Stacks {
        let mut stacks = Stacks::default();
        for (key, time) in self.times {
            let backtrace = Backtrace::resolve(&key.return_addresses);
            let cause = key.cause.map(|cause| format!("[{cause}]"));
            let names: Vec<String> = [key.route.unwrap_or(NO_ROUTE)]
                .into_iter()
                .chain(backtrace.frames().rev().map(|frame| &*frame.function))
                .chain(cause.as_deref())
                .map(|name| name.replace([';', '\n', '\r'], ","))
                .collect();
            *stacks.0.entry(names.join(";")).or_default() += time;
        }
        stacks
    }
}

impl Stacks {
    /// Each stack, as its route and then its functions from the outermost, joined by `;`.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Duration)> {
        self.0.iter().map(|(stack, time)| (&**stack, *time))
    }

    /// A flame graph in SVG, which zooms and searches when a browser opens it.
    #[cfg(feature = "dashboard")]
    pub fn flame_graph(&self, title: &str) -> String {
        use inferno::flamegraph::{Options, from_lines};
        let mut options = Options::default();
        (options.title, options.count_name) = (title.into(), "µs".into());
        options.hash = true;
        options.text_truncate_direction = inferno::flamegraph::TextTruncateDirection::Right;
        let (mut folded, mut svg) = (self.to_string(), Vec::new());
        if folded.is_empty() {
            folded.push_str("(no samples) 1");
        }
        from_lines(&mut options, folded.lines(), &mut svg).expect("there is a well-formed stack");
        String::from_utf8_lossy(&svg).into_owned()
    }
}

impl fmt::Display for Stacks {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().try_for_each(|(stack, time)| {
            writeln!(formatter, "{stack} {}", time.as_micros().max(1))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_table_adds_to_known_stacks_and_counts_new_ones_as_dropped() {
        let mut table = StackTable::default();
        for address in (0..MAX_STACK_COUNT + 5).chain([0]) {
            table.add_time(None, vec![address], None, SAMPLE_INTERVAL);
        }
        assert_eq!(
            (table.times.len(), table.dropped_count),
            (MAX_STACK_COUNT, 5)
        );
        assert_eq!(table.times.values().max(), Some(&(SAMPLE_INTERVAL * 2)));
    }
}
