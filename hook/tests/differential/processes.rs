//! Child processes, and the locks that are shared with them.

use crate::harness::*;
use crate::thread_state::switch_in_every_way;
use libc::*;
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{mem, ptr};
use tambour_services::{Latch, run_in_subprocess};

fn map_shared<T>() -> SharedObject<T> {
    let flags = MAP_SHARED | MAP_ANONYMOUS;
    SharedObject::from_pointer(
        unsafe {
            mmap(
                ptr::null_mut(),
                size_of::<T>(),
                PROT_READ | PROT_WRITE,
                flags,
                -1,
                0,
            )
        }
        .cast(),
    )
}

fn wait_for_exit_code(child: pid_t) -> c_int {
    let mut status = 0;
    assert_eq!(unsafe { waitpid(child, &mut status, 0) }, child);
    assert!(WIFEXITED(status), "status {status}");
    WEXITSTATUS(status)
}

/// Returns the exit code of a forked child that runs `body`.
pub fn run_in_forked_child(body: impl FnOnce() -> c_int) -> c_int {
    match unsafe { fork() } {
        0 => unsafe {
            alarm(TEST_TIMEOUT.as_secs() as _);
            _exit(body())
        },
        child => wait_for_exit_code(child),
    }
}

#[test]
fn closing_a_descriptor_in_a_vfork_child_does_not_affect_the_parent() {
    /// Rust cannot declare that `vfork` returns twice, so the child touches no variable of this frame.
    #[inline(never)]
    fn close_in_vfork_child(fd: c_int) -> pid_t {
        extern "C" fn run_child(fd: c_int) -> ! {
            unsafe { _exit(close(fd)) }
        }
        #[allow(deprecated)]
        match unsafe { vfork() } {
            0 => run_child(fd),
            child => child,
        }
    }
    assert_parks((0, ok_text("data")), || {
        let (local, remote) = create_tcp_pair();
        let fd = local.as_raw_fd();
        let reader = spawn(move || read_text(&local));
        std::thread::sleep(DELAY);
        let exit_code = wait_for_exit_code(close_in_vfork_child(fd));
        std::thread::sleep(DELAY);
        write_bytes(&remote, "data").unwrap();
        (exit_code, reader.join())
    });
}

#[test]
fn no_other_task_runs_in_a_forked_child() {
    extern "C" fn compute() {
        burn_cpu(Duration::from_millis(5));
    }
    extern "C" fn compute_and_wait() {
        // A preemption that was requested during the fork would happen here.
        drop(tambour_reactor::hold_preemption());
        compute();
        sleep_ms(5);
    }
    run_in_subprocess(&[], || {
        // Copying the page tables of these makes each fork outlast a slice.
        let _blocks = std::hint::black_box(vec![vec![1u8; 4000]; 40_000]);
        assert_eq!(
            unsafe { pthread_atfork(Some(compute), None, Some(compute_and_wait)) },
            0
        );
        assert_matches_thread(0, || {
            let (intruder_count, stop) = (map_shared::<AtomicUsize>(), Latch::default());
            let (pid, observer_stop) = (std::process::id(), stop.clone());
            let observers = spawn_many(3, move || {
                while !observer_stop.is_open() {
                    if std::process::id() != pid {
                        unsafe { (*intruder_count.get()).fetch_add(1, SeqCst) };
                        unsafe { _exit(0) };
                    }
                    std::thread::yield_now();
                }
            });
            (0..5).for_each(|_| assert_eq!(run_in_forked_child(|| 0), 0));
            stop.open();
            observers.into_iter().for_each(TaskHandle::join);
            unsafe { (*intruder_count.get()).load(SeqCst) }
        });
    });
}

#[test]
fn a_forked_child_exits_when_its_task_returns() {
    run_in_subprocess(&[], || {
        assert_matches_thread(0, || wait_for_exit_code(spawn(|| unsafe { fork() }).join()));
    });
}

#[test]
fn a_forked_child_can_spawn_tasks() {
    run_in_subprocess(&[], || {
        let spawn_sleeper = || {
            tambour_reactor::spawn(|| (sleep_ms(1), 7).1)
                .join()
                .unwrap()
        };
        let runtime = create_runtime(1);
        assert_eq!(spawn_sleeper(), 7);
        assert_matches_thread(7, move || run_in_forked_child(spawn_sleeper));
        let use_and_drop_runtime = || {
            runtime
                .spawn(|| 8)
                .join()
                .map(|code| (drop(runtime), code).1)
                .unwrap()
        };
        assert_eq!(run_in_forked_child(use_and_drop_runtime), 8);
    });
}

fn create_mutex(
    configure: unsafe fn(*mut pthread_mutexattr_t) -> c_int,
) -> SharedObject<pthread_mutex_t> {
    let (mutex, mut attributes) = (map_shared(), unsafe { mem::zeroed() });
    unsafe {
        pthread_mutexattr_init(&mut attributes);
        pthread_mutexattr_setpshared(&mut attributes, PTHREAD_PROCESS_SHARED);
        assert_eq!(configure(&mut attributes), 0);
        assert_eq!(pthread_mutex_init(mutex.get(), &attributes), 0);
    }
    mutex
}

