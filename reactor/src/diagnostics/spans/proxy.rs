//! A bounded pool of OS threads that call the subscriber on behalf of tasks.
//!
//! Each caller waits for its result, so the queue holds at most one call per task. There are
//! several threads because a layer may block, for example to export a span as it closes.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

const MAX_THREAD_COUNT: usize = 16;
/// A thread exits after this long without a call, unless it is the last.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);

static POOL: Mutex<Pool> = Mutex::new(Pool {
    calls: VecDeque::new(),
    thread_count: 0,
    idle_count: 0,
});
static CALL_QUEUED: Condvar = Condvar::new();

struct Pool {
    calls: VecDeque<Box<dyn FnOnce() + Send>>,
    thread_count: usize,
    /// Threads that are starting or waiting for a call.
    idle_count: usize,
}

/// Runs `call` on a proxy thread, and returns its result or resumes its panic.
pub(super) fn run_on_proxy<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> T {
    let mut pool = lock_pool();
    if pool.idle_count == 0 && pool.thread_count < MAX_THREAD_COUNT {
        let builder = thread::Builder::new().name("tambour-spans".to_owned());
        if builder.spawn(run_proxy).is_ok() {
            pool.thread_count += 1;
            pool.idle_count += 1;
        }
    }
    if pool.thread_count == 0 {
        // The process is at its thread limit. The registry still has its spare shards.
        drop(pool);
        return call();
    }
    let (sender, receiver) = mpsc::sync_channel(1);
    let send_result = move || drop(sender.send(catch_unwind(AssertUnwindSafe(call))));
    pool.calls.push_back(Box::new(send_result));
    let has_idle_thread = pool.idle_count > 0;
    drop(pool);
    if has_idle_thread {
        CALL_QUEUED.notify_one();
    }
    let result = receiver.recv().expect("a proxy runs every queued call");
    result.unwrap_or_else(|payload| resume_unwind(payload))
}

fn lock_pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

fn run_proxy() {
    tambour_coroutine::sys::block_all_signals();
    let mut pool = lock_pool();
    loop {
        (pool, _) = CALL_QUEUED
            .wait_timeout_while(pool, IDLE_TIMEOUT, |pool| pool.calls.is_empty())
            .unwrap_or_else(PoisonError::into_inner);
        pool.idle_count -= 1;
        match pool.calls.pop_front() {
            Some(call) => {
                drop(pool);
                call();
                pool = lock_pool();
            }
            None if pool.thread_count > 1 => {
                pool.thread_count -= 1;
                return;
            }
            None => {
                pool.calls.shrink_to_fit();
                // The last thread needs no timeout, and an idle process no wake-ups.
                pool.idle_count += 1;
                pool = CALL_QUEUED
                    .wait(pool)
                    .unwrap_or_else(PoisonError::into_inner);
                continue;
            }
        }
        pool.idle_count += 1;
    }
}
