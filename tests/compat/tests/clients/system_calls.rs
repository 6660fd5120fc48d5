//! What the hooks cost in system calls, as `strace` sees it.

use crate::databases::POSTGRES;
use crate::join_task;
use std::cell::OnceCell;
use std::env;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::process::Command;
use tambour_reactor::Runtime;
use tambour_services::{Redis, TEST_TIMEOUT};

const ITERATION_COUNT: usize = 100;

/// Delimits iterations in the trace, with a system call that nothing else makes.
fn mark_iteration() {
    let _ = std::os::unix::process::parent_id();
}

fn make_ready_calls() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut local = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut remote = listener.accept().unwrap().0;
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    let mut file = std::fs::File::open(env::current_exe().unwrap()).unwrap();
    let mut entry = libc::pollfd {
        fd: remote.as_raw_fd(),
        events: libc::POLLIN,
        revents: 0,
    };
    local.set_nodelay(true).unwrap();
    for _ in 0..ITERATION_COUNT {
        mark_iteration();
        local.write_all(b"ping").unwrap();
        // SAFETY: one valid entry.
        assert_eq!(unsafe { libc::poll(&mut entry, 1, -1) }, 1);
        assert_eq!(remote.read(&mut [0; 64]).unwrap(), 4);
        writer.write_all(b"ping").unwrap();
        assert_eq!(reader.read(&mut [0; 64]).unwrap(), 4);
        assert_eq!(file.read(&mut [0; 64]).unwrap(), 64);
    }
}

/// The names of the calls in each iteration of `body`, which runs in a coroutine of a copy of this
/// process. `test` is the caller's name. In the copy it returns `None`.
fn trace_iterations(
    test: &str,
    server: impl FnOnce() -> String,
    body: fn(String),
) -> Option<Vec<Vec<String>>> {
    if let Ok(url) = env::var("UNDER_STRACE") {
        // Tracing makes every iteration exceed the default slice, and the monitor's calls are not the hooks'.
        let runtime = Runtime::builder().workers(1).slice(TEST_TIMEOUT).build();
        join_task(runtime.unwrap().spawn(move || body(url)));
        return None;
    }
    let traced = Command::new("strace")
        .args([
            "-f",
            "-qq",
            "-e",
            "signal=none",
            "-e",
            "trace=getppid,%desc,%network",
        ])
        .args([env::current_exe().unwrap(), test.into()])
        .env("UNDER_STRACE", server())
        .output()
        .expect("strace is installed");
    let trace = String::from_utf8_lossy(&traced.stderr);
    assert!(traced.status.success(), "{trace}");
    let parse_name = |line: &str| Some(line.split_once('(')?.0.rsplit(' ').next()?.to_owned());
    let parse_calls = |iteration: &str| {
        iteration
            .lines()
            .skip(1)
            .filter(|line| !line.contains("resumed>"))
            .filter_map(parse_name)
            .collect()
    };
    let iterations: Vec<_> = trace.split("getppid(").skip(1).map(parse_calls).collect();
    assert_eq!(iterations.len(), ITERATION_COUNT, "{trace}");
    Some(iterations)
}

/// Tracing is slow enough to cause timeouts, so only some iterations have no extra calls.
/// `epoll_pwait` is the worker's poll, which all its coroutines share.
fn assert_any_iteration(iterations: Option<Vec<Vec<String>>>, expected: &[&str]) {
    let Some(mut iterations) = iterations else {
        return;
    };
    for iteration in &mut iterations {
        iteration.retain(|call| call != "ppoll" && call != "timerfd_settime"); // the monitor and timers
        iteration.dedup_by(|a, b| a == b && a == "epoll_pwait");
    }
    assert!(
        iterations.iter().any(|iteration| iteration == expected),
        "{iterations:?}"
    );
}

#[test]
fn a_call_that_need_not_wait_makes_no_extra_system_call() {
    let iterations = trace_iterations("a_call_that_need_not_wait", String::new, |_| {
        make_ready_calls()
    });
    assert_any_iteration(
        iterations,
        &["sendto", "poll", "recvfrom", "pwritev2", "preadv2", "read"],
    );
}

#[test]
fn a_redis_command_is_one_send_and_one_receive_around_the_worker_poll() {
    let server = OnceCell::new();
    let iterations = trace_iterations(
        "a_redis_command_is_one",
        || server.get_or_init(Redis::start).url(),
        |url| {
            let mut connection = redis::Client::open(url).unwrap().get_connection().unwrap();
            let mut command = redis::cmd("DEBUG");
            // Without the sleep, the server could take this CPU and reply before the read.
            command.arg("SLEEP").arg(0.003);
            for _ in 0..ITERATION_COUNT {
                mark_iteration();
                command.exec(&mut connection).unwrap();
            }
        },
    );
    assert_any_iteration(iterations, &["sendto", "epoll_pwait", "recvfrom"]);
}

#[test]
fn a_postgres_query_adds_only_the_worker_poll() {
    let iterations = trace_iterations(
        "a_postgres_query_adds",
        || POSTGRES.url(),
        |url| {
            let mut client = postgres::Client::connect(&url, postgres::NoTls).unwrap();
            let statement = client.prepare("SELECT pg_sleep(0.002)").unwrap();
            for _ in 0..ITERATION_COUNT {
                mark_iteration();
                client.execute(&statement, &[]).unwrap();
            }
        },
    );
    // The driver makes both `epoll_wait` calls on a thread too.
    assert_any_iteration(
        iterations,
        &[
            "epoll_wait",
            "sendto",
            "epoll_pwait",
            "epoll_wait",
            "recvfrom",
        ],
    );
}
