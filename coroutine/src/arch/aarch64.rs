//! AArch64. A suspended context has this frame at its stack pointer; the compiler saves the rest.
//!
//! ```text
//! +24  x29
//! +16  x19
//! +8   FPCR (low half), FPSR (high half): rounding modes and exception flags belong to a thread
//! +0   resume address
//! ```
//!
//! Every indirect branch target starts with `hint 36`, which is `bti j` where branch targets are
//! enforced and a no-op elsewhere. Return addresses are signed with keys that all threads of a
//! process share, so a stack may change threads.

use super::common::{ReturnHandler, SavedContext, THREAD_CLONE_FLAGS};
use std::arch::{asm, naked_asm};

pub(super) const DEFAULT_FLOAT_CONTROL: usize = 0;

pub(crate) fn detect_features(_is_disabled: fn(&str) -> bool) {}

pub(crate) fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: user code may read this register.
    unsafe {
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, readonly, preserves_flags))
    };
    pointer
}

/// Calls `function(argument)` with the thread pointer set to `pointer`, then restores it.
///
/// # Safety
/// `pointer` is a live control block that no other thread is using.
pub(crate) unsafe fn call_with_thread_pointer(
    pointer: usize,
    function: unsafe extern "C" fn(usize),
    argument: usize,
) {
    // SAFETY: one block, so the compiler cannot move a thread-local access between the two loads.
    unsafe {
        asm!(
            "mrs x20, tpidr_el0; msr tpidr_el0, x1",
            "blr x2",
            "msr tpidr_el0, x20",
            in("x0") argument,
            in("x1") pointer,
            in("x2") function,
            out("x20") _,
            clobber_abi("C"),
        );
    }
}

/// `asm!` that clobbers every register except x19 and x29, which it must restore.
macro_rules! asm_clobbering_all {
    ($($arguments:tt)*) => {
        asm!(
            $($arguments)*
            out("x20") _, out("x21") _, out("x22") _, out("x23") _, out("x24") _,
            out("x25") _, out("x26") _, out("x27") _, out("x28") _,
            clobber_abi("C"),
        )
    };
}

/// Saves the caller's context in `from`, and resumes `to` with its thread pointer.
///
/// # Safety
/// `to` is suspended and is resumed only once; both contexts are inside a critical section.
#[inline(always)]
pub(crate) unsafe fn switch_context(from: *mut SavedContext, to: *const SavedContext) {
    // SAFETY: every register is saved in the frame or declared clobbered.
    unsafe {
        asm_clobbering_all!(
            "adr x2, 2f; b {exchange}",
            "2: hint 36",
            exchange = sym exchange_stacks,
            in("x0") from,
            in("x1") to,
        );
    }
}

/// The body of [`switch_context`]. It is a function of its own so that an unwinder, which a
/// profiler's signal can start at any instruction, stops here while the stack is being exchanged.
#[unsafe(naked)]
unsafe extern "C" fn exchange_stacks() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined x30",
        "hint 34; mrs x3, fpcr; mrs x4, fpsr; orr x3, x3, x4, lsl 32",
        "stp x2, x3, [sp, -32]!; stp x19, x29, [sp, 16]",
        "mov x2, sp; str x2, [x0]",
        "ldp x2, x4, [x1]; mov sp, x2; msr tpidr_el0, x4",
        "ldp x2, x4, [sp]; cmp x3, x4; b.eq 3f",
        "mov w3, w4; msr fpcr, x3; lsr x4, x4, 32; msr fpsr, x4",
        "3: ldp x19, x29, [sp, 16]; add sp, sp, 32; br x2",
        ".cfi_endproc",
    )
}

/// The outermost frame of a coroutine: unwinders stop here.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn entry_trampoline() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined x30",
        "hint 36; mov x0, x29; mov x29, 0",
        "blr x19",
        "brk 1",
        ".cfi_endproc",
    )
}

/// Exits the calling thread without glibc's cleanup. Returns in the thread that [`resume_donor_thread`] starts.
///
/// # Safety
/// `stack_pointer` stays valid until the kernel reports the exit.
pub(crate) unsafe fn exit_donor_thread(stack_pointer: *mut usize) {
    // SAFETY: every register is saved in the frame or declared clobbered.
    unsafe {
        asm_clobbering_all!(
            "adr x2, 2f; str x2, [sp, -32]!; stp x19, x29, [sp, 16]",
            "mov x2, sp; str x2, [x0]",
            "mov x8, {exit}; mov x0, 0; svc 0",
            "2: hint 36; ldp x19, x29, [sp, 16]; add sp, sp, 32",
            exit = const libc::SYS_exit,
            in("x0") stack_pointer,
        );
    }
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
    let result;
    // SAFETY: the child never returns to this function; the parent sees a plain system call.
    unsafe {
        asm!(
            "svc 0",
            "cbnz x0, 2f",
            "ldr x2, [sp]; br x2",
            "2:",
            in("x8") libc::SYS_clone,
            inout("x0") THREAD_CLONE_FLAGS as isize => result,
            in("x1") donor.stack_pointer,
            in("x2") tid,
            in("x3") donor.thread_pointer,
            in("x4") is_alive,
        );
    }
    result
}

/// Makes a system call that bypasses the hooks and does not change `errno`.
///
/// # Safety
/// The requirements of system call `number`.
#[inline(always)]
pub(crate) unsafe fn syscall(number: libc::c_long, args: [usize; 6]) -> isize {
    let result;
    // SAFETY: the caller guarantees that the call is valid.
    unsafe {
        asm!(
            "svc 0",
            in("x8") number,
            inout("x0") args[0] => result,
            in("x1") args[1],
            in("x2") args[2],
            in("x3") args[3],
            in("x4") args[4],
            in("x5") args[5],
            options(nostack),
        );
    }
    result
}

pub(crate) fn program_counter(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.pc as usize
}

pub(crate) fn frame_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.regs[29] as usize
}

pub(crate) fn stack_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.sp as usize
}

pub(crate) const DWARF_STACK_POINTER: usize = 31;
pub(crate) const DWARF_FRAME_POINTER: usize = 29;

/// The link register, which holds the return address until the interrupted function saves it.
pub(crate) fn link_register(context: &mut libc::ucontext_t) -> Option<*mut usize> {
    Some((&raw mut context.uc_mcontext.regs[30]).cast())
}

/// The substitute return address of a diverted function. Preserves the integer result, calls
/// `H::on_return`, and returns to the address that it stored.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn return_trampoline<H: ReturnHandler>() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined x30",
        ".skip 4",
        "stp x0, xzr, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x30, -8",
        "add x0, sp, #8",
        "bl {on_return}",
        "ldp x0, x30, [sp], #16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
        on_return = sym H::on_return,
    )
}
