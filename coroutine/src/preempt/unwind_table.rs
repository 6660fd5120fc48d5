//! An async-signal-safe reader of DWARF call frame information, for unwinding out of libc.
//!
//! libgcc's unwinder can take a lock and does not report where a return address is stored, so this
//! module reads `.eh_frame` itself. It supports the rules that compilers emit for frames addressed
//! from the stack or frame pointer, and returns `None` for any other.
//!
//! A lookup is a binary search of `.eh_frame_hdr` for the function's frame description entry (FDE).
//! The instructions of its common information entry (CIE), then its own, are interpreted up to the
//! address in question.

use crate::arch;
use std::slice;

/// An object's sorted table of FDEs (`.eh_frame_hdr`).
#[derive(Clone, Copy)]
pub(crate) struct UnwindTable {
    base: usize,
    /// The offsets from `base` of each function and of its FDE.
    rows: &'static [[i32; 2]],
}

/// The layout of a function's stack frame at one of its instructions.
#[derive(Clone, Copy, Default)]
pub(crate) struct FrameLayout {
    pub(crate) function_start: usize,
    pub(crate) function_size: usize,
    /// The caller's stack pointer is this register plus `frame_size`.
    pub(crate) base_register: usize,
    pub(crate) frame_size: usize,
    /// The save slots of these two, relative to the caller's stack pointer; `None` if not saved.
    pub(crate) return_address: Option<isize>,
    pub(crate) frame_pointer: Option<isize>,
}

struct Reader(&'static [u8]);

impl Reader {
    /// # Safety
    /// `address` is that of an entry, which starts with its length, in an object that stays loaded.
    unsafe fn from_entry(address: usize) -> Reader {
        // SAFETY: the caller guarantees that the entry is valid.
        Reader(unsafe {
            slice::from_raw_parts(
                (address + 4) as *const u8,
                *(address as *const u32) as usize,
            )
        })
    }

    fn read_array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (array, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*array)
    }

    fn read_byte(&mut self) -> Option<u8> {
        self.read_array().map(u8::from_ne_bytes)
    }

    fn read_uleb128(&mut self) -> Option<usize> {
        let length = self.0.iter().take(4).position(|byte| byte & 0x80 == 0)? + 1;
        let digits = self.0.split_off(..length)?;
        Some(
            digits
                .iter()
                .rev()
                .fold(0, |value, digit| value << 7 | usize::from(digit & 0x7f)),
        )
    }

    fn skip_augmentation(&mut self) -> Option<()> {
        let length = self.read_uleb128()?;
        self.0.split_off(..length).map(drop)
    }
}

impl UnwindTable {
    /// # Safety
    /// `base` is the address of an `.eh_frame_hdr` section, in an object that stays loaded.
    pub(crate) unsafe fn from_header(base: usize) -> Option<UnwindTable> {
        /// The version and the three encodings that linkers write.
        const EXPECTED_HEADER: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
        // SAFETY: with these encodings, a pointer, a count and the rows follow.
        unsafe {
            (*(base as *const [u8; 4]) == EXPECTED_HEADER).then(|| {
                let row_count = *((base + 8) as *const u32);
                UnwindTable {
                    base,
                    rows: slice::from_raw_parts((base + 12) as *const _, row_count as usize),
                }
            })
        }
    }

    pub(crate) fn find_frame_layout(&self, address: usize) -> Option<FrameLayout> {
        let to_address = |offset: i32| self.base.wrapping_add_signed(offset as isize);
        let row = self
            .rows
            .partition_point(|row| to_address(row[0]) <= address)
            .checked_sub(1)?;
        let [function, entry] = self.rows[row].map(to_address);
        // SAFETY: the table points to FDEs.
        let mut fde = unsafe { Reader::from_entry(entry) };
        let [cie_offset, start, size] =
            [fde.read_array()?, fde.read_array()?, fde.read_array()?].map(i32::from_ne_bytes);
        // A matching start address confirms the encoding.
        if (entry + 8).wrapping_add_signed(start as isize) != function
            || address - function >= size as usize
        {
            return None;
        }
        fde.skip_augmentation()?;

        // SAFETY: an FDE points back to its CIE.
        let mut cie = unsafe { Reader::from_entry(entry + 4 - cie_offset as usize) };
        // No personality routine: nothing expects an exception to pass through.
        // Version 3 differs only for register numbers above 127.
        if !matches!(cie.read_array::<8>()?[4..], [1 | 3, b'z', b'R', 0]) {
            return None;
        }
        let mut interpreter = Interpreter {
            code_alignment: cie.read_uleb128()?,
            // A one-byte signed LEB128.
            data_alignment: isize::from((cie.read_byte()? << 1) as i8 >> 1),
            return_register: cie.read_byte()?.into(),
            frame: FrameLayout {
                function_start: function,
                function_size: size as usize,
                ..FrameLayout::default()
            },
        };
        cie.skip_augmentation()?;
        interpreter.execute(cie, 0)?;
        interpreter.execute(fde, address - function)?;
        Some(interpreter.frame)
    }
}

struct Interpreter {
    code_alignment: usize,
    data_alignment: isize,
    return_register: usize,
    frame: FrameLayout,
}

impl Interpreter {
    fn set_register_rule(
        &mut self,
        register: usize,
        return_address: Option<isize>,
        frame_pointer: Option<isize>,
    ) {
        if register == self.return_register {
            self.frame.return_address = return_address;
        } else if register == arch::DWARF_FRAME_POINTER {
            self.frame.frame_pointer = frame_pointer;
        }
    }

    /// Executes DWARF call frame instructions, up to `offset` bytes into the function.
    fn execute(&mut self, mut program: Reader, mut offset: usize) -> Option<()> {
        let (initial, mut remembered) = (self.frame, None);
        while let Some(operation) = program.read_byte() {
            let (operand, mut advance) = (usize::from(operation & 0x3f), 0);
            match operation {
                0x00 => {}
                0x40..0x80 => advance = operand,
                0x02 => advance = program.read_byte()?.into(),
                0x03 => advance = u16::from_ne_bytes(program.read_array()?).into(),
                0x04 => advance = u32::from_ne_bytes(program.read_array()?) as usize,
                // A register is saved, or restored.
                0x80..0xc0 => {
                    let saved = Some(program.read_uleb128()? as isize * self.data_alignment);
                    self.set_register_rule(operand, saved, saved);
                }
                0xc0.. => {
                    self.set_register_rule(operand, initial.return_address, initial.frame_pointer)
                }
                0x0a if remembered.is_none() => remembered = Some(self.frame),
                0x0b => self.frame = remembered.take()?,
                // The frame's base register and size, or either alone.
                0x0c => {
                    (self.frame.base_register, self.frame.frame_size) =
                        (program.read_uleb128()?, program.read_uleb128()?)
                }
                0x0d => self.frame.base_register = program.read_uleb128()?,
                0x0e => self.frame.frame_size = program.read_uleb128()?,
                _ => return None,
            }
            let Some(remaining) = offset.checked_sub(advance * self.code_alignment) else {
                break;
            };
            offset = remaining;
        }
        Some(())
    }
}
