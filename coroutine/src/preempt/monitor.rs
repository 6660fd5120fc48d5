//! The thread that ends runs that exceed their time slice.
//!
//! Carriers record no timestamps. The monitor samples each run state, and a run that it has
//! observed for a whole slice is overdue. It then makes repeated attempts to end the run:
//!
//! | the carrier is | action |
//! |---|---|
//! | using the CPU | request preemption and signal it; after `RETAKE_TIMEOUT`, retake its core |
//! | blocked in the kernel | retake its core; a signal would fail its call with `EINTR` |
//! | runnable, waiting for a CPU | none |
//!
//! A background run names a descriptor. The monitor polls those between samples, and such a run is
//! overdue as soon as its descriptor is readable.
//!
//! Each sample takes about 10 µs from a busy CPU, so the interval adapts: a quarter of a slice after
//! a stall, one and a half while runs are short, and otherwise one. While nothing runs, the monitor
//! parks.

use super::carrier::Carrier;
use super::registry::Registry;
use super::run_state::RunStateSnapshot;
use super::section::CriticalSection;
use super::signal::IS_SIGNAL_IN_FLIGHT;
use super::{interrupt, monitor_wakeup, os_thread, thread_status};
use crate::context::state::Stall;
use crate::sys::{self, ThreadStack, syscall};
use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, Ordering::*, fence};
use std::time::Duration;
use std::{io, ptr};

/// The shortest sleep, and the first interval between two attempts to end a run.
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_micros(60);
/// The longest sleep while anything runs, and the interval for a carrier that has lost its core.
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_millis(16);
/// How long a carrier may stay unpreemptible before its core is retaken.
const RETAKE_TIMEOUT: Duration = Duration::from_millis(1);
/// For this long after a stall, a carrier is sampled four times a slice.
const FAST_SAMPLING_DURATION: Duration = Duration::from_millis(100);
/// A carrier that completes this many runs between two samples is sampled less often.
const SLOW_SAMPLING_RUN_COUNT: u64 = 16;
/// After this long without a run, the monitor parks.
const IDLE_TIMEOUT: Duration = Duration::from_millis(10);
/// Background runs beyond this number are preempted only at the end of their slice.
const MAX_POLLED_FDS: usize = 512;

pub(crate) static MONITORED_CARRIERS: Registry<MonitoredCarrier> = Registry::new();
static TICK_COUNT: AtomicU32 = AtomicU32::new(0);

#[derive(Default)]
pub(crate) struct MonitoredCarrier {
    pub(crate) carrier: Carrier,
    /// On a separate cache line, since `Carrier` is aligned to one.
    history: UnsafeCell<SampleHistory>,
}

// SAFETY: only the monitor thread accesses `history`.
unsafe impl Sync for MonitoredCarrier {}

/// What the monitor remembers about one carrier. Times are on the monotonic clock.
#[derive(Default)]
struct SampleHistory {
    run: RunStateSnapshot,
    first_observed_at: Duration,
    /// When to make the next attempt to end `run`; zero before the first.
    next_attempt_at: Duration,
    cpu_time_at_last_attempt: Option<Duration>,
    /// The time of the first signal, and the thread's CPU time then.
    first_request: Option<(Duration, Duration)>,
    fast_sampling_until: Duration,
    /// The index of its descriptor in the last poll.
    poll_index: Option<usize>,
}

/// A counter that advances about once a slice while anything runs: a clock that costs one load.
#[inline]
pub fn get_tick_count() -> u32 {
    TICK_COUNT.load(Relaxed)
}

pub(super) fn start_monitor() -> io::Result<()> {
    IS_SIGNAL_IN_FLIGHT.store(false, Relaxed);
    // SAFETY: `run_monitor` ignores its argument.
    unsafe { os_thread::spawn_thread(ThreadStack::Sized(1 << 20), run_monitor, ptr::null_mut()) }
        .map(drop)
}

/// In a forked child, the registered threads are the parent's.
pub(super) fn unregister_all_carriers() {
    for record in MONITORED_CARRIERS.iter() {
        record.carrier.tid.store(0, Relaxed);
    }
    MONITORED_CARRIERS.clear();
}

