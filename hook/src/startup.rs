//! The constructor that runs before `main`: it resolves libc's functions and registers the check
//! that the hooks are linked correctly.

use crate::process::{blocking, fork, loader, thread, thread_state};
use crate::support::symbol::Symbol;
use crate::support::{glibc_fallback, real};
use libc::c_void;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = initialize_hooks;

const SYMBOL_TABLES: &[&[Symbol]] = &[
    &real::SYMBOLS,
    &glibc_fallback::SYMBOLS,
    &blocking::real::SYMBOLS,
    &crate::process::exec::real::SYMBOLS,
    &thread::wrapped::SYMBOLS,
    &thread::translated::SYMBOLS,
    &thread_state::real::SYMBOLS,
    &thread_state::wrapped::SYMBOLS,
    &fork::real::SYMBOLS,
    &crate::io::random::wrapped::SYMBOLS,
    &crate::time::cpu_clock::real::SYMBOLS,
    &crate::signal::mask::real::SYMBOLS,
    &crate::signal::send::real::SYMBOLS,
    &crate::signal::wait::real::SYMBOLS,
    #[cfg(target_pointer_width = "32")]
    &crate::time64::real::SYMBOLS,
];

fn iter_symbols() -> impl Iterator<Item = &'static Symbol> {
    SYMBOL_TABLES.iter().copied().flatten()
}

/// Resolves every symbol eagerly: `dlsym` takes the loader's lock and may allocate, which a hook
/// that is called from a signal handler or an allocator must not do.
extern "C" fn initialize_hooks() {
    for symbol in iter_symbols() {
        symbol.resolve();
    }
    loader::resolve_find_object();
    // SAFETY: no preconditions. It clears the error left by symbols that this glibc lacks.
    unsafe { libc::dlerror() };
    tambour_reactor::register_hook_check(check_symbol_binding);
}

/// Verifies that shared libraries reach the hooks: the loader must bind each name to this object.
fn check_symbol_binding() -> Result<(), String> {
    let own_base = find_object_base(initialize_hooks as *const c_void);
    // The linker exports a hook only if the glibc that it links against has the function, and the
    // program may be running on a newer one.
    for symbol in iter_symbols().filter(|symbol| !symbol.is_optional() && symbol.resolve()) {
        // SAFETY: the name is NUL-terminated.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, symbol.name.as_ptr()) };
        if find_object_base(address) != own_base {
            return Err(format!(
                "the dynamic loader does not bind {:?} to Tambour's hook; link Tambour into the \
                 executable itself, without hiding its symbols",
                symbol.name
            ));
        }
    }
    Ok(())
}

/// The load address of the object that contains `address`.
fn find_object_base(address: *const c_void) -> usize {
    // SAFETY: `Dl_info` is plain data, and `dladdr` does not dereference `address`.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        info.dli_fbase as usize
    }
}
