//! Signal masks in the kernel's representation: one bit for each of 64 signals.

/// The bit of `signal` in a signal mask.
pub const fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

/// Every signal except the two that glibc reserves, which no thread may block.
pub const ALL_SIGNALS: u64 = !(signal_bit(32) | signal_bit(33));

/// [`ALL_SIGNALS`] as the kernel stores it.
pub const BLOCKABLE_SIGNALS: u64 =
    ALL_SIGNALS & !(signal_bit(libc::SIGKILL) | signal_bit(libc::SIGSTOP));

/// The mask after `sigprocmask(how, signals)` on a thread that had `previous_mask`.
pub const fn compute_mask(how: i32, previous_mask: u64, signals: u64) -> u64 {
    match how {
        libc::SIG_BLOCK => previous_mask | signals,
        libc::SIG_UNBLOCK => previous_mask & !signals,
        _ => signals,
    }
}
