//! Signals that are sent to one task, blocked, awaited, or handled at an arbitrary instruction.

use crate::harness::*;
use crate::thread_state::{change_mask, create_signal_set, switch_in_every_way};
use libc::*;
use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};
use tambour_reactor::coroutine::sys;
use tambour_services::{Latch, run_in_subprocess};

thread_local!(static HANDLER_COUNT: AtomicUsize = const { AtomicUsize::new(0) });

extern "C" fn count_signal(_: c_int) {
    HANDLER_COUNT.with(|count| count.fetch_add(1, SeqCst));
}

fn take_handler_count() -> usize {
    HANDLER_COUNT.with(|count| count.swap(0, SeqCst))
}

fn install_handler(signal: c_int, handler: extern "C" fn(c_int), sa_flags: c_int) {
    let action = sigaction {
        sa_sigaction: handler as usize,
        sa_flags,
        ..unsafe { mem::zeroed() }
    };
    assert_eq!(unsafe { sigaction(signal, &action, ptr::null_mut()) }, 0);
}

fn wait_for_signal(signal: c_int) -> Result<siginfo_t, i32> {
    let mut info = unsafe { mem::zeroed() };
    check_status(unsafe {
        sigtimedwait(
            &create_signal_set(signal),
            &mut info,
            &to_timespec(Duration::from_secs(10)),
        )
    })?;
    Ok(info)
}

#[test]
fn sigwait_receives_a_signal_sent_before_or_during_the_wait() {
    assert_runs_concurrently([true; 4], || unsafe {
        let (signal, this, tid) = (SIGRTMIN() + 5, pthread_self(), gettid());
        change_mask(SIG_BLOCK, signal);
        let sender = spawn_delayed(move || pthread_kill(this, signal));
        let mut received = 0;
        let during = sigwait(&create_signal_set(signal), &mut received) == sender.join()
            && received == signal;
        let sender = spawn_delayed(move || syscall(SYS_tgkill, getpid(), tid, signal));
        let by_id = wait_for_signal(signal).is_ok() && sender.join() == 0;
        spawn(move || pthread_kill(this, signal)).join();
        switch_in_every_way();
        let mut pending = mem::zeroed();
        sigpending(&mut pending);
        [
            during,
            by_id,
            sigismember(&pending, signal) == 1,
            wait_for_signal(signal).is_ok(),
        ]
    });
}

#[test]
fn a_blocked_signal_stays_pending_for_its_task_until_it_is_unblocked() {
    let signal = SIGRTMIN() + 6;
    install_handler(signal, count_signal, 0);
    assert_matches_thread((0, 1), move || {
        take_handler_count();
        change_mask(SIG_BLOCK, signal);
        unsafe { raise(signal) };
        switch_in_every_way();
        let while_blocked = take_handler_count();
        change_mask(SIG_UNBLOCK, signal);
        (while_blocked, take_handler_count())
    });
}

#[test]
fn a_signal_that_is_pending_when_its_task_ends_is_discarded() {
    // Its default action would end the process.
    let signal = SIGRTMIN() + 7;
    assert_matches_thread((), move || {
        spawn(move || (change_mask(SIG_BLOCK, signal), unsafe { raise(signal) })).join();
        switch_in_every_way();
    });
}

#[test]
fn queued_signals_keep_their_values_and_order() {
    assert_matches_thread([1, 2, 3], || unsafe {
        let (signal, this) = (SIGRTMIN() + 8, pthread_self());
        change_mask(SIG_BLOCK, signal);
        let send = move |value: usize| {
            assert_eq!(
                pthread_sigqueue(
                    this,
                    signal,
                    sigval {
                        sival_ptr: value as _
                    }
                ),
                0
            )
        };
        send(1);
        spawn(move || [2, 3].map(send)).join();
        [(); 3].map(|()| wait_for_signal(signal).unwrap().si_value().sival_ptr as usize)
    });
}

