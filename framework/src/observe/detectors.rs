//! The thread that finds stuck, starved and CPU-bound coroutines, and reports the runtime's events.
//!
//! It scans the tasks periodically and compares each with the thresholds. A finding passes two
//! filters before it becomes a [`Report`]. It must be new: a condition that lasts is found once. And
//! it must be within the rate limit for its kind and route. Only then is the task interrupted for
//! its backtrace.
//!
//! Most tasks of a large server are parked, and only the longest threshold applies to those. So
//! frequent scans skip them, and a full scan comes less often the more tasks there are.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem::{self, Discriminant, discriminant};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use tambour_reactor::MonotonicTime;
use tambour_reactor::metrics::{MetricsRegistry, RuntimeEvent, snapshot_tasks_by_state};

use super::{Backtrace, Finding, Report, TaskSnapshot, WaitCause, lock_ignoring_poison};
use crate::coroutine::State;

/// How many reports `Observer::reports` retains.
const MAX_REPORT_COUNT: usize = 100;
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(5);
const MAX_SCAN_INTERVAL: Duration = Duration::from_millis(250);
/// Each interval is at least this for each task, so that scanning takes a small share of one CPU.
const SCAN_INTERVAL_PER_TASK: Duration = Duration::from_micros(25);
const FULL_SCAN_INTERVAL_PER_TASK: Duration = Duration::from_micros(500);

/// The latest reports, the oldest first.
pub(super) type ReportHistory = Arc<Mutex<VecDeque<Report>>>;

type FindingKind = Discriminant<Finding>;

/// The methods of `ObserverBuilder` describe these.
pub(super) struct DetectorSettings {
    pub(super) parked_after: Duration,
    pub(super) starved_after: Duration,
    pub(super) hog_after: Duration,
    pub(super) report_every: Duration,
    pub(super) on_report: Box<dyn Fn(&Report) + Send>,
}

struct Detectors {
    settings: DetectorSettings,
    registry: MetricsRegistry,
    history: ReportHistory,
    /// The start of each task's last wait that was found.
    known_waits: HashMap<u64, MonotonicTime>,
    /// The other findings of the last scan, by task id.
    known_findings: HashSet<(u64, FindingKind)>,
    rate_limits: HashMap<(FindingKind, Option<&'static str>), RateLimit>,
}

#[derive(Default)]
struct RateLimit {
    last_reported_at: Option<Instant>,
    suppressed_count: u64,
}

pub(super) fn start_thread(
    settings: DetectorSettings,
    registry: MetricsRegistry,
    history: ReportHistory,
) -> io::Result<()> {
    let detectors = Detectors {
        settings,
        registry,
        history,
        known_waits: HashMap::new(),
        known_findings: HashSet::new(),
        rate_limits: HashMap::new(),
    };
    thread::Builder::new()
        .name("tambour-observe".into())
        .spawn(move || {
            tambour_reactor::coroutine::sys::block_all_signals();
            detectors.run()
        })
        .map(drop)
}

impl DetectorSettings {
    #[cfg_attr(not(feature = "tokio"), expect(unused_variables))]
    fn get_wait_threshold(&self, task: &TaskSnapshot) -> Duration {
        #[cfg(feature = "tokio")]
        if task.route == Some(crate::tokio::IDLE_DRIVER_LABEL.0) {
            return Duration::MAX;
        } else if task.route == Some(crate::tokio::SPAWNED_TASK_LABEL.0) {
            // A tokio task that waits stops its whole driver, just as one that computes does.
            return self.parked_after.min(self.hog_after);
        }
        self.parked_after
    }

    fn check_task(&self, task: &TaskSnapshot) -> Option<Finding> {
        let time = task.unchanged_for;
        let check_wait = |call, time| {
            let cause = WaitCause { call, on: task.on };
            (time >= self.get_wait_threshold(task)).then_some(Finding::Parked { cause, time })
        };
        match task.state {
            State::Syscall { call } => check_wait(call, MonotonicTime::now() - task.waiting_since?),
            _ if task.asleep_in.is_some() => check_wait("a call that no hook sees", time),
            State::Ready | State::Suspended { .. } if time >= self.starved_after => {
                Some(Finding::NeverResumed { time })
            }
            _ => (task.burst >= self.hog_after).then_some(Finding::Hog { time: task.burst }),
        }
    }
}

impl Detectors {
    fn run(mut self) {
        let settings = &self.settings;
        let min_threshold = settings
            .parked_after
            .min(settings.starved_after)
            .min(settings.hog_after);
        let interval = (min_threshold / 4).clamp(MIN_SCAN_INTERVAL, MAX_SCAN_INTERVAL);
        let (mut next_full_scan, mut full_scan_count) = (Instant::now(), 0);
        while !self.registry.is_unreferenced() {
            let is_full_scan = Instant::now() >= next_full_scan;
            let mut task_count = self.scan_tasks(is_full_scan);
            if is_full_scan {
                next_full_scan = Instant::now() + FULL_SCAN_INTERVAL_PER_TASK * task_count;
                full_scan_count = task_count;
            }
            task_count = task_count.max(full_scan_count);
            self.report_runtime_events();
            self.registry.free_stopped_runtimes();
            thread::sleep(interval.max(SCAN_INTERVAL_PER_TASK * task_count));
        }
    }

