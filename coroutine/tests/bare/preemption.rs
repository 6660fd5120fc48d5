use crate::run_in_subprocess;
use std::backtrace::Backtrace;
use std::hint::{black_box, spin_loop};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{mem, panic, ptr, thread};
use tambour_coroutine::{Coroutine, State, hold_preemption, replace_sigurg_handler};
use tambour_services::Latch;

const PREEMPTED: State = State::Suspended { preempted: true };
const SHORT_SLICE: Duration = Duration::from_micros(100);

fn spin_for(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {
        (0..1000).for_each(|_| spin_loop());
    }
}

/// Repeats `step` in a coroutine that is preempted 50 times, alternately on two threads, while the
/// resumer does the same work. Every result must equal a thread's.
fn assert_unaffected_by_preemption<T: PartialEq + std::fmt::Debug + Send + 'static>(
    step: fn() -> T,
) {
    let stop = Latch::default();
    let (body_stop, expected) = (stop.clone(), step());
    let body = move || {
        while !body_stop.is_open() {
            assert_eq!(step(), expected);
        }
    };
    let mut coroutine = Coroutine::new(body).unwrap().slice(SHORT_SLICE);
    for _ in 0..25 {
        assert_eq!(coroutine.resume(), PREEMPTED);
        black_box(step());
        assert_eq!(
            thread::scope(|scope| scope.spawn(|| coroutine.resume()).join().unwrap()),
            PREEMPTED
        );
    }
    stop.open();
    coroutine.join().unwrap();
}

#[test]
fn an_endless_loop_is_suspended() {
    #[expect(clippy::empty_loop)]
    let mut spinner = Coroutine::new(|| loop {}).unwrap();
    assert_eq!([spinner.resume(), spinner.resume()], [PREEMPTED; 2]);
}

#[test]
fn an_endless_loop_is_suspended_on_a_thread_that_blocks_signals() {
    // SAFETY: the set is filled before use.
    unsafe {
        let mut all = mem::zeroed();
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, ptr::null_mut());
    }
    assert_eq!(
        Coroutine::new(|| spin_for(Duration::MAX)).unwrap().resume(),
        PREEMPTED
    );
}

#[test]
fn an_inner_loop_suspends_the_outer_coroutine_too() {
    let mut outer =
        Coroutine::new(|| Coroutine::new(|| spin_for(Duration::MAX)).unwrap().join()).unwrap();
    assert_eq!([(); 5].map(|()| outer.resume()), [PREEMPTED; 5]);
}

#[test]
fn allocation_is_preemption_safe() {
    assert_unaffected_by_preemption(|| {
        (0..500)
            .map(|size| vec![size as u8; 1 + size * 9])
            .collect::<Vec<_>>()
    });
}

#[test]
#[cfg(not(target_arch = "arm"))] // its libc has no exact unwind tables
fn a_loop_of_long_libc_calls_is_preempted_as_each_returns() {
    static IS_STOPPED: AtomicBool = AtomicBool::new(false);
    // Each call lasts many slices, and a signal is delivered only as the kernel returns into libc.
    let body = || {
        for _ in (0..2000).take_while(|_| !IS_STOPPED.load(SeqCst)) {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
            // SAFETY: a new mapping, used within its size.
            unsafe {
                let memory = libc::mmap(ptr::null_mut(), 8 << 20, libc::PROT_WRITE, flags, -1, 0);
                assert_eq!(libc::munmap(memory, 8 << 20), 0);
            }
        }
    };
    let mut coroutine = Coroutine::new(body).unwrap().slice(SHORT_SLICE);
    assert_eq!([(); 20].map(|()| coroutine.resume()), [PREEMPTED; 20]);
    IS_STOPPED.store(true, SeqCst);
    coroutine.join().unwrap();
}