#[test]
fn a_signal_reaches_a_task_that_computes_or_is_in_an_unhooked_call() {
    let signal = SIGRTMIN() + 9;
    install_handler(signal, count_signal, 0);
    assert_matches_thread(Err(EINTR), move || unsafe {
        let (this, stop) = (pthread_self(), Latch::default());
        take_handler_count();
        let sender = spawn_delayed(move || pthread_kill(this, signal));
        while take_handler_count() == 0 {}
        sender.join();
        let sender_stop = stop.clone();
        let sender = spawn(move || {
            while !sender_stop.is_open() {
                pthread_kill(this, signal);
                sleep_ms(20);
            }
        });
        let time = to_timespec(TEST_TIMEOUT);
        let result = to_errno(sys::syscall(SYS_nanosleep, [&raw const time as usize]));
        stop.open();
        sender.join();
        result
    });
}

#[test]
fn a_timers_signal_interrupts_the_task_that_it_names() {
    let signal = SIGRTMIN() + 10;
    install_handler(signal, count_signal, 0);
    let start_timer = move |tid| unsafe {
        let (mut event, mut timer): (sigevent, timer_t) = mem::zeroed();
        (
            event.sigev_notify,
            event.sigev_signo,
            event.sigev_notify_thread_id,
        ) = (SIGEV_THREAD_ID, signal, tid);
        check_status(timer_create(CLOCK_MONOTONIC, &mut event, &mut timer)).unwrap();
        let time = itimerspec {
            it_value: to_timespec(DELAY),
            it_interval: to_timespec(DELAY),
        };
        timer_settime(timer, 0, &time, ptr::null_mut());
        timer as usize
    };
    for is_started_by_other_task in [false, true] {
        assert_runs_concurrently((Err(EINTR), true, ok_text("data")), move || {
            let ((local, _remote), (other_local, other_remote)) =
                (create_tcp_pair(), create_tcp_pair());
            let (bystander, tid) = (spawn(move || read_text(&other_local)), unsafe { gettid() });
            let timer = if is_started_by_other_task {
                spawn(move || start_timer(tid)).join()
            } else {
                start_timer(tid)
            };
            take_handler_count();
            let result = read_text(&local);
            unsafe { timer_delete(timer as _) };
            write_bytes(&other_remote, "data").unwrap();
            (result, take_handler_count() > 0, bystander.join())
        });
    }
}

/// Runs `body` on the main thread of a process that has no other.
fn run_as_main_thread(body: fn()) {
    run_in_subprocess(&[], || {
        let run_body = || c_int::from(std::panic::catch_unwind(body).is_err());
        assert_eq!(crate::processes::run_in_forked_child(run_body), 0);
    });
}

#[test]
fn a_process_signal_that_the_program_blocks_everywhere_stays_pending() {
    run_as_main_thread(|| {
        // The runtime's threads start, and some become spares, before the signals are blocked.
        let runtime = create_runtime(2);
        join_task(runtime.spawn(switch_in_every_way));
        let (is_blocked, is_sent) = (Latch::default(), Latch::default());
        let (task_is_blocked, task_is_sent) = (is_blocked.clone(), is_sent.clone());
        let receiver = runtime.spawn(move || {
            change_mask(SIG_BLOCK, SIGTERM);
            task_is_blocked.open();
            task_is_sent.wait();
            wait_for_signal(SIGTERM).map(|info| info.si_signo)
        });
        is_blocked.wait();
        change_mask(SIG_BLOCK, SIGTERM);
        unsafe { kill(getpid(), SIGTERM) };
        sleep_ms(50);
        is_sent.open();
        assert_eq!(join_task(receiver), Ok(SIGTERM));

        change_mask(SIG_BLOCK, SIGHUP);
        unsafe { kill(getpid(), SIGHUP) };
        join_task(runtime.spawn(switch_in_every_way));
        assert_eq!(
            wait_for_signal(SIGHUP).map(|info| info.si_signo),
            Ok(SIGHUP)
        );
    });
}

