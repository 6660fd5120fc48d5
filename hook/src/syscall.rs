//! `syscall`, which routes each system call number to the code for its subject.

use crate::io::random::run_whole_transfer;
use crate::process::{thread, thread_state};
use crate::signal::{mask, send};
use crate::support::call::Call;
use crate::support::cloned_child::run_bare_fork;
use crate::support::descriptor::Descriptor;
use crate::support::errno::preserve_errno;
use crate::support::real;
use crate::support::thread_id::resolve_for_change;
use crate::sync::futex::run_futex;
use crate::time::cpu_clock;
use libc::{c_int, c_long, timespec};

/// The futex call that takes a 64-bit time on 32-bit targets.
#[cfg(target_pointer_width = "32")]
const SYS_FUTEX_TIME64: c_long = 422;

/// Calls that are likely to sleep, and are handed off at once. The monitor detects any other.
const BLOCKING_SYSCALLS: &[c_long] = &[
    libc::SYS_accept4,
    libc::SYS_clock_nanosleep,
    libc::SYS_connect,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_fdatasync,
    libc::SYS_flock,
    libc::SYS_fsync,
    libc::SYS_futex_waitv,
    libc::SYS_io_getevents,
    libc::SYS_nanosleep,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_rt_sigsuspend,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_wait4,
    libc::SYS_waitid,
    #[cfg(not(target_arch = "x86"))]
    libc::SYS_accept,
    #[cfg(not(target_arch = "x86"))]
    libc::SYS_semop,
    #[cfg(not(target_arch = "x86"))]
    libc::SYS_semtimedop,
    #[cfg(any(target_arch = "arm", target_arch = "x86", target_arch = "x86_64"))]
    libc::SYS_poll,
    #[cfg(any(target_arch = "arm", target_arch = "x86", target_arch = "x86_64"))]
    libc::SYS_epoll_wait,
    #[cfg(any(target_arch = "arm", target_arch = "x86", target_arch = "x86_64"))]
    libc::SYS_pause,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_select,
    #[cfg(target_pointer_width = "32")]
    libc::SYS__newselect,
];

pub unsafe extern "C-unwind" fn syscall(
    number: c_long,
    arg0: usize,
    arg1: usize,
    arg2: usize,
    arg3: usize,
    arg4: usize,
    arg5: usize,
) -> c_long {
    // SAFETY: forwards the caller's arguments. The kernel ignores those that were not passed.
    let original = move || unsafe { real::syscall()(number, arg0, arg1, arg2, arg3, arg4, arg5) };
    match number {
        // SAFETY: forwards the caller's arguments.
        libc::SYS_futex => unsafe {
            let time = arg3 as *const timespec;
            run_futex(number, arg0, arg1 as _, arg2 as _, time, arg4, arg5 as _)
        },
        // SAFETY: forwards the caller's arguments.
        #[cfg(target_pointer_width = "32")]
        SYS_FUTEX_TIME64 => unsafe {
            let time = arg3 as *const crate::support::timeout::Timespec64;
            run_futex(number, arg0, arg1 as _, arg2 as _, time, arg4, arg5 as _)
        },
        libc::SYS_close => {
            preserve_errno(|| Descriptor::unregister_fd(arg0 as c_int));
            original()
        }
        _ if BLOCKING_SYSCALLS.contains(&number) => {
            Call::new("syscall").dispatch(original, |call| call.hand_off(original))
        }
        // SAFETY: forwards the caller's arguments.
        _ => unsafe { run_thread_syscall(number, [arg0, arg1, arg2, arg3, arg4, arg5]) },
    }
}

/// Makes a call that does not wait, and whose result may depend on the calling thread.
///
/// # Safety
/// As the system call.
#[inline(never)]
unsafe fn run_thread_syscall(number: c_long, arguments: [usize; 6]) -> c_long {
    let [arg0, arg1, arg2, arg3, arg4, arg5] = arguments;
    // SAFETY: each arm passes on the caller's arguments, or their equivalents for an OS thread.
    unsafe {
        let call_with =
            |arg0: usize, arg1: usize| real::syscall()(number, arg0, arg1, arg2, arg3, arg4, arg5);
        let original = || call_with(arg0, arg1);
        match number {
            libc::SYS_gettid => thread::gettid() as c_long,
            libc::SYS_tgkill => send::tgkill(arg0 as _, arg1 as _, arg2 as _) as c_long,
            libc::SYS_tkill => send::send_by_tid(arg0 as _, arg1 as _, None)
                .map_or_else(original, |status| status as c_long),
            libc::SYS_rt_tgsigqueueinfo => call_with(arg0, resolve_for_change(arg1 as _) as usize),
            libc::SYS_rt_sigprocmask if arg3 == size_of::<u64>() => {
                let signals = (arg1 != 0).then(|| (arg1 as *const u64).read_unaligned());
                let Some(previous_mask) = mask::change_mask(arg0 as _, signals) else {
                    return original();
                };
                if arg2 != 0 {
                    (arg2 as *mut u64).write_unaligned(previous_mask);
                }
                0
            }
            libc::SYS_sigaltstack => mask::sigaltstack(arg0 as _, arg1 as _) as c_long,
            libc::SYS_clock_gettime => {
                cpu_clock::run_clock_gettime(arg0 as _, arg1 as *mut timespec, || {
                    original() as c_int
                }) as c_long
            }
            libc::SYS_getrusage => cpu_clock::getrusage(arg0 as _, arg1 as _) as c_long,
            libc::SYS_timer_create => {
                cpu_clock::run_timer_create(arg0 as _, arg1 as _, |clock, event| {
                    call_with(clock as usize, event as usize)
                })
            }
            libc::SYS_capget | libc::SYS_capset => {
                thread_state::run_capability_call(number, arg0 as _, arg1) as c_long
            }
            libc::SYS_getrandom => run_whole_transfer(arg1, original),
            libc::SYS_clone | libc::SYS_clone3 => run_bare_fork(original),
            #[cfg(any(target_arch = "arm", target_arch = "x86", target_arch = "x86_64"))]
            libc::SYS_fork => run_bare_fork(original),
            _ => {
                let mut translated = [arg0, arg1];
                thread_state::prepare_syscall(number, &mut translated);
                call_with(translated[0], translated[1])
            }
        }
    }
}
