//! Lookup of libc's own definitions, and the macros that declare them.

use libc::{RTLD_NEXT, c_void, dlsym, dlvsym};
use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Before glibc 2.36, `dlsym` returns the obsolete version of a function that has two. These are
/// the current versions, by name prefix. Not every architecture has each.
const SYMBOL_VERSIONS: [(&[u8], &CStr); 12] = [
    (b"pthread_cond_", c"GLIBC_2.3.2"),
    (b"pthread_getaffinity", c"GLIBC_2.3.4"),
    (b"pthread_setaffinity", c"GLIBC_2.3.4"),
    (b"pthread_create", c"GLIBC_2.1"),
    (b"sched_getaffinity", c"GLIBC_2.3.4"),
    (b"sched_setaffinity", c"GLIBC_2.3.4"),
    (b"timer_create", c"GLIBC_2.3.3"),
    (b"sem_", c"GLIBC_2.1"),
    (b"fclose", c"GLIBC_2.1"),
    (b"pclose", c"GLIBC_2.1"),
    (b"getpw", c"GLIBC_2.1.2"),
    (b"posix_spawn", c"GLIBC_2.15"),
];

/// One of libc's functions, resolved by name.
pub struct Symbol {
    pub name: &'static CStr,
    address: AtomicPtr<c_void>,
    /// Returns the address to use if this glibc lacks the function.
    find_fallback: Option<fn() -> *mut c_void>,
}

impl Symbol {
    pub const fn new(name_with_nul: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name_with_nul.as_bytes()) else {
            panic!("`name_with_nul` must end with its only NUL");
        };
        Self {
            name,
            address: AtomicPtr::new(ptr::null_mut()),
            find_fallback: None,
        }
    }

    pub const fn with_fallback(mut self, find_fallback: fn() -> *mut c_void) -> Self {
        self.find_fallback = Some(find_fallback);
        self
    }

    /// Whether some supported glibc lacks the function.
    pub fn is_optional(&self) -> bool {
        self.find_fallback.is_some()
    }

    /// Caches the address of the function or of its fallback. Returns whether glibc defines it.
    pub fn resolve(&self) -> bool {
        let name = self.name;
        let version = SYMBOL_VERSIONS
            .iter()
            .find(|(prefix, _)| name.to_bytes().starts_with(prefix));
        let is_defined = |address: &*mut c_void| !address.is_null();
        // SAFETY: both strings are NUL-terminated.
        let libc_address = unsafe {
            version
                .map(|(_, version)| dlvsym(RTLD_NEXT, name.as_ptr(), version.as_ptr()))
                .filter(is_defined)
                .or_else(|| Some(dlsym(RTLD_NEXT, name.as_ptr())).filter(is_defined))
        };
        if let Some(address) = libc_address.or_else(|| Some(self.find_fallback?())) {
            self.address.store(address, Relaxed);
        }
        libc_address.is_some()
    }

    #[inline(always)]
    pub fn get_address(&self) -> *mut c_void {
        let address = self.address.load(Relaxed);
        if address.is_null() {
            return self.resolve_or_abort();
        }
        address
    }

    /// Constructors of shared libraries call hooks before this crate's constructor has run.
    #[cold]
    fn resolve_or_abort(&self) -> *mut c_void {
        self.resolve();
        let address = self.address.load(Relaxed);
        if address.is_null() {
            let name = self.name;
            eprintln!("tambour: the program called {name:?}, which needs a newer glibc");
            std::process::abort();
        }
        address
    }
}

/// Declares `SYMBOLS`, and for each signature a function that returns libc's definition. The
/// expression after `=` is a function of the same signature, for a glibc that lacks the symbol.
macro_rules! declare_real_functions {
    ($($name:ident $parameters:tt -> $result:ty $(= $fallback:expr)?;)*) => {
        #[allow(non_camel_case_types)]
        enum SymbolIndex { $($name),* }

        pub static SYMBOLS: [$crate::support::symbol::Symbol; [$(SymbolIndex::$name),*].len()] = [$(
            $crate::support::symbol::Symbol::new(concat!(stringify!($name), "\0"))
                $(.with_fallback(|| $fallback as *mut libc::c_void))?
        ),*];

        $(#[inline(always)]
        pub fn $name() -> unsafe extern "C-unwind" fn $parameters -> $result {
            let address = SYMBOLS[SymbolIndex::$name as usize].get_address();
            type Function = unsafe extern "C-unwind" fn $parameters -> $result;
            // SAFETY: `address` is that of a function with this signature.
            unsafe { std::mem::transmute::<*mut libc::c_void, Function>(address) }
        })*
    };
}
pub(crate) use declare_real_functions;

/// Defines hooks that only wrap the real call. Each signature follows its wrapper, a function of
/// the call's name and of a closure that makes the call. The real functions go in module `$table`.
macro_rules! define_wrapper_hooks {
    ($table:ident: $($wrapper:ident fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        pub mod $table {
            use super::*;
            $crate::support::symbol::declare_real_functions! { $($name($($type),*) -> $result;)* }
        }

        $(#[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
            // SAFETY: forwards the caller's arguments.
            $wrapper(stringify!($name), || unsafe { $table::$name()($($argument),*) })
        })*
    };
}
pub(crate) use define_wrapper_hooks;
