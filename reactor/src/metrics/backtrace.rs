//! A backtrace as raw addresses, captured with no allocation.

use std::ffi::{c_int, c_void};

const MAX_FRAME_COUNT: usize = 128;
/// The unwinder's `_URC_NO_REASON` and `_URC_END_OF_STACK`.
const CONTINUE_UNWINDING: c_int = 0;
const STOP_UNWINDING: c_int = 5;

/// The innermost 128 return addresses of a stack.
#[derive(Clone, Copy)]
pub struct RawBacktrace {
    len: usize,
    addresses: [usize; MAX_FRAME_COUNT],
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
}

/// The address at which a frame resumes, and whether a signal interrupted it there.
///
/// # Safety
/// `context` is the unwinder's.
#[cfg(not(target_arch = "arm"))]
unsafe fn get_resume_address(context: *mut c_void) -> (usize, bool) {
    unsafe extern "C" {
        fn _Unwind_GetIPInfo(context: *mut c_void, is_interrupted: &mut c_int) -> usize;
    }
    let mut is_interrupted = 0;
    // SAFETY: guaranteed by the caller.
    let address = unsafe { _Unwind_GetIPInfo(context, &mut is_interrupted) };
    (address, is_interrupted != 0)
}

/// ARM's unwinder offers only registers, and does not mark an interrupted frame.
#[cfg(target_arch = "arm")]
unsafe fn get_resume_address(context: *mut c_void) -> (usize, bool) {
    unsafe extern "C" {
        fn _Unwind_VRS_Get(
            context: *mut c_void,
            class: u32,
            number: u32,
            form: u32,
            value: &mut usize,
        );
    }
    let mut program_counter = 0;
    // SAFETY: guaranteed by the caller. Class and form zero are a core register, as 32 bits.
    unsafe { _Unwind_VRS_Get(context, 0, 15, 0, &mut program_counter) };
    (program_counter & !1, false)
}

impl RawBacktrace {
    pub(crate) const EMPTY: RawBacktrace = RawBacktrace {
        len: 0,
        addresses: [0; MAX_FRAME_COUNT],
    };

    /// The addresses, innermost first. Each lies just past the instruction that it represents.
    pub fn addresses(&self) -> &[usize] {
        &self.addresses[..self.len]
    }

    /// Replaces its contents with only the instruction at `address`.
    pub(crate) fn set_leaf(&mut self, address: usize) {
        (self.len, self.addresses[0]) = (1, address + 1);
    }

    /// Replaces its contents with the caller's stack; in a signal handler, that of the code it interrupted.
    pub(crate) fn capture(&mut self) {
        unsafe extern "C" fn visit_frame(context: *mut c_void, backtrace: *mut c_void) -> c_int {
            // SAFETY: the unwinder passes its context, and what `capture` gave it.
            let ((address, is_interrupted), backtrace) = unsafe {
                (
                    get_resume_address(context),
                    &mut *backtrace.cast::<RawBacktrace>(),
                )
            };
            if is_interrupted {
                backtrace.set_leaf(address);
            } else if address != 0 {
                backtrace.addresses[backtrace.len] = address;
                backtrace.len += 1;
            }
            if backtrace.len < MAX_FRAME_COUNT {
                CONTINUE_UNWINDING
            } else {
                STOP_UNWINDING
            }
        }
        self.len = 0;
        // SAFETY: `visit_frame` takes a `RawBacktrace`.
        unsafe { _Unwind_Backtrace(visit_frame, std::ptr::from_mut(self).cast()) };
    }

    /// The unwinder's first run takes locks, so it must not be in a signal handler.
    pub(crate) fn initialize_unwinder() {
        let mut backtrace = RawBacktrace::EMPTY;
        backtrace.capture();
    }
}

impl std::fmt::Debug for RawBacktrace {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:#x?}", self.addresses())
    }
}
