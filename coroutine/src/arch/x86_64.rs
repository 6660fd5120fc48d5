//! x86-64. A suspended context has this frame at its stack pointer; the compiler saves the rest.
//!
//! ```text
//! +24  rbp
//! +16  rbx
//! +8   MXCSR (4 bytes), x87 control word (2): rounding modes belong to a thread
//! +0   resume address
//! ```

use super::common::{ReturnHandler, SavedContext, THREAD_CLONE_FLAGS};
use std::arch::{asm, naked_asm};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Whether user code may write the FS base; if not, each switch calls `arch_prctl`.
static HAS_FSGSBASE: AtomicBool = AtomicBool::new(false);
const ARCH_SET_FS: usize = 0x1002;
pub(super) const DEFAULT_FLOAT_CONTROL: usize = 0x037f_0000_1f80;

pub(crate) fn detect_features(is_disabled: fn(&str) -> bool) {
    // SAFETY: `getauxval` has no preconditions.
    let is_supported = unsafe { libc::getauxval(libc::AT_HWCAP2) } & 2 != 0;
    HAS_FSGSBASE.store(is_supported && !is_disabled("fsgsbase"), Relaxed);
}

pub(crate) fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the control block's own address in its first word.
    unsafe { asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Sets the thread pointer to r13; the flag is in r14. Clobbers rax, rcx, rdi, rsi and r11.
macro_rules! load_thread_pointer {
    () => {
        "test r14, r14; jz 4f; wrfsbase r13; jmp 5f
         4: mov eax, {arch_prctl}; mov edi, {set_fs}; mov rsi, r13; syscall
         5:"
    };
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
                        load_thread_pointer!(),
            "mov rdi, r15; call rdx",
            "mov r13, r12",
            load_thread_pointer!(),
            arch_prctl = const libc::SYS_arch_prctl,
            set_fs = const ARCH_SET_FS,
            in("rdx") function,
            in("r12") thread_pointer(),
            inout("r13") pointer => _,
            in("r14") usize::from(HAS_FSGSBASE.load(Relaxed)),
            in("r15") argument,
            clobber_abi("C"),
        );
    }
}

/// Saves the caller's context in `from`, and resumes `to` with its thread pointer.
///
/// # Safety
/// `to` is suspended and is resumed only once; both contexts are inside a critical section.
#[inline(always)]
pub(crate) unsafe fn switch_context(from: *mut SavedContext, to: *const SavedContext) {
    // SAFETY: every register is saved in the frame or declared clobbered.
    unsafe {
        asm!(
            "lea rax, [rip + 2f]; jmp {exchange}",
            "2:",
            exchange = sym exchange_stacks,
            in("r8") from,
            in("r9") to,
            out("r12") _,
            out("r13") _,
            inout("r14") usize::from(HAS_FSGSBASE.load(Relaxed)) => _,
            out("r15") _,
            clobber_abi("C"),
        );
    }
}

/// The body of [`switch_context`]. It is a function of its own so that an unwinder, which a
/// profiler's signal can start at any instruction, stops here while the stack is being exchanged.
#[unsafe(naked)]
unsafe extern "C" fn exchange_stacks() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined rip",
        "push rbp; push rbx; push 0; stmxcsr [rsp]; fnstcw [rsp + 4]",
        "mov r12, [rsp]; push rax",
        "mov [r8], rsp",
        "mov r13, [r9 + 8]; mov rsp, [r9]",
        load_thread_pointer!(),
        "cmp r12, [rsp + 8]; je 3f; ldmxcsr [rsp + 8]; fldcw [rsp + 12]",
        "3: pop rax; pop rbx; pop rbx; pop rbp; jmp rax",
        ".cfi_endproc",
        arch_prctl = const libc::SYS_arch_prctl,
        set_fs = const ARCH_SET_FS,
    )
}

/// The outermost frame of a coroutine: unwinders stop here.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn entry_trampoline() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined rip",
        "mov rdi, rbp; xor ebp, ebp",
        "call rbx",
        "ud2",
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
        asm!(
            "push rbp; push rbx; lea rax, [rip + 2f]; push rax",
            "mov [rdi], rsp",
            "mov eax, {exit}; xor edi, edi; syscall",
            "2: pop rbx; pop rbp",
            exit = const libc::SYS_exit,
            in("rdi") stack_pointer,
            out("r12") _,
            out("r13") _,
            out("r14") _,
            out("r15") _,
            clobber_abi("C"),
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
            "syscall",
            "test rax, rax; jnz 2f",
            "pop rax; jmp rax",
            "2:",
            inout("rax") libc::SYS_clone as isize => result,
            in("rdi") THREAD_CLONE_FLAGS as usize,
            in("rsi") donor.stack_pointer,
            in("rdx") tid,
            in("r10") is_alive,
            in("r8") donor.thread_pointer,
            out("rcx") _,
            out("r11") _,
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
            "syscall",
            inout("rax") number as isize => result,
            in("rdi") args[0],
            in("rsi") args[1],
            in("rdx") args[2],
            in("r10") args[3],
            in("r8") args[4],
            in("r9") args[5],
            out("rcx") _,
            out("r11") _,
            options(nostack),
        );
    }
    result
}

pub(crate) fn program_counter(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.gregs[libc::REG_RIP as usize] as usize
}

pub(crate) fn frame_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.gregs[libc::REG_RBP as usize] as usize
}

pub(crate) fn stack_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.gregs[libc::REG_RSP as usize] as usize
}

pub(crate) const DWARF_STACK_POINTER: usize = 7;
pub(crate) const DWARF_FRAME_POINTER: usize = 6;

/// This architecture has no link register: a return address is always on the stack.
pub(crate) fn link_register(_: &mut libc::ucontext_t) -> Option<*mut usize> {
    None
}

/// The substitute return address of a diverted function. Preserves the integer result, calls
/// `H::on_return`, and returns to the address that it stored.
#[unsafe(naked)]
pub(crate) unsafe extern "C" fn return_trampoline<H: ReturnHandler>() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined rip",
        ".skip 4",
        "push 0; push rax",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rip, -8",
        "lea rdi, [rsp + 8]; call {on_return}",
        "pop rax",
        ".cfi_def_cfa_offset 8",
        "ret",
        ".cfi_endproc",
        on_return = sym H::on_return,
    )
}
