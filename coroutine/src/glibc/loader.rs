//! Detecting that a coroutine holds one of the dynamic loader's locks.
//!
//! The loader runs other code under them: IFUNC resolvers, constructors, a program's own `malloc`.
//! `pthread_create` needs one of those locks, so if their holder were preempted, no thread could be
//! started to resume it. Each lock records its owner's thread id, and no other word of
//! `_rtld_global` is likely to equal a synthetic id, so the structure is scanned without knowing its
//! layout. A false match only refuses a preemption.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::{mem, ptr, slice};

#[cfg(target_pointer_width = "32")]
type ElfSymbol = libc::Elf32_Sym;
#[cfg(target_pointer_width = "64")]
type ElfSymbol = libc::Elf64_Sym;

static LOADER_STATE: OnceLock<&[AtomicI32]> = OnceLock::new();

pub(crate) fn locate_loader_state() {
    const RTLD_DL_SYMENT: i32 = 1;
    // SAFETY: the loader describes its own symbol, which is aligned and lives as long as the process.
    unsafe {
        let state = libc::dlsym(libc::RTLD_DEFAULT, c"_rtld_global".as_ptr());
        let (mut object, mut symbol) = (mem::zeroed(), ptr::null_mut());
        libc::dladdr1(state, &mut object, &mut symbol, RTLD_DL_SYMENT);
        if let Some(symbol) = symbol.cast::<ElfSymbol>().as_ref() {
            let word_count = symbol.st_size as usize / size_of::<i32>();
            let _ = LOADER_STATE.set(slice::from_raw_parts(state.cast(), word_count));
        }
    }
}

pub(crate) fn is_locked_by(tid: i32) -> bool {
    LOADER_STATE
        .get()
        .is_some_and(|state| state.iter().any(|word| word.load(Relaxed) == tid))
}
