//! Restarting a system call from a signal handler. It is possible only on x86-64: on the other
//! architectures the result overwrites the first argument, or no register identifies the state.

/// Whether `frame` interrupted a system call, which the kernel failed with `EINTR`.
pub(crate) fn has_syscall_failed_with_eintr(_frame: &libc::ucontext_t) -> bool {
    cfg_select! {
        target_arch = "x86_64" => {
            let get_register = |index: i32| _frame.uc_mcontext.gregs[index as usize];
            // The `syscall` instruction copies its return address to rcx.
            get_register(libc::REG_RAX) == -i64::from(libc::EINTR)
                && get_register(libc::REG_RCX) == get_register(libc::REG_RIP)
        }
        _ => false,
    }
}

/// Makes `frame` execute its system call instruction again, with `number`.
pub(crate) fn restart_syscall(_frame: &mut libc::ucontext_t, _number: libc::c_long) {
    #[cfg(target_arch = "x86_64")]
    {
        _frame.uc_mcontext.gregs[libc::REG_RAX as usize] = _number;
        _frame.uc_mcontext.gregs[libc::REG_RIP as usize] -= 2;
    }
}

/// Where the code before a `syscall` instruction takes the call's number from.
#[derive(Debug, PartialEq)]
pub(crate) enum SyscallNumberSource {
    Constant(libc::c_long),
    /// The word at this offset from the stack pointer, as in unoptimized code.
    StackSlot(usize),
}

/// Decodes the last write to rax in `code`, which ends with a `syscall` instruction. The bytes are
/// read backwards without knowing instruction boundaries, so any that could be another write to rax,
/// or the end of another function, give `None`.
pub(crate) fn decode_syscall_number(code: &[u8]) -> Option<SyscallNumberSource> {
    use SyscallNumberSource::{Constant, StackSlot};
    const SYSCALL: [u8; 2] = [0x0f, 0x05];
    let code = code
        .strip_suffix(&SYSCALL)
        .filter(|_| cfg!(target_arch = "x86_64"))?;
    match *code {
        // `mov rax, [rsp + offset]`
        [.., 0x48, 0x8b, 0x04, 0x24] => return Some(StackSlot(0)),
        [.., 0x48, 0x8b, 0x44, 0x24, offset @ ..0x80] => return Some(StackSlot(offset.into())),
        [.., 0x48, 0x8b, 0x84, 0x24, offset, 0, 0, 0] => return Some(StackSlot(offset.into())),
        _ => {}
    }
    (0..code.len()).rev().find_map(|start| {
        let has_prefix = |prefixes: &[u8]| start > 0 && prefixes.contains(&code[start - 1]);
        // These REX prefixes turn rax into r8, in the `rm` field or in the `reg` field.
        let is_rm_extended = has_prefix(&[0x41, 0x45, 0x49, 0x4d]);
        let is_reg_extended = has_prefix(&[0x44, 0x45, 0x4c, 0x4d]);
        match code[start..] {
            // `mov eax, imm32`. Zero and one are too common to identify `read` and `write`.
            [0xb8, low, high @ 0..=1, 0, 0, ..] if !is_rm_extended => {
                let number = u16::from_le_bytes([low, high]);
                Some((number > 1).then(|| Constant(number.into())))
            }
            // `mov` or `xor` from a register, and `mov` or `lea` from memory.
            [0x89 | 0x31, operands, ..] if operands & 0xc7 == 0xc0 && !is_rm_extended => Some(None),
            [0x8b | 0x8d, operands, ..] if operands & 0x38 == 0 && !is_reg_extended => Some(None),
            // Another system call, or a `ret` with its padding.
            [0x0f, 0x05, ..] | [0xc3, 0xcc | 0x90 | 0x66 | 0x0f, ..] => Some(None),
            _ => None,
        }
    })?
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::SyscallNumberSource::{Constant, StackSlot};
    use super::decode_syscall_number;

    #[test]
    fn only_the_last_write_to_rax_gives_the_number() {
        let decode = |instructions: &[&[u8]]| {
            decode_syscall_number(&[&instructions.concat()[..], &[0x0f, 0x05]].concat())
        };
        let load_constant: &[u8] = &[0xb8, 0x0f, 0x01, 0, 0];
        let (load_r8d, clear_r8d): (&[u8], &[u8]) =
            (&[0x41, 0xb8, 8, 0, 0, 0], &[0x45, 0x31, 0xc0]);
        assert_eq!(
            decode(&[load_constant, load_r8d, clear_r8d]),
            Some(Constant(271))
        );
        assert_eq!(
            decode(&[load_constant, &[0x48, 0x8b, 0x44, 0x24, 0x18]]),
            Some(StackSlot(0x18))
        );
        // `mov rax, rdi`, `xor eax, eax`, `mov eax, [rbx]`, `ret` and `mov eax, 1`.
        let overwrites: [&[u8]; 5] = [
            &[0x48, 0x89, 0xf8],
            &[0x31, 0xc0],
            &[0x8b, 0x03],
            &[0xc3, 0xcc],
            &[0xb8, 1, 0, 0, 0],
        ];
        for overwrite in overwrites {
            assert_eq!(
                decode(&[load_constant, overwrite, load_r8d]),
                None,
                "{overwrite:x?}"
            );
        }
    }
}
