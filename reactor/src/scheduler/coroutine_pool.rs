//! The coroutines of a runtime, and the *pool manager* thread that creates and retires them.
//!
//! Each operation starts an OS thread and waits for it to exit, so it never runs on a worker. The
//! manager keeps each core's idle list at its reserve plus a little, adds to it while jobs are
//! blocked, and retires what has stayed idle for a whole period.
//!
//! When a resource runs short (`headroom.rs`) or creation fails, the manager lowers the request
//! limit below the number of coroutines that exist. Requests then wait, while the tasks that running
//! requests depend on can still start. The first creation with ample headroom restores the limit.

use super::Scheduler;
use super::capacity::{MAX_RESERVED_REQUESTS, RESERVED_COROUTINES};
use super::core::Core;
use super::headroom::{Headroom, HeadroomGauge};
use super::policy::Entitlement;
use crate::diagnostics::log;
use crate::sync::wait_table;
use crate::task::registry::{self, RetiringTask};
use crate::task::{Task, TaskRef};
use crate::util::monotonic_time::MonotonicTime;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::*};
use std::time::Duration;
use std::{fmt, io, mem, thread};
use tambour_coroutine::sys;

/// Each idle list is filled to this many above its reserve, ahead of need.
const PREALLOCATED_COROUTINES: usize = 2;
/// No idle list is trimmed below this.
const MIN_IDLE_COROUTINES: usize = RESERVED_COROUTINES + 8;
/// The most coroutines kept idle for blocked jobs, many of which will reuse one another's.
const MAX_IDLE_FOR_BLOCKED_JOBS: usize = 32;
/// A coroutine that stays idle for a whole period is retired.
const TRIM_PERIOD: Duration = Duration::from_secs(3);
/// How often blocked jobs are checked, since another core may have made room for them.
const RECHECK_INTERVAL: Duration = Duration::from_millis(1);
const FAILURE_RETRY_INTERVAL: Duration = Duration::from_millis(20);
const SHORTAGE_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The most retirements started on a core before creation gets its turn.
const RETIREMENT_BATCH_SIZE: usize = 16;

#[derive(Default)]
pub(crate) struct CoroutinePool {
    coroutine_count: AtomicUsize,
    /// The futex word that the manager sleeps on; 1 once it has been notified.
    notification: AtomicU32,
    is_closed: AtomicBool,
}

impl CoroutinePool {
    #[inline]
    pub(crate) fn coroutine_count(&self) -> usize {
        self.coroutine_count.load(Relaxed)
    }

    pub(crate) fn notify_manager(&self) {
        if self.notification.load(SeqCst) == 0 && self.notification.swap(1, SeqCst) == 0 {
            sys::futex_wake(&self.notification);
        }
    }

    /// Whether the runtime has stopped and its last coroutine is gone.
    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(SeqCst)
    }

    /// Creates an idle coroutine for `core`.
    pub(super) fn add_coroutine(&self, core: &Core) -> io::Result<()> {
        let task = Task::create(core.scheduler(), None)?;
        self.coroutine_count.fetch_add(1, Relaxed);
        self.recycle(core, task);
        Ok(())
    }

    /// Creates a coroutine that runs one job and is then retired.
    pub(crate) fn create_dedicated(
        &self,
        scheduler: &Scheduler,
        stack_size: usize,
    ) -> io::Result<TaskRef> {
        let task = Task::create(scheduler, Some(stack_size))?;
        self.coroutine_count.fetch_add(1, Relaxed);
        Ok(task)
    }

    /// Takes back a coroutine that has no job.
    #[inline]
    pub(super) fn recycle(&self, core: &Core, task: TaskRef) {
        if task.is_dedicated {
            core.lock().finished_tasks.push_back(task);
            self.notify_manager();
        } else {
            core.update(|queues| queues.idle_tasks.push_back(task));
        }
    }
}

