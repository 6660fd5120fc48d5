//! Getting the stack of a task that keeps running.
//!
//! No thread reads another's stack, which may change under it. The requester puts a pointer to a
//! [`ResponseSlot`] in the task's record, and the task walks its own stack into that slot:
//!
//! | the task is | it responds |
//! |---|---|
//! | parked | when resumed, after a spurious wake-up, which every wait tolerates |
//! | queued | when resumed |
//! | running | in a signal handler |
//! | in a handed-off call | never; it published its stack before the call |
//! | in a system call that no hook saw | never; the kernel gives the call's number and address |
//!
//! Whoever swaps the pointer out of the record owns it. If that is the task, the requester keeps the
//! slot alive until `is_done` is set.

use super::RawBacktrace;
use super::snapshot::{PinnedTask, TaskSnapshot};
use super::wait_target::{RawWaitTarget, find_peer};
use crate::task::{Task, context};
use crate::util::monotonic_time::MonotonicTime;
use std::cell::UnsafeCell;
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering::*};
use tambour_coroutine::{self as coroutine, CriticalSection, State};

/// Written by the task, which then sets `is_done`.
pub(super) struct ResponseSlot {
    is_done: AtomicBool,
    response: UnsafeCell<StackResponse>,
}

struct StackResponse {
    /// `None` if the task has no job any more.
    state: Option<State>,
    label: Option<&'static str>,
    job_start: MonotonicTime,
    wait_start: MonotonicTime,
    wait_target: RawWaitTarget,
    backtrace: RawBacktrace,
}

pub(super) struct StackRequest {
    task: PinnedTask,
    pub(super) snapshot: TaskSnapshot,
    /// Not a `Box`, which would claim unique access while the task holds a pointer.
    slot: Rc<ResponseSlot>,
}

impl StackRequest {
    pub(super) fn send(task: PinnedTask, snapshot: TaskSnapshot) -> StackRequest {
        let slot = Rc::new(ResponseSlot {
            is_done: AtomicBool::new(false),
            response: UnsafeCell::new(StackResponse {
                state: None,
                label: None,
                job_start: MonotonicTime(0),
                wait_start: MonotonicTime(0),
                wait_target: RawWaitTarget::None,
                backtrace: RawBacktrace::EMPTY,
            }),
        });
        task.record
            .response_slot
            .store(Rc::as_ptr(&slot).cast_mut(), Release);
        if context::get_task().is_some_and(|caller| ptr::eq(&*caller, &*task)) {
            let _section = CriticalSection::enter();
            write_response(&task, Some(State::Running));
        }
        StackRequest {
            task,
            snapshot,
            slot,
        }
    }

    /// Returns whether the request is complete, and if so adds the task to `snapshots` unless its job
    /// has ended. Otherwise it prompts the task to respond.
    pub(super) fn poll_response(&mut self, snapshots: &mut Vec<TaskSnapshot>) -> bool {
        let (task, snapshot) = (&*self.task, &mut self.snapshot);
        let state = task.record.get_state();
        if self.slot.is_done.load(Acquire) {
            // SAFETY: the task has finished writing.
            let response = unsafe { &*self.slot.response.get() };
            let Some(state) = response.state else {
                return true;
            };
            // A task that was already woken responds from inside its wait, but is no longer parked.
            let is_in_wait = matches!(state, State::Syscall { .. });
            if !(is_in_wait && snapshot.state == State::Ready) {
                snapshot.state = state;
                snapshot.waiting_since = is_in_wait.then_some(response.wait_start);
            }
            if let State::Syscall { call } = snapshot.state {
                snapshot.on = response
                    .wait_target
                    .resolve(call, |fd_state| find_peer(fd_state.fd()));
            }
            snapshot.route = response.label;
            snapshot.age = MonotonicTime::now() - response.job_start;
            snapshot.asleep_in = None;
            snapshot.frames = response.backtrace.addresses().to_vec();
        } else if let Some((call, backtrace)) = task.record.get_published_backtrace() {
            snapshot.state = State::Syscall { call };
            snapshot.waiting_since = Some(task.record.get_wait_start());
            snapshot.frames = backtrace.addresses().to_vec();
        } else if let Some((number, address)) = task.record.find_unhooked_syscall() {
            (snapshot.state, snapshot.waiting_since) = (State::Running, None);
            (snapshot.asleep_in, snapshot.frames) = (Some(number), vec![address]);
        } else {
            if state.is_some() {
                task.fiber.set_resume_callback(handle_resume);
            }
            if let Some(State::Syscall { .. }) = state {
                task.unpark();
            }
            return state.is_none();
        }
        snapshots.push(snapshot.clone());
        true
    }
}

impl Drop for StackRequest {
    fn drop(&mut self) {
        let slot = self
            .task
            .record
            .response_slot
            .swap(ptr::null_mut(), Acquire);
        // A task that has taken the pointer is in a critical section, and finishes soon.
        while slot.is_null() && !self.slot.is_done.load(Acquire) {
            context::yield_now();
        }
    }
}

/// Makes the tasks of `requests` that are on a CPU respond.
pub(super) fn interrupt_running_tasks(requests: &[StackRequest]) {
    fn handle_probe(_: usize, can_unwind: bool) {
        if let Some(task) = context::get_task().filter(|_| can_unwind) {
            write_response(&task, Some(State::Running));
        }
    }
    let is_running =
        |request: &StackRequest| request.task.record.get_state() == Some(State::Running);
    if requests.iter().any(is_running) {
        // SAFETY: the probe only unwinds the stack into a buffer that it owns.
        unsafe { coroutine::probe_running_coroutines(handle_probe) };
    }
}

/// The resume callback for both a stack request and a profile's sample, since a task has only one.
pub(super) fn handle_resume() {
    if let Some(task) = context::get_task() {
        write_response(&task, task.record.last_stop.get());
        if let Some(stats) = &task.stats {
            stats.sample_wait(&task);
        }
    }
}

/// Called by the task, inside a critical section.
fn write_response(task: &Task, state: Option<State>) {
    let record = &task.record;
    let slot = record.response_slot.swap(ptr::null_mut(), Acquire);
    if slot.is_null() {
        return;
    }
    // SAFETY: the requester keeps the slot alive, and does not read it, until `is_done` is set.
    unsafe {
        let response = &mut *(*slot).response.get();
        response.state = record.get_state().and(state);
        response.label = task.fiber.label();
        response.job_start = record.get_job_start();
        response.wait_start = record.get_wait_start();
        response.wait_target = record.get_wait_target();
        response.backtrace.capture();
        (*slot).is_done.store(true, Release);
    }
}
