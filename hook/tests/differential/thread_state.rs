//! What a task changes in its kernel thread holds for that task, and reaches no other.

use crate::harness::*;
use libc::*;
use std::collections::HashSet;
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;
use std::{fs, mem, ptr, thread};
use tambour_reactor::coroutine::sys;
use tambour_reactor::lock_os_thread;
use tambour_services::Latch;

/// Parks, is preempted, yields and is handed off: every way in which a task leaves its thread.
pub fn switch_in_every_way() {
    sleep_ms(2);
    burn_cpu(Duration::from_millis(5));
    thread::yield_now();
    unsafe { system(ptr::null()) };
}

fn read_status_field(name: &str) -> String {
    // The thread must not change between resolving the link and reading.
    let _guard = tambour_reactor::hold_preemption();
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    status
        .lines()
        .find(|line| line.starts_with(name))
        .unwrap_or_default()
        .into()
}

/// Returns whether `change` had an effect, whether it lasted, and whether concurrent and later tasks
/// were unaffected.
fn observe_change<T: TestOutput + Clone>(change: fn(), read: fn() -> T) -> (bool, bool, bool) {
    let (initial, stop) = (read(), Latch::default());
    let (expected, observer_stop) = (initial.clone(), stop.clone());
    let observers = spawn_many(3, move || {
        let mut is_unaffected = true;
        while !observer_stop.is_open() {
            is_unaffected &= read() == expected;
            sleep_ms(1);
        }
        is_unaffected
    });
    let (changed, after_switches) = spawn(move || {
        change();
        let changed = read();
        switch_in_every_way();
        (changed, read())
    })
    .join();
    let later_tasks = spawn_many(20, move || (switch_in_every_way(), read()).1);
    let is_later_unaffected = later_tasks
        .into_iter()
        .map(TaskHandle::join)
        .collect::<Vec<_>>()
        == vec![initial.clone(); 20];
    stop.open();
    let is_concurrent_unaffected = observers.into_iter().all(TaskHandle::join);
    (
        changed != initial,
        changed == after_switches,
        is_concurrent_unaffected && is_later_unaffected,
    )
}

/// Whether a change takes effect depends on the privileges and on the emulator, so a thread decides.
fn assert_isolated<T: TestOutput + Clone>(change: fn(), read: fn() -> T) -> bool {
    let has_effect = thread::spawn(move || (read(), change(), read()))
        .join()
        .map(|(before, (), after)| before != after)
        .unwrap();
    assert_matches_thread((has_effect, true, true), move || {
        observe_change(change, read)
    });
    has_effect
}

fn is_root() -> bool {
    unsafe { geteuid() == 0 }
}

#[test]
fn file_system_ids_are_isolated() {
    let read = || [read_status_field("Uid:"), read_status_field("Gid:")];
    assert_eq!(
        assert_isolated(|| _ = unsafe { setfsuid(1234) }, read),
        is_root()
    );
    assert_isolated(|| _ = unsafe { setfsgid(1234) }, read);
    assert_isolated(|| _ = unsafe { syscall(SYS_setresuid, -1, 1234, -1) }, read);
}

#[test]
fn capabilities_and_privilege_flags_are_isolated() {
    unsafe extern "C" {
        fn capget(header: *mut [c_int; 2], data: *mut [u32; 6]) -> c_int;
        fn capset(header: *mut [c_int; 2], data: *const [u32; 6]) -> c_int;
    }
    const VERSION: c_int = 0x2008_0522;
    let read = || unsafe {
        let mut data = [0; 6];
        (capget(&mut [VERSION, gettid()], &mut data), data)
    };
    let drop_all = || assert_eq!(unsafe { capset(&mut [VERSION, gettid()], &[0; 6]) }, 0);
    assert_eq!(assert_isolated(drop_all, read), is_root());
    assert!(assert_isolated(
        || _ = unsafe { prctl(PR_SET_KEEPCAPS, 1usize, 0usize, 0usize, 0usize) },
        || unsafe { prctl(PR_GET_KEEPCAPS, 0usize, 0usize, 0usize, 0usize) },
    ));
}

#[test]
fn namespaces_and_the_working_directory_are_isolated() {
    assert_isolated(
        || _ = unsafe { unshare(CLONE_NEWUTS) },
        || {
            (
                tambour_reactor::hold_preemption(),
                fs::read_link("/proc/thread-self/ns/uts").ok(),
            )
                .1
        },
    );
    assert_isolated(
        || _ = unsafe { unshare(CLONE_FS) == 0 && chdir(c"/".as_ptr()) == 0 },
        || std::env::current_dir().unwrap(),
    );
}

