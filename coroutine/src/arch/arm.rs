//! 32-bit ARM with hardware floating point. A suspended context has this frame at its stack pointer.
//!
//! ```text
//! +80  r4 to r12, lr
//! +16  d8 to d15
//! +8   two words that only an entry frame uses
//! +4   FPSCR: rounding modes and exception flags belong to a thread
//! +0   resume address
//! ```
//!
//! Which registers the compiler reserves differs between ARM and Thumb code, so these are whole
//! functions. Only the kernel can write the thread pointer, so each switch is a system call.

use super::common::{ReturnHandler, SavedContext, THREAD_CLONE_FLAGS};
use std::arch::{asm, naked_asm};

pub(super) const DEFAULT_FLOAT_CONTROL: usize = 0;

pub(crate) const DWARF_STACK_POINTER: usize = 13;
pub(crate) const DWARF_FRAME_POINTER: usize = 11;

pub(crate) fn detect_features(_is_disabled: fn(&str) -> bool) {}

pub(crate) fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: user code may read this register.
    unsafe {
        asm!("mrc p15, 0, {}, c13, c0, 3", out(reg) pointer, options(nostack, readonly, preserves_flags))
    };
    pointer
}

/// Sets the thread pointer to r0, by ARM's own call 0xf0005. Clobbers r0 and r7.
macro_rules! load_thread_pointer {
    () => {
        "mov r7, #0xf0000; add r7, r7, #5; svc #0"
    };
}

/// Pushes what a function must preserve; `restore_and_return` undoes it.
macro_rules! save_registers {
    () => {
        ".fpu vfpv2; push {{r4-r12, lr}}; vpush {{d8-d15}}"
    };
}

macro_rules! restore_and_return {
    () => {
        "vpop {{d8-d15}}; pop {{r4-r12, pc}}"
    };
}

/// Calls `function(argument)` with the thread pointer set to `pointer`, then restores it.
///
/// # Safety
/// `pointer` is a live control block that no other thread is using.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn call_with_thread_pointer(
    pointer: usize,
    function: unsafe extern "C" fn(usize),
    argument: usize,
) {
    naked_asm!(
        ".fnstart; .cantunwind",
        "push {{r4, r5, r7, lr}}",
        "mrc p15, 0, r4, c13, c0, 3",
        load_thread_pointer!(),
        "mov r0, r2; blx r1",
        "mov r0, r4",
        load_thread_pointer!(),
        "pop {{r4, r5, r7, pc}}",
        ".fnend",
    )
}

/// Saves the caller's context in `from`, and resumes `to` with its thread pointer.
///
/// # Safety
/// `to` is suspended and is resumed only once; both contexts are inside a critical section.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn switch_context(from: *mut SavedContext, to: *const SavedContext) {
    naked_asm!(
        ".fnstart; .cantunwind",
        save_registers!(),
        "bl 2f",
        "add sp, sp, #8",
        restore_and_return!(),
        "2: mov r2, lr; vmrs r3, fpscr; push {{r2-r5}}; str sp, [r0]",
        "ldr r0, [r1, #4]; ldr sp, [r1]",
        load_thread_pointer!(),
        "pop {{r2, r3}}; vmsr fpscr, r3; bx r2",
        ".fnend",
    )
}

/// The outermost frame of a coroutine: unwinders stop here.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn entry_trampoline() {
    naked_asm!(
        ".fnstart; .cantunwind",
        "pop {{r1}}; pop {{r0}}",
        "mov r7, #0; mov r11, #0",
        "blx r1",
        "udf #0",
        ".fnend",
    )
}

/// Exits the calling thread without glibc's cleanup. Returns in the thread that [`resume_donor_thread`] starts.
///
/// # Safety
/// `stack_pointer` stays valid until the kernel reports the exit.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn exit_donor_thread(stack_pointer: *mut usize) {
    naked_asm!(
        save_registers!(),
        "str sp, [r0]; mov r0, #0; mov r7, #{exit}; svc #0",
        exit = const libc::SYS_exit,
    )
}

/// Starts a thread that returns from [`exit_donor_thread`]. The kernel writes its id to
/// `tid`, and clears and wakes `is_alive` when it exits. Returns a negative `errno` on failure.
///
/// # Safety
/// `donor` was saved by `exit_donor_thread`, its stack is unused, and both words outlive the thread.
pub(crate) unsafe fn resume_donor_thread(
    donor: SavedContext,
    tid: *mut i32,
    is_alive: *mut u32,
) -> isize {
    /// The child starts on the donor's stack, so the same instructions return it from `exit_donor_thread`.
    #[unsafe(naked)]
    unsafe extern "C" fn clone(args: &[usize; 5]) -> isize {
        naked_asm!(
            save_registers!(),
            "ldm r0, {{r0-r4}}; mov r7, #{clone}; svc #0",
            restore_and_return!(),
            clone = const libc::SYS_clone,
        )
    }
    let (stack, thread_pointer) = (donor.stack_pointer, donor.thread_pointer);
    // SAFETY: this function has the same requirements.
    unsafe {
        clone(&[
            THREAD_CLONE_FLAGS as _,
            stack,
            tid as _,
            thread_pointer,
            is_alive as _,
        ])
    }
}

/// Makes a system call that bypasses the hooks and does not change `errno`.
///
/// # Safety
/// The requirements of system call `number`.
#[inline(always)]
pub(crate) unsafe fn syscall(number: libc::c_long, args: [usize; 6]) -> isize {
    #[unsafe(naked)]
    unsafe extern "C" fn enter_kernel(number: libc::c_long, args: &[usize; 6]) -> isize {
        naked_asm!(
            ".fnstart; .save {{r4, r5, r7, lr}}",
            "push {{r4, r5, r7, lr}}",
            "mov r7, r0; ldm r1, {{r0-r5}}; svc #0",
            "pop {{r4, r5, r7, pc}}",
            ".fnend",
        )
    }
    // SAFETY: the caller guarantees that the call is valid.
    unsafe { enter_kernel(number, &args) }
}

pub(crate) fn program_counter(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.arm_pc as usize
}

pub(crate) fn frame_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.arm_fp as usize
}

pub(crate) fn stack_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.arm_sp as usize
}

/// The link register, which holds the return address until the interrupted function saves it.
pub(crate) fn link_register(context: &mut libc::ucontext_t) -> Option<*mut usize> {
    Some((&raw mut context.uc_mcontext.arm_lr).cast())
}

/// The substitute return address of a diverted function. Preserves the integer result, calls
/// `H::on_return`, and returns to the address that it stored.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn return_trampoline<H: ReturnHandler>() {
    naked_asm!(
        ".fnstart; .save {{r0, lr}}",
        ".skip 4",
        "push {{r0, lr}}; add r0, sp, #4; bl {on_return}",
        "pop {{r0, pc}}",
        ".fnend",
        on_return = sym H::on_return,
    )
}