#[test]
fn a_process_signal_interrupts_the_only_task_that_accepts_it() {
    run_as_main_thread(|| {
        install_handler(SIGALRM, count_signal, 0);
        change_mask(SIG_BLOCK, SIGALRM);
        assert_matches_thread((Err(EINTR), true), || {
            change_mask(SIG_UNBLOCK, SIGALRM);
            let set_timer = |micros| {
                let time = timeval {
                    tv_sec: 0,
                    tv_usec: micros,
                };
                unsafe {
                    setitimer(
                        ITIMER_REAL,
                        &itimerval {
                            it_value: time,
                            it_interval: time,
                        },
                        ptr::null_mut(),
                    )
                };
            };
            set_timer(25_000);
            let (local, _remote) = create_tcp_pair();
            let result = read_text(&local);
            set_timer(0);
            (result, take_handler_count() > 0)
        });
    });
}

#[test]
fn pthread_kill_is_async_signal_safe() {
    static TARGETS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
    static RELAY_COUNT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn relay_signal(_: c_int) {
        for target in &TARGETS {
            unsafe { pthread_kill(target.load(SeqCst) as _, SIGUSR2) };
        }
        RELAY_COUNT.fetch_add(1, SeqCst);
    }
    run_in_subprocess(&[], || {
        install_handler(SIGUSR1, relay_signal, SA_RESTART);
        install_handler(SIGUSR2, count_signal, SA_RESTART);
        let (runtime, (sender, receiver)) = (create_runtime(1), mpsc::channel());
        let publish_and_wait = move || {
            sender.send(unsafe { pthread_self() }).unwrap();
            Latch::default().wait();
        };
        runtime.spawn(publish_and_wait.clone());
        thread::spawn(publish_and_wait);
        TARGETS
            .iter()
            .for_each(|target| target.store(receiver.recv().unwrap() as _, SeqCst));
        // The handler interrupts `pthread_kill` itself, and the runtime's locks.
        let handle = runtime.handle();
        let caller = thread::spawn(move || {
            while RELAY_COUNT.load(SeqCst) < 1000 {
                (0..2000).for_each(|index| {
                    _ = unsafe { pthread_kill(TARGETS[index % 2].load(SeqCst) as _, 0) }
                });
                handle.spawn(|| ()).join().unwrap();
            }
        });
        let deadline = Instant::now() + TEST_TIMEOUT;
        while !caller.is_finished() {
            assert!(Instant::now() < deadline, "the caller is deadlocked");
            unsafe {
                pthread_kill(
                    std::os::unix::thread::JoinHandleExt::as_pthread_t(&caller),
                    SIGUSR1,
                )
            };
            thread::sleep(Duration::from_micros(30));
        }
    });
}

#[test]
fn a_profiler_can_unwind_from_any_instruction() {
    static SAMPLE_COUNT: AtomicUsize = AtomicUsize::new(0);
    static MOVED_COUNT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn take_sample(_: c_int) {
        let (tid, mut frames) = (sys::gettid(), [ptr::null_mut(); 64]);
        unsafe { backtrace(frames.as_mut_ptr(), 64) };
        MOVED_COUNT.fetch_add(usize::from(sys::gettid() != tid), SeqCst);
        SAMPLE_COUNT.fetch_add(1, SeqCst);
    }
    run_in_subprocess(&[], || {
        // The first call loads the unwinder.
        take_sample(0);
        for flags in [SA_RESTART, SA_RESTART | SA_NODEFER] {
            install_handler(SIGPROF, take_sample, flags);
            let runtime = tambour_reactor::Runtime::builder()
                .workers(1)
                .slice(Duration::from_micros(50))
                .build()
                .unwrap();
            let (worker, stop) = (std::sync::Arc::new(AtomicUsize::new(0)), Latch::default());
            let tasks = [0, 1, 2].map(|index| {
                let (worker, stop) = (worker.clone(), stop.clone());
                runtime.spawn(move || {
                    let mut inner = tambour_reactor::coroutine::Coroutine::new(|| {
                        loop {
                            tambour_reactor::coroutine::yield_now()
                        }
                    })
                    .unwrap();
                    while !stop.is_open() {
                        worker.store(sys::gettid() as usize, SeqCst);
                        match index {
                            0 => (0..100).for_each(|_| _ = inner.resume()),
                            _ => (0..100)
                                .for_each(|size| unsafe { free(black_box(malloc(size * 500))) }),
                        }
                    }
                })
            });
            let deadline = Instant::now() + Duration::from_secs(1);
            SAMPLE_COUNT.store(0, SeqCst);
            while Instant::now() < deadline || SAMPLE_COUNT.load(SeqCst) < 100 {
                unsafe { syscall(SYS_tgkill, getpid(), worker.load(SeqCst), SIGPROF) };
                thread::sleep(Duration::from_micros(50));
            }
            stop.open();
            tasks.into_iter().for_each(join_task);
        }
        assert_eq!(MOVED_COUNT.load(SeqCst), 0, "a handler was preempted");
    });
}

