//! Architecture-specific code: the context switch, the thread pointer, raw system calls and the
//! registers in a signal frame.

mod common;
mod entry_frame;
mod jump;
mod restart;
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "arm", path = "arm.rs")]
#[cfg_attr(target_arch = "loongarch64", path = "loongarch64.rs")]
#[cfg_attr(target_arch = "riscv64", path = "riscv64.rs")]
#[cfg_attr(target_arch = "x86", path = "x86.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod target;

pub(crate) use common::{RETURN_TRAMPOLINE_OFFSET, ReturnHandler, SavedContext};
pub(crate) use entry_frame::build_entry_frame;
pub(crate) use jump::decode_jump_offset;
pub(crate) use restart::{
    SyscallNumberSource, decode_syscall_number, has_syscall_failed_with_eintr, restart_syscall,
};
pub(crate) use target::*;
