//! Decoding the direct jumps with which compilers make tail calls.

/// If `code` starts with a direct jump, returns the jump's target relative to the start of `code`.
/// `code` need not start at an instruction boundary, so the caller must validate the target.
pub(crate) fn decode_jump_offset(code: &[u8]) -> Option<isize> {
    let read_word = |offset: usize| Some(i32::from_le_bytes(*code.get(offset..)?.first_chunk()?));
    let offset = if cfg!(any(target_arch = "x86", target_arch = "x86_64")) {
        match *code {
            [0xeb, displacement, ..] => i32::from(displacement as i8) + 2,
            [0xe9, ..] => read_word(1)?.checked_add(5)?,
            [0x0f, 0x80..=0x8f, ..] => read_word(2)?.checked_add(6)?,
            _ => return None,
        }
    } else if cfg!(target_arch = "aarch64") {
        // `b`
        let word = read_word(0).filter(|word| word >> 26 == 0b00_0101)?;
        word << 6 >> 4
    } else if cfg!(target_arch = "loongarch64") {
        // `b`, with the high 10 bits of its offset in the low bits.
        let word = read_word(0).filter(|word| word >> 26 == 0b01_0100)?;
        (word << 22 >> 6 | word >> 10 & 0xffff) << 2
    } else if cfg!(target_arch = "riscv64") {
        let halfword = i16::from_le_bytes(*code.first_chunk()?).into();
        decode_riscv_jump_offset(read_word(0).unwrap_or(halfword), read_word(4))?
    } else {
        // 32-bit ARM has no DWARF unwind tables, so no call is diverted there.
        return None;
    };
    Some(offset as isize)
}

fn decode_riscv_jump_offset(word: i32, next_word: Option<i32>) -> Option<i32> {
    // Moves `length` bits of the instruction from position `source` to position `destination`.
    let field = |source: u32, length: u32, destination: u32| {
        (word >> source & ((1 << length) - 1)) << destination
    };
    if word & 0xe003 == 0xa001 {
        // `c.j`
        let low_bits = field(11, 1, 4) | field(9, 2, 8) | field(8, 1, 10) | field(7, 1, 6);
        Some(word << 19 >> 31 << 11 | low_bits | field(6, 1, 7) | field(3, 3, 1) | field(2, 1, 5))
    } else if word & 0xfff == 0x06f {
        // `jal zero`
        Some(word >> 31 << 20 | field(21, 10, 1) | field(20, 1, 11) | field(12, 8, 12))
    } else if word & 0xfff == 0x317 {
        // `auipc t1`, then `jalr zero, t1`
        let jalr = next_word.filter(|jalr| jalr & 0xf_ffff == 0x3_0067)?;
        (word & !0xfff).checked_add(jalr >> 20)
    } else {
        None
    }
}
