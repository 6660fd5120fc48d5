//! Creating processes. No other task may run in the child, and a child that shares the parent's
//! memory must not disturb the parent's runtime.

use crate::support::cloned_child::{CloneGuard, run_bare_fork};
use crate::support::errno::preserve_errno;
use crate::support::symbol::declare_real_functions;
use libc::{c_int, c_void, pid_t};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use tambour_reactor::coroutine::in_coroutine;
use tambour_reactor::{hold_preemption, register_fork_handlers};

type ForkHandler = Option<unsafe extern "C" fn()>;

#[allow(non_snake_case, reason = "these are libc's names")]
pub mod real {
    use super::*;
    declare_real_functions! {
        fork() -> pid_t;
        _Fork() -> pid_t = fork();
        vfork() -> pid_t;
        clone(usize, usize, c_int, usize, ...) -> c_int;
        __register_atfork(ForkHandler, ForkHandler, ForkHandler, *mut c_void) -> c_int;
    }
}

/// Child handlers run in the order of their registration. The runtime's must be first: any other
/// could wait, wake or be preempted, and so enter the scheduler.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __register_atfork(
    prepare: ForkHandler,
    parent: ForkHandler,
    child: ForkHandler,
    object: *mut c_void,
) -> c_int {
    register_fork_handlers();
    // SAFETY: forwards the caller's arguments.
    unsafe { real::__register_atfork()(prepare, parent, child, object) }
}

/// The prepare handlers take locks that other tasks need, such as an allocator's.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn fork() -> pid_t {
    let _preemption_guard = hold_preemption();
    // SAFETY: the caller's own call.
    unsafe { real::fork()() }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _Fork() -> pid_t {
    // SAFETY: the caller's own call.
    run_bare_fork(|| unsafe { real::_Fork()() })
}

pub unsafe extern "C-unwind" fn clone(
    function: usize,
    stack: usize,
    flags: c_int,
    argument: usize,
    parent_tid: usize,
    thread_pointer: usize,
    child_tid: usize,
) -> c_int {
    let _guard = (in_coroutine() || flags & libc::CLONE_VFORK != 0).then(CloneGuard::new);
    // SAFETY: forwards the caller's arguments. glibc ignores those that were not passed.
    unsafe {
        real::clone()(
            function,
            stack,
            flags,
            argument,
            parent_tid,
            thread_pointer,
            child_tid,
        )
    }
}

// The child of `vfork` overwrites every frame below its caller's, so the hook can keep nothing on
// the stack. Its entry point, in `arch`, calls these two functions around the real one.
thread_local! {
    static VFORK_RETURN_ADDRESS: Cell<usize> = const { Cell::new(0) };
    static VFORK_GUARD: Cell<Option<ManuallyDrop<CloneGuard>>> = const { Cell::new(None) };
}

/// Returns the address of the real `vfork`.
pub extern "C" fn begin_vfork(return_address: usize) -> usize {
    VFORK_GUARD.set(Some(ManuallyDrop::new(CloneGuard::new())));
    VFORK_RETURN_ADDRESS.set(return_address);
    real::vfork() as usize
}

/// Called first in the child, then in the parent. Returns the address to return to.
pub extern "C" fn end_vfork(result: pid_t) -> usize {
    let return_address = VFORK_RETURN_ADDRESS.get();
    if result != 0 {
        preserve_errno(|| drop(VFORK_GUARD.take().map(ManuallyDrop::into_inner)));
    }
    return_address
}
