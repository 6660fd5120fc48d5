//! The initial stack frame of a coroutine.

use super::target::{DEFAULT_FLOAT_CONTROL, entry_trampoline};

/// Builds a frame below `stack_top` that calls `entry(argument)` when it is switched to, and
/// returns its stack pointer. On every architecture a suspended context starts with four words,
/// of which the last two carry `entry` and `argument`.
///
/// # Safety
/// The 48 bytes below `stack_top` are unused stack.
pub(crate) unsafe fn build_entry_frame(
    stack_top: usize,
    entry: extern "C" fn(usize) -> !,
    argument: usize,
) -> usize {
    let frame = (stack_top & !15) - size_of::<[usize; 4]>();
    let words = [
        entry_trampoline as *const () as usize,
        DEFAULT_FLOAT_CONTROL,
        entry as usize,
        argument,
    ];
    // SAFETY: the caller guarantees that the memory is writable and unused.
    unsafe { (frame as *mut [usize; 4]).write(words) };
    frame
}
