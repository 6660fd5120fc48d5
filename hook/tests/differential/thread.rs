//! Calls that depend on the caller's thread control block.

use crate::harness::*;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{env, mem, ptr};

#[test]
fn pthread_queries_on_the_current_thread_succeed() {
    assert_matches_thread(([0; 4], true), || unsafe {
        let (current_thread, mut attributes, mut cpus, mut clock) =
            (libc::pthread_self(), mem::zeroed(), mem::zeroed(), 0);
        let statuses = [
            libc::pthread_getattr_np(current_thread, &mut attributes),
            libc::pthread_getaffinity_np(current_thread, size_of::<libc::cpu_set_t>(), &mut cpus),
            libc::pthread_getschedparam(current_thread, &mut 0, &mut mem::zeroed()),
            libc::pthread_getcpuclockid(current_thread, &mut clock)
                | libc::clock_gettime(clock, &mut mem::zeroed()),
        ];
        let (mut stack, mut size) = (ptr::null_mut(), 0);
        libc::pthread_attr_getstack(&attributes, &mut stack, &mut size);
        (
            statuses,
            (stack as usize..stack as usize + size).contains(&(&raw const current_thread as usize)),
        )
    });
}

#[test]
fn concurrent_credential_changes_return() {
    assert_matches_under_preemption(vec![(Ok(0), Err(libc::EINVAL)); 4], || {
        let change = || unsafe {
            (
                check_status(libc::setuid(libc::getuid())),
                check_status(libc::setegid(u32::MAX)),
            )
        };
        spawn_many(4, change)
            .into_iter()
            .map(TaskHandle::join)
            .collect::<Vec<_>>()
    });
}

#[test]
fn a_forked_child_can_change_its_user_before_exec() {
    assert_matches_thread(true, || {
        Command::new("true")
            .uid(unsafe { libc::getuid() })
            .status()
            .unwrap()
            .success()
    });
}

#[test]
fn pthread_once_runs_a_slow_initializer_once_under_contention() {
    static RUN_COUNT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn initialize() {
        std::thread::sleep(DELAY);
        RUN_COUNT.fetch_add(1, SeqCst);
    }
    assert_runs_concurrently(vec![1; 20], || {
        let (once, before) = (SharedObject::zeroed(), RUN_COUNT.load(SeqCst));
        let contend = move || unsafe {
            libc::pthread_once(once.get(), initialize) as usize + RUN_COUNT.load(SeqCst) - before
        };
        spawn_many(20, contend)
            .into_iter()
            .map(TaskHandle::join)
            .collect::<Vec<_>>()
    });
}

#[test]
fn backtraces_are_taken_under_preemption() {
    assert_matches_under_preemption(vec![true; 4], || {
        let trace = || {
            (0..50).all(|_| {
                std::backtrace::Backtrace::force_capture().status()
                    == std::backtrace::BacktraceStatus::Captured
            })
        };
        spawn_many(4, trace)
            .into_iter()
            .map(TaskHandle::join)
            .collect::<Vec<_>>()
    });
}

#[test]
fn pthread_exit_in_a_coroutine_aborts_with_the_cause() {
    const NAME: &str = "thread::pthread_exit_in_a_coroutine_aborts_with_the_cause";
    if env::var_os("IN_CHILD").is_some() {
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &mem::zeroed()) };
        join_task::<()>(create_runtime(1).spawn(|| unsafe { libc::pthread_exit(ptr::null_mut()) }));
    }
    let child = Command::new(env::var("TAMBOUR_TEST_RUNNER").unwrap_or("env".into()))
        .arg(env::current_exe().unwrap())
        .args([NAME, "--nocapture"])
        .env("IN_CHILD", "1")
        .output()
        .unwrap();
    assert_eq!(child.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8_lossy(&child.stderr).contains("pthread_exit in a coroutine"));
}
