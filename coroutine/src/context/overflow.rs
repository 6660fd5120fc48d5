//! Reporting which coroutine overflowed its stack, before aborting as a thread would.

use super::stack::Stack;
use super::{execution, local};
use crate::sys::sigaction::{call_handler, get_action, set_handler};
use crate::{arch, sys};
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// When a signal frame does not fit on the stack, the kernel sends SIGSEGV with no address.
const MAX_SIGNAL_FRAME_SIZE: usize = 16 << 10;

/// Libraries check the alternate stack once for each thread-local area, not for each job, so the
/// carrier's must satisfy them. wasmtime requires this much.
const SIGNAL_STACK_SIZE: usize = 256 << 10;

static PREVIOUS_HANDLER: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

pub(crate) fn install_handler() {
    let previous = get_action(libc::SIGSEGV);
    PREVIOUS_HANDLER.store(previous.sa_sigaction, Relaxed);
    // A previous handler that recovers by `longjmp` depends on the mask that it asked for.
    let flags = libc::SA_ONSTACK | previous.sa_flags & libc::SA_NODEFER;
    set_handler(
        libc::SIGSEGV,
        Some(handle_fault),
        flags,
        sys::read_mask(&previous.sa_mask),
    );
}

unsafe extern "C" fn handle_fault(signal: i32, info: *mut libc::siginfo_t, frame: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t` and `ucontext_t`.
    let (code, fault_address, stack_pointer) = unsafe {
        (
            (*info).si_code,
            (*info).si_addr() as usize,
            arch::stack_pointer(&*frame.cast()),
        )
    };
    local::with(|local| {
        let Some(context) = execution::get_current(local) else {
            return;
        };
        let guard = context.stack().guard_range();
        let is_signal_frame_overflow = code == libc::SI_KERNEL
            && (guard.start..guard.end + MAX_SIGNAL_FRAME_SIZE).contains(&stack_pointer);
        if is_signal_frame_overflow || guard.contains(&fault_address) {
            sys::print_diagnostic(format_args!(
                "coroutine {} ({}) has overflowed its stack of {} KiB; recurse less, or raise `stack_size`",
                context.id(),
                context.label().unwrap_or("no route"),
                context.stack().usable_range().len() >> 10,
            ));
            std::process::abort();
        }
    });
    // SAFETY: the address came from `sigaction`, and the other arguments from the kernel.
    unsafe {
        if !call_handler(PREVIOUS_HANDLER.load(Relaxed), signal, info, frame) {
            set_handler(signal, None, 0, 0);
            libc::raise(signal);
        }
    }
}

/// An alternate signal stack, on which the overflow handler runs. It must be dropped on the OS
/// thread that installed it.
pub(crate) struct SignalStack(Stack);

impl SignalStack {
    /// Installs one for the calling thread, unless it already has one.
    pub(crate) fn install() -> Option<SignalStack> {
        // SAFETY: the new stack is disabled before it is unmapped.
        unsafe {
            if sys::replace_signal_stack(None).ok()?.ss_flags & libc::SS_DISABLE == 0 {
                return None;
            }
            let stack = Stack::new(SIGNAL_STACK_SIZE).ok()?;
            let new = libc::stack_t {
                ss_sp: stack.usable_range().start as _,
                ss_flags: 0,
                ss_size: stack.usable_range().len(),
            };
            sys::replace_signal_stack(Some(&new)).ok()?;
            Some(SignalStack(stack))
        }
    }
}

impl Drop for SignalStack {
    fn drop(&mut self) {
        let disabled = libc::stack_t {
            ss_sp: ptr::null_mut(),
            ss_flags: libc::SS_DISABLE,
            ss_size: self.0.usable_range().len(),
        };
        // SAFETY: disabling refers to no memory.
        let _ = unsafe { sys::replace_signal_stack(Some(&disabled)) };
    }
}
