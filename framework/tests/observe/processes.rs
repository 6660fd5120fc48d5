//! Tests that need a process of their own.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tambour::observe::{self, dump_on_signal};
use tambour::routing::get;
use tambour::{Router, Runtime};
use tambour_services::{Latch, run_in_subprocess, wait_for_value, wait_until};

use crate::{
    LATCH_WAIT, TestServer, create_quiet_builder, find_metric, has_frame, millis, with_clones,
};

#[inline(never)]
fn call_from_marker(inner: fn()) {
    thread::sleep(millis(1));
    inner();
    black_box(());
}

#[test]
fn a_panic_shows_the_coroutines_frames() {
    let text = run_in_subprocess(&["RUST_BACKTRACE=1"], || {
        assert!(
            tambour::spawn(|| call_from_marker(|| panic!("injected")))
                .join()
                .is_err()
        );
    });
    assert!(
        text.contains("injected") && text.contains("processes::call_from_marker"),
        "{text}"
    );
}

#[test]
fn gdb_shows_the_coroutines_frames() {
    #[unsafe(no_mangle)]
    #[inline(never)]
    fn gdb_stops_here() {
        black_box(());
    }
    let commands = [
        "handle SIGURG nostop noprint pass",
        "break gdb_stops_here",
        "run",
        "backtrace",
        "continue",
    ];
    let mut gdb = vec!["gdb", "-batch", "-nx"];
    gdb.extend(
        commands
            .into_iter()
            .flat_map(|command| ["-ex", command])
            .chain(["--args"]),
    );
    let text = run_in_subprocess(&gdb, || {
        tambour::spawn(|| call_from_marker(gdb_stops_here))
            .join()
            .unwrap()
    });
    let frames: Vec<_> = text.lines().filter(|line| line.starts_with('#')).collect();
    assert!(frames[1].contains("call_from_marker"), "{text}");
    assert!(
        frames.last().unwrap().contains("entry_trampoline"),
        "{text}"
    );
}

#[test]
fn a_signal_writes_a_dump_to_standard_error() {
    run_in_subprocess(&[], || {
        for signal in [libc::SIGKILL, libc::SIGSEGV, 0, -1, 1000] {
            assert!(
                dump_on_signal(signal)
                    .unwrap_err()
                    .to_string()
                    .contains("SIGUSR1")
            );
        }
        dump_on_signal(libc::SIGUSR1).unwrap();
        let log = tempfile::NamedTempFile::new().unwrap();
        // SAFETY: both descriptors are open.
        unsafe { libc::dup2(std::os::fd::AsRawFd::as_raw_fd(&log), libc::STDERR_FILENO) };
        let _task = tambour::spawn(|| Latch::default().wait());
        wait_until("the dump", || {
            signal_hook::low_level::raise(libc::SIGUSR1).unwrap();
            let text = std::fs::read_to_string(&log).unwrap();
            text.contains("tambour: 1 coroutine\n") && text.contains(LATCH_WAIT)
        });
    });
}

#[test]
fn ten_thousand_coroutines_are_all_in_the_dump_and_other_work_continues() {
    static PARKED_COUNT: AtomicUsize = AtomicUsize::new(0);
    static ITERATION_COUNT: AtomicUsize = AtomicUsize::new(0);
    run_in_subprocess(&[], || {
        let (runtime, latch) = (
            Runtime::builder().workers(1).build().unwrap(),
            Latch::default(),
        );
        for _ in 0..10_000 {
            runtime.spawn(with_clones!(latch => {
                PARKED_COUNT.fetch_add(1, SeqCst);
                latch.wait();
            }));
        }
        wait_until("all parked", || PARKED_COUNT.load(SeqCst) == 10_000);
        runtime.spawn(|| {
            loop {
                ITERATION_COUNT.fetch_add(1, SeqCst);
                thread::sleep(millis(1));
            }
        });
        wait_until("one group", || {
            let (before, dump) = (ITERATION_COUNT.load(SeqCst), tambour::dump());
            assert!(
                dump.groups()
                    .iter()
                    .map(|group| group.coroutines.len())
                    .sum::<usize>()
                    >= 10_000
            );
            dump.groups()[0].coroutines.len() == 10_000 && ITERATION_COUNT.load(SeqCst) > before + 5
        });
    });
}

