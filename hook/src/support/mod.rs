//! What every hook is built from. Nothing here defines a hook.

pub mod abort;
pub mod call;
pub mod call_lock;
pub mod cloned_child;
pub mod descriptor;
pub mod errno;
pub mod glibc_fallback;
pub mod real;
pub mod retry;
pub mod signal_count;
pub mod symbol;
pub mod thread_id;
pub mod timeout;
