//! Calls that change state which the kernel keeps for each thread.
//!
//! A task locks its OS thread before such a call, so that the change lasts for the rest of its job
//! and reaches no other task. [`prepare_syscall`] holds the rule for each system call, and the hooks
//! of libc's wrappers share it with the hook of `syscall`.

use crate::support::errno::Errno;
use crate::support::real::syscall as real_syscall;
use crate::support::symbol::declare_real_functions;
use crate::support::thread_id::{resolve_for_change, resolve_for_query};
use libc::*;
use tambour_reactor::coroutine::{is_synthetic_tid, lock_os_thread};

const SYS_LSM_SET_SELF_ATTR: c_long = 460;
const IOPRIO_WHO_PROCESS: u32 = 1;

/// Calls that change the calling thread, or create an object that belongs to it.
const LOCKING_SYSCALLS: &[c_long] = &[
    SYS_add_key,
    SYS_io_uring_enter,
    SYS_io_uring_register,
    SYS_io_uring_setup,
    SYS_keyctl,
    SYS_landlock_restrict_self,
    SYS_LSM_SET_SELF_ATTR,
    SYS_pkey_alloc,
    SYS_ptrace,
    SYS_request_key,
    SYS_rseq,
    SYS_seccomp,
    SYS_set_mempolicy,
    SYS_set_robust_list,
    SYS_set_tid_address,
    SYS_setns,
    SYS_unshare,
    // libc applies these to every thread, but the system calls change only the caller.
    SYS_setgid,
    SYS_setgroups,
    SYS_setregid,
    SYS_setresgid,
    SYS_setresuid,
    SYS_setreuid,
    SYS_setuid,
];

const ARCHITECTURE_LOCKING_SYSCALLS: &[c_long] = &[
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    SYS_ioperm,
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    SYS_iopl,
    #[cfg(target_arch = "x86_64")]
    SYS_arch_prctl,
    #[cfg(target_pointer_width = "32")]
    SYS_nice,
];

/// The calls from `setreuid32` to `setfsgid32`.
fn is_32_bit_id_syscall(number: c_long) -> bool {
    cfg!(target_pointer_width = "32") && matches!(number, 203 | 204 | 206 | 208 | 210 | 213..=216)
}

/// Whether a `prctl` changes the calling thread. An unknown `option` is assumed to.
fn is_thread_prctl(option: c_int, operation: usize) -> bool {
    // From `PR_GET_PDEATHSIG` to `PR_GET_SHADOW_STACK_STATUS`, and `PR_GET_AUXV`.
    const QUERIES: &[c_int] = &[
        2,
        3,
        5,
        7,
        9,
        11,
        13,
        16,
        19,
        21,
        23,
        25,
        27,
        30,
        34,
        37,
        39,
        40,
        42,
        46,
        51,
        52,
        56,
        58,
        61,
        64,
        66,
        68,
        70,
        72,
        74,
        0x4155_5856,
    ];
    // `PR_SET_MDWE`, `PR_SET_MEMORY_MERGE` and `PR_FUTEX_HASH` are numbers here.
    const PROCESS_SETTINGS: &[c_int] = &[
        PR_SET_DUMPABLE,
        PR_SET_MM,
        PR_SET_CHILD_SUBREAPER,
        PR_SET_THP_DISABLE,
        PR_SET_PTRACER,
        PR_SET_VMA,
        65,
        67,
        78,
    ];
    let is_ambient_query = option == PR_CAP_AMBIENT && operation == PR_CAP_AMBIENT_IS_SET as usize;
    !(QUERIES.contains(&option) || PROCESS_SETTINGS.contains(&option) || is_ambient_query)
}

/// Locks the caller's thread if system call `number` requires it, and translates a thread id in
/// its first two `arguments`.
pub fn prepare_syscall(number: c_long, arguments: &mut [usize; 2]) {
    let [first, second] = arguments;
    let translate =
        |tid: &mut usize, resolve: fn(pid_t) -> pid_t| *tid = resolve(*tid as pid_t) as usize;
    // Only the low 32 bits of an `int` argument are defined.
    let selector = *first as u32;
    #[allow(non_upper_case_globals, reason = "these are libc's names")]
    match number {
        SYS_sched_setaffinity | SYS_sched_setattr | SYS_sched_setparam | SYS_sched_setscheduler => {
            translate(first, resolve_for_change);
        }
        SYS_sched_getaffinity
        | SYS_sched_getattr
        | SYS_sched_getparam
        | SYS_sched_getscheduler
        | SYS_sched_rr_get_interval
        | SYS_get_robust_list => translate(first, resolve_for_query),
        SYS_setpriority if selector == PRIO_PROCESS => translate(second, resolve_for_change),
        SYS_getpriority if selector == PRIO_PROCESS => translate(second, resolve_for_query),
        SYS_ioprio_set if selector == IOPRIO_WHO_PROCESS => translate(second, resolve_for_change),
        SYS_ioprio_get if selector == IOPRIO_WHO_PROCESS => translate(second, resolve_for_query),
        SYS_perf_event_open => translate(second, resolve_for_change),
        // An argument of -1 only reads the current value.
        SYS_personality | SYS_setfsgid | SYS_setfsuid if selector != u32::MAX => lock_os_thread(),
        SYS_prctl if is_thread_prctl(selector as c_int, *second) => lock_os_thread(),
        _ if LOCKING_SYSCALLS.contains(&number)
            || ARCHITECTURE_LOCKING_SYSCALLS.contains(&number)
            || is_32_bit_id_syscall(number) =>
        {
            lock_os_thread()
        }
        _ => {}
    }
}

