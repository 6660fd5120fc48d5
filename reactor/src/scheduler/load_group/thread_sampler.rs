//! Load groups on the thread back end, where the kernel preempts and reports nothing. A thread counts
//! as computing once its CPU clock has advanced by a slice without a long pause. The clocks are read
//! only when a count is requested. Outside Linux they cannot be read, and every count is zero.

use crate::util::monotonic_time::MonotonicTime;
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

const MIN_COMPUTING_TIME: Duration = Duration::from_millis(1);
/// A thread that has had no CPU time for this long is taken to be blocked, not descheduled.
const MAX_PAUSE: Duration = Duration::from_millis(100);
const MIN_SAMPLE_INTERVAL: Duration = Duration::from_millis(1);
/// Sampling a group takes at most the reciprocal of this share of the time.
const SAMPLE_COST_RATIO: u32 = 50;

static GROUPS: Mutex<BTreeMap<u16, Group>> = Mutex::new(BTreeMap::new());
/// Keeps the coroutine back end off the lock.
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

struct Group {
    members: HashMap<ThreadId, Member>,
    computing_count: usize,
    next_sample_at: MonotonicTime,
}

struct Member {
    clock: Option<libc::clockid_t>,
    /// The CPU time at the last sample, and at the first sample since the last pause.
    cpu_time: Duration,
    cpu_time_at_pause: Duration,
    advanced_at: Option<MonotonicTime>,
}

impl Member {
    fn is_computing(&self) -> bool {
        self.cpu_time - self.cpu_time_at_pause >= MIN_COMPUTING_TIME
    }

    fn sample(&mut self, now: MonotonicTime) {
        let Some(cpu_time) = self.clock.and_then(read_cpu_clock) else {
            return;
        };
        let has_advanced = cpu_time > self.cpu_time;
        if (self.advanced_at).is_none_or(|at| !has_advanced && now - at >= MAX_PAUSE) {
            self.cpu_time_at_pause = cpu_time;
        }
        if has_advanced {
            (self.cpu_time, self.advanced_at) = (cpu_time, Some(now));
        }
    }
}

fn lock_groups() -> MutexGuard<'static, BTreeMap<u16, Group>> {
    GROUPS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn add_current_thread(group: u16) {
    IS_IN_USE.store(true, Relaxed);
    let member = Member {
        clock: get_cpu_clock(),
        cpu_time: Duration::ZERO,
        cpu_time_at_pause: Duration::ZERO,
        advanced_at: None,
    };
    let mut groups = lock_groups();
    let group = groups.entry(group).or_insert_with(|| Group {
        members: HashMap::new(),
        computing_count: 0,
        next_sample_at: MonotonicTime::now() + MIN_SAMPLE_INTERVAL,
    });
    group.members.insert(thread::current().id(), member);
}

pub(super) fn remove_current_thread(group_id: u16) {
    let mut groups = lock_groups();
    if let Some(group) = groups.get_mut(&group_id)
        && let Some(member) = group.members.remove(&thread::current().id())
    {
        group.computing_count -= usize::from(member.is_computing());
        if group.members.is_empty() {
            groups.remove(&group_id);
        }
    }
}

pub(super) fn count_computing_threads(group: u16) -> usize {
    if !IS_IN_USE.load(Relaxed) {
        return 0;
    }
    let (mut groups, now) = (lock_groups(), MonotonicTime::now());
    let Some(group) = groups.get_mut(&group) else {
        return 0;
    };
    if now >= group.next_sample_at {
        let members = &mut group.members;
        members.values_mut().for_each(|member| member.sample(now));
        group.computing_count = members.values().filter(|each| each.is_computing()).count();
        // Reading one clock takes about a microsecond.
        let cost = Duration::from_micros(members.len() as u64);
        group.next_sample_at = now + (cost * SAMPLE_COST_RATIO).max(MIN_SAMPLE_INTERVAL);
    }
    group.computing_count
}

/// The CPU clock of the calling thread, which other threads can read while it lives.
fn get_cpu_clock() -> Option<libc::clockid_t> {
    cfg_select! {
        target_os = "linux" => {
            let mut clock = 0;
            // SAFETY: the thread is the caller, and `clock` is writable.
            let error = unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
            (error == 0).then_some(clock)
        }
        _ => None,
    }
}

fn read_cpu_clock(clock: libc::clockid_t) -> Option<Duration> {
    // SAFETY: zero is a valid `timespec`, and the call only writes to it.
    let (result, time) = unsafe {
        let mut time: libc::timespec = std::mem::zeroed();
        (libc::clock_gettime(clock, &mut time), time)
    };
    (result == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
