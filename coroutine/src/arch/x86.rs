//! 32-bit x86. A suspended context has this frame at its stack pointer; the compiler saves the rest.
//!
//! ```text
//! +12  ebp
//! +8   esi
//! +4   MXCSR (low half), x87 control word (high half): rounding modes belong to a thread
//! +0   resume address
//! ```
//!
//! The thread pointer is the base of the segment in `gs`, which only the kernel can change. So each
//! switch is a system call.

use super::common::{ReturnHandler, SavedContext, THREAD_CLONE_FLAGS};
use std::arch::{asm, naked_asm};

pub(super) const DEFAULT_FLOAT_CONTROL: usize = 0x037f_1f80;
/// The last two words of the kernel's `user_desc`, as glibc fills them in: 4 GiB of 32-bit data.
const SEGMENT_LIMIT: usize = 0xf_ffff;
const SEGMENT_FLAGS: usize = 0x51;

pub(crate) const DWARF_STACK_POINTER: usize = 4;
pub(crate) const DWARF_FRAME_POINTER: usize = 5;

pub(crate) fn detect_features(_is_disabled: fn(&str) -> bool) {}

pub(crate) fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: the ABI keeps the control block's own address in its first word.
    unsafe { asm!("mov {}, gs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

/// Pushes the four words that describe a segment at eax, for the slot that `gs` selects.
macro_rules! push_segment {
    () => {
        "push {flags}; push {limit}; push eax; mov eax, gs; movzx eax, ax; shr eax, 3; push eax"
    };
}

/// Sets the thread pointer to eax. Clobbers eax and ebx.
macro_rules! load_thread_pointer {
    () => {
        concat!(
            push_segment!(),
            "; mov ebx, esp; mov eax, {set_thread_area}; int 0x80",
            "; mov eax, gs; mov gs, eax; add esp, 16"
        )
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
        ".cfi_startproc",
        ".cfi_undefined eip",
        "push ebx; push edi; mov edi, gs:0; mov eax, [esp + 12]",
        load_thread_pointer!(),
        "push dword ptr [esp + 20]; call dword ptr [esp + 20]; add esp, 4",
        "mov eax, edi",
        load_thread_pointer!(),
        "pop edi; pop ebx; ret",
        ".cfi_endproc",
        flags = const SEGMENT_FLAGS,
        limit = const SEGMENT_LIMIT,
        set_thread_area = const libc::SYS_set_thread_area,
    )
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
            "call {exchange}",
            exchange = sym exchange_stacks,
            in("ecx") from,
            in("edx") to,
            out("ebx") _,
            out("edi") _,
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
        ".cfi_undefined eip",
        "pop eax; push ebp; push esi; push 0; stmxcsr [esp]; fnstcw [esp + 2]; push eax",
        "mov [ecx], esp",
        "mov esp, [edx]; mov eax, [edx + 4]",
        load_thread_pointer!(),
        "fldcw [esp + 6]; mov word ptr [esp + 6], 0; ldmxcsr [esp + 4]",
        "pop eax; pop esi; pop esi; pop ebp; push eax; ret",
        ".cfi_endproc",
        flags = const SEGMENT_FLAGS,
        limit = const SEGMENT_LIMIT,
        set_thread_area = const libc::SYS_set_thread_area,
    )
}

/// The outermost frame of a coroutine: unwinders stop here.
#[unsafe(naked)]
pub(super) unsafe extern "C" fn entry_trampoline() {
    naked_asm!(
        ".cfi_startproc",
        ".cfi_undefined eip",
        "sub esp, 12; push ebp; xor ebp, ebp",
        "call esi",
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
            "push ebp; push esi; call 2f",
            "pop esi; pop ebp; jmp 3f",
            "2: mov [ecx], esp",
            "mov eax, {exit}; xor ebx, ebx; int 0x80",
            "3:",
            exit = const libc::SYS_exit,
            in("ecx") stack_pointer,
            out("ebx") _,
            out("edi") _,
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
            "push esi",
            push_segment!(),
            "mov esi, esp; mov eax, {clone}; int 0x80",
            "test eax, eax; jnz 2f",
            "ret",
            "2: add esp, 16; pop esi",
            flags = const SEGMENT_FLAGS,
            limit = const SEGMENT_LIMIT,
            clone = const libc::SYS_clone,
            inout("eax") donor.thread_pointer => result,
            in("ebx") THREAD_CLONE_FLAGS,
            in("ecx") donor.stack_pointer,
            in("edx") tid,
            in("edi") is_alive,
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
    // SAFETY: the caller guarantees that the call is valid.
    unsafe { enter_kernel(number, &args) }
}

/// A separate function, since the arguments occupy every register and a profiler must still unwind.
#[unsafe(naked)]
unsafe extern "C" fn enter_kernel(number: libc::c_long, args: &[usize; 6]) -> isize {
    naked_asm!(
        ".cfi_startproc",
        ".irp register, ebx, esi, edi, ebp",
        r"push \register; .cfi_adjust_cfa_offset 4; .cfi_rel_offset \register, 0",
        ".endr",
        "mov eax, [esp + 24]",
        "mov ebx, [eax]; mov ecx, [eax + 4]; mov edx, [eax + 8]",
        "mov esi, [eax + 12]; mov edi, [eax + 16]; mov ebp, [eax + 20]",
        "mov eax, [esp + 20]; int 0x80",
        ".irp register, ebp, edi, esi, ebx",
        r"pop \register; .cfi_adjust_cfa_offset -4; .cfi_restore \register",
        ".endr",
        "ret",
        ".cfi_endproc",
    )
}

pub(crate) fn program_counter(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.gregs[libc::REG_EIP as usize] as usize
}

pub(crate) fn frame_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.gregs[libc::REG_EBP as usize] as usize
}

pub(crate) fn stack_pointer(context: &libc::ucontext_t) -> usize {
    context.uc_mcontext.gregs[libc::REG_ESP as usize] as usize
}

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
        ".cfi_undefined eip",
        ".skip 4",
        "push 0; push eax; lea eax, [esp + 4]; push eax; push eax",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset eip, -4",
        "call {on_return}",
        "mov eax, [esp + 8]; add esp, 12",
        ".cfi_def_cfa_offset 4",
        "ret",
        ".cfi_endproc",
        on_return = sym H::on_return,
    )
}
