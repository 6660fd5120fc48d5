//! 64-bit LoongArch. A suspended context has this frame at its stack pointer; the compiler saves the rest.
//!
//! ```text
//! +24  fp
//! +16  s8
//! +8   fcsr0: rounding modes and exception flags belong to a thread
//! +0   resume address
//! ```

use super::common::{ReturnHandler, SavedContext, THREAD_CLONE_FLAGS};
use std::arch::{asm, naked_asm};

pub(super) const DEFAULT_FLOAT_CONTROL: usize = 0;

pub(crate) const DWARF_STACK_POINTER: usize = 3;
pub(crate) const DWARF_FRAME_POINTER: usize = 22;

pub(crate) fn detect_features(_is_disabled: fn(&str) -> bool) {}

pub(crate) fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: it only reads a register.
    unsafe { asm!("move {}, $tp", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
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
            "move $s2, $tp; move $tp, $a1",
            "jirl $ra, $a2, 0",
            "move $tp, $s2",
            in("$a0") argument,
            in("$a1") pointer,
            in("$a2") function,
            out("$s2") _,
            clobber_abi("C"),
        );
    }
}

/// `asm!` that clobbers every register except s8 and fp, which it must restore.
macro_rules! asm_clobbering_all {
    ($($arguments:tt)*) => {
        asm!(
            $($arguments)*
            out("$s0") _, out("$s1") _, out("$s2") _, out("$s3") _, out("$s4") _,
            out("$s5") _, out("$s6") _, out("$s7") _, out("$fs0") _, out("$fs1") _,
            out("$fs2") _, out("$fs3") _, out("$fs4") _, out("$fs5") _, out("$fs6") _,
            out("$fs7") _,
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
            "la.pcrel $a2, 2f; la.pcrel $a3, {exchange}; jr $a3",
            "2:",
            exchange = sym exchange_stacks,
            in("$a0") from,
            in("$a1") to,
        );
    }
}

/// The body of [`switch_context`]. It is a function of its own so that an unwinder, which a
/// profiler's signal can start at any instruction, stops here while the stack is being exchanged.
#[unsafe(naked)]
unsafe extern "C" fn exchange_stacks() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined 1",
        "addi.d $sp, $sp, -32; st.d $a2, $sp, 0; st.d $s8, $sp, 16; st.d $fp, $sp, 24",
        "movfcsr2gr $a3, $fcsr0; st.d $a3, $sp, 8; st.d $sp, $a0, 0",
        "ld.d $sp, $a1, 0; ld.d $tp, $a1, 8",
        "ld.d $a4, $sp, 8; beq $a3, $a4, 3f; movgr2fcsr $fcsr0, $a4",
        "3: ld.d $a2, $sp, 0; ld.d $s8, $sp, 16; ld.d $fp, $sp, 24; addi.d $sp, $sp, 32; jr $a2",
        ".cfi_endproc",
    )
}

/// The outermost frame of a coroutine: unwinders stop here.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn entry_trampoline() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined 1",
        "move $a0, $fp; move $fp, $zero",
        "jirl $ra, $s8, 0",
        "break 0",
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
            "addi.d $sp, $sp, -32; la.pcrel $a2, 2f; st.d $a2, $sp, 0",
            "st.d $s8, $sp, 16; st.d $fp, $sp, 24",
            "st.d $sp, $a0, 0; move $a0, $zero; syscall 0",
            "2: ld.d $s8, $sp, 16; ld.d $fp, $sp, 24; addi.d $sp, $sp, 32",
            in("$a0") stack_pointer,
            in("$a7") libc::SYS_exit,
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
            "syscall 0",
            "bnez $a0, 2f",
            "ld.d $a2, $sp, 0; jr $a2",
            "2:",
            in("$a7") libc::SYS_clone,
            inout("$a0") THREAD_CLONE_FLAGS as isize => result,
            in("$a1") donor.stack_pointer,
            in("$a2") tid,
            in("$a3") is_alive,
            in("$a4") donor.thread_pointer,
            clobber_abi("C"),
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
    // SAFETY: the caller guarantees that the call is valid. The kernel overwrites the temporary registers.
    unsafe {
        asm!(
            "syscall 0",
            in("$a7") number,
            inout("$a0") args[0] => result,
            in("$a1") args[1],
            in("$a2") args[2],
            in("$a3") args[3],
            in("$a4") args[4],
            in("$a5") args[5],
            clobber_abi("C"),
            options(nostack),
        );
    }
    result
}

pub(crate) fn program_counter(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.__pc as usize
}

pub(crate) fn frame_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.__gregs[22] as usize
}

pub(crate) fn stack_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.__gregs[3] as usize
}

/// The link register, which holds the return address until the interrupted function saves it.
pub(crate) fn link_register(context: &mut libc::ucontext_t) -> Option<*mut usize> {
    Some((&raw mut context.uc_mcontext.__gregs[1]).cast())
}

/// The substitute return address of a diverted function. Preserves the integer result, calls
/// `H::on_return`, and returns to the address that it stored.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn return_trampoline<H: ReturnHandler>() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined 1",
        ".skip 4",
        "addi.d $sp, $sp, -16; st.d $a0, $sp, 0; st.d $zero, $sp, 8",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset 1, -8",
        "addi.d $a0, $sp, 8; bl {on_return}",
        "ld.d $a0, $sp, 0; ld.d $ra, $sp, 8; addi.d $sp, $sp, 16",
        ".cfi_def_cfa_offset 0",
        ".cfi_restore 1",
        "ret",
        ".cfi_endproc",
        on_return = sym H::on_return,
    )
}
