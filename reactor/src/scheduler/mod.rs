//! The scheduler: what the cores of one runtime share, and the runtime's lifetime.
//!
//! A runtime is kept running by a count of *live work*: each spawned closure, each session, and one
//! for its owner. [`Scheduler::close`] drops the owner's share. At zero the runtime stops for good:
//! the workers leave, and the pool manager retires every coroutine. The memory itself lives in an
//! `Arc` that each thread, handle and socket holds.

pub(crate) mod admission;
mod capacity;
pub(crate) mod config;
pub(crate) mod core;
mod coroutine_pool;
mod deferred_write;
mod fair_queue;
mod headroom;
mod idle_state;
pub(crate) mod job;
pub(crate) mod load_group;
pub(crate) mod lock_boost;
mod overload;
pub(crate) mod policy;
mod run_queue;
pub(crate) mod session;
pub(crate) mod socket;
pub(crate) mod socket_slot;
mod stealing;
mod thread_attributes;
pub(crate) mod thread_backend;
mod thread_pool;
pub(crate) mod worker;

use self::core::Core;
use crate::diagnostics::panic;
use crate::io::fd_state::FdState;
use crate::sync::wait_table;
use crate::task::cancellation::CancellationToken;
use crate::task::context;
use crate::task::join::JoinHandle;
use crate::util::cache_padded::CachePadded;
use crate::util::lazy_mapping::LazyMapping;
use crate::util::monotonic_time::MonotonicTime;
use capacity::{Capacity, RESERVED_COROUTINES};
use config::{Config, Settings};
use coroutine_pool::CoroutinePool;
use job::{Job, JobOptions, SpawnedJob, Work};
use lock_boost::ContendedLocks;
use std::ops::Range;
// The model checker compiles `idle_state` against its own `atomic`.
use std::sync::atomic::{self, AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::*};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{io, ptr};
use thread_pool::ThreadPool;

pub(crate) struct Scheduler {
    pub(crate) cores: Box<[Core]>,
    pub(crate) config: Config,
    is_closing: AtomicBool,
    fork_generation: u32,
    /// Cancelled by the runtime's owner when it starts to shut down.
    pub(crate) shutdown_token: CancellationToken,
    pub(crate) capacity: Capacity,
    pub(crate) coroutine_pool: CoroutinePool,
    thread_pool: ThreadPool,
    pub(crate) services: Mutex<Vec<JoinHandle<()>>>,
    /// The sum of the cores' background lengths.
    background_len: CachePadded<AtomicUsize>,
    contended_locks: CachePadded<ContendedLocks>,
    live_work_count: CachePadded<AtomicU64>,
    next_core_index: CachePadded<AtomicUsize>,
}

/// A share of a runtime's live work. The count's low half counts every share, and its high half the
/// tasks, so that one atomic operation maintains both.
#[derive(Clone, Copy)]
#[repr(u64)]
pub(crate) enum WorkKind {
    /// A session, a daemon or the runtime's owner.
    Other = 1,
    Task = 1 + (1 << u32::BITS),
}

/// For a closure with `options`, retains `scheduler` or, if that is `None` or has stopped, the
/// default runtime, which starts on first use.
pub(crate) fn retain_or_default<'a>(
    scheduler: Option<&'a Scheduler>,
    options: &JobOptions,
) -> &'a Scheduler {
    let kind = options.get_work_kind();
    scheduler
        .filter(|scheduler| !scheduler.is_inherited_by_fork() && scheduler.retain(kind))
        .unwrap_or_else(|| {
            let default = get_default_scheduler();
            // The default runtime is never closed, so this succeeds.
            default.retain(kind);
            default
        })
}

/// Counts the `fork`s between the first process and this one.
static FORK_GENERATION: AtomicU32 = AtomicU32::new(0);
/// Each process has a cell of its own, since a parent's may be in the middle of its initialization.
static DEFAULT_SCHEDULER: LazyMapping<OnceLock<Arc<Scheduler>>> = LazyMapping::new();

fn get_default_scheduler() -> &'static Scheduler {
    // SAFETY: the closure writes a valid cell.
    unsafe { DEFAULT_SCHEDULER.get_or_map(|cell| cell.write(OnceLock::new())) }.get_or_init(|| {
        Scheduler::start(Settings::default())
            .unwrap_or_else(|error| panic!("cannot start the default runtime: {error}"))
    })
}

/// A forked child has none of the threads of its parent's runtimes.
pub(crate) fn reset_after_fork() {
    FORK_GENERATION.fetch_add(1, Relaxed);
    DEFAULT_SCHEDULER.reset();
}

/// As [`retain_or_default`], for the caller's runtime.
pub(crate) fn retain_current_or_default<'a>(options: &JobOptions) -> &'a Scheduler {
    retain_or_default(context::get_core().map(Core::scheduler), options)
}

impl Scheduler {
    /// Starts a runtime, whose owner must call [`Scheduler::close`].
    pub(crate) fn start(settings: Settings) -> io::Result<Arc<Scheduler>> {
        let scheduler = Scheduler::new(settings.into_config()?)?;
        panic::install_hook(|| context::get_core().is_some());
        coroutine_pool::start_manager(scheduler.clone())?;
        scheduler.start_cores().inspect_err(|_| scheduler.close())?;
        Ok(scheduler)
    }

