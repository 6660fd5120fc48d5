//! Interrupting a carrier without making an unhooked system call fail with `EINTR`.
//!
//! The monitor never signals a thread that it sees blocked, but the thread can block between that
//! check and the signal. `SA_RESTART` covers most calls. For sleeps and polls, which the kernel never
//! restarts, there are two defences:
//!
//! - **Restart.** The handler rewinds the interrupted call. The kernel does not preserve the call's
//!   number, so this works where the code loads it from a constant or from the stack, on x86-64.
//! - **CPU timer.** Once any carrier has been seen in such a call that cannot be restarted, signals
//!   are sent by a timer on the thread's CPU clock instead. The kernel handles its expiry on return
//!   to user space, so it interrupts no call, but it waits for the next scheduler tick.

use super::carrier::Carrier;
use super::run_state::RunStateSnapshot;
use super::{signal, thread_status};
use crate::arch::{self, SyscallNumberSource};
use crate::sys;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The calls that fail with `EINTR` regardless of `SA_RESTART`. `futex` is absent, since its callers
/// must tolerate spurious returns.
const UNRESTARTABLE_SYSCALLS: &[libc::c_long] = &[
    libc::SYS_clock_nanosleep,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_io_getevents,
    libc::SYS_io_uring_enter,
    #[cfg(not(target_arch = "x86"))]
    libc::SYS_msgrcv,
    #[cfg(not(target_arch = "x86"))]
    libc::SYS_msgsnd,
    libc::SYS_nanosleep,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_rt_sigsuspend,
    libc::SYS_rt_sigtimedwait,
    #[cfg(not(target_arch = "x86"))]
    libc::SYS_semop,
    #[cfg(not(target_arch = "x86"))]
    libc::SYS_semtimedop,
    #[cfg(any(target_arch = "arm", target_arch = "x86", target_arch = "x86_64"))]
    libc::SYS_epoll_wait,
    #[cfg(any(target_arch = "arm", target_arch = "x86", target_arch = "x86_64"))]
    libc::SYS_pause,
    #[cfg(any(target_arch = "arm", target_arch = "x86", target_arch = "x86_64"))]
    libc::SYS_poll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_select,
    // The variants with a 64-bit time: `clock_nanosleep`, `pselect6` and `ppoll`.
    #[cfg(target_pointer_width = "32")]
    407,
    #[cfg(target_pointer_width = "32")]
    413,
    #[cfg(target_pointer_width = "32")]
    414,
];

/// These fail in the same way, but only on a socket that has a timeout.
const SOCKET_SYSCALLS: &[libc::c_long] = &[
    libc::SYS_accept4,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_write,
    libc::SYS_writev,
    #[cfg(not(target_arch = "x86"))]
    libc::SYS_accept,
];

static USES_CPU_TIMERS: AtomicBool = AtomicBool::new(false);

/// Makes `carrier`, which is using the CPU, run the preemption signal's handler.
pub(super) fn interrupt_carrier(carrier: &Carrier) {
    if !(USES_CPU_TIMERS.load(Relaxed) && arm_cpu_timer(carrier)) {
        signal::send_preemption_signal(carrier.thread_id());
    }
}

/// Called when the monitor finds `carrier` blocked in an unhooked call.
pub(super) fn inspect_blocked_call(carrier: &Carrier, run: RunStateSnapshot) {
    if !USES_CPU_TIMERS.load(Relaxed)
        && let Some(call) = thread_status::read_blocked_call(carrier.thread_id())
        // Otherwise the call may be the scheduler's own poll, or a handed-off one.
        && let current = carrier.run_state.load()
        && current.is_same_run(run) && current.is_monitored()
        && (UNRESTARTABLE_SYSCALLS.contains(&call.number)
            || SOCKET_SYSCALLS.contains(&call.number) && has_socket_timeout(call.first_argument))
        && find_syscall_number(call.return_address, call.stack_pointer) != Some(call.number)
    {
        USES_CPU_TIMERS.store(true, Relaxed);
    }
}

