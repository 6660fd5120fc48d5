//! The crate's interface on a target without coroutines.
//!
//! [`Fiber::new`] fails with the reason. Nothing else creates a fiber or a carrier, and their types
//! are uninhabited, so the scheduler compiles unchanged and its coroutine paths are eliminated.
#![allow(
    missing_docs,
    clippy::missing_safety_doc,
    clippy::new_without_default,
    reason = "each item mirrors its native definition"
)]

use crate::context::local::{self, ThreadLock};
use crate::context::state::{Label, Stall, StopReason};
use crate::preempt::section::CriticalSection;
use std::io;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

pub use std::alloc::System as LibcAllocator;

pub struct Fiber(!);
pub struct FiberTeardown(!);
pub struct CarrierRegistration(!);
pub struct Carrier(!);

#[repr(C)]
pub struct HandOffHandler {
    pub hand_off: unsafe fn(NonNull<HandOffHandler>, &'static Carrier, Stall),
}

/// Defines methods of an uninhabited type.
macro_rules! unreachable_methods {
    ($type:ty: $([$($head:tt)+]($($parameter:ty),*) -> $result:ty;)*) => {
        impl $type {
            $(pub $($head)+(&self, $(_: $parameter),*) -> $result { self.0 })*
        }
    };
}

unreachable_methods! { Fiber:
    [unsafe fn start](*const ()) -> ();
    [unsafe fn resume](&CriticalSection, &'static Carrier) -> StopReason;
    [unsafe fn set_wake_callback](unsafe fn(*const ()), *const ()) -> ();
    [fn set_parent_to_caller]() -> ();
    [unsafe fn end_job](&CriticalSection) -> bool;
    [unsafe fn suspend_between_jobs](&CriticalSection) -> ();
    [fn watch_job_end]() -> ();
    [fn get_signal_mask]() -> Option<u64>;
    [fn has_pending_request]() -> bool;
    [fn id]() -> u64;
    [fn pthread_id]() -> libc::pthread_t;
    [fn label]() -> Option<&'static str>;
    [fn clear_label]() -> ();
    [unsafe fn prefetch]() -> ();
    [fn set_resume_callback](fn()) -> ();
    [fn has_resume_callback]() -> bool;
    [unsafe fn any_stack_word](usize, impl Fn(usize) -> bool) -> bool;
}

unreachable_methods! { FiberTeardown:
    [fn is_finished]() -> bool;
}

unreachable_methods! { CarrierRegistration:
    [fn configure](Duration, u64) -> &'static Carrier;
    [fn block_signals]() -> ();
}

unreachable_methods! { Carrier:
    [unsafe fn begin_run](Option<RawFd>) -> ();
    [unsafe fn end_run]() -> bool;
    [unsafe fn set_hand_off_handler](Option<NonNull<HandOffHandler>>) -> ();
    [unsafe fn set_scheduler_data](*mut ()) -> ();
    [fn has_scheduler_data]() -> bool;
    [fn take_scheduler_data]() -> *mut ();
    [fn hand_off_during<R>](&CriticalSection, &'static str, impl FnOnce() -> R) -> R;
    [fn request_background_preemption]() -> ();
    [fn is_core_retaken]() -> bool;
    [fn refresh_signal_mask]() -> ();
    [fn is_locked]() -> bool;
    [fn thread_id]() -> i32;
}

impl Carrier {
    pub const NEVER_READABLE: RawFd = RawFd::MAX;
}

impl Fiber {
    pub fn new(_: usize, _: fn(CriticalSection, *const ()) -> !) -> io::Result<Fiber> {
        Err(io::Error::new(
            io::ErrorKind::Unsupported,
            env!("TAMBOUR_UNSUPPORTED_REASON"),
        ))
    }

    pub unsafe fn begin_teardown(_: NonNull<Fiber>) -> io::Result<FiberTeardown> {
        unreachable!("no fiber exists on this target")
    }
}

impl CarrierRegistration {
    pub fn new() -> CarrierRegistration {
        unreachable!("a carrier is registered only after a fiber was created")
    }
}

pub(crate) fn run_on_current_thread<R>(_: Duration, _: impl FnOnce(&'static Carrier) -> R) -> R {
    unreachable!("no fiber exists on this target")
}

// Every caller is a real thread, for which the native definitions behave the same.

impl CriticalSection {
    #[doc(hidden)]
    pub fn carrier(&self) -> Option<&'static Carrier> {
        None
    }
}

pub fn holds_core() -> bool {
    false
}

pub fn suspend(_: &CriticalSection) -> bool {
    false
}

pub fn block_locked_thread(_: &CriticalSection, _: &AtomicU32, _: u32) {}

pub fn serve_pending_requests(_: &CriticalSection) {}

pub fn lock_os_thread() {
    local::with(|local| local.thread_lock.set(ThreadLock::Locked));
}

pub fn is_os_thread_locked() -> bool {
    local::with(|local| local.thread_lock.get() == ThreadLock::Locked)
}

pub fn has_job_thread_state() -> bool {
    false
}

pub fn wait_for_child_processes() {}

pub fn register_fork_handler() {}

pub fn get_job_signal_mask() -> Option<u64> {
    None
}

pub fn change_job_signal_mask(_: i32, _: u64) -> Option<u64> {
    None
}

pub fn get_extra_blocked_signals() -> u64 {
    0
}

pub fn set_extra_blocked_signals(_: u64) {}

/// Labels the calling coroutine's current job; on a real thread it does nothing.
pub fn set_label(_: &'static Label) {}

pub unsafe fn probe_running_coroutines(_: fn(usize, bool)) {}

pub fn get_tick_count() -> u32 {
    0
}

pub fn without_preemption_signal<R>(f: impl FnOnce() -> R) -> R {
    f()
}
