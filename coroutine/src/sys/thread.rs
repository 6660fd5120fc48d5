//! Creating OS threads without `std::thread`.

use super::mask::ALL_SIGNALS;
use super::platform::change_signal_mask;
use std::ffi::c_void;
use std::{io, mem};

/// The start routine of a thread.
pub(crate) type ThreadMain = extern "C" fn(*mut c_void) -> *mut c_void;

/// The stack of a new thread.
pub enum ThreadStack {
    /// libc maps this many bytes.
    Sized(usize),
    /// The caller's memory: its lowest address and its size.
    #[cfg(native)]
    Provided(*mut c_void, usize),
}

/// Blocks all signals on one of Tambour's own threads, which must not take a signal that the
/// program has blocked on its own.
pub fn block_all_signals() {
    change_signal_mask(libc::SIG_BLOCK, ALL_SIGNALS);
}

/// Calls `create` with all signals blocked, so that a thread it starts inherits that mask.
/// In a coroutine, the caller must be inside a critical section.
pub(crate) fn with_signals_blocked<R>(create: impl FnOnce() -> R) -> R {
    let previous_mask = change_signal_mask(libc::SIG_BLOCK, ALL_SIGNALS);
    let result = create();
    change_signal_mask(libc::SIG_SETMASK, previous_mask);
    result
}

/// Starts a detached thread with all signals blocked.
///
/// # Safety
/// `main` may use `argument` from the new thread, and a provided stack outlives that thread.
/// In a coroutine, the caller is inside a critical section.
pub(crate) unsafe fn create_thread(
    stack: ThreadStack,
    main: ThreadMain,
    argument: *mut c_void,
) -> io::Result<libc::pthread_t> {
    // SAFETY: the attributes are initialized before use; the caller guarantees the rest.
    unsafe {
        let mut attributes = mem::zeroed();
        let mut thread = mem::zeroed();
        libc::pthread_attr_init(&mut attributes);
        libc::pthread_attr_setdetachstate(&mut attributes, libc::PTHREAD_CREATE_DETACHED);
        let mut error_code = match stack {
            // macOS accepts only whole pages.
            ThreadStack::Sized(size) => {
                let rounded_size = size.checked_next_multiple_of(64 << 10);
                libc::pthread_attr_setstacksize(&mut attributes, rounded_size.unwrap_or(size))
            }
            #[cfg(native)]
            ThreadStack::Provided(start, size) => {
                libc::pthread_attr_setstack(&mut attributes, start, size)
            }
        };
        if error_code == 0 {
            error_code = with_signals_blocked(|| {
                libc::pthread_create(&mut thread, &attributes, main, argument)
            });
        }
        libc::pthread_attr_destroy(&mut attributes);
        if error_code == 0 {
            Ok(thread)
        } else {
            Err(io::Error::from_raw_os_error(error_code))
        }
    }
}
