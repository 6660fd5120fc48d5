//! Calls that depend on the caller's thread control block. A coroutine has its own, with a
//! synthetic thread id that the kernel does not know.

use crate::support::call::Call;
use crate::support::cloned_child::is_cloned_child;
use crate::support::real;
use crate::support::symbol::{declare_real_functions, define_wrapper_hooks};
use crate::support::thread_id::resolve_for_query;
use libc::*;
use tambour_reactor::coroutine::{
    CriticalSection, find_carrier_pthread, find_synthetic_tid, get_synthetic_tid, get_visible_tid,
    in_coroutine, lock_os_thread, run_as_os_thread, run_credential_change, sys, with_kernel_tid,
};
use tambour_reactor::run_blocking;

/// For a call that reads the coroutine's own control block, and also passes its id to the kernel.
fn run_with_worker_tid(_name: &str, original: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: `original` is one libc call, which does not suspend and takes no owner-checked lock.
    unsafe { with_kernel_tid(original) }
}

/// For calls that glibc repeats on every thread except the one that it identifies as the caller.
fn run_on_all_threads(_name: &str, original: impl FnOnce() -> c_int) -> c_int {
    // SAFETY: `original` is one libc call.
    unsafe { run_credential_change(original) }
}

/// A new thread gets an rseq area only if its creator's control block has a registered one.
fn run_as_worker(_name: &str, original: impl FnOnce() -> c_int) -> c_int {
    match in_coroutine() {
        // SAFETY: `original` is one libc call.
        true => unsafe { run_as_os_thread(original) },
        false => original(),
    }
}

/// Calls `call` with the OS thread that stands for `thread`. For a change, that is a locked one.
///
/// # Safety
/// `thread` is valid.
unsafe fn call_on_os_thread(
    thread: pthread_t,
    is_change: bool,
    call: impl FnOnce(pthread_t) -> c_int,
) -> c_int {
    // SAFETY: the caller guarantees that `thread` is valid.
    let (tid, is_caller) = unsafe { (find_synthetic_tid(thread), thread == pthread_self()) };
    if is_caller && is_change {
        lock_os_thread();
    }
    match tid {
        None => call(thread),
        Some(_) if is_caller => {
            let section = CriticalSection::enter();
            call(
                section
                    .carrier()
                    .map_or(thread, |carrier| carrier.pthread_id()),
            )
        }
        Some(tid) => find_carrier_pthread(resolve_for_query(tid)).map_or(ESRCH, call),
    }
}

macro_rules! define_translated_hooks {
    ($($is_change:literal fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        pub mod translated {
            use super::*;
            declare_real_functions! {
                $($name(pthread_t, $($type),*) -> c_int;)*
                pthread_getcpuclockid(pthread_t, *mut clockid_t) -> c_int;
            }
        }

        $(#[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(thread: pthread_t, $($argument: $type),*) -> c_int {
            // SAFETY: forwards the caller's arguments, with a translated `thread`.
            unsafe { call_on_os_thread(thread, $is_change, |thread| translated::$name()(thread, $($argument),*)) }
        })*
    };
}

// The flag is whether the call changes the thread.
define_translated_hooks! {
    false fn pthread_getaffinity_np(size: usize, set: *mut cpu_set_t);
    true fn pthread_setaffinity_np(size: usize, set: *const cpu_set_t);
    false fn pthread_getschedparam(policy: *mut c_int, parameters: *mut sched_param);
    true fn pthread_setschedparam(policy: c_int, parameters: *const sched_param);
    true fn pthread_setschedprio(priority: c_int);
    true fn pthread_setname_np(name: *const c_char);
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_getcpuclockid(
    thread: pthread_t,
    clock: *mut clockid_t,
) -> c_int {
    // SAFETY: `thread` is valid, and `clock` is writable.
    unsafe {
        let Some(tid) = find_synthetic_tid(thread) else {
            return translated::pthread_getcpuclockid()(thread, clock);
        };
        clock.write(sys::to_thread_clock_id(tid));
    }
    0
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn gettid() -> pid_t {
    get_synthetic_tid()
        .filter(|_| !is_cloned_child())
        .and_then(get_visible_tid)
        .unwrap_or_else(sys::gettid)
}

/// glibc has this function only since 2.42, so a real thread's id is taken from its clock id.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_gettid_np(thread: pthread_t) -> pid_t {
    let mut clock = 0;
    // SAFETY: `thread` is valid.
    unsafe {
        match find_synthetic_tid(thread) {
            Some(tid) => get_visible_tid(tid).unwrap_or(-1),
            None if pthread_getcpuclockid(thread, &mut clock) == 0 => !(clock >> 3),
            None => -1,
        }
    }
}

define_wrapper_hooks! { wrapped:
    run_with_worker_tid fn pthread_getattr_np(thread: pthread_t, attributes: *mut pthread_attr_t) -> c_int;
    run_as_worker fn pthread_create(thread: *mut pthread_t, attributes: *const pthread_attr_t, main: usize, argument: *mut c_void) -> c_int;
    run_on_all_threads fn setuid(user: uid_t) -> c_int;
    run_on_all_threads fn setgid(group: gid_t) -> c_int;
    run_on_all_threads fn seteuid(user: uid_t) -> c_int;
    run_on_all_threads fn setegid(group: gid_t) -> c_int;
    run_on_all_threads fn setreuid(real: uid_t, effective: uid_t) -> c_int;
    run_on_all_threads fn setregid(real: gid_t, effective: gid_t) -> c_int;
    run_on_all_threads fn setresuid(real: uid_t, effective: uid_t, saved: uid_t) -> c_int;
    run_on_all_threads fn setresgid(real: gid_t, effective: gid_t, saved: gid_t) -> c_int;
    run_on_all_threads fn setgroups(count: usize, groups: *const gid_t) -> c_int;
    run_on_all_threads fn initgroups(user: *const c_char, group: gid_t) -> c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_join(thread: pthread_t, result: *mut *mut c_void) -> c_int {
    // SAFETY: forwards the caller's arguments, to `pthread_join` or to its non-blocking form.
    unsafe {
        let original = || real::pthread_join()(thread, result);
        Call::new("pthread_join").dispatch(original, |call| {
            match pthread_tryjoin_np(thread, result) {
                EBUSY => Ok(run_blocking(call.name, original)),
                status => Ok(status),
            }
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn pthread_exit(result: *mut c_void) -> ! {
    if in_coroutine() {
        eprintln!(
            "tambour: pthread_exit in a coroutine would terminate its worker thread; return instead, or run this code on std::thread::spawn"
        );
        std::process::abort();
    }
    // SAFETY: forwards the caller's argument.
    unsafe { real::pthread_exit()(result) }
}