    /// Returns the number of tasks that it examined.
    fn scan_tasks(&mut self, includes_parked: bool) -> u32 {
        let is_included: fn(State) -> bool = match includes_parked {
            true => |_| true,
            false => |state| !matches!(state, State::Syscall { .. }),
        };
        let mut current_findings = HashSet::new();
        let mut pending_reports = HashMap::new();
        let registry = self.registry.clone();
        let tasks = snapshot_tasks_by_state(Some(&registry), is_included, |task| {
            let Some(finding) = self.settings.check_task(task) else {
                return false;
            };
            let key = (task.id, discriminant(&finding));
            let is_new = match task.waiting_since {
                Some(start) => self.known_waits.insert(task.id, start) != Some(start),
                None => current_findings.insert(key) && !self.known_findings.contains(&key),
            };
            if is_new && let Some(report) = self.create_report(finding, task.id, task.route) {
                pending_reports.insert(task.id, report);
            }
            pending_reports.contains_key(&task.id)
        });
        if includes_parked {
            // A dump wakes a waiter briefly, so a wait stays known for as long as its task is live.
            let live_ids: HashSet<u64> = tasks.iter().map(|task| task.id).collect();
            self.known_waits.retain(|id, _| live_ids.contains(id));
            self.known_waits.shrink_to(2 * self.known_waits.len());
        }
        self.known_findings = current_findings;
        for task in &tasks {
            if let Some(mut report) = pending_reports.remove(&task.id) {
                // Only a task that has walked its stack has also said what it waits on.
                report.finding = self
                    .settings
                    .check_task(task)
                    .filter(|finding| discriminant(finding) == discriminant(&report.finding))
                    .unwrap_or(report.finding);
                report.backtrace = Backtrace::resolve(&task.frames);
                self.publish_report(report);
            }
        }
        tasks.len() as u32
    }

    fn report_runtime_events(&mut self) {
        let mut events = Vec::new();
        self.registry.drain_events(|event| events.push(event));
        for event in events {
            let (finding, id, route) = match event {
                RuntimeEvent::HandOff {
                    worker_index: worker,
                    task_id,
                    label,
                    reason: why,
                } => (Finding::HandOff { worker, why }, task_id, label),
                RuntimeEvent::Illegal(change) => {
                    let (from, to) = (change.from, change.to);
                    (Finding::IllegalChange { from, to }, change.id, change.label)
                }
            };
            if let Some(report) = self.create_report(finding, id, route) {
                self.publish_report(report);
            }
        }
    }

    /// A report with no backtrace yet, unless the rate limit suppresses `finding`.
    fn create_report(
        &mut self,
        finding: Finding,
        coroutine: u64,
        route: Option<&'static str>,
    ) -> Option<Report> {
        let limit = self
            .rate_limits
            .entry((discriminant(&finding), route))
            .or_default();
        let is_recent = |reported_at: Instant| reported_at.elapsed() < self.settings.report_every;
        if limit.last_reported_at.is_some_and(is_recent) {
            limit.suppressed_count += 1;
            return None;
        }
        limit.last_reported_at = Some(Instant::now());
        Some(Report {
            finding,
            at: SystemTime::now(),
            coroutine,
            route,
            backtrace: Backtrace::default(),
            suppressed: mem::take(&mut limit.suppressed_count),
        })
    }

    fn publish_report(&self, report: Report) {
        // The callback's panic has been printed, and must not end this thread.
        let _ = catch_unwind(AssertUnwindSafe(|| (self.settings.on_report)(&report)));
        let mut history = lock_ignoring_poison(&self.history);
        if history.len() == MAX_REPORT_COUNT {
            history.pop_front();
        }
        history.push_back(report);
    }
}
