//! A coroutine's CPU time and resource usage, accumulated across the OS threads that run it.
//!
//! While the coroutine runs, each total is stored as an offset from its thread's counter; while it
//! is suspended, as a plain value. Converting between the two takes a system call, so a job is
//! measured only from its first query.

use crate::sys;
use std::cell::Cell;
use std::mem;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::*};
use std::time::Duration;

/// Written by the coroutine, and readable by any thread without blocking.
pub(crate) struct CpuClock {
    /// The total while suspended; otherwise the largest value reported, which keeps it monotonic.
    total_nanos: AtomicU64,
    offset_nanos: AtomicU64,
    /// The thread whose clock `offset_nanos` refers to; zero while suspended.
    tid: AtomicI32,
    stop_count: AtomicU32,
}

impl CpuClock {
    pub(super) const fn new() -> CpuClock {
        CpuClock {
            total_nanos: AtomicU64::new(0),
            offset_nanos: AtomicU64::new(0),
            tid: AtomicI32::new(0),
            stop_count: AtomicU32::new(0),
        }
    }

    /// Starts counting the time of thread `tid`, unless the clock is already counting.
    pub(crate) fn start(&self, tid: i32) {
        if self.tid.load(Relaxed) == 0 {
            let offset = self.total_nanos.load(Relaxed).wrapping_sub(read_nanos(tid));
            self.offset_nanos.store(offset, SeqCst);
            self.tid.store(tid, SeqCst);
        }
    }

    pub(crate) fn stop(&self) {
        self.read();
        self.tid.store(0, SeqCst);
        self.stop_count.fetch_add(1, SeqCst);
    }

    pub(crate) fn reset(&self) {
        self.stop();
        self.total_nanos.store(0, Relaxed);
    }

    /// Adds time that was used before measurement began.
    pub(crate) fn add_estimate(&self, nanos: u64) {
        self.total_nanos.fetch_add(nanos, Relaxed);
    }

    pub(crate) fn read(&self) -> Duration {
        loop {
            let (stop_count, tid) = (self.stop_count.load(SeqCst), self.tid.load(SeqCst));
            let current = match tid {
                0 => 0,
                _ => self.offset_nanos.load(SeqCst).wrapping_add(read_nanos(tid)),
            };
            // Otherwise `tid` may have run another coroutine since.
            if self.stop_count.load(SeqCst) == stop_count {
                return Duration::from_nanos(
                    self.total_nanos.fetch_max(current, Relaxed).max(current),
                );
            }
        }
    }
}

fn read_nanos(tid: i32) -> u64 {
    sys::read_clock(sys::to_thread_clock_id(tid)).as_nanos() as u64
}

/// The per-thread fields of `rusage`, with times in microseconds. Only the coroutine accesses it.
pub(crate) struct ResourceUsage(Cell<[i64; 8]>);

impl ResourceUsage {
    pub(super) const fn new() -> ResourceUsage {
        ResourceUsage(Cell::new([0; 8]))
    }

    /// Starts a new measurement, at `cpu_time` of user time.
    pub(crate) fn restart(&self, cpu_time: Duration) {
        self.0
            .set([cpu_time.as_micros() as i64, 0, 0, 0, 0, 0, 0, 0]);
        self.start();
    }

    pub(crate) fn start(&self) {
        self.0.set(self.add_thread_usage(&read_thread_usage(), -1));
    }

    /// Counts the switch as the kernel counts a thread's.
    pub(crate) fn stop(&self, is_voluntary: bool) {
        let mut totals = self.add_thread_usage(&read_thread_usage(), 1);
        totals[if is_voluntary { 6 } else { 7 }] += 1;
        self.0.set(totals);
    }

    /// Called between `start` and `stop`.
    pub(crate) fn read(&self) -> libc::rusage {
        let mut usage = read_thread_usage();
        let [user_micros, system_micros, counts @ ..] = self.add_thread_usage(&usage, 1);
        for (time, micros) in [
            (&mut usage.ru_utime, user_micros),
            (&mut usage.ru_stime, system_micros),
        ] {
            (time.tv_sec, time.tv_usec) = ((micros / 1_000_000) as _, (micros % 1_000_000) as _);
        }
        [
            usage.ru_minflt,
            usage.ru_majflt,
            usage.ru_inblock,
            usage.ru_oublock,
            usage.ru_nvcsw,
            usage.ru_nivcsw,
        ] = counts.map(|count| count as _);
        usage
    }

    #[allow(
        clippy::useless_conversion,
        reason = "the fields have 32 bits on some targets"
    )]
    fn add_thread_usage(&self, usage: &libc::rusage, sign: i64) -> [i64; 8] {
        let to_micros =
            |time: libc::timeval| i64::from(time.tv_sec) * 1_000_000 + i64::from(time.tv_usec);
        let times = [usage.ru_utime, usage.ru_stime].map(to_micros);
        let counts = [
            usage.ru_minflt,
            usage.ru_majflt,
            usage.ru_inblock,
            usage.ru_oublock,
            usage.ru_nvcsw,
            usage.ru_nivcsw,
        ];
        let mut totals = self.0.get();
        for (total, value) in totals
            .iter_mut()
            .zip(times.into_iter().chain(counts.map(i64::from)))
        {
            *total += sign * value;
        }
        totals
    }
}

fn read_thread_usage() -> libc::rusage {
    // SAFETY: `rusage` is plain data, and the kernel writes one.
    unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        let arguments = [libc::RUSAGE_THREAD as usize, &raw mut usage as usize];
        let _ = sys::syscall(libc::SYS_getrusage, arguments);
        usage
    }
}