fn read_affinity() -> (c_int, c_int) {
    let mut set = unsafe { mem::zeroed() };
    unsafe {
        (
            sched_getaffinity(gettid(), size_of::<cpu_set_t>(), &mut set),
            CPU_COUNT(&set),
        )
    }
}

fn create_current_cpu_set() -> cpu_set_t {
    let mut set = unsafe { mem::zeroed() };
    unsafe { CPU_SET(sched_getcpu() as usize, &mut set) };
    set
}

#[test]
fn scheduling_settings_are_isolated() {
    const SIZE: usize = size_of::<cpu_set_t>();
    assert_isolated(
        || _ = unsafe { sched_setaffinity(0, SIZE, &create_current_cpu_set()) },
        read_affinity,
    );
    assert_isolated(
        || _ = unsafe { pthread_setaffinity_np(pthread_self(), SIZE, &create_current_cpu_set()) },
        read_affinity,
    );
    let read_priority = || unsafe { getpriority(PRIO_PROCESS, gettid() as _) };
    assert_isolated(
        || {
            _ = unsafe {
                setpriority(
                    PRIO_PROCESS,
                    gettid() as _,
                    getpriority(PRIO_PROCESS, 0) + 1,
                )
            }
        },
        read_priority,
    );
    assert_isolated(|| _ = unsafe { nice(1) }, read_priority);
    let read_policy = || unsafe {
        let mut policy = 0;
        (
            pthread_getschedparam(pthread_self(), &mut policy, &mut mem::zeroed()),
            policy,
            sched_getscheduler(0),
        )
    };
    assert_isolated(
        || _ = unsafe { pthread_setschedparam(pthread_self(), SCHED_BATCH, &mem::zeroed()) },
        read_policy,
    );
    assert_isolated(
        || _ = unsafe { syscall(SYS_ioprio_set, 1, 0, 3 << 13) },
        || unsafe { syscall(SYS_ioprio_get, 1, 0) },
    );
    assert_isolated(
        || _ = unsafe { prctl(PR_SET_TIMERSLACK, 77_000usize) },
        || unsafe { prctl(PR_GET_TIMERSLACK) },
    );
}

#[test]
fn the_name_and_the_personality_are_isolated() {
    assert!(assert_isolated(
        || assert_eq!(
            unsafe { pthread_setname_np(pthread_self(), c"renamed".as_ptr()) },
            0
        ),
        || read_status_field("Name:").contains("renamed"),
    ));
    assert_isolated(
        || _ = unsafe { personality(ADDR_NO_RANDOMIZE as _) },
        || unsafe { personality(0xffff_ffff) },
    );
}

#[test]
fn lock_os_thread_isolates_a_raw_system_call() {
    let change = || {
        lock_os_thread();
        unsafe { sys::syscall(SYS_prctl, [PR_SET_KEEPCAPS as usize, 1]) }.unwrap();
    };
    assert!(assert_isolated(change, || unsafe {
        sys::syscall(SYS_prctl, [PR_GET_KEEPCAPS as usize])
    }
    .unwrap()));
}

#[test]
fn a_locked_task_keeps_its_thread_through_every_wait_and_the_thread_then_exits() {
    let body = || {
        lock_os_thread();
        let (tid, (local, remote)) = (sys::gettid(), create_tcp_pair());
        let writer = spawn_delayed(move || write_bytes(&remote, "data"));
        assert_eq!((read_text(&local), writer.join()), (ok_text("data"), Ok(4)));
        switch_in_every_way();
        let spinner =
            tambour_reactor::coroutine::Coroutine::new(|| burn_cpu(Duration::from_millis(30)));
        spinner.unwrap().join().unwrap();
        assert_eq!([sys::gettid(), unsafe { gettid() }], [tid; 2]);
        tid
    };
    assert_runs_concurrently((), move || {
        let path = format!("/proc/self/task/{}", spawn(body).join());
        tambour_services::wait_until("the thread exits", || !fs::exists(&path).unwrap());
    });
}

#[test]
fn a_change_by_thread_id_reaches_only_the_task_that_has_it() {
    assert_matches_thread((0, 1, 0), || unsafe {
        let ((sender, receiver), changed) = (mpsc::channel(), Latch::default());
        let (initial, latch) = (getpriority(PRIO_PROCESS, 0), changed.clone());
        // The highest nice value cannot be raised.
        let increment = i32::from(initial < 19);
        let target = spawn(move || {
            sender.send(gettid()).unwrap();
            latch.wait();
            switch_in_every_way();
            getpriority(PRIO_PROCESS, 0)
        });
        let status = setpriority(
            PRIO_PROCESS,
            receiver.recv().unwrap() as _,
            initial + increment,
        );
        changed.open();
        (
            status,
            target.join() - initial - increment + 1,
            getpriority(PRIO_PROCESS, 0) - initial,
        )
    });
}

