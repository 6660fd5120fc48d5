//! The OS threads of a runtime.
//!
//! Each thread is a *worker*, which runs a core; is *detached*, in a job that cost it its core; or
//! is a *spare*. There is no cap, since every detached thread may be waiting for a task that only a
//! new one can run.
//!
//! The pool wants one spare for each vacant core, and a reserve of one for each detached thread, up
//! to the number of cores. So a failed thread start is noticed while every core can still be handed
//! off once more. From then until the deficit is gone the pool is *exhausted*: no request starts,
//! and the cores keep their workers for the server's own work. The deficit is computed from the
//! current state, so nothing is owed once a burst has ended.

use super::core::Core;
use super::headroom::{self, Headroom};
use super::worker::Worker;
use super::{Scheduler, thread_backend};
use crate::sync::mutex::Mutex;
use crate::util::cache_padded::CachePadded;
use crate::util::deque::Deque;
use crate::util::monotonic_time::MonotonicTime;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::time::Duration;
use std::{io, ptr};
use tambour_coroutine::sys::{self, ThreadStack};
use tambour_coroutine::{
    CarrierRegistration, CriticalSection, is_os_thread_locked, spawn_thread,
    wait_for_child_processes,
};

/// A surplus spare exits after this long.
const SPARE_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// For the scheduler, listeners and signal handlers; glibc takes static thread-locals out of it too.
const WORKER_STACK_SIZE: usize = 2 << 20;
/// One for the vacant core and one for the reserve.
const MAX_STARTS_PER_HAND_OFF: usize = 2;

const SLEEPING: u32 = 0;
const AWAKE: u32 = 1;

#[derive(Default)]
pub(crate) struct ThreadPool {
    is_exhausted: AtomicBool,
    state: CachePadded<Mutex<PoolState>>,
}

#[derive(Default)]
struct PoolState {
    /// The indices of the cores that have no worker.
    vacant_cores: Deque<usize>,
    /// The futex words of sleeping spares, the latest last, so that a few are reused and the rest exit.
    sleepers: Deque<*const AtomicU32>,
    thread_count: usize,
    /// The spares, whether starting, sleeping or woken.
    spare_count: usize,
}

// SAFETY: a spare removes its word from `sleepers`, under the lock, before it exits.
unsafe impl Send for PoolState {}

impl PoolState {
    fn count_wanted_spares(&self, core_count: usize) -> usize {
        let worker_count = core_count.saturating_sub(self.vacant_cores.len());
        let detached_count = (self.thread_count - self.spare_count).saturating_sub(worker_count);
        self.vacant_cores.len() + detached_count.min(core_count)
    }

    /// The caller wakes the returned word.
    fn take_sleeper(&mut self) -> Option<*const AtomicU32> {
        let word = self.sleepers.pop_back()?;
        // SAFETY: a listed word is alive.
        unsafe { &*word }.store(AWAKE, Relaxed);
        Some(word)
    }
}

