//! What tasks report through `tracing`: the runtime's log, panics and spans. It imports nothing
//! from the rest of the crate.

pub mod log;
pub(crate) mod panic;
pub(crate) mod spans;
