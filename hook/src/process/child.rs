//! Waiting for a child process. A wait for the exit of one child parks on its pidfd; any other wait
//! is handed off.

use crate::support::call::{Call, call_directly};
use crate::support::descriptor::Descriptor;
use crate::support::errno::{Errno, Result, check_status, require_nonzero};
use crate::support::real;
use crate::support::retry::{RetryLoop, resolve_wait};
use libc::{WNOHANG, c_int, id_t, idtype_t, pid_t, siginfo_t};
use std::os::fd::{FromRawFd, OwnedFd};
use tambour_reactor::{Interest, MonotonicTime};

/// `child` is `Some` if the call waits only for that process's exit. `try_reap` returns `EAGAIN`
/// while there is nothing to report.
fn wait_for_exit(
    call: Call,
    child: Option<pid_t>,
    mut try_reap: impl FnMut() -> Result<c_int>,
    original: impl FnOnce() -> c_int,
) -> Result<c_int> {
    match try_reap() {
        Err(Errno::AGAIN) => {}
        result => return result,
    }
    // SAFETY: `pidfd_open` takes two integers.
    let open_pidfd =
        |pid: pid_t| check_status(unsafe { real::syscall()(libc::SYS_pidfd_open, pid, 0) });
    let Some(Ok(fd)) = child.map(open_pidfd) else {
        return call.hand_off(original);
    };
    // SAFETY: `fd` was just opened, and has no other owner.
    let _owned_fd = unsafe { OwnedFd::from_raw_fd(fd as c_int) };
    let pidfd = Descriptor::register_fd(fd as c_int, None, 0).ok_or(Errno::BADF)?;
    let result = RetryLoop::with_deadline(call, MonotonicTime::NEVER)
        .with_restart(true)
        .run(&mut [pidfd.create_watch(Interest::Read)], try_reap);
    resolve_wait(result, Err(Errno::AGAIN), || call.hand_off(original))
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn waitpid(pid: pid_t, status: *mut c_int, options: c_int) -> pid_t {
    // SAFETY: forwards the caller's arguments, except for `options`.
    let call_with = |options| unsafe { real::waitpid()(pid, status, options) };
    let original = || call_with(options);
    Call::new("waitpid").dispatch(original, |call| {
        if options & WNOHANG != 0 {
            return call_directly(original);
        }
        let child = (pid > 0 && options == 0).then_some(pid);
        let try_reap = || require_nonzero(check_status(call_with(options | WNOHANG))?);
        wait_for_exit(call, child, try_reap, original)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn waitid(
    id_type: idtype_t,
    id: id_t,
    info: *mut siginfo_t,
    options: c_int,
) -> c_int {
    // SAFETY: forwards the caller's arguments, except for `options`.
    let call_with = |options| unsafe { real::waitid()(id_type, id, info, options) };
    let original = || call_with(options);
    Call::new("waitid").dispatch(original, |call| {
        if options & WNOHANG != 0 {
            return call_directly(original);
        }
        if info.is_null() {
            // With `WNOHANG`, only `info` distinguishes a reaped child from a running one.
            return call.hand_off(original);
        }
        let is_exit_only = options & !libc::WNOWAIT == libc::WEXITED;
        let child = (id_type == libc::P_PID && is_exit_only).then_some(id as pid_t);
        let try_reap = || {
            check_status(call_with(options | WNOHANG))?;
            // SAFETY: the kernel has just initialized `info`, with a pid of zero for no event.
            require_nonzero(unsafe { (*info).si_pid() }).map(|_| 0)
        };
        wait_for_exit(call, child, try_reap, original)
    })
}
