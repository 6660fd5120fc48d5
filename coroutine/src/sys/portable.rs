//! The same functions on top of libc and std, for targets that have no hooks to bypass.

use super::mask::signal_bit;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;
use std::{mem, ptr};

/// A prime, so that words at the same depth of different stacks hash to different buckets.
const BUCKET_COUNT: usize = 1021;

/// Locks the bucket of `address`: the waiting threads, each with the address of its word.
fn lock_bucket(address: usize) -> MutexGuard<'static, Vec<(usize, Thread)>> {
    static BUCKETS: [Mutex<Vec<(usize, Thread)>>; BUCKET_COUNT] =
        [const { Mutex::new(Vec::new()) }; BUCKET_COUNT];
    let bucket = &BUCKETS[address % BUCKET_COUNT];
    bucket.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Blocks the OS thread while `word` holds `expected`. It may return spuriously, and never reports a
/// signal.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) -> bool {
    let (address, thread) = (ptr::from_ref(word) as usize, thread::current());
    let id = thread.id();
    let mut bucket = lock_bucket(address);
    if word.load(SeqCst) == expected {
        bucket.push((address, thread));
        drop(bucket);
        timeout.map_or_else(thread::park, thread::park_timeout);
        lock_bucket(address).retain(|(_, waiter)| waiter.id() != id);
    }
    false
}

/// Wakes one thread in [`futex_wait`]. `word` is not read, so it may already be freed.
pub fn futex_wake(word: *const AtomicU32) {
    let mut bucket = lock_bucket(word as usize);
    if let Some(index) = bucket
        .iter()
        .position(|&(address, _)| address == word as usize)
    {
        let (_, waiter) = bucket.remove(index);
        drop(bucket);
        waiter.unpark();
    }
}

/// Yields the CPU to another OS thread.
pub fn yield_thread() {
    thread::yield_now();
}

/// Changes the OS thread's signal mask, and returns the previous mask.
pub fn change_signal_mask(how: i32, mask: u64) -> u64 {
    // SAFETY: both sets are emptied before use, and libc rejects invalid signal numbers.
    unsafe {
        let [mut new, mut old]: [libc::sigset_t; 2] = mem::zeroed();
        libc::sigemptyset(&mut new);
        libc::sigemptyset(&mut old);
        for signal in (1..=64).filter(|&signal| mask & signal_bit(signal) != 0) {
            libc::sigaddset(&mut new, signal);
        }
        libc::pthread_sigmask(how, &new, &mut old);
        let blocked = (1..=64).filter(|&signal| libc::sigismember(&old, signal) == 1);
        blocked.map(signal_bit).sum()
    }
}

/// Names the calling thread for `top` and debuggers, on Linux and Apple's systems.
pub fn set_thread_name(name: &CStr) {
    let _name = name.as_ptr();
    #[cfg(target_os = "linux")]
    // SAFETY: `name` is NUL-terminated.
    let _ = unsafe { libc::pthread_setname_np(libc::pthread_self(), _name) };
    #[cfg(target_vendor = "apple")]
    // SAFETY: `name` is NUL-terminated.
    let _ = unsafe { libc::pthread_setname_np(_name) };
}

pub(super) fn write_to_stderr(line: &[u8]) {
    // SAFETY: the slice is readable.
    unsafe { libc::write(2, line.as_ptr().cast(), line.len()) };
}