pub fn change_mask(how: c_int, signal: c_int) {
    assert_eq!(
        unsafe { pthread_sigmask(how, &create_signal_set(signal), ptr::null_mut()) },
        0
    );
}

pub fn create_signal_set(signal: c_int) -> sigset_t {
    let mut set = unsafe { mem::zeroed() };
    unsafe { sigaddset(&mut set, signal) };
    set
}

fn read_mask() -> u64 {
    let mut set = unsafe { mem::zeroed() };
    unsafe { sigprocmask(SIG_BLOCK, ptr::null(), &mut set) };
    sys::read_mask(&set)
}

fn install_signal_stack() {
    let stack = stack_t {
        ss_sp: vec![0u8; 99_000].leak().as_mut_ptr().cast(),
        ss_flags: 0,
        ss_size: 99_000,
    };
    assert_eq!(unsafe { sigaltstack(&stack, ptr::null_mut()) }, 0);
}

fn has_installed_signal_stack() -> bool {
    let mut stack = unsafe { mem::zeroed() };
    unsafe { sigaltstack(ptr::null(), &mut stack) };
    stack.ss_size == 99_000
}

#[test]
fn the_signal_mask_and_the_alternate_stack_are_isolated() {
    assert!(assert_isolated(
        || change_mask(SIG_BLOCK, SIGWINCH),
        || (read_mask(), read_status_field("SigBlk:"))
    ));
    let block_all = || unsafe {
        let mut set = mem::zeroed();
        sigfillset(&mut set);
        sigprocmask(SIG_SETMASK, &set, ptr::null_mut());
        assert_eq!(read_mask(), sys::BLOCKABLE_SIGNALS & sys::read_mask(&set));
    };
    assert!(assert_isolated(block_all, read_mask));
    assert!(assert_isolated(
        install_signal_stack,
        has_installed_signal_stack
    ));
}

#[test]
fn a_spawned_task_inherits_the_signal_mask() {
    assert_matches_thread(true, || {
        change_mask(SIG_BLOCK, SIGWINCH);
        spawn(read_mask).join() == read_mask()
    });
}

#[test]
fn masks_ids_and_clocks_cost_no_thread() {
    const TASK_COUNT: usize = 100;
    let barrier = Arc::new(Barrier::new(TASK_COUNT));
    let runtime = create_runtime(1);
    let body = move || {
        change_mask(SIG_BLOCK, SIGWINCH);
        install_signal_stack();
        let _ = (
            unsafe { gettid() },
            read_cpu_time(CLOCK_THREAD_CPUTIME_ID),
            read_usage_time(),
        );
        barrier.wait();
        sys::gettid()
    };
    let tasks = Vec::from_iter((0..TASK_COUNT).map(|_| runtime.spawn(body.clone())));
    let thread_count = HashSet::<_>::from_iter(tasks.into_iter().map(join_task)).len();
    assert!(thread_count < TASK_COUNT / 2, "{thread_count} threads");
}

#[test]
fn a_task_that_blocks_all_signals_is_still_preempted() {
    let (stop, runtime) = (Latch::default(), create_runtime(1));
    let spinner_stop = stop.clone();
    let spinner = runtime.spawn(move || {
        let mut set = unsafe { mem::zeroed() };
        unsafe { sigfillset(&mut set) };
        unsafe { pthread_sigmask(SIG_SETMASK, &set, ptr::null_mut()) };
        let mut inner =
            tambour_reactor::coroutine::Coroutine::new(move || spinner_stop.spin()).unwrap();
        inner.resume()
    });
    assert_eq!(
        join_task(spinner),
        tambour_reactor::coroutine::State::Suspended { preempted: true }
    );
    stop.open();
}

#[test]
fn the_thread_id_is_constant_and_unique() {
    unsafe extern "C" {
        fn pthread_gettid_np(thread: pthread_t) -> pid_t;
    }
    assert_matches_under_preemption(12, || {
        let barrier = Arc::new(Barrier::new(12));
        let tasks = spawn_many(12, move || unsafe {
            let tid = gettid();
            switch_in_every_way();
            barrier.wait();
            assert_eq!(
                [
                    gettid(),
                    syscall(SYS_gettid) as _,
                    pthread_gettid_np(pthread_self())
                ],
                [tid; 3]
            );
            assert_eq!(
                [
                    syscall(SYS_tgkill, getpid(), tid, 0) as _,
                    pthread_setschedprio(pthread_self(), 0)
                ],
                [0; 2]
            );
            assert_eq!(gettid(), tid);
            barrier.wait();
            tid
        });
        HashSet::<_>::from_iter(tasks.into_iter().map(TaskHandle::join)).len()
    });
}

