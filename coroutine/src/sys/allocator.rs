//! The allocator for the runtime's own memory.

use std::alloc::{AllocError, Allocator, Layout};
use std::ffi::c_void;
use std::ptr::NonNull;

unsafe extern "C" {
    fn __libc_memalign(alignment: usize, size: usize) -> *mut c_void;
    fn __libc_free(pointer: *mut c_void);
}

/// glibc's own allocator, regardless of the program's global allocator.
///
/// A preempted coroutine may hold the locks of any other allocator, and the scheduler that must
/// resume it cannot wait for them. No coroutine is preempted inside glibc.
#[derive(Clone, Copy, Debug, Default)]
pub struct LibcAllocator;

// SAFETY: `memalign` returns null or a block of the requested size and alignment (a unique one for
// size zero), which stays valid until it is freed.
unsafe impl Allocator for LibcAllocator {
    #[inline]
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        // SAFETY: a layout's alignment is a power of two.
        let pointer = unsafe { __libc_memalign(layout.align(), layout.size()) };
        let pointer = NonNull::new(pointer.cast()).ok_or(AllocError)?;
        Ok(NonNull::slice_from_raw_parts(pointer, layout.size()))
    }

    #[inline]
    unsafe fn deallocate(&self, pointer: NonNull<u8>, _: Layout) {
        // SAFETY: `pointer` came from `allocate`.
        unsafe { __libc_free(pointer.as_ptr().cast()) }
    }
}
