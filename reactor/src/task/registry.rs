//! Every coroutine of every runtime in the process, for snapshots and signals. A task is not freed
//! while the registry is locked.
//!
//! The slab uses the global allocator, which is never called under a runtime lock. So it never grows
//! in place: a larger or smaller one is allocated first, and the tasks are then moved into it.

use super::TaskRef;
use crate::sync::mutex::{Mutex, MutexGuard};
use crate::util::lazy_mapping::LazyMapping;
use slab::Slab;
use std::ptr::NonNull;
use std::{io, mem};
use tambour_coroutine::{Fiber, FiberTeardown};

const MIN_CAPACITY: usize = 64;

type Registry = Mutex<Slab<TaskRef>>;

static REGISTRY: LazyMapping<Registry> = LazyMapping::new();

/// The parent's coroutines never run in a child.
pub(crate) fn reset_after_fork() {
    REGISTRY.reset();
}

pub(crate) fn lock() -> MutexGuard<'static, Slab<TaskRef>> {
    // SAFETY: the closure writes a valid registry.
    unsafe { REGISTRY.get_or_map(|registry| registry.write(Mutex::new(Slab::new()))) }.lock()
}

pub(super) fn insert(task: TaskRef) {
    loop {
        let mut tasks = lock();
        let len = tasks.len();
        if len < tasks.capacity() {
            return task.registry_key.set(tasks.insert(task));
        }
        drop(tasks);
        reallocate_for(len);
    }
}

/// Frees the capacity that a burst left behind, which every iteration would pay for.
pub(crate) fn shrink() {
    let tasks = lock();
    let (len, capacity) = (tasks.len(), tasks.capacity());
    drop(tasks);
    if capacity > (4 * len).max(MIN_CAPACITY) {
        reallocate_for(len);
    }
}

/// Moves the tasks to a slab with room for twice `len`, unless they have outgrown that meanwhile.
fn reallocate_for(len: usize) {
    // Declared before the guard, so that the slab that is left over is freed after the unlock.
    let mut replacement = Slab::with_capacity((2 * len).max(MIN_CAPACITY));
    let mut tasks = lock();
    if tasks.len() < replacement.capacity() {
        for (_, &task) in tasks.iter() {
            task.registry_key.set(replacement.insert(task));
        }
        mem::swap(&mut *tasks, &mut replacement);
    }
}

/// A task whose thread-local destructors are running. Dropping it waits for them and frees it.
pub(crate) struct RetiringTask {
    teardown: Option<FiberTeardown>,
    task: TaskRef,
}

impl RetiringTask {
    /// Fails, with the task unchanged, if no thread can be started.
    ///
    /// # Safety
    /// The task has no job, and is in no queue or idle list.
    pub(crate) unsafe fn new(task: TaskRef) -> io::Result<RetiringTask> {
        // SAFETY: an idle task has only `run_jobs` on its stack, and its box is freed only by `drop`.
        let teardown = unsafe {
            Fiber::begin_teardown(NonNull::new_unchecked(&raw mut (*task.0.as_ptr()).fiber))
        }?;
        let mut tasks = lock();
        tasks.try_remove(task.registry_key.get());
        Ok(RetiringTask {
            teardown: Some(teardown),
            task,
        })
    }

    /// Whether dropping it would neither wait nor free a task that a snapshot still reads.
    pub(crate) fn is_finished(&self) -> bool {
        self.teardown
            .as_ref()
            .is_none_or(FiberTeardown::is_finished)
            && !self.task.record.is_pinned()
    }
}

impl Drop for RetiringTask {
    fn drop(&mut self) {
        self.teardown = None;
        // SAFETY: the task is in no list or queue, and its stack is gone.
        drop(unsafe { Box::from_raw(self.task.0.as_ptr()) });
    }
}