/// Defines hooks that apply the rule of a system call to their first one or two arguments.
macro_rules! define_syscall_rule_hooks {
    ($($number:ident fn $name:ident($first:ident: $first_type:ty $(, $second:ident: $second_type:ty)? $(; $($rest:ident: $rest_type:ty),*)?) $(= $fallback:expr)?;)*) => {
        pub mod wrapped {
            use super::*;
            declare_real_functions! { $($name($first_type $(, $second_type)? $($(, $rest_type)*)?) -> c_int $(= $fallback)?;)* }
        }

        $(#[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($first: $first_type $(, $second: $second_type)? $($(, $rest: $rest_type)*)?) -> c_int {
            let mut arguments = [$first as usize, 0 $(| $second as usize)?];
            prepare_syscall($number, &mut arguments);
            // SAFETY: forwards the caller's arguments, with a translated thread id.
            unsafe { wrapped::$name()(arguments[0] as _ $(, arguments[1] as $second_type)? $($(, $rest)*)?) }
        })*
    };
}

define_syscall_rule_hooks! {
    SYS_setfsuid fn setfsuid(user: uid_t);
    SYS_setfsgid fn setfsgid(group: gid_t);
    SYS_personality fn personality(persona: c_ulong);
    SYS_unshare fn unshare(flags: c_int);
    SYS_setns fn setns(fd: c_int; namespace_type: c_int);
    SYS_setpriority fn setpriority(kind: c_uint, id: id_t; priority: c_int);
    SYS_getpriority fn getpriority(kind: c_uint, id: id_t);
    SYS_sched_setaffinity fn sched_setaffinity(tid: pid_t; size: usize, set: *const cpu_set_t);
    SYS_sched_getaffinity fn sched_getaffinity(tid: pid_t; size: usize, set: *mut cpu_set_t);
    SYS_sched_setscheduler fn sched_setscheduler(tid: pid_t; policy: c_int, parameters: *const sched_param);
    SYS_sched_getscheduler fn sched_getscheduler(tid: pid_t);
    SYS_sched_setparam fn sched_setparam(tid: pid_t; parameters: *const sched_param);
    SYS_sched_getparam fn sched_getparam(tid: pid_t; parameters: *mut sched_param);
    SYS_sched_setattr fn sched_setattr(tid: pid_t; attributes: usize, flags: c_uint) = emulate_sched_setattr;
    SYS_sched_getattr fn sched_getattr(tid: pid_t; attributes: usize, size: c_uint, flags: c_uint) = emulate_sched_getattr;
    // These have no system call of their own on every architecture, and follow the rule of one that always locks.
    SYS_unshare fn nice(increment: c_int);
    SYS_pkey_alloc fn pkey_set(key: c_int; rights: c_uint) = fail_with_enosys;
    SYS_pkey_alloc fn pkey_alloc(flags: c_uint; rights: c_uint) = fail_with_enosys;
}

unsafe extern "C-unwind" fn emulate_sched_setattr(
    tid: pid_t,
    attributes: usize,
    flags: c_uint,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe { real_syscall()(SYS_sched_setattr, tid, attributes, flags) as c_int }
}

unsafe extern "C-unwind" fn emulate_sched_getattr(
    tid: pid_t,
    attributes: usize,
    size: c_uint,
    flags: c_uint,
) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe { real_syscall()(SYS_sched_getattr, tid, attributes, size, flags) as c_int }
}

extern "C-unwind" fn fail_with_enosys(_: c_int, _: c_uint) -> c_int {
    Errno(ENOSYS).store();
    -1
}

pub mod real {
    use super::*;
    declare_real_functions! {
        prctl(c_int, ...) -> c_int;
        ptrace(c_int, ...) -> c_long;
    }
}

pub unsafe extern "C-unwind" fn prctl(
    option: c_int,
    arg1: usize,
    arg2: usize,
    arg3: usize,
    arg4: usize,
) -> c_int {
    prepare_syscall(SYS_prctl, &mut [option as usize, arg1]);
    // SAFETY: forwards the caller's arguments.
    unsafe { real::prctl()(option, arg1, arg2, arg3, arg4) }
}

/// A tracee belongs to the thread that attached to it.
pub unsafe extern "C-unwind" fn ptrace(
    request: c_int,
    pid: pid_t,
    address: usize,
    data: usize,
) -> c_long {
    lock_os_thread();
    // SAFETY: forwards the caller's arguments.
    unsafe { real::ptrace()(request, pid, address, data) }
}

/// `capget` or `capset`, whose `header` is a version and a thread id.
///
/// # Safety
/// As the system call.
pub unsafe fn run_capability_call(number: c_long, header: *mut [c_int; 2], data: usize) -> c_int {
    let resolve = if number == SYS_capset {
        resolve_for_change
    } else {
        resolve_for_query
    };
    // SAFETY: the caller guarantees that `header` is null or valid, and that `data` is valid.
    unsafe {
        let [version, tid] = header.as_ref().copied().unwrap_or_default();
        let mut translated = [version, resolve(tid)];
        if !is_synthetic_tid(tid) {
            return real_syscall()(number, header, data) as c_int;
        }
        let status = real_syscall()(number, &raw mut translated, data) as c_int;
        // The kernel replaces a version that it does not support.
        if translated[0] != version {
            (*header)[0] = translated[0];
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn capget(header: *mut [c_int; 2], data: usize) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe { run_capability_call(SYS_capget, header, data) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn capset(header: *mut [c_int; 2], data: usize) -> c_int {
    // SAFETY: forwards the caller's arguments.
    unsafe { run_capability_call(SYS_capset, header, data) }
}
