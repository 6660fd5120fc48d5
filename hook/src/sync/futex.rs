//! The futex system call, which std, parking_lot and C++ make through `syscall`.
//!
//! Coroutines wait in the runtime's table and threads in the kernel's, so every wake searches both
//! and returns the sum. Process-shared futexes are left to the kernel.

use crate::support::call::Call;
use crate::support::errno::{Errno, Result};
use crate::support::real;
use crate::support::timeout::{ClockDeadline, TimeValue, compute_deadline, read_timeout};
use libc::{c_int, c_long};
use tambour_reactor::coroutine::sys;
use tambour_reactor::{Wait, WaitOutcome, wake_waiters};

/// # Safety
/// As the system call `number`, whose timeout has the layout of `time`.
#[inline(always)]
pub unsafe fn run_futex(
    number: c_long,
    address: usize,
    operation: c_int,
    value: u32,
    time: *const impl TimeValue,
    second_address: usize,
    bitset: u32,
) -> c_long {
    // SAFETY: forwards the caller's arguments.
    let original = move || unsafe {
        real::syscall()(
            number,
            address,
            operation,
            value,
            time,
            second_address,
            bitset,
        )
    };
    let is_private = operation & libc::FUTEX_PRIVATE_FLAG != 0;
    let command = operation & libc::FUTEX_CMD_MASK;
    let mask = match command {
        libc::FUTEX_WAIT_BITSET | libc::FUTEX_WAKE_BITSET => bitset,
        _ => !0,
    };
    // For invalid arguments, the kernel chooses the error.
    let is_emulated = is_private && mask != 0 && address != 0 && address.is_multiple_of(4);
    match command {
        libc::FUTEX_WAKE | libc::FUTEX_WAKE_BITSET if is_emulated => {
            // The kernel also wakes one waiter for a count of zero.
            let max_count = (value as c_int).max(1) as usize;
            let coroutine_count = wake_waiters(address, mask, max_count);
            if coroutine_count == max_count {
                return coroutine_count as c_long;
            }
            let remaining_count = max_count - coroutine_count;
            let arguments = [
                address,
                operation as usize,
                remaining_count,
                0,
                0,
                bitset as usize,
            ];
            // An inline system call, because each return after one is mispredicted.
            // SAFETY: a wake does not dereference `address`.
            match unsafe { sys::syscall(libc::SYS_futex, arguments) } {
                Ok(thread_count) => (coroutine_count + thread_count) as c_long,
                Err(_) if coroutine_count > 0 => coroutine_count as c_long,
                Err(_) => original(),
            }
        }
        libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET if is_emulated => {
            // SAFETY: the caller passes a live futex word, and a null or readable `time`.
            let parking =
                |call| unsafe { wait_on_futex(call, address, operation, value, time, mask) };
            Call::new("futex").dispatch(original, parking)
        }
        // Spurious wakeups are allowed, so coroutines are woken where threads are requeued.
        libc::FUTEX_REQUEUE | libc::FUTEX_CMP_REQUEUE | libc::FUTEX_WAKE_OP if is_emulated => {
            let thread_count = original();
            if thread_count < 0 {
                return thread_count;
            }
            let second_count = match command {
                libc::FUTEX_WAKE_OP => wake_waiters(second_address, !0, usize::MAX),
                _ => 0,
            };
            thread_count + (wake_waiters(address, !0, usize::MAX) + second_count) as c_long
        }
        libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET | libc::FUTEX_LOCK_PI => {
            Call::new("futex").dispatch(original, |call| call.hand_off(original))
        }
        _ => original(),
    }
}

/// # Safety
/// `address` is that of a live, aligned futex word, and `time` is null or readable.
unsafe fn wait_on_futex(
    call: Call,
    address: usize,
    operation: c_int,
    expected: u32,
    time: *const impl TimeValue,
    mask: u32,
) -> Result<c_long> {
    let clock = match operation & libc::FUTEX_CLOCK_REALTIME {
        0 => libc::CLOCK_MONOTONIC,
        _ => libc::CLOCK_REALTIME,
    };
    // SAFETY: the caller guarantees that `time` is null or readable.
    let (timeout, clock_deadline) =
        unsafe { (read_timeout(time)?, ClockDeadline::new(clock, time)?) };
    let is_relative = operation & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT;
    loop {
        let deadline = match is_relative {
            true => compute_deadline(timeout),
            false => clock_deadline.to_monotonic(),
        };
        let wait = Wait::new(call.name).until(deadline).interruptible();
        // SAFETY: the caller guarantees that `address` is live and aligned.
        match unsafe { wait.wait_on_word(address as *const u32, expected, mask) } {
            WaitOutcome::Woken | WaitOutcome::Cancelled => return Ok(0),
            WaitOutcome::Skipped => return Err(Errno::AGAIN),
            WaitOutcome::TimedOut if is_relative || clock_deadline.has_passed() => {
                return Err(Errno::TIMEDOUT);
            }
            // The real-time clock was set back.
            WaitOutcome::TimedOut => {}
            WaitOutcome::Interrupted { restart: true } if timeout.is_none() => {}
            WaitOutcome::Interrupted { .. } => return Err(Errno::INTR),
        }
    }
}