#[test]
fn on_os_threads_requests_are_counted_and_the_other_tools_report_no_coroutines() {
    run_in_subprocess(&["TAMBOUR_BACKEND=threads"], || {
        let observer = create_quiet_builder().build().unwrap();
        let sleep_and_check_account = || {
            thread::sleep(millis(30));
            observe::account().is_none().to_string()
        };
        let server = TestServer::start(
            Router::new().route("/sleep", get(sleep_and_check_account)),
            Some(&observer),
        );
        assert_eq!(server.get("/sleep").1, "true");
        let time = find_metric(
            &observer.metrics(),
            "tambour_request_duration_seconds_sum{route=\"/sleep\"}",
        );
        assert!(time.unwrap() >= 0.029);
        assert!(tambour::dump().to_string().contains("OS threads"));
        assert_eq!(
            observer.trace(millis(1)).recorded()
                + observer.profile(millis(1)).on_cpu.iter().count(),
            0
        );
        let error = tambour::fault::Faults::seeded(1).inject().unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::Unsupported);
    });
}

#[test]
fn a_dump_without_free_descriptors_does_not_affect_later_dumps() {
    run_in_subprocess(&[], || {
        let latch = Latch::default();
        let _task = tambour::spawn(with_clones!(latch => latch.wait()));
        latch.wait_for_arrivals(1);
        let take_backtrace = || {
            wait_for_value("the task is parked", || {
                let group = tambour::dump().groups()[0].clone();
                let has_frames = group.backtrace.frames().next().is_some();
                (has_frames && group.coroutines[0].waiting_since.is_some())
                    .then_some(group.backtrace)
            })
        };
        let limit = getrlimit(Resource::Nofile);
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(0),
                ..limit
            },
        )
        .unwrap();
        assert!(!has_frame(&take_backtrace(), LATCH_WAIT));
        setrlimit(Resource::Nofile, limit).unwrap();
        let backtrace = take_backtrace();
        assert!(has_frame(&backtrace, LATCH_WAIT), "{backtrace}");
    });
}

/// Without debug information, only its symbol tells which crate a frame belongs to.
#[test]
fn without_debug_information_a_backtrace_still_ends_at_the_programs_outermost_function() {
    use tambour::{Service, extract::Request, response::Response};

    fn wait_in_handler() {
        Latch::default().wait();
    }
    struct WaitingService;
    impl Service for WaitingService {
        fn call(&self, _: Request) -> Response {
            Latch::default().wait();
            Response::default()
        }
    }

    let directory = tempfile::tempdir().unwrap();
    let stripped = directory.path().join("stripped");
    let script = r#"strip --strip-debug -o "$0" "$1" && shift && exec "$0" "$@""#;
    run_in_subprocess(&["sh", "-c", script, stripped.to_str().unwrap()], || {
        let app = Router::new()
            .route("/function", get(wait_in_handler))
            .route("/closure", get(|| Latch::default().wait()))
            .route_service("/service", WaitingService);
        let server = TestServer::start(app, None);
        let _requests = ["/function", "/closure", "/service"].map(|path| server.send_get(path));
        let _task = tambour::spawn(wait_in_handler);
        for (route, expected_suffix) in [
            (Some("/function"), "::wait_in_handler"),
            (Some("/closure"), "}"),
            (
                Some("/service"),
                "::WaitingService as tambour::routing::route::Service>::call",
            ),
            (None, "::wait_in_handler"),
        ] {
            let backtrace = wait_for_value("the task is parked", || {
                let dump = tambour::dump();
                let mut groups = dump.groups().iter();
                let group = groups.find(|group| {
                    let task = &group.coroutines[0];
                    task.route == route
                        && task.waiting_since.is_some()
                        && has_frame(&group.backtrace, LATCH_WAIT)
                })?;
                Some(group.backtrace.clone())
            });
            let outermost: Vec<_> = backtrace.frames().rev().take(2).collect();
            assert_eq!(outermost[0].location, None);
            assert!(
                outermost[0].function.ends_with(expected_suffix),
                "{backtrace}"
            );
            assert!(outermost[1].function.ends_with(LATCH_WAIT), "{backtrace}");
        }
    });
}
