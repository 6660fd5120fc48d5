//! The application's signals interrupt calls, and the preemption signal never does.

use crate::harness::*;
use libc::{EINTR, SA_RESTART, SIGUSR1, SIGUSR2};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{mem, ptr};

thread_local!(static HANDLER_COUNT: AtomicUsize = const { AtomicUsize::new(0) });

extern "C" fn count_signal(_: i32) {
    HANDLER_COUNT.with(|handler_count| handler_count.fetch_add(1, SeqCst));
}

fn get_handler_address() -> usize {
    count_signal as *const () as usize
}

/// Installs the counting handler, and returns the action that it replaced.
fn install_handler(signal: i32, sa_flags: i32) -> libc::sigaction {
    unsafe {
        let (new, mut old) = (
            libc::sigaction {
                sa_sigaction: get_handler_address(),
                sa_flags,
                ..mem::zeroed()
            },
            mem::zeroed(),
        );
        check_status(libc::sigaction(signal, &new, &mut old)).unwrap();
        old
    }
}

/// Sends `signal` to the caller repeatedly while `f` runs. Checks that the handler ran there.
fn run_with_repeated_signal<T>(signal: i32, f: impl FnOnce() -> T) -> T {
    let (current_thread, done) = (
        unsafe { libc::pthread_self() },
        Arc::new(AtomicBool::new(false)),
    );
    let (stop, before) = (
        done.clone(),
        HANDLER_COUNT.with(|handler_count| handler_count.load(SeqCst)),
    );
    let sender = spawn(move || {
        while !stop.load(SeqCst) {
            assert_eq!(unsafe { libc::pthread_kill(current_thread, signal) }, 0);
            sleep_ms(3);
        }
    });
    let result = f();
    done.store(true, SeqCst);
    sender.join();
    assert!(HANDLER_COUNT.with(|handler_count| handler_count.load(SeqCst)) > before);
    result
}

#[test]
fn a_signal_interrupts_reads_polls_and_sleeps() {
    install_handler(SIGUSR1, 0);
    assert_parks(
        (Err(EINTR), Err(EINTR), Err(EINTR), true, Err(EINTR)),
        || unsafe {
            let ((local, _remote), mut remaining) =
                (create_tcp_pair(), to_timespec(Duration::ZERO));
            run_with_repeated_signal(SIGUSR1, || {
                let slept =
                    check_status(libc::nanosleep(&to_timespec(TEST_TIMEOUT), &mut remaining));
                let polled = check_status(libc::poll(ptr::null_mut(), 0, -1));
                (
                    read_text(&local),
                    polled,
                    slept,
                    (1..=60).contains(&remaining.tv_sec),
                    check_status(libc::pause()),
                )
            })
        },
    );
}

#[test]
fn sa_restart_resumes_a_read_unless_it_has_a_timeout() {
    install_handler(SIGUSR2, SA_RESTART);
    assert_parks((ok_text("resumed"), Err(EINTR)), || {
        let (local, remote) = create_tcp_pair();
        run_with_repeated_signal(SIGUSR2, || {
            let peer = spawn_delayed(move || (write_bytes(&remote, "resumed"), remote));
            let (resumed, _remote) = (read_text(&local), peer.join());
            local.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
            (resumed, read_text(&local))
        })
    });
}

#[test]
fn a_signal_sent_to_the_worker_thread_interrupts_the_coroutine_parked_there() {
    let signal = libc::SIGRTMIN() + 1;
    install_handler(signal, 0);
    let (sender, receiver) = std::sync::mpsc::channel();
    let runtime = create_runtime(1);
    let reader = runtime.spawn(move || {
        let (local, _remote) = create_tcp_pair();
        sender
            .send(tambour_reactor::coroutine::sys::gettid())
            .unwrap();
        read_text(&local)
    });
    let (worker, start) = (receiver.recv().unwrap(), Instant::now());
    while !reader.is_finished() && start.elapsed() < TEST_TIMEOUT {
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), worker, signal) };
        sleep_ms(3);
    }
    assert_eq!(join_task(reader), Err(EINTR));
}

#[test]
fn the_application_reads_back_the_handler_it_installed() {
    let signal = libc::SIGRTMIN() + 2;
    assert_eq!(
        unsafe { libc::signal(signal, get_handler_address()) },
        libc::SIG_DFL
    );
    let old = install_handler(signal, libc::SA_SIGINFO);
    assert_eq!(
        (
            old.sa_sigaction,
            old.sa_flags & (SA_RESTART | libc::SA_SIGINFO)
        ),
        (get_handler_address(), SA_RESTART)
    );
    assert_ne!(install_handler(signal, 0).sa_flags & libc::SA_SIGINFO, 0);
    assert_eq!(
        unsafe { libc::signal(signal, libc::SIG_IGN) },
        get_handler_address()
    );
    assert_eq!(
        unsafe { libc::signal(libc::SIGKILL, get_handler_address()) },
        libc::SIG_ERR
    );
}

#[test]
fn an_application_sigurg_handler_and_preemption_both_work() {
    assert_matches_thread(1, || {
        install_handler(libc::SIGURG, SA_RESTART);
        let before = HANDLER_COUNT.with(|handler_count| handler_count.load(SeqCst));
        unsafe { libc::raise(libc::SIGURG) };
        let flag = Arc::new(AtomicBool::new(false));
        let setter = flag.clone();
        spawn_delayed(move || setter.store(true, SeqCst));
        while !flag.load(SeqCst) {}
        HANDLER_COUNT.with(|handler_count| handler_count.load(SeqCst)) - before
    });
}

#[test]
fn preemption_never_causes_eintr() {
    assert_matches_under_preemption(vec![(); 6], || {
        let spinner = || {
            let ((local, remote), start) = (create_tcp_pair(), Instant::now());
            let epoll = crate::multiplexing::Epoll::with_registration(&local, libc::EPOLLIN);
            local.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
            while start.elapsed() < Duration::from_millis(150) {
                for _ in 0..200 {
                    assert_eq!(
                        check_status(unsafe { libc::poll(ptr::null_mut(), 0, 0) }),
                        Ok(0)
                    );
                    assert_eq!(epoll.wait(0), Ok(vec![]));
                }
                assert_eq!(
                    (write_bytes(&remote, "x"), read_text(&local)),
                    (Ok(1), ok_text("x"))
                );
                assert_eq!(check_status(unsafe { libc::usleep(1) }), Ok(0));
            }
        };
        spawn_many(6, spinner)
            .into_iter()
            .map(TaskHandle::join)
            .collect::<Vec<_>>()
    });
}
