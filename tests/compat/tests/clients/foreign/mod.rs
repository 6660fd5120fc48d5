//! Libraries that bring their own runtime, or race with the dynamic loader.

use crate::join_task;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::process::Command;
use std::time::Duration;
use std::{env, mem, ptr, thread};
use tambour_reactor::Runtime;
use tambour_reactor::coroutine::{Coroutine, State};
use tambour_services::{Latch, run_in_subprocess};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/foreign");

/// Runs `compiler` on `source`, and returns the path of the library.
fn build_library(compiler: &[&str], source: &str) -> CString {
    let path = format!("{}/{source}.so", env!("CARGO_TARGET_TMPDIR"));
    let mut command = Command::new(compiler[0]);
    command.args(&compiler[1..]).args(["-o", &path, source]);
    assert!(
        command
            .current_dir(SOURCE_DIRECTORY)
            .status()
            .unwrap()
            .success()
    );
    CString::new(path).unwrap()
}

/// # Safety
/// `F` is the type of a pointer to the function `name`.
unsafe fn load_function<F>(library: &CStr, name: &CStr) -> F {
    // SAFETY: both strings are NUL-terminated, and the caller guarantees the type.
    unsafe {
        let address = libc::dlsym(
            libc::dlopen(library.as_ptr(), libc::RTLD_NOW),
            name.as_ptr(),
        );
        assert!(!address.is_null(), "{library:?} has no {name:?}");
        mem::transmute_copy(&address)
    }
}

/// Checks that `call` returns its argument on a thread, and in tasks that are preempted and migrate.
fn assert_returns_argument(
    runtime: &Runtime,
    call: impl Fn(c_int) -> c_int + Copy + Send + 'static,
) {
    let repeat_call = move || {
        for value in 0..10 {
            assert_eq!(call(value), value);
            thread::sleep(Duration::from_millis(1));
        }
    };
    thread::spawn(repeat_call).join().unwrap();
    for _ in 0..2 {
        let tasks = [(); 8].map(|()| runtime.spawn(repeat_call));
        tasks.into_iter().for_each(join_task);
    }
}

fn create_preempting_runtime() -> Runtime {
    Runtime::builder()
        .workers(2)
        .slice(Duration::from_micros(100))
        .build()
        .unwrap()
}

#[test]
fn a_go_library_is_preempted_safely_and_recovers_from_faults() {
    run_in_subprocess(&[], || {
        let library = build_library(&["go", "build", "-buildmode=c-shared"], "library.go");
        let runtime = create_preempting_runtime();
        // SAFETY: the library exports this signature.
        let call: extern "C" fn(c_int) -> c_int =
            unsafe { load_function(&library, c"computeAndRecover") };
        assert_returns_argument(&runtime, move |value| call(value));
    });
}

#[test]
#[ignore = "needs WASMTIME_LIBRARY, which `.ci/platforms wasmtime` provides"]
fn wasmtime_reports_an_out_of_bounds_access_as_a_trap() {
    type Pointer = *mut c_void;
    /// `wasm_byte_vec_t` and the other vectors of the C interface.
    #[repr(C)]
    struct Vector(usize, *mut Pointer);
    const MODULE: &str = r#"(module (memory 1) (func (export "run") (local i32)
        (loop (br_if 0 (i32.lt_u (local.tee 0 (i32.add (local.get 0) (i32.const 1))) (i32.const 1000000))))
        (drop (i32.load (i32.const 70000)))))"#;
    run_in_subprocess(&[], || {
        let library = CString::new(env::var("WASMTIME_LIBRARY").unwrap()).unwrap();
        let library: &'static CStr = Box::leak(library.into());
        macro_rules! call {
            ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {
                load_function::<unsafe extern "C" fn($($type),*) -> $result>(library, $name)($($argument),*)
            };
        }
        let create_vector = || Vector(0, ptr::null_mut());
        let runtime = create_preempting_runtime();
        // SAFETY: the calls follow `wasm.h`, and every object is leaked or used by one task.
        unsafe {
            let mut binary = create_vector();
            let error = call!(c"wasmtime_wat2wasm"(MODULE.as_ptr().cast() => *const c_char, MODULE.len() => usize, &mut binary => &mut Vector) -> Pointer);
            assert!(error.is_null());
            let engine = call!(c"wasm_engine_new"() -> Pointer) as usize;
            let store = call!(c"wasm_store_new"(engine => usize) -> Pointer);
            let module =
                call!(c"wasm_module_new"(store => Pointer, &binary => &Vector) -> Pointer) as usize;
            let run_module = move |value| {
                let (empty, mut exports) = (create_vector(), create_vector());
                let store = call!(c"wasm_store_new"(engine => usize) -> Pointer);
                let instance = call!(c"wasm_instance_new"(store => Pointer, module => usize, &empty => &Vector, 0 => usize) -> Pointer);
                call!(c"wasm_instance_exports"(instance => Pointer, &mut exports => &mut Vector) -> ());
                let function = call!(c"wasm_extern_as_func"(*exports.1 => Pointer) -> Pointer);
                let trap = call!(c"wasm_func_call"(function => Pointer, &empty => &Vector, &empty => &Vector) -> Pointer);
                if trap.is_null() { -1 } else { value }
            };
            // wasmtime frees the alternate stack that it installs for a coroutine when that is dropped.
            join_task(runtime.spawn(move || {
                let mut coroutine = Coroutine::new(move || run_module(0)).unwrap();
                while coroutine.resume() != State::Complete {}
                assert_eq!(run_module(1), 1);
                drop(coroutine);
                assert_eq!(run_module(2), 2);
            }));
            assert_returns_argument(&runtime, run_module);
            // The coroutines' thread-local destructors run, while other workers go on.
            let other_runtime = create_preempting_runtime();
            drop(runtime);
            assert_returns_argument(&other_runtime, run_module);
        }
    });
}

#[test]
fn dl_iterate_phdr_never_visits_a_library_that_a_failing_dlopen_unmaps() {
    /// Counts the visits of the library, and reads its headers after a delay.
    unsafe extern "C" fn visit_object(
        info: *mut libc::dl_phdr_info,
        _: usize,
        count: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader keeps the object mapped during the callback, and `count` is a `usize`.
        unsafe {
            if CStr::from_ptr((*info).dlpi_name)
                .to_bytes()
                .ends_with(b"unresolved.c.so")
            {
                thread::sleep(Duration::from_millis(1));
                (*info).dlpi_phdr.read_volatile();
                *count.cast::<usize>() += 1;
            }
        }
        0
    }
    run_in_subprocess(&[], || {
        let library = build_library(&["cc", "-shared", "-fPIC"], "unresolved.c");
        let (runtime, stop) = (create_preempting_runtime(), Latch::default());
        let loader_stop = stop.clone();
        let loader = thread::spawn(move || {
            while !loader_stop.is_open() {
                // SAFETY: the path is NUL-terminated, and the library has no constructor.
                assert!(unsafe { libc::dlopen(library.as_ptr(), libc::RTLD_NOW) }.is_null());
            }
        });
        let visit_repeatedly = || {
            let mut count = 0usize;
            while count < 20 {
                // SAFETY: `visit_object` expects a `usize`.
                unsafe { libc::dl_iterate_phdr(Some(visit_object), (&raw mut count).cast()) };
            }
        };
        thread::spawn(visit_repeatedly).join().unwrap();
        join_task(runtime.spawn(visit_repeatedly));
        stop.open();
        loader.join().unwrap();
    });
}