/// Alternates computing with `sleep`, so that a signal sent during one can arrive during the other.
#[cfg(target_arch = "x86_64")]
fn assert_sleep_is_never_interrupted(sleep: fn(&timespec) -> isize, first_sleep: Duration) {
    run_in_subprocess(&[], || {
        let builder = tambour_reactor::Runtime::builder()
            .workers(1)
            .slice(Duration::from_micros(20));
        let count_interruptions = move || {
            sleep(&to_timespec(first_sleep));
            let (deadline, time) = (
                Instant::now() + Duration::from_secs(1),
                to_timespec(Duration::from_micros(20)),
            );
            let compute_and_sleep = |round: &u64| {
                burn_cpu(Duration::from_micros(round % 200));
                sleep(&time) == -EINTR as isize
            };
            (0..)
                .take_while(|_| Instant::now() < deadline)
                .filter(compute_and_sleep)
                .count()
        };
        assert_eq!(
            join_task(builder.build().unwrap().spawn(count_interruptions)),
            0
        );
    });
}

/// `nanosleep`, with `$load` as the instructions that move its number from rdx to rax.
#[cfg(target_arch = "x86_64")]
macro_rules! raw_sleep {
    ($load:literal) => {
        |time| unsafe {
            let result;
            std::arch::asm!(
                "push rdx", $load, "syscall", "pop rdx",
                in("rdi") time, in("rsi") 0, in("rdx") SYS_nanosleep, out("rax") result, out("rcx") _, out("r11") _,
            );
            result
        }
    };
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_raw_sleep_with_a_constant_number_is_restarted_after_preemption() {
    assert_sleep_is_never_interrupted(raw_sleep!("mov eax, 35"), Duration::ZERO);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_raw_sleep_with_its_number_on_the_stack_is_restarted_after_preemption() {
    assert_sleep_is_never_interrupted(raw_sleep!("mov rax, [rsp]"), Duration::ZERO);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn any_raw_sleep_is_spared_once_the_monitor_has_seen_one() {
    assert_sleep_is_never_interrupted(raw_sleep!("mov rax, rdx"), Duration::from_millis(500));
}

#[test]
fn tasks_are_preempted_while_the_applications_sigurg_handler_uses_the_alternate_stack() {
    static IS_ON_ALTERNATE_STACK: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn record_stack(_: c_int) {
        let mut stack: stack_t = unsafe { mem::zeroed() };
        unsafe { sigaltstack(ptr::null(), &mut stack) };
        IS_ON_ALTERNATE_STACK.store((stack.ss_flags & SS_ONSTACK) as usize, SeqCst);
    }
    run_in_subprocess(&[], || {
        let mut spinner =
            tambour_reactor::coroutine::Coroutine::new(|| burn_cpu(TEST_TIMEOUT)).unwrap();
        install_handler(SIGURG, record_stack, SA_ONSTACK);
        assert_matches_thread(1, || {
            (
                unsafe { raise(SIGURG) },
                IS_ON_ALTERNATE_STACK.swap(0, SeqCst),
            )
                .1
        });
        for _ in 0..10 {
            let state = thread::scope(|scope| scope.spawn(|| spinner.resume()).join().unwrap());
            assert_eq!(
                state,
                tambour_reactor::coroutine::State::Suspended { preempted: true }
            );
        }
    });
}
