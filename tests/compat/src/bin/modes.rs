//! The program that `.ci/modes` builds in each mode.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::{io, mem};
use tambour_reactor::Runtime;

const CALLBACK_HOOKS: [&CStr; 2] = [c"pthread_once", c"dl_iterate_phdr"];
const HOOKS: [&CStr; 5] = [
    c"read",
    c"write",
    c"close",
    CALLBACK_HOOKS[0],
    CALLBACK_HOOKS[1],
];

/// Calls `function_name` of `unwinding.cpp` once for each of `hooks`.
fn assert_unwinds(function_name: &CStr, hooks: &[&CStr]) {
    type Function = unsafe extern "C" fn(*const c_char) -> c_int;
    let path = CString::new(env!("UNWINDING_LIBRARY")).expect("a path has no NUL");
    // SAFETY: both strings are NUL-terminated, and every exported function is a `Function`.
    let function = unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        mem::transmute::<*mut c_void, Option<Function>>(libc::dlsym(
            library,
            function_name.as_ptr(),
        ))
    };
    let function = function.expect("the library exports `function_name`");
    for hook in hooks {
        // SAFETY: `hook` is NUL-terminated.
        let status = unsafe { function(hook.as_ptr()) };
        assert_eq!(
            status, 1,
            "{function_name:?} did not unwind through {hook:?}"
        );
    }
}

fn main() -> io::Result<()> {
    tambour_compat::check_parking()?;
    // A static executable has no hooks. With `panic = "abort"`, Rust frames cannot be unwound.
    if cfg!(any(target_feature = "crt-static", panic = "abort")) {
        return Ok(());
    }
    assert_unwinds(c"unwind_by_cancel", &HOOKS);
    println!("pthread_cancel unwinds through {} hooks", HOOKS.len());

    assert_unwinds(c"unwind_from_signal_handler", &HOOKS);
    // A lock that an earlier unwind leaked would block the later calls.
    let throw_from_callbacks = || assert_unwinds(c"unwind_from_callback", &CALLBACK_HOOKS);
    let runtime = Runtime::builder().workers(1).build()?;
    let task = runtime.spawn(throw_from_callbacks);
    task.join().expect("the task does not panic");
    throw_from_callbacks();
    println!("C++ exceptions unwind through {} hooks", HOOKS.len());
    Ok(())
}
