//! Translating the thread ids that the application passes to the kernel.
//!
//! In a coroutine, `gettid` returns a synthetic id that the kernel does not know. A query about the
//! caller can go to whichever thread is running it. Anything else needs an OS thread that belongs
//! to the task, so the task locks one first.

use super::errno::preserve_errno;
use libc::pid_t;
use std::time::Duration;
use tambour_reactor::coroutine::{
    get_synthetic_tid, is_synthetic_tid, lock_os_thread, request_thread_lock, sys,
};

const LOCK_POLL_INTERVAL: Duration = Duration::from_micros(200);
/// A task that does not respond for this many polls is treated as having ended.
const MAX_LOCK_POLL_COUNT: usize = 10_000;

/// The id to pass to a call that reads the state of thread `tid`, where zero means the caller.
pub fn resolve_for_query(tid: pid_t) -> pid_t {
    match is_synthetic_tid(tid) {
        true if get_synthetic_tid() == Some(tid) => 0,
        true => lock_other_task(tid),
        false => tid,
    }
}

/// The id to pass to a call that changes thread `tid`, or binds something to it.
pub fn resolve_for_change(tid: pid_t) -> pid_t {
    if tid == 0 {
        lock_os_thread();
        0
    } else if get_synthetic_tid() == Some(tid) || tid == sys::gettid() {
        lock_os_thread();
        sys::gettid()
    } else {
        resolve_for_query(tid)
    }
}

/// Returns `tid` itself, which the kernel rejects with `ESRCH`, if that task has ended.
#[cold]
fn lock_other_task(tid: pid_t) -> pid_t {
    for _ in 0..MAX_LOCK_POLL_COUNT {
        match request_thread_lock(tid) {
            Some(Some(kernel_tid)) => return kernel_tid,
            Some(None) => preserve_errno(|| std::thread::sleep(LOCK_POLL_INTERVAL)),
            None => break,
        }
    }
    tid
}
