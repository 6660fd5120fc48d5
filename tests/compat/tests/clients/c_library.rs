//! A C library that is built without Tambour and loaded at run time.

use crate::{CALL_COUNT, assert_calls_share_threads, create_runtime, join_task};
use std::ffi::{CStr, CString, c_int, c_void};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};
use tambour_services::wait_until;

type Function = extern "C" fn(c_int, c_int) -> c_int;

static LIBRARY: LazyLock<CString> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/library.c");
    let path = concat!(env!("CARGO_TARGET_TMPDIR"), "/library.so");
    let flags = [
        "-shared",
        "-fPIC",
        "-pthread",
        "-O2",
        "-D_GNU_SOURCE",
        "-U_FORTIFY_SOURCE",
        "-D_FORTIFY_SOURCE=2",
    ];
    let status = Command::new("cc")
        .args(flags)
        .args([source, "-o", path])
        .status();
    assert!(status.unwrap().success());
    CString::new(path).unwrap()
});

fn load_function(name: &CStr) -> Function {
    // SAFETY: both strings end in NUL, and every function in the library has this signature.
    unsafe {
        let address = libc::dlsym(
            libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_NOW),
            name.as_ptr(),
        );
        std::mem::transmute::<*mut c_void, Option<Function>>(address).unwrap()
    }
}

#[test]
fn a_library_mutex_and_condition_are_shared_with_a_real_thread() {
    let wait_at_barrier = load_function(c"wait_at_barrier");
    let wait_at_barrier = move || wait_at_barrier(CALL_COUNT as c_int + 1, 0) as usize;
    assert_calls_share_threads(
        move |index| index + wait_at_barrier(),
        || assert_eq!(wait_at_barrier(), 0),
    );
}

#[test]
fn fortified_calls_park() {
    let (read_byte, arrival_count) = (load_function(c"read_byte"), Arc::new(AtomicUsize::new(0)));
    let (local, remote): (Vec<_>, Vec<_>) =
        (0..CALL_COUNT).map(|_| UnixStream::pair().unwrap()).unzip();
    let counter = arrival_count.clone();
    let call = move |index: usize| {
        counter.fetch_add(1, SeqCst);
        read_byte(local[index].as_raw_fd(), 1) as usize
    };
    assert_calls_share_threads(call, || {
        wait_until("every call starts", || {
            arrival_count.load(SeqCst) == CALL_COUNT
        });
        (0..)
            .zip(&remote)
            .for_each(|(index, mut remote)| remote.write_all(&[index]).unwrap());
    });
}

#[test]
fn library_threads_can_be_cancelled_inside_hooks() {
    let (cancel_blocked_thread, (local, _remote)) = (
        load_function(c"cancel_blocked_thread"),
        UnixStream::pair().unwrap(),
    );
    let task = move || {
        [0, 1].map(|blocks_in_read| cancel_blocked_thread(local.as_raw_fd(), blocks_in_read))
    };
    assert_eq!(join_task(create_runtime().spawn(task)), [1, 1]);
}
