//! Linux's system calls, made directly.

use super::time::to_timespec;
use std::ffi::CStr;
use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::{io, mem, ptr};

/// Makes system call `number`.
///
/// # Safety
/// The requirements of system call `number`.
#[inline(always)]
pub unsafe fn syscall<const N: usize>(
    number: libc::c_long,
    arguments: [usize; N],
) -> io::Result<usize> {
    let mut padded = [0; 6];
    padded[..N].copy_from_slice(&arguments);
    // SAFETY: the caller guarantees that the call is valid.
    match unsafe { crate::arch::syscall(number, padded) } {
        error @ -4095..0 => Err(io::Error::from_raw_os_error(-error as i32)),
        value => Ok(value as usize),
    }
}

pub(crate) fn futex(
    word: *const AtomicU32,
    operation: i32,
    value: u32,
    timeout: Option<Duration>,
) -> io::Result<usize> {
    let timeout = timeout.map(to_timespec);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: waiting and waking write no memory, and the kernel checks the address.
    unsafe {
        syscall(
            libc::SYS_futex,
            [
                word as usize,
                operation as usize,
                value as usize,
                timeout as usize,
            ],
        )
    }
}

/// Blocks the OS thread while `word` holds `expected`. It may return spuriously. Returns whether a
/// signal handler interrupted the wait.
pub fn futex_wait(word: &AtomicU32, expected: u32, timeout: Option<Duration>) -> bool {
    let result = futex(
        word,
        libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG,
        expected,
        timeout,
    );
    result.is_err_and(|error| error.raw_os_error() == Some(libc::EINTR))
}

/// Wakes one thread in [`futex_wait`]. `word` is not read, so it may already be freed.
pub fn futex_wake(word: *const AtomicU32) {
    let _ = futex(word, libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG, 1, None);
}

/// Yields the CPU to another OS thread.
pub fn yield_thread() {
    // SAFETY: no arguments.
    let _ = unsafe { syscall(libc::SYS_sched_yield, []) };
}

/// The kernel's id of the calling OS thread.
pub fn gettid() -> i32 {
    // SAFETY: no arguments.
    unsafe { crate::arch::syscall(libc::SYS_gettid, [0; 6]) as i32 }
}

/// Changes the OS thread's signal mask, and returns the previous mask.
pub fn change_signal_mask(how: i32, mask: u64) -> u64 {
    let mut old = 0u64;
    let arguments = [
        how as usize,
        &raw const mask as usize,
        &raw mut old as usize,
        size_of::<u64>(),
    ];
    // SAFETY: both sets have the stated size.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

/// Names the calling thread for `top` and debuggers.
pub fn set_thread_name(name: &CStr) {
    // SAFETY: `name` is NUL-terminated.
    let _ = unsafe {
        syscall(
            libc::SYS_prctl,
            [libc::PR_SET_NAME as usize, name.as_ptr() as usize],
        )
    };
}

pub(super) fn write_to_stderr(line: &[u8]) {
    // SAFETY: the slice is readable.
    let _ = unsafe { syscall(libc::SYS_write, [2, line.as_ptr() as usize, line.len()]) };
}

/// The id of the CPU clock of thread `tid`.
pub const fn to_thread_clock_id(tid: i32) -> libc::clockid_t {
    const PER_THREAD_SCHEDULER_CLOCK: i32 = 6;
    !tid << 3 | PER_THREAD_SCHEDULER_CLOCK
}

/// The blocked signals that are pending on the calling thread or on the process.
pub(crate) fn read_pending_signals() -> u64 {
    let mut signals = 0u64;
    // SAFETY: the set has the stated size.
    let _ = unsafe {
        syscall(
            libc::SYS_rt_sigpending,
            [&raw mut signals as usize, size_of::<u64>()],
        )
    };
    signals
}

/// Installs `stack`, if given, as the thread's alternate signal stack. Returns the previous one.
///
/// # Safety
/// `stack` is disabled, or stays writable while it is installed.
pub(crate) unsafe fn replace_signal_stack(
    stack: Option<&libc::stack_t>,
) -> io::Result<libc::stack_t> {
    let stack = stack.map_or(ptr::null(), ptr::from_ref);
    // SAFETY: `stack_t` is plain data, and the caller guarantees the rest.
    unsafe {
        let mut previous: libc::stack_t = mem::zeroed();
        syscall(
            libc::SYS_sigaltstack,
            [stack as usize, &raw mut previous as usize],
        )?;
        Ok(previous)
    }
}

/// Sends `signal` to thread `tid` of this process, with code `SI_QUEUE` if it has a `value`.
pub(crate) fn send_thread_signal(tid: i32, signal: i32, value: Option<usize>) -> io::Result<()> {
    /// The prefix of a `siginfo_t` whose code is `SI_QUEUE`.
    #[repr(C)]
    struct QueuedSignalInfo {
        signal_errno_and_code: [i32; 3],
        /// The following fields are aligned for a pointer.
        alignment: [usize; 0],
        pid: i32,
        uid: u32,
        value: usize,
    }
    // SAFETY: `QueuedSignalInfo` is a prefix of `siginfo_t`, which the kernel only reads.
    unsafe {
        let (pid, mut info) = (libc::getpid(), mem::zeroed::<libc::siginfo_t>());
        let arguments = [
            pid as usize,
            tid as usize,
            signal as usize,
            &raw mut info as usize,
        ];
        let Some(value) = value else {
            return syscall(libc::SYS_tgkill, arguments).map(drop);
        };
        (arguments[3] as *mut QueuedSignalInfo).write(QueuedSignalInfo {
            signal_errno_and_code: [signal, 0, libc::SI_QUEUE],
            alignment: [],
            pid,
            // The runtime's own signal needs none, and is sent far more often.
            uid: if signal == libc::SIGURG {
                0
            } else {
                libc::getuid()
            },
            value,
        });
        syscall(libc::SYS_rt_tgsigqueueinfo, arguments).map(drop)
    }
}

/// Copies from `address`, which may be invalid, into `buffer`. Returns whether all of it was read.
pub(crate) fn read_own_memory(address: usize, buffer: &mut [u8]) -> bool {
    let [local, remote] =
        [buffer.as_mut_ptr() as usize, address].map(|start| [start, buffer.len()]);
    let arguments = [
        gettid() as usize,
        local.as_ptr() as usize,
        1,
        remote.as_ptr() as usize,
        1,
    ];
    // SAFETY: both arrays have the layout of an `iovec`, and the kernel writes only `buffer`.
    unsafe { syscall(libc::SYS_process_vm_readv, arguments) }
        .is_ok_and(|length| length == buffer.len())
}

/// The calling thread's scheduling policy and priority.
pub fn read_scheduling_attributes() -> Option<libc::sched_attr> {
    // SAFETY: `sched_attr` is plain data, and its size is passed.
    unsafe {
        let mut attributes: libc::sched_attr = mem::zeroed();
        let arguments = [
            0,
            &raw mut attributes as usize,
            size_of::<libc::sched_attr>(),
        ];
        syscall(libc::SYS_sched_getattr, arguments)
            .ok()
            .map(|_| attributes)
    }
}

/// Applies `attributes` to the calling thread, with a kernel time slice of `slice_nanos`, where zero
/// is the default. Returns whether the kernel accepted them.
pub fn set_scheduling_attributes(mut attributes: libc::sched_attr, slice_nanos: u64) -> bool {
    attributes.sched_runtime = slice_nanos;
    // SAFETY: the kernel only reads `attributes`, which holds its own size.
    unsafe { syscall(libc::SYS_sched_setattr, [0, &raw const attributes as usize]) }.is_ok()
}
