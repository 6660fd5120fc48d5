//! The entry points of `vfork` and the variadic hooks, in assembly for each architecture.
//!
//! Every supported architecture passes variadic integers exactly as named ones, so each entry point
//! jumps to a function of fixed arity. The jump also keeps link-time optimization from seeing one
//! symbol with two signatures. Where arguments are on the stack they are copied instead, because a
//! function may overwrite its stack arguments and the caller may have passed fewer.
//!
//! Rust's C-variadic definitions would replace those, but the compiler that checks the other
//! architectures (see `docs/platforms.md`) cannot build them.

use std::arch::naked_asm;

macro_rules! define_variadic_hooks {
    ($($name:ident => $target:path,)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            naked_asm!("jmp {}", sym $target);
            // `hint 34` is `bti c`, which the compiler does not add to a naked function.
            #[cfg(target_arch = "aarch64")]
            naked_asm!("hint 34; b {}", sym $target);
            #[cfg(target_arch = "riscv64")]
            naked_asm!("tail {}", sym $target);
            #[cfg(target_arch = "loongarch64")]
            naked_asm!("b {}", sym $target);
            #[cfg(target_arch = "x86")]
            naked_asm!(
                ".cfi_startproc",
                ".rept 7\n push dword ptr [esp + 28]; .cfi_adjust_cfa_offset 4\n .endr",
                "call {}; add esp, 28; .cfi_def_cfa_offset 4; ret",
                ".cfi_endproc",
                sym $target
            );
            #[cfg(target_arch = "arm")]
            naked_asm!(
                ".fnstart; .save {{lr}}; push {{lr}}; .pad #12",
                ".rept 3\n ldr r12, [sp, #12]; push {{r12}}\n .endr",
                "bl {}; add sp, sp, #12; pop {{pc}}",
                ".fnend",
                sym $target
            );
        }
    )*};
}

define_variadic_hooks! {
    clone => crate::process::fork::clone,
    prctl => crate::process::thread_state::prctl,
    ptrace => crate::process::thread_state::ptrace,
    fcntl => crate::io::fd_tracking::fcntl,
    fcntl64 => crate::io::fd_tracking::fcntl64,
    ioctl => crate::io::fd_tracking::ioctl,
    syscall => crate::syscall::syscall,
}

#[cfg(target_pointer_width = "32")]
define_variadic_hooks! {
    __fcntl_time64 => crate::io::fd_tracking::fcntl64,
    __prctl_time64 => crate::process::thread_state::prctl,
    __ioctl_time64 => crate::io::fd_tracking::ioctl,
}

/// Calls `begin_vfork` with the return address, then the function that it returns, then `end_vfork`
/// with the result, and returns to the address that it returns. Nothing stays on the stack across
/// the real call.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn vfork() {
    macro_rules! define_body {
        ($($instructions:literal),*) => {
            naked_asm!(
                $($instructions,)*
                begin = sym crate::process::fork::begin_vfork,
                end = sym crate::process::fork::end_vfork,
            )
        };
    }
    #[cfg(target_arch = "x86_64")]
    define_body!(
        "pop rdi; call {begin}; call rax",
        "push rax; push rax; mov edi, eax; call {end}",
        "mov [rsp + 8], rax; pop rax; ret"
    );
    #[cfg(target_arch = "x86")]
    define_body!(
        "pop eax; sub esp, 12; push eax; call {begin}; add esp, 16; call eax",
        "sub esp, 8; push eax; push eax; call {end}",
        "mov [esp + 12], eax; mov eax, [esp + 4]; add esp, 12; ret"
    );
    #[cfg(target_arch = "aarch64")]
    define_body!(
        "hint 34; mov x0, x30; bl {begin}; blr x0",
        "str x0, [sp, -16]!; bl {end}",
        "mov x30, x0; ldr x0, [sp], 16; ret"
    );
    #[cfg(target_arch = "arm")]
    define_body!(
        "mov r0, lr; bl {begin}; blx r0",
        "push {{r0, r1}}; bl {end}",
        "mov lr, r0; pop {{r0, r1}}; bx lr"
    );
    #[cfg(target_arch = "riscv64")]
    define_body!(
        "mv a0, ra; call {begin}; jalr a0",
        "addi sp, sp, -16; sd a0, 0(sp); call {end}",
        "mv ra, a0; ld a0, 0(sp); addi sp, sp, 16; ret"
    );
    #[cfg(target_arch = "loongarch64")]
    define_body!(
        "move $a0, $ra; bl {begin}; jirl $ra, $a0, 0",
        "addi.d $sp, $sp, -16; st.d $a0, $sp, 0; bl {end}",
        "move $ra, $a0; ld.d $a0, $sp, 0; addi.d $sp, $sp, 16; ret"
    );
}