#[test]
#[cfg(not(target_arch = "arm"))] // its libc has no exact unwind tables
fn a_loop_of_long_allocator_calls_is_preempted_as_each_returns() {
    const SIZE: usize = 16 << 20;
    const ITERATION_COUNT: usize = 200;
    let output = run_in_subprocess(|| {
        // glibc then fills each block that it allocates or frees, so each call lasts many slices
        // in its internal functions, which `malloc` and `free` may reach by a tail call.
        // SAFETY: these options only change the allocator's policy.
        unsafe {
            libc::mallopt(libc::M_PERTURB, 1);
            libc::mallopt(libc::M_MMAP_MAX, 0);
            libc::mallopt(libc::M_TRIM_THRESHOLD, i32::MAX);
        }
        let stop = Latch::default();
        let body_stop = stop.clone();
        let body = move || {
            for _ in (0..ITERATION_COUNT).take_while(|_| !body_stop.is_open()) {
                // SAFETY: the block is freed once.
                unsafe { libc::free(black_box(libc::malloc(SIZE))) };
            }
        };
        let mut coroutine = Coroutine::new(body).unwrap().slice(SHORT_SLICE);
        assert_eq!([(); 20].map(|()| coroutine.resume()), [PREEMPTED; 20]);
        stop.open();
        coroutine.join().unwrap();
    });
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn reading_the_clock_is_preemption_safe() {
    assert_unaffected_by_preemption(|| (0..1000).map(|_| Instant::now()).is_sorted());
}

#[test]
fn large_copies_are_preemption_safe() {
    assert_unaffected_by_preemption(|| {
        let (source, mut destination) = (vec![7u8; 1 << 16], vec![0u8; 1 << 16]);
        (0..200).for_each(|_| black_box(&mut destination).copy_from_slice(black_box(&source)));
        destination == source
    });
}

#[test]
fn unwinding_is_preemption_safe() {
    assert_unaffected_by_preemption(|| {
        spin_for(Duration::from_micros(10));
        let caught = panic::catch_unwind(|| panic::resume_unwind(Box::new(thread::panicking())));
        (
            caught.unwrap_err().downcast::<bool>().ok(),
            thread::panicking(),
        )
    });
}

#[cfg(target_arch = "x86_64")]
#[test]
fn vector_registers_are_preemption_safe() {
    use std::arch::asm;
    assert_unaffected_by_preemption(|| {
        let mut lanes = [1u64, 2, 3, 4];
        if is_x86_feature_detected!("avx2") {
            // SAFETY: AVX2 is supported, and `lanes` is 32 bytes.
            unsafe {
                asm!(
                    "vmovdqu ymm0, [{0}]; vmovdqa ymm1, ymm0",
                    "2: vpaddq ymm0, ymm0, ymm1; dec ecx; jnz 2b",
                    "vmovdqu [{0}], ymm0; vzeroupper",
                    in(reg) &mut lanes, inout("ecx") 500_000 => _, clobber_abi("C"),
                );
            }
        }
        lanes
    });
}

#[test]
fn a_backtrace_shows_the_coroutines_frames_and_ends() {
    #[inline(never)]
    fn capture_backtrace() -> String {
        black_box(Backtrace::force_capture().to_string())
    }
    let trace = Coroutine::new(capture_backtrace).unwrap().join().unwrap();
    assert!(
        trace.contains("capture_backtrace") && !trace.contains("::resume"),
        "{trace}"
    );
}

#[test]
fn a_guard_disables_preemption_until_it_is_dropped() {
    static STAGE: AtomicU32 = AtomicU32::new(0);
    let body = || {
        let guard = hold_preemption();
        STAGE.store(1, SeqCst);
        spin_for(Duration::from_millis(30));
        STAGE.store(2, SeqCst);
        drop(guard);
        spin_for(Duration::MAX);
    };
    let mut coroutine = Coroutine::new(body).unwrap().slice(SHORT_SLICE);
    while STAGE.load(SeqCst) == 0 {
        assert_eq!(coroutine.resume(), PREEMPTED);
    }
    assert_eq!(STAGE.load(SeqCst), 2);
}

#[test]
fn code_that_the_loader_calls_under_its_lock_is_not_preempted() {
    static IS_IN_CALLBACK: AtomicBool = AtomicBool::new(false);
    extern "C" fn visit_object(_: *mut libc::dl_phdr_info, _: usize, _: *mut libc::c_void) -> i32 {
        IS_IN_CALLBACK.store(true, SeqCst);
        spin_for(Duration::from_millis(30));
        IS_IN_CALLBACK.store(false, SeqCst);
        1
    }
    // SAFETY: the callback uses none of its arguments.
    let body = || unsafe { libc::dl_iterate_phdr(Some(visit_object), ptr::null_mut()) };
    let mut coroutine = Coroutine::new(body).unwrap().slice(SHORT_SLICE);
    let mut was_preempted_in_callback = false;
    while coroutine.resume() == PREEMPTED {
        was_preempted_in_callback |= IS_IN_CALLBACK.load(SeqCst);
    }
    assert!(!was_preempted_in_callback);
}

#[test]
fn a_users_handler_is_not_preempted_and_gets_only_its_own_sigurg() {
    let output = run_in_subprocess(|| {
        static ENTRY_AND_EXIT_COUNT: AtomicU32 = AtomicU32::new(0);
        extern "C" fn handler(_: i32) {
            ENTRY_AND_EXIT_COUNT.fetch_add(1, SeqCst);
            spin_for(Duration::from_millis(10));
            ENTRY_AND_EXIT_COUNT.fetch_add(1, SeqCst);
        }
        // SAFETY: no handler is installed.
        assert!(unsafe { replace_sigurg_handler(None) }.is_none());
        let body = || {
            for signal in [libc::SIGUSR1, libc::SIGURG] {
                // SAFETY: both signals have a handler.
                unsafe { libc::raise(signal) };
                spin_for(Duration::from_millis(10));
            }
        };
        for signal in [libc::SIGUSR1, libc::SIGURG] {
            // SAFETY: the handler only counts and reads the clock.
            unsafe { libc::signal(signal, handler as *const () as usize) };
        }
        let mut coroutine = Coroutine::new(body).unwrap().slice(SHORT_SLICE);
        while coroutine.resume() == PREEMPTED {
            assert_eq!(ENTRY_AND_EXIT_COUNT.load(SeqCst) % 2, 0);
        }
        assert_eq!(
            (coroutine.state(), ENTRY_AND_EXIT_COUNT.load(SeqCst)),
            (State::Complete, 4)
        );
    });
    assert!(output.status.success(), "{output:?}");
}
