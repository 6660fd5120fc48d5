//! `dl_iterate_phdr`, whose callbacks should not run under the dynamic loader's lock.
//!
//! A callback that allocates or prints may wait for a preempted coroutine. If it held the loader's
//! lock, a `dlopen` would wait for it while holding the lock that `pthread_create` needs (since
//! glibc 2.35), and no thread could be started to resume the coroutine. So each object is looked up
//! under the loader's lock, and the callback runs under a lock of this module. That lock gives the
//! same guarantees: one callback at a time, and no concurrent `dlclose`.
//!
//! Two kinds of object can be unmapped without a call to `dlclose`: one whose `dlopen` is still in
//! progress and may fail, and a character set module that `iconv` loaded. From the first such object
//! on, the callbacks do run under the loader's lock.

use crate::support::real::{self, PhdrCallback};
use libc::{c_int, c_void, dl_phdr_info};
use std::cell::Cell;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::*};
use std::time::Duration;
use std::{mem, ptr, slice};
use tambour_reactor::coroutine::{has_coroutines, in_critical_section};
use tambour_reactor::{MonotonicTime, Wait, WaitOutcome, hold_preemption, wake_waiters};

const UNLOCKED: u8 = 0;
const ITERATING: u8 = 1;
const CLOSING: u8 = 2;

/// A `dlclose` may itself be waiting for the caller, which after this falls back to the loader's lock.
const CLOSE_WAIT_TIMEOUT: Duration = Duration::from_secs(1);

static LOCK_STATE: AtomicU8 = AtomicU8::new(UNLOCKED);

thread_local!(static IS_LOCK_OWNER: Cell<bool> = const { Cell::new(false) });

/// Holds the recursive lock in [`LOCK_STATE`].
struct ObjectListGuard {
    is_outermost: bool,
}

impl ObjectListGuard {
    /// Returns `None` after waiting [`CLOSE_WAIT_TIMEOUT`] for a `dlclose`.
    fn acquire(new_state: u8) -> Option<Self> {
        if IS_LOCK_OWNER.replace(true) {
            return Some(Self {
                is_outermost: false,
            });
        }
        while let Err(state) = LOCK_STATE.compare_exchange(UNLOCKED, new_state, Acquire, Relaxed) {
            let deadline = match state {
                CLOSING => MonotonicTime::now() + CLOSE_WAIT_TIMEOUT,
                _ => MonotonicTime::NEVER,
            };
            let wait = Wait::new("dl_iterate_phdr").until(deadline);
            let is_unchanged = || LOCK_STATE.load(Relaxed) == state;
            if wait.wait_on_key(LOCK_STATE.as_ptr() as usize, !0, is_unchanged)
                == WaitOutcome::TimedOut
            {
                IS_LOCK_OWNER.set(false);
                return None;
            }
        }
        Some(Self { is_outermost: true })
    }
}

impl Drop for ObjectListGuard {
    fn drop(&mut self) {
        if self.is_outermost {
            LOCK_STATE.store(UNLOCKED, Release);
            IS_LOCK_OWNER.set(false);
            wake_waiters(LOCK_STATE.as_ptr() as usize, !0, usize::MAX);
        }
    }
}

type FindObject = unsafe extern "C" fn(usize, *mut [u64; 16]) -> c_int;

/// `_dl_find_object`, which glibc has had since the same release as the lock.
static FIND_OBJECT: OnceLock<FindObject> = OnceLock::new();

pub fn resolve_find_object() {
    // SAFETY: the symbol, if defined, is a function of this signature.
    let function = unsafe {
        let address = libc::dlsym(libc::RTLD_DEFAULT, c"_dl_find_object".as_ptr());
        mem::transmute::<*mut c_void, Option<FindObject>>(address)
    };
    if let Some(function) = function {
        let _ = FIND_OBJECT.set(function);
    }
}

/// Whether only `dlclose` can unmap the object. `find_object` knows it once its `dlopen` cannot fail.
///
/// # Safety
/// The loader has just passed `info` to a callback.
unsafe fn is_stable(info: &dl_phdr_info, find_object: FindObject) -> bool {
    // SAFETY: the caller guarantees that the headers and the name are mapped. The result buffer is
    // larger than a `dl_find_object`.
    unsafe {
        let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
        let is_loaded = headers
            .iter()
            .find(|header| header.p_type == libc::PT_LOAD)
            .is_some_and(|header| {
                let address = (info.dlpi_addr as usize).wrapping_add(header.p_vaddr as usize);
                find_object(address, &mut [0; 16]) == 0
            });
        let name = CStr::from_ptr(info.dlpi_name).to_bytes();
        is_loaded
            && !name
                .split(|&byte| byte == b'/')
                .any(|component| component == b"gconv")
    }
}

/// One pass over the loader's list, which resumes an iteration after `skip_count` objects.
struct Pass {
    skip_count: usize,
    find_object: FindObject,
    callback: unsafe extern "C-unwind" fn(*mut dl_phdr_info, usize, *mut c_void) -> c_int,
    data: *mut c_void,
    has_found_unstable_object: bool,
    /// A copy of the next object's description and its size, if it is stable.
    next_object: Option<(dl_phdr_info, usize)>,
}

unsafe extern "C-unwind" fn visit_object(
    info: *mut dl_phdr_info,
    size: usize,
    pass: *mut c_void,
) -> c_int {
    // SAFETY: `pass` points to a `Pass`, and the loader passes `size` bytes of plain data at `info`.
    unsafe {
        let pass = &mut *pass.cast::<Pass>();
        if pass.skip_count != 0 {
            pass.skip_count -= 1;
            return 0;
        }
        if pass.has_found_unstable_object || !is_stable(&*info, pass.find_object) {
            pass.has_found_unstable_object = true;
            return (pass.callback)(info, size, pass.data);
        }
        let (copy, size) = pass
            .next_object
            .insert((mem::zeroed(), size.min(size_of::<dl_phdr_info>())));
        ptr::copy_nonoverlapping(info.cast::<u8>(), ptr::from_mut(copy).cast(), *size);
        1
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dl_iterate_phdr(callback: PhdrCallback, data: *mut c_void) -> c_int {
    let iterate_under_loader_lock = |callback, data| {
        let _preemption_guard = hold_preemption();
        // SAFETY: `data` is what `callback` expects.
        unsafe { real::dl_iterate_phdr()(callback, data) }
    };
    // Runtime code and signal handlers must not wait for a lock that a preempted coroutine may hold.
    if let (Some(callback), Some(&find_object)) = (callback, FIND_OBJECT.get())
        && has_coroutines()
        && !in_critical_section()
        && let Some(_list_guard) = ObjectListGuard::acquire(ITERATING)
    {
        for skip_count in 0.. {
            let mut pass = Pass {
                skip_count,
                find_object,
                callback,
                data,
                has_found_unstable_object: false,
                next_object: None,
            };
            let status = iterate_under_loader_lock(Some(visit_object), (&raw mut pass).cast());
            let Some((mut info, size)) = pass.next_object else {
                return status;
            };
            // SAFETY: `callback` receives the arguments that the loader would have passed.
            match unsafe { callback(&mut info, size, data) } {
                0 => {}
                status => return status,
            }
        }
    }
    iterate_under_loader_lock(callback, data)
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn dlclose(library: *mut c_void) -> c_int {
    let _list_guard = ObjectListGuard::acquire(CLOSING);
    // The library's destructors run under the loader's lock.
    let _preemption_guard = hold_preemption();
    // SAFETY: forwards the caller's argument.
    unsafe { real::dlclose()(library) }
}