impl ThreadPool {
    #[inline]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.is_exhausted.load(Relaxed)
    }

    pub(super) fn start_workers(&self, scheduler: &Scheduler) -> io::Result<()> {
        let mut state = self.state.lock();
        (0..scheduler.cores.len()).for_each(|index| state.vacant_cores.push_back(index));
        drop(state);
        self.replenish(scheduler, usize::MAX)
    }

    /// Gives `core`, which has just lost its worker, to a spare or a new thread.
    pub(super) fn hand_off_core(&self, core: &Core) {
        // Once the core has a new worker, the runtime may stop and be freed.
        let scheduler = core.scheduler().to_arc();
        let mut state = self.state.lock();
        state.vacant_cores.push_back(core.index);
        let sleeper = state.take_sleeper();
        drop(state);
        sleeper.into_iter().for_each(sys::futex_wake);
        if self.replenish(&scheduler, MAX_STARTS_PER_HAND_OFF).is_err() {
            scheduler.coroutine_pool.notify_manager();
        }
    }

    /// Starts threads until there are enough spares, but at most `max_count`.
    pub(super) fn replenish(&self, scheduler: &Scheduler, max_count: usize) -> io::Result<()> {
        for _ in 0..max_count {
            let mut state = self.state.lock();
            if state.spare_count >= state.count_wanted_spares(scheduler.cores.len()) {
                self.clear_exhausted();
                break;
            }
            let is_for_worker = state.spare_count < state.vacant_cores.len();
            state.thread_count += 1;
            state.spare_count += 1;
            drop(state);
            start_thread(scheduler.to_arc(), is_for_worker).inspect_err(|_| {
                let mut state = self.state.lock();
                state.thread_count -= 1;
                state.spare_count -= 1;
                self.is_exhausted.store(true, Relaxed);
            })?;
        }
        Ok(())
    }

    /// Called under the lock. Every request reads the flag, so it is written only to change it.
    fn clear_exhausted(&self) {
        if self.is_exhausted() {
            self.is_exhausted.store(false, Relaxed);
        }
    }

    pub(super) fn wake_all_spares(&self) {
        let mut state = self.state.lock();
        while let Some(word) = state.take_sleeper() {
            sys::futex_wake(word);
        }
    }

    /// Waits, as a spare, for a vacant core; `None` if the thread should exit. `is_new`: the thread
    /// is counted as a spare already.
    fn acquire_core<'a>(&self, scheduler: &'a Scheduler, is_new: bool) -> Option<&'a Core> {
        let (word, mut deadline) = (
            AtomicU32::new(AWAKE),
            MonotonicTime::now() + SPARE_IDLE_TIMEOUT,
        );
        let mut state = self.state.lock();
        state.spare_count += usize::from(!is_new);
        loop {
            if word.swap(SLEEPING, Relaxed) == SLEEPING {
                let index = state
                    .sleepers
                    .iter()
                    .position(|&listed| ptr::eq(listed, &word));
                index.and_then(|index| state.sleepers.remove(index));
            }
            let wanted_count = state.count_wanted_spares(scheduler.cores.len());
            if state.spare_count >= wanted_count {
                self.clear_exhausted();
            }
            if let Some(index) = state.vacant_cores.pop_front() {
                state.spare_count -= 1;
                return Some(&scheduler.cores[index]);
            }
            let now = MonotonicTime::now();
            if scheduler.has_stopped() || (now >= deadline && state.spare_count > wanted_count) {
                state.spare_count -= 1;
                state.thread_count -= 1;
                return None;
            }
            if now >= deadline {
                deadline = now + SPARE_IDLE_TIMEOUT;
            }
            state.sleepers.push_back(&word);
            drop(state);
            sys::futex_wait(&word, SLEEPING, Some(deadline - now));
            state = self.state.lock();
        }
    }
}

/// `is_for_worker`: a core is vacant, so the thread may use the last of the address space.
fn start_thread(scheduler: Arc<Scheduler>, is_for_worker: bool) -> io::Result<()> {
    if !is_for_worker && headroom::measure_address_space() == Headroom::Exhausted {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    let stack_size = match scheduler.config.uses_coroutines {
        true => WORKER_STACK_SIZE,
        false => scheduler.config.stack_size,
    };
    let argument = Arc::into_raw(scheduler);
    // SAFETY: the new thread takes over the reference; if none starts, it is dropped here.
    unsafe {
        spawn_thread(
            ThreadStack::Sized(stack_size),
            run_thread,
            argument.cast_mut().cast(),
        )
        .map(drop)
        .inspect_err(|_| drop(Arc::from_raw(argument)))
    }
}

extern "C" fn run_thread(scheduler: *mut c_void) -> *mut c_void {
    let mut section = CriticalSection::enter();
    // SAFETY: `start_thread` passed this reference.
    run_cores(
        &*unsafe { Arc::from_raw(scheduler.cast::<Scheduler>()) },
        &mut section,
    );
    wait_for_child_processes();
    ptr::null_mut()
}

fn run_cores(scheduler: &Scheduler, section: &mut CriticalSection) {
    let (config, attributes) = (&scheduler.config, &scheduler.config.thread_attributes);
    sys::set_thread_name(c"tambour-worker");
    attributes.apply();
    let registration = config.uses_coroutines.then(CarrierRegistration::new);
    let mut is_new = true;
    while let Some(core) = scheduler.thread_pool.acquire_core(scheduler, is_new) {
        is_new = false;
        // A spare blocks all signals: it stands for no task, so it must not take a process signal.
        match &registration {
            Some(registration) => {
                let carrier = registration.configure(config.slice, attributes.signal_mask);
                Worker::run(core, carrier, section);
                registration.block_signals();
            }
            None => {
                sys::change_signal_mask(libc::SIG_SETMASK, attributes.signal_mask);
                thread_backend::run_worker(core, section);
                sys::change_signal_mask(libc::SIG_BLOCK, sys::ALL_SIGNALS);
            }
        }
        // A job has changed the thread's kernel state, which must not reach another.
        if is_os_thread_locked() {
            scheduler.thread_pool.state.lock().thread_count -= 1;
            return;
        }
    }
}
