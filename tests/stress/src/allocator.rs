//! A global allocator selected by `ALLOCATOR`, so that one program tests all three.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::CStr;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

pub struct SelectedAllocator;

impl SelectedAllocator {
    fn get_selected(&self) -> &'static dyn GlobalAlloc {
        const ALLOCATORS: [(&CStr, &(dyn GlobalAlloc + Sync)); 3] = [
            (c"system", &System),
            (c"mimalloc", &mimalloc::MiMalloc),
            (c"jemalloc", &tikv_jemallocator::Jemalloc),
        ];
        // The first allocation comes before there is a second thread.
        static SELECTED_INDEX: AtomicU8 = AtomicU8::new(u8::MAX);
        if SELECTED_INDEX.load(Relaxed) == u8::MAX {
            // SAFETY: nothing changes the environment, and `std::env` would allocate.
            let name = unsafe {
                libc::getenv(c"ALLOCATOR".as_ptr())
                    .as_ref()
                    .map_or(c"system", |name| CStr::from_ptr(name))
            };
            let Some(index) = ALLOCATORS.iter().position(|(known, _)| *known == name) else {
                tambour_reactor::coroutine::sys::print_diagnostic(format_args!(
                    "ALLOCATOR must be system, mimalloc or jemalloc"
                ));
                std::process::abort();
            };
            SELECTED_INDEX.store(index as u8, Relaxed);
        }
        ALLOCATORS[usize::from(SELECTED_INDEX.load(Relaxed))].1
    }
}

// SAFETY: every call goes to the same allocator.
unsafe impl GlobalAlloc for SelectedAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's guarantees are forwarded.
        unsafe { self.get_selected().alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { self.get_selected().dealloc(pointer, layout) }
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { self.get_selected().realloc(pointer, layout, size) }
    }
}
