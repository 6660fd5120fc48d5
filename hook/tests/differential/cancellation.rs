//! Cancelling a task never changes the result of a hooked call.

use crate::harness::*;
use crate::multiplexing::Epoll;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use tambour_reactor::is_cancelled;

/// Runs `body` in a task that is cancelled before it, and again in one that is cancelled during it.
fn assert_unaffected<T: TestOutput>(expected: T, body: impl TestBody<T>) {
    for cancels_before_body in [true, false] {
        let (runtime, (sender, receiver)) = (create_runtime(1), mpsc::channel());
        let task = runtime.spawn(move || {
            sender.send(()).unwrap();
            while cancels_before_body && !is_cancelled() {
                sleep_ms(1);
            }
            body()
        });
        receiver.recv().unwrap();
        thread::sleep(DELAY / 4);
        task.cancel();
        assert_eq!(join_task(task), expected);
    }
}

#[test]
fn a_socket_or_pipe_read_returns_its_data() {
    assert_unaffected([ok_text("socket"), ok_text("pipe")], || {
        let ((local, remote), (reader, writer)) = (create_tcp_pair(), std::io::pipe().unwrap());
        spawn_delayed(move || write_bytes(&remote, "socket"));
        let from_socket = read_text(&local);
        spawn_delayed(move || write_bytes(&writer, "pipe"));
        [from_socket, read_text(&reader)]
    });
}

#[test]
fn a_large_write_completes() {
    assert_unaffected((Ok(()), 2 << 20), || {
        let (mut local, mut remote) = create_tcp_pair();
        let reader = spawn_delayed(move || remote.read_to_end(&mut Vec::new()).unwrap());
        let result = to_errno(local.write_all(&create_pattern(2 << 20)));
        drop(local);
        (result, reader.join())
    });
}

#[test]
fn accept_returns_its_connection() {
    assert_unaffected(Ok(()), || {
        let listener = bind_listener();
        let address = listener.local_addr().unwrap();
        spawn_delayed(move || TcpStream::connect(address));
        to_errno(listener.accept().map(drop))
    });
}

#[test]
fn poll_and_epoll_wait_reach_their_timeouts() {
    assert_unaffected((Ok(0), Ok(vec![])), || {
        let (local, _remote) = create_tcp_pair();
        let epoll = Epoll::with_registration(&local, libc::EPOLLIN);
        let poll = || check_status(unsafe { libc::poll(std::ptr::null_mut(), 0, 25) });
        (
            assert_min_duration(DELAY, poll),
            assert_min_duration(DELAY, || epoll.wait(25)),
        )
    });
}

#[test]
fn a_sleep_lasts_its_duration() {
    assert_unaffected((), || assert_min_duration(DELAY, || thread::sleep(DELAY)));
}

#[test]
fn a_contended_lock_is_acquired() {
    assert_unaffected(7, || {
        let (lock, (sender, receiver)) = (Arc::new(Mutex::new(0)), mpsc::channel());
        let shared_lock = lock.clone();
        spawn(move || {
            let mut guard = shared_lock.lock().unwrap();
            sender.send(()).unwrap();
            thread::sleep(DELAY);
            *guard = 7;
        });
        receiver.recv().unwrap();
        *lock.lock().unwrap()
    });
}

#[test]
fn a_child_process_is_awaited_with_its_output() {
    assert_unaffected(b"done\n".to_vec(), || {
        let output = Command::new("sh")
            .args(["-c", "sleep 0.15; echo done"])
            .output();
        output.unwrap().stdout
    });
}
