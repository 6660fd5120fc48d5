//! A thread's CPU clock and resource usage, which for a coroutine are those of its job, and the
//! timers that are bound to a thread.

use crate::support::errno::Errno;
use crate::support::symbol::declare_real_functions;
use crate::support::thread_id::resolve_for_change;
use crate::support::timeout::TimeValue;
use libc::{c_int, c_void, clockid_t, rusage, sigevent, timespec};
use std::{mem, ptr};
use tambour_reactor::coroutine::sys::to_thread_clock_id;
use tambour_reactor::coroutine::{
    is_synthetic_tid, read_coroutine_cpu_time, read_job_cpu_time, read_job_resource_usage,
};

pub mod real {
    use super::*;
    declare_real_functions! {
        clock_gettime(clockid_t, *mut timespec) -> c_int;
        getrusage(c_int, *mut rusage) -> c_int;
        timer_create(clockid_t, *mut sigevent, *mut c_void) -> c_int = load_timer_create;
    }
}

/// The thread whose CPU time `clock` measures, where zero means the caller.
#[inline(always)]
fn get_clock_thread(clock: clockid_t) -> Option<c_int> {
    match clock {
        libc::CLOCK_THREAD_CPUTIME_ID => Some(0),
        ..0 => Some(!(clock >> 3)).filter(|&tid| to_thread_clock_id(tid) == clock),
        _ => None,
    }
}

/// # Safety
/// As `clock_gettime`, which `original` calls.
#[inline(always)]
pub unsafe fn run_clock_gettime<T: TimeValue>(
    clock: clockid_t,
    time: *mut T,
    original: impl FnOnce() -> c_int,
) -> c_int {
    match get_clock_thread(clock) {
        // SAFETY: this function has the same requirements.
        Some(tid) => unsafe { read_thread_clock(tid, time, original) },
        None => original(),
    }
}

/// Not inlined, so that reading any other clock is a comparison and a tail call.
#[cold]
#[inline(never)]
unsafe fn read_thread_clock<T: TimeValue>(
    tid: c_int,
    time: *mut T,
    original: impl FnOnce() -> c_int,
) -> c_int {
    let cpu_time = match tid {
        0 => read_job_cpu_time(),
        _ => is_synthetic_tid(tid)
            .then(|| read_coroutine_cpu_time(tid))
            .flatten(),
    };
    // SAFETY: `time` is null or writable.
    let (Some(cpu_time), Some(time)) = (cpu_time, unsafe { time.as_mut() }) else {
        return original();
    };
    *time = T::from_duration(cpu_time);
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe { run_clock_gettime(clock, time, move || real::clock_gettime()(clock, time)) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn getrusage(who: c_int, usage: *mut rusage) -> c_int {
    let job_usage = (who == libc::RUSAGE_THREAD && !usage.is_null()).then(read_job_resource_usage);
    // SAFETY: `usage` is null or writable.
    unsafe {
        let Some(job_usage) = job_usage.flatten() else {
            return real::getrusage()(who, usage);
        };
        usage.write(job_usage);
    }
    0
}

/// Calls `create` with arguments in which the clock and the recipient of the signal are OS threads.
///
/// # Safety
/// `event` is null or readable.
pub unsafe fn run_timer_create<R>(
    clock: clockid_t,
    event: *const sigevent,
    create: impl FnOnce(clockid_t, *mut sigevent) -> R,
) -> R {
    let clock = match get_clock_thread(clock).map(resolve_for_change) {
        Some(tid @ 1..) => to_thread_clock_id(tid),
        _ => clock,
    };
    // SAFETY: the caller guarantees that `event` is null or readable.
    let mut event = unsafe { event.as_ref() }.copied();
    if let Some(event) = event
        .as_mut()
        .filter(|event| event.sigev_notify == libc::SIGEV_THREAD_ID)
    {
        event.sigev_notify_thread_id = resolve_for_change(event.sigev_notify_thread_id);
    }
    create(clock, event.as_mut().map_or(ptr::null_mut(), ptr::from_mut))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn timer_create(
    clock: clockid_t,
    event: *mut sigevent,
    timer: *mut c_void,
) -> c_int {
    // SAFETY: forwards the caller's arguments, with translated thread ids.
    unsafe {
        run_timer_create(clock, event, |clock, event| {
            real::timer_create()(clock, event, timer)
        })
    }
}

/// Before glibc 2.34 the function is in librt, which need not be loaded at start-up.
unsafe extern "C-unwind" fn load_timer_create(
    clock: clockid_t,
    event: *mut sigevent,
    timer: *mut c_void,
) -> c_int {
    type Function = unsafe extern "C" fn(clockid_t, *mut sigevent, *mut c_void) -> c_int;
    // SAFETY: the symbol has this signature, and receives the caller's arguments.
    unsafe {
        let library = libc::dlopen(c"librt.so.1".as_ptr(), libc::RTLD_LAZY);
        if library.is_null() {
            Errno(libc::ENOSYS).store();
            return -1;
        }
        let function = libc::dlsym(library, c"timer_create".as_ptr());
        mem::transmute::<*mut c_void, Function>(function)(clock, event, timer)
    }
}
