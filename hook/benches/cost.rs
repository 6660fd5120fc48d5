//! What the hooks cost: `cargo bench -p tambour-hook`. Each pair is measured alternately on one core,
//! and the best round of each side is reported.

use libc::{c_int, c_long, c_void, pthread_mutex_t};
use std::ffi::CStr;
use std::fs::{self, File};
use std::hint::black_box;
use std::io::{Read, Seek};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Instant;
use std::{mem, thread};
use tambour_hook as _;
use tambour_reactor::Runtime;

const ROUND_COUNT: usize = 300;

/// Nanoseconds for one call of `f`.
fn measure_nanos(call_count: u32, mut f: impl FnMut()) -> f64 {
    let start = Instant::now();
    (0..call_count).for_each(|_| f());
    start.elapsed().as_secs_f64() * 1e9 / f64::from(call_count)
}

fn print_comparison(
    label: &str,
    mut baseline: impl FnMut() -> f64,
    mut candidate: impl FnMut() -> f64,
) {
    let take_minimum = |(a, b): (f64, f64), _| (a.min(baseline()), b.min(candidate()));
    let (baseline, candidate) = (0..ROUND_COUNT).fold((f64::MAX, f64::MAX), take_minimum);
    println!(
        "{label:<52} {baseline:>8.1} {candidate:>8.1} {:>+8.1} {:>6.2}x",
        candidate - baseline,
        candidate / baseline
    );
}

/// Compares libc's own function of this name with the hook, both called through a pointer.
///
/// # Safety
/// `F` is the function's type.
unsafe fn compare_with_libc<F: Copy>(label: &str, name: &CStr, call: impl Fn(F)) {
    let [original, hooked] = [libc::RTLD_NEXT, libc::RTLD_DEFAULT].map(|scope| {
        // SAFETY: the caller guarantees that `F` is the function's type.
        unsafe { mem::transmute_copy::<*mut c_void, F>(&libc::dlsym(scope, name.as_ptr())) }
    });
    let run = |function| measure_nanos(2_000, || call(black_box(function)));
    print_comparison(label, || run(original), || run(hooked));
}

fn measure_thread_overhead() {
    type Recv = unsafe extern "C" fn(c_int, *mut u8, usize, c_int) -> isize;
    type Lock = unsafe extern "C" fn(*mut pthread_mutex_t) -> c_int;
    type Syscall = unsafe extern "C" fn(c_long, ...) -> c_long;
    let (socket, _peer) = UnixStream::pair().unwrap();
    let (mut mutex, word) = (libc::PTHREAD_MUTEX_INITIALIZER, 0u32);
    let (mutex, wake) = (&raw mut mutex, libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG);
    // SAFETY: the types are those of the functions, and every pointer is to a live local.
    unsafe {
        compare_with_libc("recv on an empty socket", c"recv", |recv: Recv| {
            recv(socket.as_raw_fd(), &mut 0, 1, libc::MSG_DONTWAIT);
        });
        compare_with_libc(
            "pthread_mutex_lock, with an unlock",
            c"pthread_mutex_lock",
            |lock: Lock| {
                lock(mutex);
                libc::pthread_mutex_unlock(mutex);
            },
        );
        compare_with_libc(
            "pthread_mutex_unlock, with a lock",
            c"pthread_mutex_unlock",
            |unlock: Lock| {
                libc::pthread_mutex_lock(mutex);
                unlock(mutex);
            },
        );
        compare_with_libc(
            "futex wake with no waiter",
            c"syscall",
            |syscall: Syscall| {
                syscall(libc::SYS_futex, &word, wake, 1);
            },
        );
    }
}

fn measure_round_trip(spawn: impl FnOnce(Box<dyn FnOnce() + Send>)) -> f64 {
    let ((request_sender, request_receiver), (reply_sender, reply_receiver)) =
        (mpsc::channel(), mpsc::channel());
    spawn(Box::new(move || {
        request_receiver
            .iter()
            .for_each(|value: u32| reply_sender.send(value).unwrap())
    }));
    measure_nanos(500, || {
        request_sender.send(1).unwrap();
        reply_receiver.recv().unwrap();
    })
}

fn measure_cached_read() -> f64 {
    let (mut file, mut page) = (
        File::open(std::env::current_exe().unwrap()).unwrap(),
        [0; 4096],
    );
    measure_nanos(1_000, || {
        file.rewind().unwrap();
        file.read_exact(&mut page).unwrap();
    })
}

fn measure_cached_file() -> f64 {
    measure_nanos(500, || {
        drop(fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")).unwrap())
    })
}

fn main() {
    // SAFETY: the set is original data of the size given.
    unsafe {
        let mut cpus = mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cpus);
        libc::sched_setaffinity(0, size_of_val(&cpus), &cpus);
    }
    let runtime = Runtime::builder().workers(1).build().unwrap();
    let run_in_coroutine = |f: fn() -> f64| runtime.spawn(f).join().unwrap();

    println!(
        "{:<52} {:>8} {:>8}",
        "outside a coroutine, ns", "libc", "hook"
    );
    measure_thread_overhead();
    println!("\n{:<52} {:>8} {:>8}", "ns", "thread", "coroutine");
    print_comparison(
        "seek and read 4 KiB from the page cache",
        measure_cached_read,
        || run_in_coroutine(measure_cached_read),
    );
    print_comparison(
        "fs::read of a small cached file",
        measure_cached_file,
        || run_in_coroutine(measure_cached_file),
    );
    print_comparison(
        "std channel round trip",
        || measure_round_trip(|echo| drop(thread::spawn(echo))),
        || run_in_coroutine(|| measure_round_trip(|echo| drop(tambour_reactor::spawn(echo)))),
    );
}