#[test]
fn a_shared_lock_records_an_owner_that_no_other_process_can_have() {
    assert_matches_thread((true, [0, EBUSY, 0, 0], [0, EDEADLK, 0]), || unsafe {
        let mutex = create_mutex(|attributes| {
            pthread_mutexattr_settype(attributes, PTHREAD_MUTEX_RECURSIVE)
        });
        assert_eq!(pthread_mutex_lock(mutex.get()), 0);
        let owner = mutex.get().cast::<c_int>().add(2).read();
        let is_kernel_thread = std::fs::exists(format!("/proc/self/task/{owner}")).unwrap();
        switch_in_every_way();
        let mutex_results = [
            pthread_mutex_trylock(mutex.get()),
            spawn(move || pthread_mutex_trylock(mutex.get())).join(),
            pthread_mutex_unlock(mutex.get()),
            pthread_mutex_unlock(mutex.get()),
        ];
        let (lock, mut attributes) = (map_shared(), mem::zeroed());
        pthread_rwlockattr_setpshared(&mut attributes, PTHREAD_PROCESS_SHARED);
        pthread_rwlock_init(lock.get(), &attributes);
        let rwlock_results = [
            pthread_rwlock_wrlock,
            pthread_rwlock_rdlock,
            pthread_rwlock_unlock,
        ]
        .map(|call| call(lock.get()));
        (is_kernel_thread, mutex_results, rwlock_results)
    });
}

#[test]
fn a_robust_mutex_reports_that_its_owner_died() {
    // qemu-user has no robust lists, and glibc then refuses a shared robust mutex.
    if std::env::var_os("TAMBOUR_TEST_RUNNER").is_some() {
        return;
    }
    run_in_subprocess(&[], || {
        assert_matches_thread([[EOWNERDEAD, 0, 0]; 2], || unsafe {
            let mutex = create_mutex(|attributes| {
                pthread_mutexattr_setrobust(attributes, PTHREAD_MUTEX_ROBUST)
            });
            let recover = move || {
                let status = pthread_mutex_timedlock(
                    mutex.get(),
                    &add_to_clock(CLOCK_REALTIME, Duration::from_secs(10)),
                );
                [
                    status,
                    pthread_mutex_consistent(mutex.get()),
                    pthread_mutex_unlock(mutex.get()),
                ]
            };
            assert_eq!(spawn(move || pthread_mutex_lock(mutex.get())).join(), 0);
            let after_task_end = recover();
            let lock_and_exit = move || _exit(pthread_mutex_lock(mutex.get()));
            assert_eq!(run_in_forked_child(|| spawn(lock_and_exit).join()), 0);
            [after_task_end, recover()]
        });
    });
}

#[test]
fn a_priority_inheriting_mutex_keeps_its_protocol_and_excludes_tasks_and_threads() {
    assert_matches_under_preemption(100, || unsafe {
        let mutex = create_mutex(|attributes| {
            let mut protocol = 0;
            pthread_mutexattr_setprotocol(attributes, PTHREAD_PRIO_INHERIT);
            pthread_mutexattr_getprotocol(attributes, &mut protocol);
            protocol - PTHREAD_PRIO_INHERIT
        });
        let count = SharedObject::<usize>::zeroed();
        let increment = move || {
            for _ in 0..20 {
                assert_eq!(pthread_mutex_lock(mutex.get()), 0);
                let previous = count.get().read_volatile();
                usleep(100);
                count.get().write_volatile(previous + 1);
                assert_eq!(pthread_mutex_unlock(mutex.get()), 0);
            }
        };
        let (thread, tasks) = (std::thread::spawn(increment), spawn_many(4, increment));
        tasks.into_iter().for_each(TaskHandle::join);
        thread.join().unwrap();
        count.get().read()
    });
}

#[test]
fn a_child_with_a_parent_death_signal_lives_as_long_as_its_task() {
    let body = || {
        let mut command = Command::new("sleep");
        let set_signal = || {
            unsafe { prctl(PR_SET_PDEATHSIG, SIGKILL as usize) };
            Ok(())
        };
        let mut child = unsafe { command.arg("100").pre_exec(set_signal) }
            .spawn()
            .unwrap();
        // The thread that forked becomes a spare, or another task locks it.
        spawn_many(8, switch_in_every_way)
            .into_iter()
            .for_each(TaskHandle::join);
        spawn(tambour_reactor::lock_os_thread).join();
        // Longer than a spare thread's idle timeout.
        sleep_ms(3000);
        unsafe { kill(child.id() as _, SIGTERM) };
        child.wait().unwrap().signal()
    };
    let (thread, runtimes) = (std::thread::spawn(body), [1, 2].map(create_runtime));
    let tasks = runtimes.each_ref().map(|runtime| runtime.spawn(body));
    assert_eq!(thread.join().unwrap(), Some(SIGTERM));
    assert_eq!(tasks.map(join_task), [Some(SIGTERM); 2]);
}