/// Called by the handler of a runtime signal, to undo an `EINTR` that the signal caused.
pub(super) fn restart_interrupted_call(frame: &mut libc::ucontext_t) {
    if arch::has_syscall_failed_with_eintr(frame) {
        match find_syscall_number(arch::program_counter(frame), arch::stack_pointer(frame)) {
            Some(number) => arch::restart_syscall(frame, number),
            None => USES_CPU_TIMERS.store(true, Relaxed),
        }
    }
}

/// The number of the interruptible call that returns to `return_address`, if its code reveals that.
fn find_syscall_number(return_address: usize, stack_pointer: usize) -> Option<libc::c_long> {
    let mut code = [0; 96];
    // The preceding page may be unmapped.
    let page_offset = return_address.wrapping_sub(1) % 4096 + 1;
    let code = match sys::read_own_memory(return_address.checked_sub(code.len())?, &mut code) {
        true => &code[..],
        false => {
            let code = code.get_mut(..page_offset)?;
            sys::read_own_memory(return_address - page_offset, code).then_some(&*code)?
        }
    };
    let number = match arch::decode_syscall_number(code)? {
        SyscallNumberSource::Constant(number) => number,
        SyscallNumberSource::StackSlot(offset) => {
            let mut word = [0; size_of::<libc::c_long>()];
            sys::read_own_memory(stack_pointer + offset, &mut word)
                .then(|| libc::c_long::from_ne_bytes(word))?
        }
    };
    Some(number).filter(|number| {
        [UNRESTARTABLE_SYSCALLS, SOCKET_SYSCALLS, &[libc::SYS_futex]]
            .iter()
            .any(|numbers| numbers.contains(number))
    })
}

fn has_socket_timeout(fd: usize) -> bool {
    [libc::SO_RCVTIMEO, libc::SO_SNDTIMEO]
        .into_iter()
        .any(|option| {
            let (mut timeout, mut length) = ([0usize; 2], size_of::<[usize; 2]>() as u32);
            let (value, length) = (&raw mut timeout as usize, &raw mut length as usize);
            let arguments = [
                fd,
                libc::SOL_SOCKET as usize,
                option as usize,
                value,
                length,
            ];
            // SAFETY: the kernel writes at most `length` bytes.
            unsafe { sys::syscall(libc::SYS_getsockopt, arguments) }.is_ok() && timeout != [0; 2]
        })
}

/// Returns `false` if the kernel refuses a timer.
fn arm_cpu_timer(carrier: &Carrier) -> bool {
    if carrier.cpu_timer.load(Relaxed) == 0 {
        let Some(timer) = signal::create_preemption_timer(carrier.thread_id()) else {
            return false;
        };
        if carrier
            .cpu_timer
            .compare_exchange(0, timer + 1, Relaxed, Relaxed)
            .is_err()
        {
            delete_timer(timer);
        }
    }
    // An `itimerspec` that expires once, after a nanosecond of CPU time.
    let expiry: [libc::c_long; 4] = [0, 0, 0, 1];
    let arguments = [
        carrier.cpu_timer.load(Relaxed).wrapping_sub(1),
        0,
        expiry.as_ptr() as usize,
    ];
    // SAFETY: the kernel only reads `expiry`.
    unsafe { sys::syscall(libc::SYS_timer_settime, arguments) }.is_ok()
}

pub(super) fn delete_cpu_timer(carrier: &Carrier) {
    // A forked child inherits no timer, and the id may belong to one of its own.
    if let Some(timer) = carrier.cpu_timer.swap(0, Relaxed).checked_sub(1)
        && carrier.thread_id() != 0
    {
        delete_timer(timer);
    }
}

fn delete_timer(timer: usize) {
    // SAFETY: the call takes an integer.
    let _ = unsafe { sys::syscall(libc::SYS_timer_delete, [timer]) };
}
