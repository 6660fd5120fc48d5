//! The runtime's own log messages. They go to `tracing` with the target `tambour`, or to standard
//! error if there is no subscriber, and a sink that blocks never blocks the caller.

mod text;
mod writer;

use std::backtrace::Backtrace;
use std::fmt::Arguments;

use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, dispatcher};

pub use text::{ErrorChain, describe_panic};
pub use writer::{flush, start_writer};

/// Logs a failure of the server or of a handler. Takes `format!` arguments.
#[doc(hidden)]
#[macro_export]
macro_rules! log_error {
    ($($message:tt)+) => {
        $crate::log::write_message($crate::log::Severity::Error, format_args!($($message)+))
    };
}

/// Logs a condition that the operator should know of. Takes `format!` arguments.
#[doc(hidden)]
#[macro_export]
macro_rules! log_warning {
    ($($message:tt)+) => {
        $crate::log::write_message($crate::log::Severity::Warning, format_args!($($message)+))
    };
}

pub use {log_error as error, log_warning as warning};

/// The `tracing` level of a message.
#[derive(Clone, Copy, Debug)]
pub enum Severity {
    /// `WARN`.
    Warning,
    /// `ERROR`.
    Error,
}

/// Logs `message` as one line, in the caller's current span. It allocates and may park, so the
/// caller is outside any critical section.
#[cold]
#[inline(never)]
pub fn write_message(severity: Severity, message: Arguments<'_>) {
    writer::submit(severity, text::escape_line(&message.to_string()));
}

/// Logs `message` as an error on one line, followed by the lines of `backtrace`.
pub(super) fn write_with_backtrace(message: Arguments<'_>, backtrace: Option<Backtrace>) {
    let mut text = text::escape_line(&message.to_string());
    if let Some(backtrace) = backtrace {
        text += format!("\nstack backtrace:\n{backtrace}").trim_end();
    }
    writer::submit(Severity::Error, text);
}

pub(super) fn has_subscriber() -> bool {
    !dispatcher::get_default(Dispatch::is::<NoSubscriber>)
}