extern "C" fn run_monitor(_: *mut c_void) -> *mut c_void {
    sys::set_thread_name(c"tambour-monitor");
    reduce_wakeup_latency();
    let _section = CriticalSection::enter();
    let mut monitor = Monitor {
        now: Duration::ZERO,
        wake_at: Duration::ZERO,
        last_active_at: Duration::ZERO,
        polled_fds: [libc::pollfd {
            fd: -1,
            events: libc::POLLIN,
            revents: 0,
        }; MAX_POLLED_FDS],
        polled_fd_count: 0,
    };
    loop {
        let is_park_announced = monitor_wakeup::is_park_announced();
        fence(SeqCst);
        monitor.sample_all_carriers();
        TICK_COUNT.fetch_add(1, Relaxed);
        if monitor.last_active_at == monitor.now {
            monitor_wakeup::set_park_announced(false);
        } else if is_park_announced {
            monitor_wakeup::park_monitor();
            monitor.last_active_at = sys::read_clock(libc::CLOCK_MONOTONIC);
            continue;
        } else if monitor.now > monitor.last_active_at + IDLE_TIMEOUT {
            monitor_wakeup::set_park_announced(true);
        }
        monitor.sleep_until_next_sample();
    }
}

/// The monitor may share a CPU with the thread that it has to preempt. A short kernel time slice
/// lets it run as soon as it wakes (Linux 6.12; before 6.6 a waking thread does so anyway).
/// Threads that the monitor starts inherit both settings, and must reset them.
fn reduce_wakeup_latency() {
    // SAFETY: the call takes integers.
    let _ = unsafe { syscall(libc::SYS_prctl, [libc::PR_SET_TIMERSLACK as usize, 1]) };
    if let Some(attributes) = sys::read_scheduling_attributes() {
        sys::set_scheduling_attributes(attributes, 100_000);
    }
}

struct Monitor {
    now: Duration,
    wake_at: Duration,
    last_active_at: Duration,
    polled_fds: [libc::pollfd; MAX_POLLED_FDS],
    polled_fd_count: usize,
}

impl Monitor {
    fn sample_all_carriers(&mut self) {
        self.now = sys::read_clock(libc::CLOCK_MONOTONIC);
        self.wake_at = self.now + MAX_SAMPLE_INTERVAL;
        let mut is_readable = [false; MAX_POLLED_FDS];
        let polled_fds = &self.polled_fds[..self.polled_fd_count];
        for (is_readable, polled_fd) in is_readable.iter_mut().zip(polled_fds) {
            *is_readable = polled_fd.revents != 0;
        }
        self.polled_fd_count = 0;
        for record in MONITORED_CARRIERS.iter() {
            // SAFETY: this is the monitor thread.
            let history = unsafe { &mut *record.history.get() };
            let has_new_work = history
                .poll_index
                .take()
                .is_some_and(|index| is_readable[index]);
            self.sample_carrier(&record.carrier, history, has_new_work);
        }
    }

    fn schedule_sample(&mut self, time: Duration) {
        self.wake_at = self.wake_at.min(time);
    }

    fn sample_carrier(
        &mut self,
        carrier: &'static Carrier,
        history: &mut SampleHistory,
        has_new_work: bool,
    ) {
        let (now, slice, run) = (self.now, carrier.slice(), carrier.run_state.load());
        let is_same_run = run.is_same_run(history.run);
        let has_short_runs = run.count_runs_since(history.run) >= SLOW_SAMPLING_RUN_COUNT;
        if !is_same_run {
            *history = SampleHistory {
                run,
                first_observed_at: now,
                fast_sampling_until: history.fast_sampling_until,
                ..SampleHistory::default()
            };
            self.last_active_at = now;
        }
        let has_stalled_recently = now < history.fast_sampling_until;
        let next_sample_at = match (has_stalled_recently, has_short_runs) {
            (true, _) => now + slice / 4,
            (false, false) => now + slice,
            (false, true) => now + slice * 3 / 2,
        };
        if !run.is_monitored() {
            // A carrier that ran recently and still owns its core is likely to begin another run.
            if now < history.first_observed_at + IDLE_TIMEOUT + MAX_SAMPLE_INTERVAL
                && !run.is_core_retaken()
            {
                self.schedule_sample(next_sample_at);
            }
            return;
        }
        self.last_active_at = now;
        let slice_end = history.first_observed_at + slice;
        let preempting_fd = carrier.preempting_fd.load(Relaxed);
        let is_overdue =
            !history.next_attempt_at.is_zero() || now >= slice_end || (is_same_run && has_new_work);
        if is_overdue {
            if now >= history.next_attempt_at {
                try_end_run(carrier, history, run, now);
            }
            self.schedule_sample(history.next_attempt_at);
        } else if preempting_fd == Carrier::NEVER_READABLE {
            self.schedule_sample(slice_end);
        } else if preempting_fd >= 0 && self.polled_fd_count < MAX_POLLED_FDS {
            // The poll wakes the monitor if other work arrives before `slice_end`.
            self.polled_fds[self.polled_fd_count].fd = preempting_fd;
            history.poll_index = Some(self.polled_fd_count);
            self.polled_fd_count += 1;
            self.schedule_sample(slice_end);
        } else if has_stalled_recently {
            // Stalls come in series, so a blocked carrier does not keep its core for a whole slice.
            if is_same_run && thread_status::is_blocked(carrier.thread_id()) == Some(true) {
                history.fast_sampling_until = now + FAST_SAMPLING_DURATION;
                retake_from_blocked_carrier(carrier, run);
            }
            self.schedule_sample(next_sample_at.min(slice_end));
        } else {
            self.schedule_sample(next_sample_at);
        }
    }

