//! Calling libc functions that need the OS thread's identity in place of the coroutine's.

use super::carrier;
use super::section::CriticalSection;
use crate::context::{execution, local};
use crate::glibc::{control_block, setxid};
use crate::{arch, sys};
use std::ffi::c_void;
use std::mem::DropGuard;
use std::sync::atomic::Ordering::Relaxed;

/// Calls `f` with the OS thread's id in the coroutine's control block, for libc functions that
/// pass that field to the kernel.
///
/// # Safety
/// `f` does not suspend, and does not acquire or release a lock that records its owner's id.
pub unsafe fn with_kernel_tid<R>(f: impl FnOnce() -> R) -> R {
    let _section = CriticalSection::enter();
    local::with(|local| {
        let _restore_tid = execution::get_current(local).map(|context| {
            let block = &context.control_block;
            DropGuard::new(block.replace_tid(sys::gettid()), |synthetic_tid| {
                block.replace_tid(synthetic_tid);
            })
        });
        f()
    })
}

/// As [`run_as_os_thread`], for `setuid` and its relatives: no coroutine is created meanwhile.
///
/// # Safety
/// As for [`run_as_os_thread`].
pub unsafe fn run_credential_change<R>(f: impl FnOnce() -> R) -> R {
    let _section = CriticalSection::enter();
    let _donor_guard = control_block::lock_donors();
    // SAFETY: this function has the same requirements.
    unsafe { run_as_os_thread(f) }
}

/// Calls `f` with the OS thread's control block and thread-locals.
/// `errno` is copied in and out. In a coroutine, a panic in `f` aborts.
///
/// # Safety
/// `f` only calls C functions. It must not access a Rust thread-local: a value obtained from one
/// belongs to the OS thread, and the compiler may reuse an address computed before the call.
pub unsafe fn run_as_os_thread<R>(f: impl FnOnce() -> R) -> R {
    let _section = CriticalSection::enter();
    // SAFETY: `__errno_location` is valid for the current thread pointer.
    let locate_errno = || unsafe { &mut *libc::__errno_location() };
    let (mut f, mut result, mut errno) = (Some(f), None, *locate_errno());
    call_with_carrier_thread_pointer(&mut || {
        *locate_errno() = errno;
        result = f.take().map(|f| f());
        errno = *locate_errno();
    });
    *locate_errno() = errno;
    result.expect("the closure was called")
}

/// Wraps glibc's `SIGSETXID` handler.
pub(super) unsafe extern "C" fn handle_setxid(
    signal: i32,
    info: *mut libc::siginfo_t,
    frame: *mut c_void,
) {
    // SAFETY: the arguments came from the kernel.
    call_with_carrier_thread_pointer(&mut || unsafe {
        setxid::call_glibc_handler(signal, info, frame);
    });
}

/// `f` is not preempted: the OS thread's own thread-locals say that it is not a coroutine.
fn call_with_carrier_thread_pointer(mut f: &mut dyn FnMut()) {
    unsafe extern "C" fn call_closure(closure: usize) {
        // SAFETY: it is the reference passed below.
        unsafe { (*(closure as *mut &mut dyn FnMut()))() };
    }
    match local::with(carrier::get_current) {
        // SAFETY: the OS thread's own control block is unused while a coroutine runs on it.
        Some(carrier) => unsafe {
            arch::call_with_thread_pointer(
                carrier.thread_pointer.load(Relaxed),
                call_closure,
                &raw mut f as usize,
            )
        },
        None => f(),
    }
}
