//! Installing and chaining the runtime's own signal handlers.

use std::ffi::c_void;
use std::{mem, ptr};

/// A handler with the `SA_SIGINFO` signature.
pub(crate) type SignalHandler = unsafe extern "C" fn(i32, *mut libc::siginfo_t, *mut c_void);

unsafe extern "C" {
    /// glibc's alias of `sigaction`, which is not hooked.
    fn __sigaction(signal: i32, new: *const libc::sigaction, old: *mut libc::sigaction) -> i32;
}

pub(crate) fn get_action(signal: i32) -> libc::sigaction {
    // SAFETY: zero is a valid `sigaction`, which the call only writes.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        __sigaction(signal, ptr::null(), &mut action);
        action
    }
}

/// Installs `handler`, or the default action for `None`, and returns the previous action. `mask` is
/// blocked while the handler runs.
pub(crate) fn set_handler(
    signal: i32,
    handler: Option<SignalHandler>,
    flags: i32,
    mask: u64,
) -> libc::sigaction {
    // SAFETY: zero is a valid `sigaction`, and the handler's type matches `SA_SIGINFO`.
    unsafe {
        let [mut new, mut old]: [libc::sigaction; 2] = mem::zeroed();
        new.sa_sigaction = handler.map_or(libc::SIG_DFL, |handler| handler as usize);
        new.sa_flags = libc::SA_SIGINFO | flags;
        write_mask(&mut new.sa_mask, mask);
        __sigaction(signal, &new, &mut old);
        old
    }
}

/// The kernel's mask is the first 8 bytes of glibc's larger set.
pub fn read_mask(set: &libc::sigset_t) -> u64 {
    // SAFETY: the set is larger than 8 bytes.
    unsafe { ptr::from_ref(set).cast::<u64>().read_unaligned() }
}

/// The inverse of [`read_mask`].
pub fn write_mask(set: &mut libc::sigset_t, mask: u64) {
    // SAFETY: the set is larger than 8 bytes.
    unsafe { ptr::from_mut(set).cast::<u64>().write_unaligned(mask) }
}

/// Calls the handler at `address`. Returns `false` if `address` is `SIG_DFL` or `SIG_IGN`.
///
/// # Safety
/// `address` came from a `sigaction`, and the other arguments from the kernel.
pub(crate) unsafe fn call_handler(
    address: usize,
    signal: i32,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) -> bool {
    let is_function = address != libc::SIG_DFL && address != libc::SIG_IGN;
    if is_function {
        // SAFETY: the kernel also passes three arguments to handlers that declare one.
        unsafe { mem::transmute::<usize, SignalHandler>(address)(signal, info, context) };
    }
    is_function
}
