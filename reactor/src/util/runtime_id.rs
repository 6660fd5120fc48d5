//! The identity of a runtime, which a server needs before it starts one.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Identifies one runtime for the life of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuntimeId(u64);

impl RuntimeId {
    /// An id that no runtime has yet.
    pub fn generate() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self(NEXT_ID.fetch_add(1, Relaxed))
    }
}
