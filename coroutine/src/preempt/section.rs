//! The two ways to disable preemption: critical sections for the runtime, and guards for users.
//!
//! Both are thread-local counters. The signal handler does not preempt while either is non-zero,
//! and the request stays set in the run state. Whichever counter reaches zero last then performs
//! the *deferred preemption*.

use crate::context::local::{self, Local};
use std::marker::PhantomData;
use std::mem::DropGuard;
#[cfg(native)]
use {
    super::carrier::{self, Carrier},
    super::monitor_wakeup::wake_monitor,
    super::switch,
    super::thread_lock::lock_carrier,
    crate::context::execution,
    crate::context::state::Stall,
    crate::context::thread_state::flag,
    crate::sys,
    std::sync::atomic::Ordering::Relaxed,
};

/// Whether the caller is inside a [`CriticalSection`].
#[inline]
pub fn in_critical_section() -> bool {
    local::with(|local| local.section_depth.get() != 0)
}

/// A region of runtime code: it is not preempted, and hooks call libc directly.
#[must_use]
pub struct CriticalSection(PhantomData<*const ()>);

impl CriticalSection {
    /// Opens a critical section, which lasts until the value is dropped. Sections nest.
    #[inline(always)]
    pub fn enter() -> CriticalSection {
        local::with(|local| local.section_depth.increment());
        CriticalSection(PhantomData)
    }

    /// Represents the critical section in which a coroutine starts.
    #[cfg(native)]
    pub(super) fn adopt_initial() -> CriticalSection {
        CriticalSection(PhantomData)
    }

    /// Calls `f` outside this critical section.
    #[inline(always)]
    pub fn run_outside<R>(&mut self, f: impl FnOnce() -> R) -> R {
        local::with(|local| local.section_depth.decrement());
        let _reenter = DropGuard::new((), |()| {
            local::with(|local| local.section_depth.increment());
        });
        f()
    }

    /// The OS thread that runs the caller, if the caller is a coroutine.
    #[cfg(native)]
    #[inline]
    pub fn carrier(&self) -> Option<&'static Carrier> {
        local::with(carrier::get_current)
    }
}

impl Drop for CriticalSection {
    #[inline(always)]
    fn drop(&mut self) {
        local::with(|local| {
            local.section_depth.decrement();
            poll_preemption_request(local);
        });
    }
}

#[cfg(native)]
impl Carrier {
    /// Hands off the core, if the thread still owns it, and calls `f` unmonitored. `call` names
    /// the blocking call that `f` makes.
    pub fn hand_off_during<R>(
        &'static self,
        _section: &CriticalSection,
        call: &'static str,
        f: impl FnOnce() -> R,
    ) -> R {
        self.run_state.set_monitored(false);
        let _resume_monitoring = DropGuard::new(self, |carrier| {
            carrier.run_state.set_monitored(true);
            wake_monitor();
        });
        self.retake_core(self.run_state.load(), Stall::Call(call));
        // A signal for the coroutine must interrupt the call. A locked thread is attached already.
        let _detach = (!self.is_locked()).then(|| {
            local::with(|local| local.state.attach_thread(self.thread_id()));
            DropGuard::new(self, detach_thread)
        });
        f()
    }
}

#[cfg(native)]
fn detach_thread(carrier: &'static Carrier) {
    local::with(|local| {
        let has_forwarded_signals = local.state.detach_thread();
        // The preemption signal is blocked during the call, and may be pending too.
        let has_pending_signal =
            || sys::read_pending_signals() & !sys::signal_bit(libc::SIGURG) != 0;
        if let Some(context) = execution::get_current(local)
            && (local.state.has_flag(flag::LOCK_REQUESTED)
                || has_forwarded_signals && has_pending_signal())
        {
            lock_carrier(context, carrier);
        }
    });
}

/// Disables preemption until it is dropped; see [`hold_preemption`].
#[must_use = "preemption is disabled only while the guard lives"]
pub struct PreemptionGuard(PhantomData<*const ()>);

/// Keeps the calling coroutine from being preempted while the guard lives.
///
/// Blocking calls still park it. If it runs past its slice, its worker's other work moves to a
/// spare thread. On a real thread the guard does nothing.
#[inline]
pub fn hold_preemption() -> PreemptionGuard {
    local::with(|local| local.guard_depth.increment());
    PreemptionGuard(PhantomData)
}

impl Drop for PreemptionGuard {
    #[inline]
    fn drop(&mut self) {
        local::with(|local| {
            local.guard_depth.decrement();
            poll_preemption_request(local);
        });
    }
}

#[inline(always)]
fn poll_preemption_request(_local: &Local) {
    #[cfg(native)]
    if _local.is_preemptible()
        && carrier::get_current(_local).is_some_and(Carrier::is_preemption_requested)
    {
        run_deferred_preemption();
    }
}

#[cfg(native)]
#[cold]
#[inline(never)]
fn run_deferred_preemption() {
    local::with(|local| {
        local.section_depth.increment();
        // Check the request again: a signal may have served it before the increment. A different
        // mask means a signal handler, or code that will restore this OS thread's mask.
        if let Some(carrier) = carrier::get_current(local)
            && carrier.is_preemption_requested()
            && sys::change_signal_mask(libc::SIG_BLOCK, 0) == carrier.signal_mask.load(Relaxed)
            && let Some(context) = execution::get_current(local)
            && !context.holds_loader_lock()
        {
            // SAFETY: `context` is the caller's own, and the critical section is open.
            unsafe { switch::preempt(local, context, carrier) };
        }
        local.section_depth.decrement();
    });
}
