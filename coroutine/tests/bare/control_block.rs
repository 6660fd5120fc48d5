use crate::{assert_matches_thread, run_in_subprocess};
use std::cell::{Cell, RefCell};
use std::hint::black_box;
use std::sync::Arc;
use std::{io, mem, thread};
use tambour_coroutine::{
    Coroutine, State, in_coroutine, run_credential_change, with_kernel_tid, yield_now,
};
use tambour_services::Latch;

fn resume_until_yield<T>(coroutine: &mut Coroutine<T>) {
    while coroutine.resume() == (State::Suspended { preempted: true }) {}
}

#[test]
fn thread_locals_errno_and_thread_id_are_per_coroutine_across_threads() {
    thread_local!(static VALUE: Cell<i32> = const { Cell::new(0) });
    let create_coroutine = |number: i32| {
        let body = move || {
            let id = thread::current().id();
            let initial_value = VALUE.replace(number);
            // SAFETY: `errno` is writable.
            unsafe { *libc::__errno_location() = number };
            yield_now();
            let errno = io::Error::last_os_error().raw_os_error();
            assert_eq!(
                (initial_value, VALUE.get(), errno, thread::current().id()),
                (0, number, Some(number), id)
            );
            id
        };
        let mut coroutine = Coroutine::new(body).unwrap();
        resume_until_yield(&mut coroutine);
        coroutine
    };
    let (first, second) = (create_coroutine(1), create_coroutine(2));
    let first = thread::spawn(|| first.join().unwrap()).join().unwrap();
    assert_ne!(first, second.join().unwrap());
    assert_eq!(VALUE.get(), 0);
}

#[test]
fn thread_local_destructors_run_when_it_is_dropped() {
    thread_local!(static STORED_TOKEN: RefCell<Option<Arc<()>>> = const { RefCell::new(None) });
    let token = Arc::new(());
    let token_clone = token.clone();
    let mut coroutine = Coroutine::new(|| STORED_TOKEN.set(Some(token_clone))).unwrap();
    resume_until_yield(&mut coroutine);
    assert_eq!(
        (coroutine.state(), Arc::strong_count(&token)),
        (State::Complete, 2)
    );
    drop(coroutine);
    assert_eq!(Arc::strong_count(&token), 1);
}

#[test]
fn an_owner_checked_mutex_distinguishes_coroutines() {
    // SAFETY: the mutex is initialized, leaked, and used only through pthread's calls.
    unsafe {
        let mut attributes = mem::zeroed();
        libc::pthread_mutexattr_init(&mut attributes);
        libc::pthread_mutexattr_settype(&mut attributes, libc::PTHREAD_MUTEX_RECURSIVE);
        let mutex = Box::into_raw(Box::new(mem::zeroed::<libc::pthread_mutex_t>())) as usize;
        libc::pthread_mutex_init(mutex as _, &attributes);
        let try_lock_twice = move || [(); 2].map(|()| libc::pthread_mutex_trylock(mutex as _));
        assert_eq!(
            Coroutine::new(try_lock_twice).unwrap().join().unwrap(),
            [0, 0]
        );
        assert_eq!(
            Coroutine::new(try_lock_twice).unwrap().join().unwrap(),
            [libc::EBUSY; 2]
        );
    }
}

#[test]
fn the_rounding_mode_is_per_coroutine() {
    unsafe extern "C" {
        safe fn fesetround(mode: i32) -> i32;
    }
    let divide_by_three = || (black_box(1.0f64) / black_box(3.0)).to_bits();
    let fe_upward = if cfg!(any(target_arch = "aarch64", target_arch = "arm")) {
        0x40_0000
    } else if cfg!(target_arch = "riscv64") {
        3
    } else if cfg!(target_arch = "loongarch64") {
        0x200
    } else {
        0x800
    };
    let mut coroutine = Coroutine::new(move || {
        assert_eq!(fesetround(fe_upward), 0);
        yield_now();
        black_box(divide_by_three())
    })
    .unwrap();
    let nearest = black_box(divide_by_three());
    resume_until_yield(&mut coroutine);
    assert_eq!(black_box(divide_by_three()), nearest);
    assert_eq!(coroutine.join().unwrap(), nearest + 1);
}

#[test]
fn with_kernel_tid_enables_calls_that_pass_the_thread_id_to_the_kernel() {
    // SAFETY: the set is writable and its size is passed.
    let affinity = assert_matches_thread(|| unsafe {
        let mut set = mem::zeroed();
        let code = with_kernel_tid(|| {
            libc::pthread_getaffinity_np(libc::pthread_self(), size_of_val(&set), &mut set)
        });
        (
            code,
            libc::CPU_COUNT(&set),
            libc::CPU_ISSET(libc::sched_getcpu() as usize, &set),
        )
    });
    assert!(matches!(affinity, (0, 1.., true)));
}

#[test]
fn setuid_returns_while_coroutines_run_and_are_created() {
    let output = run_in_subprocess(|| {
        let stop = Latch::default();
        let (spinner_stop, creator_stop) = (stop.clone(), stop.clone());
        let spin = move || spinner_stop.spin();
        let spinner = thread::spawn(move || Coroutine::new(spin).unwrap().join().unwrap());
        let creator = thread::spawn(move || {
            while !creator_stop.is_open() {
                Coroutine::new(|| ()).unwrap().join().unwrap();
            }
        });
        for _ in 0..50 {
            // SAFETY: it changes nothing.
            let setuid = || unsafe { run_credential_change(|| libc::setuid(libc::getuid())) };
            assert_eq!(assert_matches_thread(setuid), 0);
        }
        stop.open();
        spinner.join().unwrap();
        creator.join().unwrap();
    });
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_forked_child_is_not_a_coroutine() {
    // SAFETY: the child only reads a thread-local and exits.
    let status = assert_matches_thread(|| unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(10 + i32::from(in_coroutine()));
        }
        let mut status = 0;
        libc::waitpid(child, &mut status, 0);
        libc::WEXITSTATUS(status)
    });
    assert_eq!(status, 10);
}