fn read_cpu_time(clock: clockid_t) -> Duration {
    let mut time = to_timespec(Duration::ZERO);
    assert_eq!(unsafe { clock_gettime(clock, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn read_usage_time() -> Duration {
    let mut usage: rusage = unsafe { mem::zeroed() };
    assert_eq!(unsafe { getrusage(RUSAGE_THREAD, &mut usage) }, 0);
    [usage.ru_utime, usage.ru_stime]
        .map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000))
        .iter()
        .sum()
}

#[test]
fn cpu_clocks_count_only_the_tasks_own_time() {
    const WORK: Duration = Duration::from_millis(100);
    assert_matches_thread([(true, true); 3], || {
        let get_own_clock = || {
            let mut clock = 0;
            assert_eq!(
                unsafe { pthread_getcpuclockid(pthread_self(), &mut clock) },
                0
            );
            clock
        };
        let read_all = move || {
            [
                read_cpu_time(CLOCK_THREAD_CPUTIME_ID),
                read_cpu_time(get_own_clock()),
                read_usage_time(),
            ]
        };
        let (start, idle_clock) = (read_all(), get_own_clock());
        let (busy_times, idle_time_seen_by_other) = spawn(move || {
            let start = read_all();
            let mut previous = start;
            while previous[0] - start[0] < WORK {
                burn_cpu(Duration::from_millis(1));
                let now = read_all();
                assert!(
                    (0..3).all(|index| now[index] >= previous[index]),
                    "{previous:?} {now:?}"
                );
                previous = now;
            }
            (
                [0, 1, 2].map(|index| previous[index] - start[index]),
                read_cpu_time(idle_clock),
            )
        })
        .join();
        let end = read_all();
        assert!((start[0]..=end[0]).contains(&idle_time_seen_by_other));
        [0, 1, 2].map(|index| {
            (
                busy_times[index] > WORK * 3 / 4,
                end[index] - start[index] < WORK / 2,
            )
        })
    });
}

#[test]
fn a_thread_that_a_task_spawns_has_an_rseq_area_if_any_thread_does() {
    // A thread can register only one area.
    let can_register_area = || {
        #[repr(align(32))]
        struct Area([u32; 8]);
        let area = Box::leak(Box::new(Area([0; 8])));
        unsafe { syscall(SYS_rseq, area.0.as_mut_ptr(), 32, 0, 0) == 0 }
    };
    let expected = thread::spawn(can_register_area).join().unwrap();
    assert_matches_thread(expected, move || {
        thread::spawn(can_register_area).join().unwrap()
    });
}

#[test]
fn spare_threads_inherit_the_priority_and_timer_slack_of_the_runtimes_creator() {
    let read = || unsafe { (getpriority(PRIO_PROCESS, 0), prctl(PR_GET_TIMERSLACK)) };
    tambour_services::run_in_subprocess(&[], || {
        // Only root can raise the priority.
        unsafe { setpriority(PRIO_PROCESS, 0, -3) };
        let (expected, runtime) = (read(), create_runtime(1));
        // The monitor starts a thread to replace each one that blocks in a raw call.
        let block_then_read = move || {
            let (values, time) = (read(), to_timespec(Duration::from_millis(100)));
            let _ = unsafe { sys::syscall(SYS_nanosleep, [&raw const time as usize]) };
            values
        };
        let tasks = [(); 6].map(|()| runtime.spawn(block_then_read));
        assert_eq!(tasks.map(join_task), [expected; 6]);
    });
}

#[test]
fn a_single_issuer_ring_accepts_its_owner_after_waits() {
    const SINGLE_ISSUER: u32 = 1 << 12;
    const REGISTER_PERSONALITY: usize = 9;
    // `None` where io_uring is unavailable.
    let use_ring = || unsafe {
        let mut parameters = [0u32; 30];
        parameters[2] = SINGLE_ISSUER;
        let ring = check_status(syscall(SYS_io_uring_setup, 4, parameters.as_mut_ptr())).ok()?;
        let results = [(); 4].map(|()| {
            switch_in_every_way();
            check_status(syscall(
                SYS_io_uring_register,
                ring as c_int,
                REGISTER_PERSONALITY,
                0usize,
                0usize,
            ))
        });
        close(ring as c_int);
        Some(results)
    };
    let expected = thread::spawn(use_ring).join().unwrap();
    assert!(expected.iter().flatten().all(Result::is_ok));
    assert_matches_thread(expected, use_ring);
}