pub(super) fn start_manager(scheduler: Arc<Scheduler>) -> io::Result<()> {
    let main = move || {
        sys::change_signal_mask(libc::SIG_BLOCK, sys::ALL_SIGNALS);
        PoolManager::new(&scheduler).run();
        scheduler.coroutine_pool.is_closed.store(true, SeqCst);
        wait_table::wake_all(scheduler.get_stop_key());
    };
    let builder = thread::Builder::new().name("tambour-pool".into());
    builder.spawn(main).map(drop)
}

struct PoolManager<'a> {
    scheduler: &'a Scheduler,
    gauge: HeadroomGauge,
    /// No coroutine is created for a request before this.
    next_retry_time: MonotonicTime,
    has_reported_shortage: bool,
    /// By core: how many idle coroutines are still to be retired.
    surplus_counts: Vec<usize>,
    retiring: Vec<RetiringTask>,
    /// The retirements since memory was last returned to the kernel.
    retired_count: usize,
    next_trim_time: MonotonicTime,
    last_retirement_time: MonotonicTime,
}

impl<'a> PoolManager<'a> {
    fn new(scheduler: &'a Scheduler) -> PoolManager<'a> {
        let now = MonotonicTime::now();
        PoolManager {
            scheduler,
            gauge: HeadroomGauge::default(),
            next_retry_time: now,
            has_reported_shortage: false,
            surplus_counts: vec![0; scheduler.cores.len()],
            retiring: Vec::new(),
            retired_count: 0,
            next_trim_time: now + TRIM_PERIOD,
            last_retirement_time: now,
        }
    }

    fn run(mut self) {
        let (scheduler, pool) = (self.scheduler, &self.scheduler.coroutine_pool);
        // Until the first notification, the runtime is still creating its first coroutines itself.
        while pool.notification.load(SeqCst) == 0 {
            sys::futex_wait(&pool.notification, 0, None);
        }
        loop {
            pool.notification.store(0, SeqCst);
            let has_stopped = scheduler.has_stopped();
            let cores = scheduler.cores.iter().filter(|_| !has_stopped);
            let supply_delay = cores.filter_map(|core| self.supply_core(core)).min();
            let retry_delay = (!has_stopped)
                .then(|| self.retry_after_shortage())
                .flatten();
            let trim_delay = self.trim(has_stopped);
            if has_stopped && pool.coroutine_count() == 0 && self.retiring.is_empty() {
                return;
            }
            match [supply_delay, retry_delay, trim_delay]
                .into_iter()
                .flatten()
                .min()
            {
                Some(Duration::ZERO) => {}
                // Notifications would come with every turn now, and could change nothing.
                Some(delay) if supply_delay.is_some() => thread::sleep(delay),
                delay => drop(sys::futex_wait(&pool.notification, 0, delay)),
            }
        }
    }

    /// Only a successful start or creation shows that a shortage has ended, and a server that refuses
    /// requests meanwhile causes none. Returns when to call it again.
    fn retry_after_shortage(&mut self) -> Option<Duration> {
        let scheduler = self.scheduler;
        let is_limited =
            scheduler.is_limit_lowered() && !self.create_coroutine(&scheduler.cores[0], false);
        self.retry_thread_starts()
            .or(is_limited.then_some(SHORTAGE_CHECK_INTERVAL))
    }

    /// Returns when to call it again.
    fn retry_thread_starts(&mut self) -> Option<Duration> {
        let thread_pool = &self.scheduler.thread_pool;
        if !thread_pool.is_exhausted() {
            return None;
        }
        let error = thread_pool.replenish(self.scheduler, usize::MAX).err()?;
        self.report_shortage(format_args!("cannot start another thread ({error})"));
        Some(FAILURE_RETRY_INTERVAL)
    }

    /// Adds one idle coroutine to `core` if it needs one. Returns when to call it again.
    fn supply_core(&mut self, core: &Core) -> Option<Duration> {
        let (scheduler, config) = (self.scheduler, &self.scheduler.config);
        let queues = core.lock();
        let idle_count = queues.idle_tasks.len();
        let [control, high_tasks, high_requests, tasks, requests] =
            Entitlement::ALL.map(|entitlement| queues.run_queue.get_blocked_len(entitlement));
        let recheck_delay = queues
            .run_queue
            .has_blocked_jobs()
            .then_some(RECHECK_INTERVAL);
        drop(queues);

        let high_limit = MAX_RESERVED_REQUESTS * usize::from(scheduler.can_admit_high_request());
        let essential_count = control + high_tasks + tasks + high_requests.min(high_limit);
        let startable_count = essential_count + requests.min(scheduler.count_free_request_slots());
        if startable_count != 0 {
            // The room may have come from another core, while this one sleeps.
            core.update(|_| ());
        }
        if !config.uses_coroutines {
            return recheck_delay;
        }

        let is_below_cap = scheduler.coroutine_pool.coroutine_count() < config.max_coroutines;
        let is_essential = idle_count < RESERVED_COROUTINES + essential_count.min(1);
        let wanted_count = RESERVED_COROUTINES
            + startable_count.min(MAX_IDLE_FOR_BLOCKED_JOBS)
            + PREALLOCATED_COROUTINES * usize::from(is_below_cap);

        if idle_count >= wanted_count {
            return recheck_delay;
        }
        self.surplus_counts[core.index] = 0;
        let others = scheduler
            .cores
            .iter()
            .filter(|other| other.index != core.index);
        // When nothing can be created, a core with waiting jobs may take all but another's reserve.
        let keep_count = match scheduler.is_limit_lowered() && startable_count != 0 {
            true => RESERVED_COROUTINES + 1,
            false => MIN_IDLE_COROUTINES,
        };
        let mut lenders = others.filter(|_| idle_count < wanted_count.min(keep_count));
        if let Some(task) = lenders.find_map(|other| take_coldest(other, keep_count)) {
            scheduler.coroutine_pool.recycle(core, task);
            return Some(Duration::ZERO);
        }
        match self.create_coroutine(core, is_essential) {
            true => Some(Duration::ZERO),
            // The next job that is blocked sends a notification.
            false => recheck_delay,
        }
    }

    /// `is_essential`: the coroutine is for the reserve or a task, so it may use low headroom.
    fn create_coroutine(&mut self, core: &Core, is_essential: bool) -> bool {
        let (scheduler, now) = (self.scheduler, MonotonicTime::now());
        let (pool, capacity) = (&scheduler.coroutine_pool, &scheduler.capacity);
        if now < self.next_retry_time && !is_essential {
            return false;
        }
        let count = pool.coroutine_count();
        let headroom = self.gauge.measure(count, scheduler.cores.len());
        let result = match headroom {
            Headroom::Ample => pool.add_coroutine(core),
            Headroom::Low if is_essential => pool.add_coroutine(core),
            Headroom::Low | Headroom::Exhausted => Err(io::ErrorKind::OutOfMemory.into()),
        };
        if result.is_ok() && headroom == Headroom::Ample {
            capacity.set_request_limit(scheduler.config.max_coroutines);
            return true;
        }
        // An eighth is left for tasks, in case no more coroutines can be created for them.
        let usable_count = count.saturating_sub(RESERVED_COROUTINES * scheduler.cores.len());
        let limit = (usable_count - usable_count / 8).max(1);
        capacity.set_request_limit(limit.min(capacity.request_limit()));
        self.next_retry_time = now + FAILURE_RETRY_INTERVAL;
        if let Err(error) = &result {
            self.report_shortage(format_args!(
                "cannot create more than {count} coroutines ({error})"
            ));
        }
        result.is_ok()
    }

    fn report_shortage(&mut self, cause: fmt::Arguments<'_>) {
        if !mem::replace(&mut self.has_reported_shortage, true) {
            log::error!(
                "{cause}, so new requests wait; raise vm.max_map_count or the limits on memory and \
                 threads, or lower `max_coroutines`"
            );
        }
    }

    /// Retires some of the surplus coroutines. Returns when to call it again.
    fn trim(&mut self, has_stopped: bool) -> Option<Duration> {
        let (cores, pool) = (&self.scheduler.cores, &self.scheduler.coroutine_pool);
        let now = MonotonicTime::now();
        if now >= self.next_trim_time || has_stopped {
            self.next_trim_time = now + TRIM_PERIOD;
            for (core, surplus_count) in cores.iter().zip(&mut self.surplus_counts) {
                let mut queues = core.lock();
                *surplus_count = match has_stopped {
                    true => usize::MAX,
                    false => queues.min_idle_len.saturating_sub(MIN_IDLE_COROUTINES),
                };
                queues.min_idle_len = queues.idle_tasks.len();
            }
        }
        self.retiring.retain(|task| !task.is_finished());
        for core in cores {
            if self.retire_batch(core, has_stopped, now).is_err() {
                return Some(FAILURE_RETRY_INTERVAL);
            }
        }
        if has_stopped || !self.retiring.is_empty() {
            // A destructor may take long, so the checks slow down as the last retirement recedes.
            let delay = (now - self.last_retirement_time) / 4;
            return Some(delay.clamp(RECHECK_INTERVAL / 8, TRIM_PERIOD));
        }
        if self.retired_count > RETIREMENT_BATCH_SIZE {
            self.release_burst_memory();
        }
        let has_surplus = pool.coroutine_count() > MIN_IDLE_COROUTINES * cores.len();
        has_surplus.then(|| self.next_trim_time - now)
    }

    /// Fails if no thread can be started for a coroutine's destructors.
    fn retire_batch(
        &mut self,
        core: &Core,
        has_stopped: bool,
        now: MonotonicTime,
    ) -> io::Result<()> {
        let (pool, surplus_count) = (
            &self.scheduler.coroutine_pool,
            &mut self.surplus_counts[core.index],
        );
        for _ in 0..RETIREMENT_BATCH_SIZE {
            let finished_task = core.lock().finished_tasks.pop_front();
            let Some(task) = finished_task.or_else(|| {
                *surplus_count = surplus_count.checked_sub(1)?;
                take_coldest(core, if has_stopped { 0 } else { MIN_IDLE_COROUTINES })
            }) else {
                *surplus_count = 0;
                break;
            };
            // SAFETY: the task has no job, and was taken out of the only list that held it.
            let retiring = unsafe { RetiringTask::new(task) };
            self.retiring.push(retiring.inspect_err(|_| {
                core.lock().finished_tasks.push_back(task);
            })?);
            pool.coroutine_count.fetch_sub(1, Relaxed);
            self.retired_count += 1;
            self.last_retirement_time = now;
        }
        Ok(())
    }

    fn release_burst_memory(&mut self) {
        for core in &self.scheduler.cores {
            let mut queues = core.lock();
            queues.idle_tasks.shrink();
            queues.run_queue.shrink();
        }
        registry::shrink();
        trim_heap(mem::take(&mut self.retired_count));
    }
}

/// Returns what `retired_count` coroutines left in glibc's arenas to the kernel. `malloc_trim` walks
/// every free chunk of the application under the arenas' locks, so it runs only while the process is
/// small enough for the burst to explain its size: its cost then follows the burst, not the heap.
#[cfg(native)]
fn trim_heap(retired_count: usize) {
    const BASE_RESIDENT_SIZE: u64 = 32 << 20;
    const RESIDENT_SIZE_PER_COROUTINE: u64 = 4 << 10;
    let max_size = BASE_RESIDENT_SIZE + retired_count as u64 * RESIDENT_SIZE_PER_COROUTINE;
    if super::headroom::read_memory_usage().is_some_and(|usage| usage.resident <= max_size) {
        // SAFETY: `malloc_trim` has no preconditions.
        unsafe { libc::malloc_trim(0) };
    }
}

#[cfg(not(native))]
fn trim_heap(_: usize) {}

/// Takes the least recently used idle coroutine of `core`, unless only `keep_count` are left.
fn take_coldest(core: &Core, keep_count: usize) -> Option<TaskRef> {
    let mut queues = core.lock();
    let task = (queues.idle_tasks.len() > keep_count).then(|| queues.idle_tasks.pop_front())?;
    queues.min_idle_len = queues.min_idle_len.min(queues.idle_tasks.len());
    task
}
