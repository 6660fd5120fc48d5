//! Calls that have no readiness to wait for. The caller keeps its thread and sleeps in the real
//! call while a spare thread runs its core. Spare threads have no limit, so these cannot exhaust them.

use crate::support::symbol::define_wrapper_hooks;
use libc::*;
use tambour_reactor::run_blocking;

define_wrapper_hooks! { real:
    run_blocking fn getaddrinfo(host: *const c_char, service: *const c_char, hints: *const addrinfo, result: *mut *mut addrinfo) -> c_int;
    run_blocking fn getnameinfo(address: *const sockaddr, length: socklen_t, host: *mut c_char, host_capacity: socklen_t, service: *mut c_char, service_capacity: socklen_t, flags: c_int) -> c_int;
    run_blocking fn getpwuid_r(user: uid_t, entry: *mut passwd, buffer: *mut c_char, capacity: usize, result: *mut *mut passwd) -> c_int;
    run_blocking fn getpwnam_r(user: *const c_char, entry: *mut passwd, buffer: *mut c_char, capacity: usize, result: *mut *mut passwd) -> c_int;
    run_blocking fn syncfs(fd: c_int) -> c_int;
    run_blocking fn msync(address: *mut c_void, length: usize, flags: c_int) -> c_int;
    run_blocking fn system(command: *const c_char) -> c_int;
    run_blocking fn pthread_barrier_wait(barrier: *mut pthread_barrier_t) -> c_int;
    // The preemption signal would fail these with `EINTR`, regardless of `SA_RESTART`.
    run_blocking fn semop(set: c_int, operations: *mut sembuf, count: usize) -> c_int;
    run_blocking fn msgrcv(queue: c_int, message: *mut c_void, capacity: usize, message_type: c_long, flags: c_int) -> isize;
    run_blocking fn msgsnd(queue: c_int, message: *const c_void, length: usize, flags: c_int) -> c_int;
}
