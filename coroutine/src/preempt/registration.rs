//! Registering an OS thread as a carrier.

use super::carrier::{self, Carrier};
use super::interrupt::delete_cpu_timer;
use super::monitor::{MONITORED_CARRIERS, MonitoredCarrier};
use super::registry::Slot;
use super::signal::{self, PREEMPTION_SIGNAL_BIT};
use crate::context::local::{self, in_coroutine};
use crate::context::overflow::SignalStack;
use crate::{arch, sys};
use std::cell::Cell;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// A thread's ownership of its [`Carrier`] record and its alternate signal stack.
pub struct CarrierRegistration {
    _signal_stack: Option<SignalStack>,
    slot: Slot<MonitoredCarrier>,
    _not_send: PhantomData<*const ()>,
}

thread_local! {
    /// The registration of a thread that resumes bare coroutines.
    static BARE_REGISTRATION: Cell<Option<CarrierRegistration>> = const { Cell::new(None) };
}

impl CarrierRegistration {
    /// Registers the calling thread, without using the global allocator.
    ///
    /// # Panics
    /// In a coroutine, which could move to another thread while it holds the registration.
    #[expect(
        clippy::new_without_default,
        reason = "registering a thread has side effects"
    )]
    pub fn new() -> CarrierRegistration {
        assert!(!in_coroutine(), "a coroutine cannot register as a carrier");
        CarrierRegistration::register(arch::thread_pointer())
    }

    /// `thread_pointer` is the OS thread's own.
    fn register(thread_pointer: usize) -> CarrierRegistration {
        let slot = MONITORED_CARRIERS.acquire();
        let carrier = &slot.record().carrier;
        delete_cpu_timer(carrier);
        let local = local::with(|local| ptr::from_ref(local).cast_mut());
        carrier.os_thread_local.store(local, Relaxed);
        carrier.tid.store(sys::gettid(), Relaxed);
        carrier.thread_pointer.store(thread_pointer, Relaxed);
        CarrierRegistration {
            _signal_stack: SignalStack::install(),
            slot,
            _not_send: PhantomData,
        }
    }

    /// Sets the time slice and the thread's signal mask, with the preemption signal unblocked.
    pub fn configure(&self, slice: Duration, signal_mask: u64) -> &'static Carrier {
        let carrier = self.carrier();
        carrier.configure(slice, signal_mask & sys::BLOCKABLE_SIGNALS);
        carrier.install_signal_mask(carrier.get_scheduler_mask());
        carrier
    }

    /// Blocks all signals until the next `configure`, while the thread has no core.
    pub fn block_signals(&self) {
        self.carrier().install_signal_mask(sys::BLOCKABLE_SIGNALS);
    }

    fn carrier(&self) -> &'static Carrier {
        &self.slot.record().carrier
    }
}

impl Drop for CarrierRegistration {
    fn drop(&mut self) {
        // SAFETY: a thread drops its registration between runs.
        unsafe { self.carrier().set_hand_off_handler(None) };
        delete_cpu_timer(self.carrier());
    }
}

/// Calls `resume` as one run of the calling thread, which no scheduler is monitoring: the caller
/// is a real thread, or a job that has locked its thread.
pub(crate) fn run_on_current_thread<R>(
    slice: Duration,
    resume: impl FnOnce(&'static Carrier) -> R,
) -> R {
    let cached = BARE_REGISTRATION.try_with(Cell::take).ok().flatten();
    // A registration from before a `fork` has no thread id.
    let registration = cached
        .filter(|registration| registration.carrier().thread_id() != 0)
        .unwrap_or_else(|| {
            let thread_pointer =
                local::with(carrier::get_current).map(|locked| locked.thread_pointer.load(Relaxed));
            CarrierRegistration::register(thread_pointer.unwrap_or_else(arch::thread_pointer))
        });
    let carrier = registration.carrier();
    let previous_mask = sys::change_signal_mask(libc::SIG_UNBLOCK, PREEMPTION_SIGNAL_BIT);
    carrier.configure(slice, previous_mask);
    // SAFETY: the record belongs to this thread, which is between runs.
    unsafe { carrier.begin_run(None) };
    let result = resume(carrier);
    let was_preemption_requested = carrier.is_preemption_requested();
    // SAFETY: this thread began the run.
    unsafe { carrier.end_run() };
    if was_preemption_requested {
        // A signal still in flight would interrupt the thread's next blocking call.
        signal::wait_for_signal_in_flight();
    }
    if previous_mask & PREEMPTION_SIGNAL_BIT != 0 {
        sys::change_signal_mask(libc::SIG_BLOCK, PREEMPTION_SIGNAL_BIT);
    }
    // During thread-local destruction the cache is unavailable, and the registration is dropped.
    // A coroutine's thread-locals outlive its thread, so it caches nothing.
    if !in_coroutine() {
        let _ = BARE_REGISTRATION.try_with(|cache| cache.set(Some(registration)));
    }
    result
}
