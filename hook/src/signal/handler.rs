//! The application's signal handlers.
//!
//! The kernel is given a trampoline in place of each handler, and `sigaction` translates in both
//! directions, so the application reads back what it installed. The trampoline prevents the handler
//! from parking, and then notifies the runtime, so that a parked call fails with `EINTR` as it would
//! on a thread. `SIGURG` belongs to preemption, whose handler calls the application's.

use crate::support::cloned_child::is_cloned_child;
use crate::support::errno::{Errno, preserve_errno};
use crate::support::real;
use crate::support::signal_count::record_handler_call;
use libc::{SA_SIGINFO, SIG_DFL, SIG_ERR, SIG_IGN, c_int, c_void, sighandler_t, siginfo_t};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::{mem, ptr};
use tambour_reactor::coroutine::{CriticalSection, replace_sigurg_handler};
use tambour_reactor::record_signal;

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// Tags an entry of [`HANDLERS`] that was installed with `SA_SIGINFO`. No code address has this bit.
const SIGINFO_TAG: u64 = 1 << 63;
/// Tags an entry whose `sa_mask` has SIGURG only because the hook added it.
const ADDED_SIGURG_TAG: u64 = 1 << 62;
const ADDRESS_MASK: u64 = !(SIGINFO_TAG | ADDED_SIGURG_TAG);

/// The application's handlers, by signal number.
static HANDLERS: [AtomicU64; 65] = [const { AtomicU64::new(0) }; 65];

/// `None` for synchronous faults: they interrupt no call, and their handlers often `longjmp` out.
fn get_handler_slot(signal: c_int) -> Option<&'static AtomicU64> {
    use libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP, SIGURG};
    match signal {
        SIGABRT | SIGBUS | SIGFPE | SIGILL | SIGSEGV | SIGSYS | SIGTRAP | SIGURG => None,
        _ => HANDLERS.get(usize::try_from(signal).ok()?),
    }
}

unsafe extern "C-unwind" fn run_handler(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    let Some(slot) = get_handler_slot(signal) else {
        return;
    };
    // Queried each time, because `siginterrupt` changes the flag without calling a hook.
    // SAFETY: `sigaction` is plain data, and the call only writes it.
    let has_restart_flag = preserve_errno(|| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        real::sigaction()(signal, ptr::null(), &mut action);
        action.sa_flags & libc::SA_RESTART != 0
    });
    record_handler_call(has_restart_flag);
    let _section = CriticalSection::enter();
    // SAFETY: `slot` holds the application's handler. One that takes only `signal` ignores the other
    // two arguments.
    unsafe {
        let handler =
            mem::transmute::<usize, Handler>((slot.load(Acquire) & ADDRESS_MASK) as usize);
        handler(signal, info, context);
    }
    preserve_errno(|| record_signal(signal, has_restart_flag));
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn sigaction(
    signal: c_int,
    new_action: *const libc::sigaction,
    old_action: *mut libc::sigaction,
) -> c_int {
    // SAFETY: both pointers are null or valid. `new_action`, which may alias `old_action`, is copied
    // first.
    unsafe {
        let mut new_action = new_action.as_ref().copied();
        // The child's actions are its own, but the tables here may be its parent's.
        if is_cloned_child() && new_action.is_some() {
            return real::sigaction()(
                signal,
                new_action.as_ref().map_or(ptr::null(), ptr::from_ref),
                old_action,
            );
        }
        if signal == libc::SIGURG
            && let Some(previous_action) = replace_sigurg_handler(new_action.as_ref())
        {
            if let Some(old_action) = old_action.as_mut() {
                *old_action = previous_action;
            }
            return 0;
        }
        let (trampoline, slot) = (run_handler as Handler as usize, get_handler_slot(signal));
        let mut previous_handler = slot.map_or(0, |slot| slot.load(Acquire));
        if let (Some(slot), Some(action)) = (slot, &mut new_action)
            && ![SIG_DFL, SIG_IGN, trampoline].contains(&action.sa_sigaction)
        {
            let mut tag = match action.sa_flags & SA_SIGINFO {
                0 => 0,
                _ => SIGINFO_TAG,
            };
            // A mask that differs from the task's is what marks a handler as unpreemptible.
            if action.sa_flags & libc::SA_NODEFER != 0
                && libc::sigismember(&action.sa_mask, libc::SIGURG) == 0
            {
                libc::sigaddset(&mut action.sa_mask, libc::SIGURG);
                tag |= ADDED_SIGURG_TAG;
            }
            previous_handler = slot.swap(action.sa_sigaction as u64 | tag, AcqRel);
            action.sa_sigaction = trampoline;
            action.sa_flags |= SA_SIGINFO;
        }
        let new_action = new_action.as_ref().map_or(ptr::null(), ptr::from_ref);
        let status = real::sigaction()(signal, new_action, old_action);
        if status == 0
            && let Some(old_action) = old_action.as_mut()
            && old_action.sa_sigaction == trampoline
        {
            old_action.sa_sigaction = (previous_handler & ADDRESS_MASK) as usize;
            if previous_handler & SIGINFO_TAG == 0 {
                old_action.sa_flags &= !SA_SIGINFO;
            }
            if previous_handler & ADDED_SIGURG_TAG != 0 {
                libc::sigdelset(&mut old_action.sa_mask, libc::SIGURG);
            }
        }
        status
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    if handler == SIG_ERR {
        Errno::INVAL.store();
        return SIG_ERR;
    }
    // SAFETY: `sigaction` is plain data, initialized here as glibc's `signal` does.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = handler;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaddset(&mut action.sa_mask, signal);
        let action = &raw mut action;
        match sigaction(signal, action, action) {
            0 => (*action).sa_sigaction,
            _ => SIG_ERR,
        }
    }
}
