//! Definitions that all architectures share.

/// A suspended flow of control. Its other registers are saved at `stack_pointer`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct SavedContext {
    pub(crate) stack_pointer: usize,
    pub(crate) thread_pointer: usize,
}

/// The entry point of `return_trampoline` within it. An unwinder looks up the address before a
/// return address, which must therefore belong to the trampoline too.
pub(crate) const RETURN_TRAMPOLINE_OFFSET: usize = 4;

/// The callback of `return_trampoline`.
pub(crate) trait ReturnHandler {
    /// Stores the diverted function's original return address in `return_address`, a stack slot
    /// that the trampoline's unwind information describes.
    extern "C" fn on_return(return_address: &mut usize);
}

/// The flags with which `pthread_create` calls `clone`.
pub(super) const THREAD_CLONE_FLAGS: libc::c_int = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_CLEARTID;