    fn sleep_until_next_sample(&mut self) {
        let interval = self.wake_at.saturating_sub(self.now);
        let mut timeout = sys::to_timespec(interval.max(MIN_SAMPLE_INTERVAL));
        let arguments = [
            self.polled_fds.as_mut_ptr() as usize,
            self.polled_fd_count,
            &raw mut timeout as usize,
        ];
        // SAFETY: the array holds `polled_fd_count` entries, and `timeout` is writable.
        if unsafe { syscall(libc::SYS_ppoll, arguments) }.is_err() {
            self.polled_fd_count = 0;
        }
    }
}

fn retake_from_blocked_carrier(carrier: &'static Carrier, run: RunStateSnapshot) {
    interrupt::inspect_blocked_call(carrier, run);
    carrier.retake_core(run, Stall::Asleep);
}

/// Makes one attempt to end the overdue `run`, and schedules the next.
fn try_end_run(
    carrier: &'static Carrier,
    history: &mut SampleHistory,
    run: RunStateSnapshot,
    now: Duration,
) {
    let tid = carrier.thread_id();
    let cpu_time = thread_status::read_cpu_time(tid);
    let previous_cpu_time = history.cpu_time_at_last_attempt.replace(cpu_time);
    // A thread that only waits for a CPU may be about to block, and a signal would interrupt that
    // call. A background run is already known to be CPU-bound.
    let is_using_cpu =
        previous_cpu_time.map_or(carrier.is_background_run(), |previous| cpu_time > previous);
    // Without /proc, a thread whose CPU time has not advanced is assumed to be blocked.
    let is_blocked =
        || thread_status::is_blocked(tid).unwrap_or(previous_cpu_time.is_some() && !is_using_cpu);
    if run.is_core_retaken() && !is_using_cpu {
        // Nothing is left to take, and thousands of threads may be blocked: skip reading /proc.
    } else if is_blocked() {
        retake_from_blocked_carrier(carrier, run);
    } else if is_using_cpu {
        IS_SIGNAL_IN_FLIGHT.store(true, SeqCst);
        if carrier.run_state.request_preemption(run) {
            let observed_nanos = (now - history.first_observed_at).as_nanos() as u64;
            carrier.observed_run_nanos.store(observed_nanos, Relaxed);
            interrupt::interrupt_carrier(carrier);
        }
        IS_SIGNAL_IN_FLIGHT.store(false, Release);
        let (requested_at, cpu_time_at_request) =
            *history.first_request.get_or_insert((now, cpu_time));
        // The thread must also have had enough CPU time to handle a signal.
        if now - requested_at >= RETAKE_TIMEOUT
            && cpu_time.saturating_sub(cpu_time_at_request) >= 2 * MIN_SAMPLE_INTERVAL
        {
            carrier.retake_core(run, Stall::Unpreemptible);
        }
    }
    let slice_end = history.first_observed_at + carrier.slice();
    let overdue_for = now.saturating_sub(history.first_request.map_or(slice_end, |(time, _)| time));
    // Once the carrier has no core, preempting it is no longer urgent.
    let backoff = if carrier.is_core_retaken() {
        overdue_for + RETAKE_TIMEOUT
    } else {
        (overdue_for / 4).min(RETAKE_TIMEOUT)
    };
    history.next_attempt_at = now + backoff.clamp(MIN_SAMPLE_INTERVAL, MAX_SAMPLE_INTERVAL);
    history.fast_sampling_until = now + FAST_SAMPLING_DURATION;
}
