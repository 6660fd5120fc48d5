//! `abort_io_on_cancel`, in a coroutine and on an OS thread.

use crate::harness::*;
use crate::multiplexing::Epoll;
use libc::{ECONNRESET, EPIPE, POLLIN};
use std::io::Write;
use std::net::{TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::{mem, ptr, thread};
use tambour_reactor::{CancellationToken, abort_io_on_cancel, scope};

/// Runs `body` on a thread and in a coroutine. It is cancelled before it starts, and in a second run
/// after it has had time to block.
fn assert_when_cancelled<T: TestOutput>(expected: T, body: impl TestBody<T>) {
    let run_both_ways = move || {
        [true, false].map(|cancels_before_body| {
            let token = CancellationToken::new();
            if cancels_before_body {
                token.cancel();
            }
            let shared_token = token.clone();
            spawn_delayed(move || shared_token.cancel());
            token.run(body)
        })
    };
    let on_thread = thread::spawn(run_both_ways).join().unwrap();
    let in_coroutine = join_task(create_runtime(1).spawn(run_both_ways));
    for (index, result) in on_thread.into_iter().chain(in_coroutine).enumerate() {
        assert_eq!(result, expected, "run {index}");
    }
}

fn send_byte(socket: &impl AsRawFd) -> CallResult {
    check_status(unsafe {
        libc::send(
            socket.as_raw_fd(),
            c"x".as_ptr().cast(),
            1,
            libc::MSG_NOSIGNAL,
        )
    })
}

fn create_pollfd(socket: &impl AsRawFd) -> libc::pollfd {
    libc::pollfd {
        fd: socket.as_raw_fd(),
        events: POLLIN,
        revents: 0,
    }
}

#[test]
fn a_blocked_read_resets_the_connection_at_both_ends_permanently() {
    let expected = (Err(ECONNRESET), Err(ECONNRESET), ok_text(""), Err(EPIPE));
    assert_when_cancelled(expected, || {
        let (local, remote) = create_tcp_pair();
        let duplicate = local.try_clone().unwrap();
        let result = abort_io_on_cancel(|| read_text(&local));
        (
            result,
            read_text(&remote),
            read_text(&duplicate),
            send_byte(&duplicate),
        )
    });
}

#[test]
fn a_blocked_write_fails_with_a_reset() {
    assert_when_cancelled(Err(ECONNRESET), || {
        let (mut local, _remote) = create_tcp_pair();
        to_errno(abort_io_on_cancel(|| {
            local.write_all(&create_pattern(4 << 20))
        }))
    });
}

#[test]
fn a_pending_connect_fails_with_a_reset() {
    assert_when_cancelled(Err(ECONNRESET), || {
        let listener = bind_listener();
        let address = listener.local_addr().unwrap();
        unsafe { libc::listen(listener.as_raw_fd(), 0) };
        let _backlog_entry = TcpStream::connect(address).unwrap();
        to_errno(abort_io_on_cancel(|| TcpStream::connect(address).map(drop)))
    });
}

#[test]
fn a_unix_connection_reports_a_reset_rather_than_a_clean_end() {
    assert_when_cancelled((Err(ECONNRESET), Err(EPIPE)), || {
        let name = format!(
            "tambour-{}-{:?}",
            std::process::id(),
            std::time::Instant::now()
        );
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let _listener = UnixListener::bind_addr(&address).unwrap();
        let local = UnixStream::connect_addr(&address).unwrap();
        (abort_io_on_cancel(|| read_text(&local)), send_byte(&local))
    });
}

#[test]
fn every_way_to_wait_resets_only_the_awaited_connection() {
    let waits: [fn(&TcpStream); 5] = [
        |socket| assert_eq!(unsafe { libc::poll(&mut create_pollfd(socket), 1, -1) }, 1),
        |socket| unsafe {
            assert_eq!(
                libc::ppoll(&mut create_pollfd(socket), 1, ptr::null(), &mem::zeroed()),
                1
            )
        },
        |socket| unsafe {
            let (mut set, null) = ([0u64; 256], ptr::null_mut());
            let fd = socket.as_raw_fd();
            set[fd as usize / 64] |= 1 << (fd % 64);
            assert_eq!(
                libc::select(fd + 1, set.as_mut_ptr().cast(), null, null, null.cast()),
                1
            )
        },
        |socket| {
            assert_eq!(
                Epoll::with_registration(socket, libc::EPOLLIN | libc::EPOLLET).wait(-1),
                Ok(vec![42])
            )
        },
        |socket| assert!(recv_text(socket, 4, libc::MSG_PEEK | libc::MSG_WAITALL).is_err()),
    ];
    for wait in waits {
        assert_when_cancelled((Err(ECONNRESET), Ok(1)), move || {
            let ((local, remote), (other, _other_remote)) = (create_tcp_pair(), create_tcp_pair());
            abort_io_on_cancel(|| {
                send_byte(&other).unwrap();
                wait(&local);
            });
            (read_text(&remote), send_byte(&other))
        });
    }
}

#[test]
fn a_read_that_need_not_wait_and_a_later_read_outside_succeed() {
    assert_when_cancelled([ok_text("x"), ok_text("later")], || {
        let (local, remote) = create_tcp_pair();
        send_byte(&remote).unwrap();
        recv_text(&local, 1, libc::MSG_PEEK).unwrap();
        let ready = abort_io_on_cancel(|| read_text(&local));
        spawn(move || (thread::sleep(DELAY * 2), write_bytes(&remote, "later")));
        [ready, read_text(&local)]
    });
}

#[test]
fn descriptors_that_are_not_connections_are_unaffected() {
    assert_when_cancelled(([ok_text("x"), ok_text("x"), ok_text("x")], true), || {
        let ((reader, writer), (local, remote)) =
            (std::io::pipe().unwrap(), UnixStream::pair().unwrap());
        let (datagrams, listener) = (UdpSocket::bind("127.0.0.1:0").unwrap(), bind_listener());
        let addresses = [
            datagrams.local_addr().unwrap(),
            listener.local_addr().unwrap(),
        ];
        spawn_delayed(move || {
            let steps: [&dyn Fn(); 4] = [
                &|| assert_eq!(write_bytes(&writer, "x"), Ok(1)),
                &|| assert_eq!(write_bytes(&remote, "x"), Ok(1)),
                &|| {
                    drop(
                        UdpSocket::bind("127.0.0.1:0")
                            .unwrap()
                            .send_to(b"x", addresses[0]),
                    )
                },
                &|| drop(TcpStream::connect(addresses[1])),
            ];
            for step in steps {
                sleep_ms(5);
                step();
            }
        });
        abort_io_on_cancel(|| {
            let texts = [read_text(&reader), read_text(&local), read_text(&datagrams)];
            (texts, listener.accept().is_ok())
        })
    });
}

#[test]
fn scoped_tasks_inherit_the_abort() {
    assert_when_cancelled(Err(ECONNRESET), || {
        let (local, _remote) = create_tcp_pair();
        let read_in_scope = || scope(|scope| scope.spawn(|| read_text(&local)).join().unwrap());
        abort_io_on_cancel(|| scope(|scope| scope.spawn(read_in_scope).join().unwrap()))
    });
}