    fn new(config: Config) -> io::Result<Arc<Scheduler>> {
        static NEXT_POLLER_ID: AtomicU32 = AtomicU32::new(1);
        let first_id = NEXT_POLLER_ID.fetch_add(config.workers as u32, Relaxed);
        let create_core = |index| Core::new(index, first_id + index as u32, config.slice);
        let mut cores: Box<[Core]> = (0..config.workers)
            .map(create_core)
            .collect::<io::Result<_>>()?;
        Ok(Arc::new_cyclic(|scheduler| {
            (cores.iter_mut()).for_each(|core| core.set_scheduler(scheduler.as_ptr()));
            Scheduler {
                cores,
                is_closing: AtomicBool::new(false),
                fork_generation: FORK_GENERATION.load(Relaxed),
                shutdown_token: CancellationToken::new(),
                capacity: Capacity::new(config.max_coroutines),
                coroutine_pool: CoroutinePool::default(),
                thread_pool: ThreadPool::default(),
                services: Mutex::default(),
                background_len: CachePadded::default(),
                contended_locks: CachePadded::default(),
                live_work_count: CachePadded(AtomicU64::new(WorkKind::Other as u64)),
                next_core_index: CachePadded::default(),
                config,
            }
        }))
    }

    fn start_cores(&self) -> io::Result<()> {
        let add_context = |action: &str, error: io::Error| {
            let stack_size = self.config.stack_size;
            let message = format!("cannot {action} (`stack_size` is {stack_size} bytes): {error}");
            io::Error::new(error.kind(), message)
        };
        for core in self.cores.iter().filter(|_| self.config.uses_coroutines) {
            (0..=RESERVED_COROUTINES)
                .try_for_each(|_| self.coroutine_pool.add_coroutine(core))
                .map_err(|error| add_context("create a coroutine", error))?;
        }
        (self.thread_pool.start_workers(self))
            .map_err(|error| add_context("start a worker thread", error))
    }

    pub(crate) fn to_arc(&self) -> Arc<Scheduler> {
        // SAFETY: a scheduler exists only inside an `Arc`, which the borrow shows to be alive.
        unsafe {
            Arc::increment_strong_count(self.cores[0].scheduler());
            Arc::from_raw(self.cores[0].scheduler())
        }
    }

    /// The ids of the cores' pollers, which are consecutive.
    pub(crate) fn get_poller_ids(&self) -> Range<u32> {
        let first_id = self.cores[0].poller.id();
        first_id..first_id + self.cores.len() as u32
    }

    /// Whether the runtime was started by an ancestor of this process, and so has no threads here.
    pub(crate) fn is_inherited_by_fork(&self) -> bool {
        self.fork_generation != FORK_GENERATION.load(Relaxed)
    }

    /// Counts one more piece of live work, unless the runtime has stopped.
    pub(crate) fn retain(&self, kind: WorkKind) -> bool {
        let increment = |count| (count != 0).then_some(count + kind as u64);
        (self.live_work_count.try_update(Relaxed, Relaxed, increment)).is_ok()
    }

    pub(crate) fn release(&self, kind: WorkKind) {
        if self.live_work_count.fetch_sub(kind as u64, SeqCst) == kind as u64 {
            self.cores.iter().for_each(|core| core.poller.notify());
            self.thread_pool.wake_all_spares();
            self.coroutine_pool.notify_manager();
            let poller_ids = self.get_poller_ids();
            FdState::iter_registered(poller_ids.clone())
                .for_each(|state| state.detach_from(&poller_ids));
            wait_table::wake_all(self.get_stop_key());
        }
    }

    /// Closes every session, cancels the worker services, and drops the owner's share of the live work.
    pub(crate) fn close(&self) {
        self.is_closing.store(true, SeqCst);
        socket_slot::close_all_sessions(self);
        let services = self.services.lock().unwrap_or_else(PoisonError::into_inner);
        services.iter().for_each(JoinHandle::cancel);
        self.release(WorkKind::Other);
    }

    pub(crate) fn count_unfinished_tasks(&self) -> usize {
        (self.live_work_count.load(SeqCst) >> u32::BITS) as usize
    }

    /// The key that is woken when the runtime stops, and again when its last coroutine is gone.
    pub(crate) fn get_stop_key(&self) -> usize {
        (&raw const self.live_work_count).addr()
    }

    #[inline]
    pub(crate) fn has_stopped(&self) -> bool {
        self.is_closing() && self.live_work_count.load(SeqCst) == 0
    }

    #[inline]
    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing.load(SeqCst)
    }

    /// The caller's core if it runs in this runtime, and otherwise each core in turn.
    pub(crate) fn choose_core(&self) -> &Core {
        match context::get_core() {
            Some(core) if ptr::eq(core.scheduler(), self) => core,
            _ => &self.cores[self.next_core_index.fetch_add(1, Relaxed) % self.cores.len()],
        }
    }

    /// Queues a closure for which the runtime was retained.
    pub(crate) fn submit(&self, mut job: SpawnedJob<'static>) {
        job.options.ready_time = self.get_ready_time();
        self.choose_core().push(Work::Job(Job::Spawned(job)));
    }

    /// The time to record for work that becomes runnable now: exact if metrics report it.
    #[inline]
    pub(crate) fn get_ready_time(&self) -> MonotonicTime {
        match self.config.metrics {
            Some(_) => MonotonicTime::now(),
            None => context::get_cached_time(),
        }
    }

    /// Notes that a task is about to wait for the lock at `key`, if its holder may be preempted.
    #[inline]
    pub(crate) fn record_lock_wait(&self, key: usize) {
        if self.background_len.load(Relaxed) != 0 {
            self.contended_locks.record(key);
        }
    }
}
