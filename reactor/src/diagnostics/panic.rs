//! Logging the panics of tasks.
//!
//! std's default hook prints a panic's message verbatim to standard error. The message may quote a
//! client, the write may block, and a subscriber never sees it. So in a task, our hook logs the
//! panic in place of the default one. It runs before unwinding, in the span where the panic arose.
//! A hook that the program has set is still called, and other threads see no change.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe, PanicHookInfo};
use std::sync::Once;
use std::{ptr, thread};

use super::log;

type PanicHook = Box<dyn Fn(&PanicHookInfo<'_>) + Send + Sync>;

thread_local! {
    /// Whether our hook has run since the current task began.
    static HAS_HOOK_RUN: Cell<bool> = const { Cell::new(false) };
}

/// Installs the hook, once for the process. `is_in_task` tells whether its caller is a task.
pub(crate) fn install_hook(is_in_task: fn() -> bool) {
    static INSTALL: Once = Once::new();
    // std forbids changing the hook while panicking.
    if thread::panicking() {
        return;
    }
    INSTALL.call_once(|| {
        let previous_hook = take_hook();
        // The first call restored the default hook, so this one returns it. It is a function item,
        // so only the vtable distinguishes it from another hook.
        let is_default = ptr::eq(&*previous_hook, &*take_hook());
        panic::set_hook(Box::new(move |info| {
            if !is_in_task() {
                return previous_hook(info);
            }
            HAS_HOOK_RUN.set(true);
            if is_default || log::has_subscriber() {
                log_panic(info);
            }
            if !is_default {
                previous_hook(info);
            }
        }));
    });
}

/// Not inlined, so that every call takes the default hook's vtable from the same code.
#[inline(never)]
fn take_hook() -> PanicHook {
    panic::take_hook()
}

fn log_panic(info: &PanicHookInfo<'_>) {
    let location = info.location().map(|location| format!(" at {location}"));
    let message = info.payload_as_str().map(|message| format!(": {message}"));
    let backtrace = Backtrace::capture();
    log::write_with_backtrace(
        format_args!(
            "panicked{}{}",
            location.unwrap_or_default(),
            message.unwrap_or_default()
        ),
        (backtrace.status() == BacktraceStatus::Captured).then_some(backtrace),
    );
}

/// Runs a task's closure. If the program has replaced our hook, the subscriber learns of a panic here.
pub(crate) fn run_logging_panic<T>(task: impl FnOnce() -> T) -> T {
    HAS_HOOK_RUN.set(false);
    panic::catch_unwind(AssertUnwindSafe(task)).unwrap_or_else(|payload| {
        if !HAS_HOOK_RUN.get() && log::has_subscriber() {
            log::error!("a task {}", log::describe_panic(&*payload));
        }
        panic::resume_unwind(payload)
    })
}
