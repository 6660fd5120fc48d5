//! Memory fences and cache hints.

use std::ops::Range;
use std::sync::atomic::{self, Ordering::SeqCst};

/// Orders the preceding atomic read-modify-write before the loads that follow.
#[inline(always)]
pub fn fence_after_atomic() {
    if cfg!(any(target_arch = "x86", target_arch = "x86_64")) {
        atomic::compiler_fence(SeqCst); // a locked instruction is already a full fence
    } else {
        atomic::fence(SeqCst);
    }
}

/// Hints that `addresses` will be read soon. They need not be valid.
#[inline]
pub fn prefetch(addresses: Range<usize>) {
    for _line in addresses.step_by(64) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(_line as *const i8);
        }
    }
}
