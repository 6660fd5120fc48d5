//! The end of a server's process: nothing outlasts `shutdown_timeout`, and signals keep the meaning
//! that the program gave them. Each test runs in a subprocess, which must exit to pass.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{env, mem, thread};

use rustix::process::{Resource, Rlimit, Signal, getpid, kill_process, setrlimit};
use tambour::{Router, Server, routing};
use tambour_services::{Latch, run_on_both_backends, wait_until};

use crate::app;
use crate::support::{Client, TestServer, format_get};

fn start_with_short_timeout(router: Router) -> TestServer {
    TestServer::start_with(router, |server| {
        server.shutdown_timeout(Duration::from_millis(300))
    })
}

fn shut_down(server: TestServer) {
    server.handle.shutdown();
    server.join();
}

#[test]
fn endless_tasks_are_abandoned_and_logged() {
    for output in run_on_both_backends(|| {
        let (server, latch) = (
            start_with_short_timeout(app::create_router()),
            Latch::default(),
        );
        let (waiter, spinner) = (latch.clone(), latch.clone());
        server.handle.spawn(move || waiter.wait());
        server
            .handle
            .spawn(move || tambour::spawn(move || spinner.spin()));
        latch.wait_for_arrivals(2);
        shut_down(server);
    }) {
        assert!(
            output.contains("shutdown_timeout (300ms) expired: abandoning 2 tasks"),
            "{output}"
        );
    }
}

#[test]
fn an_endless_thread_local_destructor_does_not_delay_exit() {
    struct BlocksOnDrop;
    impl Drop for BlocksOnDrop {
        fn drop(&mut self) {
            Latch::default().wait();
        }
    }
    thread_local!(static VALUE: BlocksOnDrop = const { BlocksOnDrop });

    for output in run_on_both_backends(|| {
        let router = Router::new().route("/", routing::get(|| VALUE.with(|_| "hello")));
        let server = TestServer::start_with(router, |server| {
            server.shutdown_timeout(Duration::from_secs(1))
        });
        assert_eq!(server.get("/").expect_ok(), "hello");
        shut_down(server);
    }) {
        let is_logged = output.contains("expired: abandoning thread-local destructors");
        // The thread back end never joins its threads, so it has nothing to abandon.
        assert!(is_logged || output.contains("on OS threads"), "{output}");
    }
}

#[test]
fn a_full_standard_error_pipe_does_not_delay_exit() {
    run_on_both_backends(|| {
        let (router, latch) = app::create_latched_router();
        let write_forever = || -> io::Result<()> {
            loop {
                io::stderr().write_all(&[b'x'; 4096])?;
            }
        };
        let server = start_with_short_timeout(router.route("/write", routing::get(write_forever)));
        let _blocked = server.send(format_get("/latch"));
        latch.wait_for_arrivals(1);
        let (reader, writer) = io::pipe().unwrap();
        // SAFETY: both descriptors are open.
        assert_eq!(unsafe { libc::dup2(writer.as_raw_fd(), 2) }, 2);
        let _writing = server.send(format_get("/write"));
        wait_until("the pipe is full", || {
            rustix::io::ioctl_fionread(&reader).unwrap() >= 65536
        });
        mem::forget(reader);
        shut_down(server);
    });
}

#[test]
fn a_thread_limit_does_not_delay_exit() {
    for output in run_on_both_backends(|| {
        let (router, latch) = app::create_latched_router();
        let server = start_with_short_timeout(router);
        let mut clients = vec![server.send(format_get("/latch"))];
        latch.wait_for_arrivals(1);
        // SAFETY: no memory is passed. The limit does not apply to root.
        assert!(unsafe { libc::geteuid() != 0 || libc::setuid(65534) == 0 });
        let no_threads = Rlimit {
            current: Some(0),
            maximum: Some(0),
        };
        setrlimit(Resource::Nproc, no_threads).unwrap();
        assert!(thread::Builder::new().spawn(|| ()).is_err());
        clients.extend((0..100).map(|_| server.send(format_get("/latch"))));
        shut_down(server);
    }) {
        assert!(output.contains("expired: closing "), "{output}");
    }
}

/// Runs a server that handles signals, calls `while_serving`, and stops it with SIGTERM.
fn serve_until_sigterm(while_serving: impl FnOnce()) {
    let server = Server::bind("127.0.0.1:0").unwrap().workers(1);
    let address = server.local_addr().unwrap();
    let serving = thread::spawn(|| server.serve(app::create_router()));
    Client::connect(address).assert_reusable();
    while_serving();
    kill_process(getpid(), Signal::TERM).unwrap();
    wait_until("serve returns", || serving.is_finished());
}

fn register_sigterm_flag(flag: &Arc<AtomicBool>) {
    signal_hook::flag::register(libc::SIGTERM, flag.clone()).unwrap();
}

/// Asserts that SIGTERM reaches the handler that sets `flag`, after and during another `serve`.
fn assert_handler_is_kept(flag: &AtomicBool) {
    for _ in 0..2 {
        flag.store(false, SeqCst);
        kill_process(getpid(), Signal::TERM).unwrap();
        wait_until("the handler runs after serve", || flag.swap(false, SeqCst));
        serve_until_sigterm(|| ());
        wait_until("the handler runs during serve", || flag.load(SeqCst));
    }
}

#[test]
fn a_signal_handler_installed_before_serve_is_kept() {
    run_on_both_backends(|| {
        let flag = Arc::default();
        register_sigterm_flag(&flag);
        serve_until_sigterm(|| ());
        assert_handler_is_kept(&flag);
    });
}

#[test]
fn a_signal_handler_installed_during_serve_is_kept() {
    run_on_both_backends(|| {
        let flag = Arc::default();
        serve_until_sigterm(|| register_sigterm_flag(&flag));
        assert_handler_is_kept(&flag);
    });
}

#[test]
fn a_signal_handler_installed_after_serve_is_kept() {
    run_on_both_backends(|| {
        let flag = Arc::default();
        serve_until_sigterm(|| ());
        register_sigterm_flag(&flag);
        assert_handler_is_kept(&flag);
    });
}

#[test]
fn as_pid_1_a_second_interrupt_exits_with_status_130() {
    if getpid().is_init() && env::var_os("TAMBOUR_TEST_PID_1").is_some() {
        let server = Server::bind("127.0.0.1:0").unwrap().workers(1);
        server.handle().spawn(|| {
            kill_process(getpid(), Signal::INT).unwrap();
            tambour::sleep(Duration::MAX).unwrap_err();
            kill_process(getpid(), Signal::INT).unwrap();
            Latch::default().wait();
        });
        return server.serve(Router::new()).unwrap();
    }
    let create_command = || {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--pid", "--fork", "--kill-child"]);
        command
    };
    if !create_command()
        .arg("true")
        .output()
        .unwrap()
        .status
        .success()
    {
        // Not `eprintln!`, which the test harness would hide.
        return io::stderr()
            .write_all(b"NOT RUN as PID 1: this machine allows no PID namespace\n")
            .unwrap();
    }
    for backend in ["--unset=TAMBOUR_BACKEND", "TAMBOUR_BACKEND=threads"] {
        let mut command = create_command();
        command
            .args(["env", backend, "TAMBOUR_TEST_PID_1=1"])
            .arg(env::current_exe().unwrap());
        let output = command
            .args(["--exact", thread::current().name().unwrap()])
            .output()
            .unwrap();
        assert_eq!(output.status.code(), Some(130), "{output:?}");
    }
}
