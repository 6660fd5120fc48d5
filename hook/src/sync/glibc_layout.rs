//! The private fields of glibc's locks that the hooks read. Static initializers and shared memory
//! make their offsets part of glibc's ABI.

use crate::support::real;
use libc::{c_int, pthread_mutex_t, pthread_rwlock_t, sem_t};
use std::sync::atomic::{AtomicI32, AtomicU8, Ordering::Relaxed};
use tambour_reactor::coroutine::in_coroutine;

const IS_64_BIT: bool = cfg!(target_pointer_width = "64");
/// Whether a read-write lock stores its preference and sharing as two bytes, before its writer.
const IS_RWLOCK_PACKED: bool = !IS_64_BIT || cfg!(target_arch = "loongarch64");

const MUTEX_OWNER_OFFSET: usize = 8;
const MUTEX_KIND_OFFSET: usize = if IS_64_BIT { 16 } else { 12 };
const RWLOCK_WRITER_OFFSET: usize = if IS_RWLOCK_PACKED { 28 } else { 24 };
const RWLOCK_SHARED_OFFSET: usize = if IS_RWLOCK_PACKED { 25 } else { 28 };
const RWLOCK_PREFERENCE_OFFSET: usize = if IS_RWLOCK_PACKED { 24 } else { 48 };
const SEMAPHORE_SHARED_OFFSET: usize = if IS_64_BIT { 8 } else { 4 };

const MUTEX_TYPE_MASK: c_int = 3;
/// Robust, priority-inheriting and priority-protected.
const MUTEX_KERNEL_OWNER_MASK: c_int = 16 | 32 | 64;
const MUTEX_SHARED_FLAG: c_int = 128;
const MUTEX_SPECIAL_MASK: c_int = MUTEX_KERNEL_OWNER_MASK | MUTEX_SHARED_FLAG;
const RWLOCK_PREFER_WRITERS: u8 = 2;

/// # Safety
/// `object` is live and has an `int` at `offset`.
unsafe fn load_int<T>(object: *mut T, offset: usize) -> c_int {
    // SAFETY: the caller guarantees that the field exists.
    unsafe { AtomicI32::from_ptr(object.byte_add(offset).cast()) }.load(Relaxed)
}

/// Reads a field of any width whose value fits in its first byte.
///
/// # Safety
/// `object` is live and has a field at `offset`.
unsafe fn load_byte<T>(object: *mut T, offset: usize) -> u8 {
    // SAFETY: the caller guarantees that the field exists.
    unsafe { AtomicU8::from_ptr(object.byte_add(offset).cast()) }.load(Relaxed)
}

/// The id that glibc's locks record as their owner. For a coroutine it differs from `gettid`.
fn get_owner_id() -> c_int {
    let mut mutex = libc::PTHREAD_MUTEX_INITIALIZER;
    // SAFETY: `mutex` is local, so the lock succeeds and needs no unlock.
    unsafe {
        real::pthread_mutex_trylock()(&mut mutex);
        load_int(&mut mutex, MUTEX_OWNER_OFFSET)
    }
}

/// Whether `mutex` is error-checking and the caller holds it.
///
/// # Safety
/// `mutex` is live.
pub unsafe fn is_checked_relock(mutex: *mut pthread_mutex_t) -> bool {
    // SAFETY: the caller guarantees that `mutex` is live.
    unsafe {
        load_int(mutex, MUTEX_KIND_OFFSET) & MUTEX_TYPE_MASK == libc::PTHREAD_MUTEX_ERRORCHECK
            && load_int(mutex, MUTEX_OWNER_OFFSET) == get_owner_id()
    }
}

/// Whether `mutex` is process-shared, robust or has a priority protocol.
///
/// # Safety
/// `mutex` is live.
pub unsafe fn is_special_mutex(mutex: *mut pthread_mutex_t) -> bool {
    // SAFETY: the caller guarantees that `mutex` is live.
    unsafe { load_int(mutex, MUTEX_KIND_OFFSET) & MUTEX_SPECIAL_MASK != 0 }
}

/// Whether the caller is a coroutine that cannot own `mutex` under its synthetic id.
///
/// # Safety
/// `mutex` is live.
#[inline(always)]
pub unsafe fn mutex_needs_os_thread(mutex: *mut pthread_mutex_t) -> bool {
    // SAFETY: the caller guarantees that `mutex` is live.
    let kind = unsafe { load_int(mutex, MUTEX_KIND_OFFSET) };
    let checks_owner = || {
        matches!(
            kind & MUTEX_TYPE_MASK,
            libc::PTHREAD_MUTEX_RECURSIVE | libc::PTHREAD_MUTEX_ERRORCHECK
        )
    };
    kind & MUTEX_SPECIAL_MASK != 0
        && (kind & MUTEX_KERNEL_OWNER_MASK != 0 || checks_owner())
        && in_coroutine()
}

/// Whether the caller is a coroutine, and `lock` compares its writer's id across processes.
///
/// # Safety
/// `lock` is live.
#[inline(always)]
pub unsafe fn rwlock_needs_os_thread(lock: *mut pthread_rwlock_t) -> bool {
    // SAFETY: the caller guarantees that `lock` is live.
    (unsafe { load_byte(lock, RWLOCK_SHARED_OFFSET) }) != 0 && in_coroutine()
}

/// # Safety
/// `lock` is live.
pub unsafe fn is_write_locked_by_caller(lock: *mut pthread_rwlock_t) -> bool {
    // SAFETY: the caller guarantees that `lock` is live.
    unsafe { load_int(lock, RWLOCK_WRITER_OFFSET) == get_owner_id() }
}

/// Whether `lock` is process-shared or prefers writers.
///
/// # Safety
/// `lock` is live.
pub unsafe fn is_special_rwlock(lock: *mut pthread_rwlock_t) -> bool {
    // SAFETY: the caller guarantees that `lock` is live.
    unsafe {
        load_byte(lock, RWLOCK_SHARED_OFFSET) != 0
            || load_byte(lock, RWLOCK_PREFERENCE_OFFSET) == RWLOCK_PREFER_WRITERS
    }
}

/// # Safety
/// `semaphore` is live.
pub unsafe fn is_shared_semaphore(semaphore: *mut sem_t) -> bool {
    // SAFETY: the caller guarantees that `semaphore` is live.
    unsafe { load_int(semaphore, SEMAPHORE_SHARED_OFFSET) != 0 }
}
