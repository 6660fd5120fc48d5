//! Programs that the process starts get its original limit on open files.
//!
//! A server raises its soft limit, but other programs rely on the default of 1,024: `select`
//! overflows its set above it, and some close every descriptor up to the limit at start-up. So the
//! hooks here lower the limit just before a new program is loaded.

use super::spawn::{SpawnPlan, StringArray, list_path_candidates};
use crate::support::errno::preserve_errno;
use libc::{
    RLIMIT_NOFILE, c_char, c_int, pid_t, posix_spawn_file_actions_t, posix_spawnattr_t, rlimit64,
};
use std::ffi::{CStr, CString};
use std::ptr;
use std::sync::OnceLock;

pub mod real {
    use super::*;
    crate::support::symbol::declare_real_functions! {
        execv(*const c_char, StringArray) -> c_int;
        execvp(*const c_char, StringArray) -> c_int;
        execve(*const c_char, StringArray, StringArray) -> c_int;
        execvpe(*const c_char, StringArray, StringArray) -> c_int;
        posix_spawn(*mut pid_t, *const c_char, *const posix_spawn_file_actions_t, *const posix_spawnattr_t, StringArray, StringArray) -> c_int;
        posix_spawnp(*mut pid_t, *const c_char, *const posix_spawn_file_actions_t, *const posix_spawnattr_t, StringArray, StringArray) -> c_int;
    }
}

/// The original soft limit, and the raised one.
static SOFT_LIMITS: OnceLock<(u64, u64)> = OnceLock::new();

/// Records that the soft limit on open files was raised from `original` to `raised`. Programs that
/// start while it is still `raised` get `original`.
pub fn record_raised_open_file_limit(original: u64, raised: u64) {
    if original < raised {
        let _ = SOFT_LIMITS.set((original, raised));
    }
}

/// The limit of this process, and the one for a new program. `None` if they are the same, also
/// because the application has since chosen its own.
fn get_limits() -> Option<(rlimit64, rlimit64)> {
    let &(original, raised) = SOFT_LIMITS.get()?;
    let mut current = rlimit64 {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the call only writes `current`.
    preserve_errno(|| unsafe { libc::getrlimit64(RLIMIT_NOFILE, &mut current) });
    (current.rlim_cur == raised).then_some((
        current,
        rlimit64 {
            rlim_cur: original,
            ..current
        },
    ))
}

/// `pid` 0 is the calling process.
fn set_limit(pid: pid_t, limit: &rlimit64) {
    // SAFETY: the call only reads `limit`.
    preserve_errno(|| unsafe { libc::prlimit64(pid, RLIMIT_NOFILE, limit, ptr::null_mut()) });
}

/// Async-signal-safe, as `exec` is.
fn exec_with_original_limit(exec: impl FnOnce() -> c_int) -> c_int {
    let Some((own_limit, program_limit)) = get_limits() else {
        return exec();
    };
    set_limit(0, &program_limit);
    let status = exec();
    set_limit(0, &own_limit);
    status
}

macro_rules! define_exec_hooks {
    ($($name:ident($($array:ident),+);)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(file: *const c_char, $($array: StringArray),+) -> c_int {
            // SAFETY: forwards the caller's arguments.
            exec_with_original_limit(|| unsafe { real::$name()(file, $($array),+) })
        }
    )*};
}

define_exec_hooks! {
    execv(argv);
    execvp(argv);
    execve(argv, envp);
    execvpe(argv, envp);
}

macro_rules! define_spawn_hooks {
    ($($name:ident, $list_paths:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(
            pid: *mut pid_t,
            file: *const c_char,
            actions: *const posix_spawn_file_actions_t,
            attributes: *const posix_spawnattr_t,
            argv: StringArray,
            envp: StringArray,
        ) -> c_int {
            // SAFETY: every pointer is the caller's, which is valid or, where libc allows, null.
            unsafe {
                let original = |pid| real::$name()(pid, file, actions, attributes, argv, envp);
                let Some((_, limit)) = get_limits() else {
                    return original(pid);
                };
                let mut child_pid = 0;
                let status = match SpawnPlan::new(actions.as_ref(), attributes.as_ref()) {
                    Some(plan) => plan.spawn(&$list_paths(CStr::from_ptr(file)), argv, envp, limit, &mut child_pid),
                    None => {
                        // The program has started by now, so it may briefly see the raised limit.
                        let status = original(&raw mut child_pid);
                        if status == 0 {
                            set_limit(child_pid, &limit);
                        }
                        status
                    }
                };
                if let (0, Some(pid)) = (status, pid.as_mut()) {
                    *pid = child_pid;
                }
                status
            }
        }
    )*};
}

define_spawn_hooks! {
    posix_spawn, |path: &CStr| [CString::from(path)];
    posix_spawnp, list_path_candidates;
}
