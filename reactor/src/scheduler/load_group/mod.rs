//! How many tasks of each *load group* are computing, which a server's admission control limits.
//!
//! A group is a non-zero number that the caller chooses, for example one for each route. A task is
//! *computing* from a preemption until it next parks, changes its group or ends its job. So work that
//! is never preempted writes only to its own state.

mod thread_sampler;

use crate::task::context;
use crate::util::cache_padded::CachePadded;
use std::sync::atomic::{AtomicU16, AtomicU32, Ordering::Relaxed};

/// Only the pages of groups that have computed are ever committed.
static COMPUTING_COUNTS: [AtomicU32; 1 << u16::BITS] = [const { AtomicU32::new(0) }; _];
/// The sum of `COMPUTING_COUNTS`, plus one for each thread that the sampler watches.
static TOTAL_COUNT: CachePadded<AtomicU32> = CachePadded(AtomicU32::new(0));

/// A job's group. The fields are atomic because its worker reads them after a preemption.
#[derive(Default)]
pub(crate) struct LoadGroupState {
    group: AtomicU16,
    /// The group whose count includes the job, or zero.
    counted_group: AtomicU16,
}

impl LoadGroupState {
    /// Called by the worker when it has preempted the job.
    pub(crate) fn start_computing(&self) {
        let group = self.group.load(Relaxed);
        if group != 0 && self.counted_group.load(Relaxed) == 0 {
            self.counted_group.store(group, Relaxed);
            COMPUTING_COUNTS[usize::from(group)].fetch_add(1, Relaxed);
            TOTAL_COUNT.fetch_add(1, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn stop_computing(&self) {
        let group = self.counted_group.load(Relaxed);
        if group != 0 {
            std::hint::cold_path();
            self.counted_group.store(0, Relaxed);
            COMPUTING_COUNTS[usize::from(group)].fetch_sub(1, Relaxed);
            TOTAL_COUNT.fetch_sub(1, Relaxed);
        }
    }

    #[inline(never)]
    fn move_thread(&self, group: u16) {
        let previous = self.group.swap(group, Relaxed);
        if previous != 0 {
            thread_sampler::remove_current_thread(previous);
            TOTAL_COUNT.fetch_sub(1, Relaxed);
        }
        if group != 0 {
            thread_sampler::add_current_thread(group);
            TOTAL_COUNT.fetch_add(1, Relaxed);
        }
    }
}

/// Moves the calling job to `group` until the job ends; zero is no group. Its scoped tasks, and
/// those from `spawn_child`, start in the same group.
#[inline]
pub fn set_load_group(group: u16) {
    if let Some(task) = context::get_task() {
        task.job_state.load_group.group.store(group, Relaxed);
        task.job_state.load_group.stop_computing();
    } else if let Some(state) = context::get_job_state() {
        state.load_group.move_thread(group);
    }
}

/// Wraps the body of a new task, so that it runs in the caller's group.
pub(crate) fn inherit_load_group<T>(f: impl FnOnce() -> T + Send) -> impl FnOnce() -> T + Send {
    let group = context::get_job_state().map_or(0, |state| state.load_group.group.load(Relaxed));
    move || {
        set_load_group(group);
        f()
    }
}

/// Whether any group in the process may have a computing task. It costs one load.
#[inline]
pub fn may_have_computing_tasks() -> bool {
    TOTAL_COUNT.load(Relaxed) != 0
}

/// How many tasks of `group` are computing. On the thread back end, this is an estimate.
pub fn count_computing_tasks(group: u16) -> usize {
    COMPUTING_COUNTS[usize::from(group)].load(Relaxed) as usize
        + thread_sampler::count_computing_threads(group)
}
