//! Dedicating an OS thread to one job.
//!
//! Most of the kernel's per-thread state cannot be saved and restored at a switch: a namespace, a
//! seccomp filter, a dropped capability. Before a job changes such state, it *locks* the thread that
//! it is running on. The thread hands off its core, and from then on the job neither switches out nor
//! is preempted: it waits by blocking the thread. When the job ends the thread exits, and the state
//! goes with it.
//!
//! The kernel also ties a child process to the thread that started it: `PR_SET_PDEATHSIG` fires when
//! that thread exits. So a thread that has started children for other jobs outlives them.

use super::carrier::{self, Carrier};
use crate::context::execution::{self, ExecutionContext};
use crate::context::local::{self, ThreadLock};
use crate::context::state::Stall;
use crate::context::thread_state::flag;
use crate::sys;
use std::mem;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

/// How often a thread that is ready to exit checks for its children.
const CHILD_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// Locks `carrier` to the job that is running `context`, and returns `false` if there is none: the
/// thread of a bare coroutine belongs to its resumer. The caller runs on `context`, inside a critical
/// section, and holds none of the scheduler's locks.
pub(crate) fn lock_carrier(context: &ExecutionContext, carrier: &'static Carrier) -> bool {
    let state = context.find_outermost().state();
    if state.has_flag(flag::LOCKED) || !carrier.belongs_to_scheduler() {
        return state.has_flag(flag::LOCKED);
    }
    // The replacement thread is started first, so it inherits nothing from the job.
    carrier.retake_core(carrier.run_state.load(), Stall::Call("lock_os_thread"));
    carrier.run_state.set_locked();
    // SAFETY: the OS thread's own thread-locals outlive this run, and are unused during it.
    let os_thread_local = unsafe { &*carrier.os_thread_local.load(Relaxed) };
    os_thread_local.thread_lock.set(classify_thread_lock());
    state.set_flags(flag::LOCKED | flag::CPU_CLOCK);
    state.cpu_clock.start(carrier.thread_id());
    state.attach_thread(carrier.thread_id());
    true
}

/// Dedicates the caller's OS thread to its current job. On a real thread it only records that the
/// thread must not be reused. Inside a critical section it does nothing.
pub fn lock_os_thread() {
    local::with(|local| {
        if local.section_depth.get() != 0 {
            return;
        }
        local.section_depth.increment();
        if let (Some(context), Some(carrier)) =
            (execution::get_current(local), carrier::get_current(local))
        {
            lock_carrier(context, carrier);
        } else {
            local.thread_lock.set(ThreadLock::Locked);
        }
        local.section_depth.decrement();
    });
}

/// Whether a job has locked the calling thread, which must be a real one.
#[inline]
pub fn is_os_thread_locked() -> bool {
    local::with(|local| local.thread_lock.get() != ThreadLock::Unlocked)
}

fn classify_thread_lock() -> ThreadLock {
    match has_running_children() {
        true => ThreadLock::LockedAfterOtherChildren,
        false => ThreadLock::Locked,
    }
}

/// Called by a scheduler's thread before it exits. Blocks while processes that it started for
/// unlocked jobs are running.
pub fn wait_for_child_processes() {
    if local::with(|local| local.thread_lock.get()) != ThreadLock::Locked {
        sys::block_all_signals();
        while has_running_children() {
            sys::futex_wait(&AtomicU32::new(0), 0, Some(CHILD_POLL_INTERVAL));
        }
    }
}

fn has_running_children() -> bool {
    // Without `WEXITED` a zombie does not count, and the call then fails with `ECHILD`.
    let options = libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT | libc::__WNOTHREAD | libc::__WALL;
    // SAFETY: `siginfo_t` is plain data, and the kernel writes at most one.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        let arguments = [
            libc::P_ALL as usize,
            0,
            &raw mut info as usize,
            options as usize,
        ];
        sys::syscall(libc::SYS_waitid, arguments).is_ok()
    }
}
