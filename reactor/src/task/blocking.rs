//! Calls that block the OS thread.

use super::{TaskRef, context};
use crate::metrics::RawWaitTarget;
use tambour_coroutine::{self as coroutine, CriticalSection, State};

/// Makes a call that may block, where the caller cannot park. In a coroutine it blocks the
/// preemption signal, so that the runtime never makes the call fail with `EINTR`.
#[inline]
pub fn run_uninterrupted<R>(call: impl FnOnce() -> R) -> R {
    if coroutine::in_coroutine() {
        call_type_erased(call, run_without_preemption_signal)
    } else {
        call()
    }
}

#[cold]
fn run_without_preemption_signal(call: &mut dyn FnMut()) {
    coroutine::without_preemption_signal(call)
}

/// Has `wrapper` make `call`, so that all hooks share one instance of `wrapper`.
#[inline(never)]
fn call_type_erased<R>(call: impl FnOnce() -> R, wrapper: impl FnOnce(&mut dyn FnMut())) -> R {
    let (mut call, mut result) = (Some(call), None);
    wrapper(&mut || result = call.take().map(|call| call()));
    result.expect("`wrapper` makes the call")
}

/// Makes a call that no poller can wait for, such as a name lookup. Listeners see it as `name`.
///
/// The call runs on this OS thread, while a spare thread takes over the core. Spares have no cap, so
/// such calls cannot deadlock by exhausting them.
pub fn run_blocking<R>(name: &'static str, call: impl FnOnce() -> R) -> R {
    match context::get_parkable_task() {
        Some(task) => call_type_erased(call, |call| run_with_hand_off(task, name, call)),
        None => run_uninterrupted(call),
    }
}

fn run_with_hand_off(task: TaskRef, name: &'static str, call: &mut dyn FnMut()) {
    let section = CriticalSection::enter();
    let Some(carrier) = section.carrier() else {
        return call();
    };
    task.record
        .begin_wait(task.core().last_poll_time(), RawWaitTarget::None);
    task.set_state(State::Syscall { call: name });
    let call = || task.record.publish_backtrace(name, call);
    coroutine::without_preemption_signal(|| carrier.hand_off_during(&section, name, call));
    // The task queues like any woken one, and this thread becomes a spare.
    task.wait_for_core(&section);
}
