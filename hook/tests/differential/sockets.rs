use crate::harness::*;
use libc::{EAGAIN, ECONNRESET, MSG_PEEK, MSG_WAITALL};
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

const LARGE_LENGTH: usize = 2 << 20;

fn reset_connection(socket: TcpStream) {
    set_option(
        &socket,
        libc::SO_LINGER,
        libc::linger {
            l_onoff: 1,
            l_linger: 0,
        },
    );
}

fn spawn_draining_reader(mut from: impl Read + Send + 'static) -> TaskHandle<Vec<u8>> {
    spawn_delayed(move || {
        let mut bytes = Vec::new();
        from.read_to_end(&mut bytes).unwrap();
        bytes
    })
}

#[test]
fn a_read_waits_for_data_and_then_returns_eof() {
    assert_parks((ok_text("hello"), ok_text("")), || {
        let (local, remote) = create_tcp_pair();
        spawn_delayed(move || write_bytes(&remote, "hello"));
        (read_text(&local), read_text(&local))
    });
}

#[test]
fn a_call_that_succeeds_after_waiting_preserves_errno() {
    assert_parks((ok_text("x"), libc::EDOM), || {
        let (local, remote) = create_tcp_pair();
        spawn_delayed(move || write_bytes(&remote, "x"));
        unsafe { *libc::__errno_location() = libc::EDOM };
        (read_text(&local), unsafe { *libc::__errno_location() })
    });
}

#[test]
fn requests_and_replies_alternate_without_loss() {
    assert_matches_under_preemption(vec![true; 8], || {
        let client = || {
            let (mut local, mut remote) = create_tcp_pair();
            spawn(move || std::io::copy(&mut remote.try_clone().unwrap(), &mut remote));
            (0..300).all(|iteration| {
                write!(local, "{}", iteration % 10).unwrap();
                read_text(&local) == Ok((iteration % 10).to_string())
            })
        };
        spawn_many(8, client)
            .into_iter()
            .map(TaskHandle::join)
            .collect::<Vec<_>>()
    });
}

#[test]
fn a_receive_timeout_applies_after_each_change() {
    assert_parks(
        [Err(EAGAIN), Err(EAGAIN), Err(EAGAIN), ok_text("late")],
        || {
            let (local, remote) = create_tcp_pair();
            let wait = |timeout, min_duration| {
                local.set_read_timeout(timeout).unwrap();
                assert_min_duration(min_duration, || read_text(&local))
            };
            let medium = wait(Some(DELAY), MIN_SOCKET_DELAY);
            let long = wait(Some(DELAY * 3), DELAY * 2);
            let short = wait(Some(Duration::from_millis(1)), Duration::ZERO);
            spawn_delayed(move || write_bytes(&remote, "late"));
            [medium, long, short, wait(None, Duration::ZERO)]
        },
    );
}

#[test]
fn a_send_timeout_gives_a_partial_count_and_then_eagain() {
    assert_parks((true, Err(EAGAIN)), || {
        let (local, _remote) = UnixStream::pair().unwrap();
        local.set_write_timeout(Some(DELAY)).unwrap();
        let bytes = create_pattern(LARGE_LENGTH);
        let first = assert_min_duration(MIN_SOCKET_DELAY, || write_bytes(&local, &bytes)).unwrap();
        (
            (1..LARGE_LENGTH as i64).contains(&first),
            assert_min_duration(MIN_SOCKET_DELAY, || write_bytes(&local, &bytes)),
        )
    });
}

#[test]
fn calls_on_an_invalid_descriptor_fail_immediately() {
    assert_matches_thread(
        [
            libc::EINVAL,
            libc::ENOTSOCK,
            libc::EBADF,
            libc::EBADF,
            libc::ENOTCONN,
        ]
        .map(Err),
        || {
            let ((local, _remote), (from, to)) = (create_tcp_pair(), std::io::pipe().unwrap());
            let null = std::ptr::null_mut();
            [
                check_status(unsafe { libc::accept(local.as_raw_fd(), null, null.cast()) }),
                recv_text(&from, 1, 0).map(|_| 0),
                read_text(&to).map(|_| 0),
                read_text(&i32::MAX).map(|_| 0),
                read_text(&create_socket()).map(|_| 0),
            ]
        },
    );
}

#[test]
fn one_large_write_sends_everything() {
    assert_parks((Ok(LARGE_LENGTH as i64), true), || {
        let (local, remote) = create_tcp_pair();
        let reader = spawn_draining_reader(remote);
        let count = write_bytes(&local, create_pattern(LARGE_LENGTH));
        drop(local);
        (count, reader.join() == create_pattern(LARGE_LENGTH))
    });
}

#[test]
fn a_vectored_write_resumes_in_the_middle_of_a_buffer() {
    assert_parks((LARGE_LENGTH, true), || {
        let (mut local, remote) = UnixStream::pair().unwrap();
        let (reader, bytes) = (spawn_draining_reader(remote), create_pattern(LARGE_LENGTH));
        let chunks = bytes.chunks(300_001).flat_map(|chunk| [chunk, &[]]);
        let count = local
            .write_vectored(&chunks.map(IoSlice::new).collect::<Vec<_>>())
            .unwrap();
        drop(local);
        (count, reader.join() == bytes)
    });
}

#[test]
fn a_vectored_read_fills_buffers_in_order() {
    assert_parks((5, *b"he", *b"llo\0"), || {
        let (mut local, remote) = create_tcp_pair();
        spawn_delayed(move || write_bytes(&remote, "hello"));
        let (mut head, mut tail) = ([0; 2], [0; 4]);
        let count =
            local.read_vectored(&mut [IoSliceMut::new(&mut head), IoSliceMut::new(&mut tail)]);
        (count.unwrap(), head, tail)
    });
}

#[test]
fn a_reset_during_a_large_write_is_left_for_the_next_call() {
    assert_parks((true, Err(ECONNRESET)), || {
        let (mut local, remote) = create_tcp_pair();
        spawn_delayed(move || {
            remote.peek(&mut [0]).unwrap();
            reset_connection(remote);
        });
        let first = local.write(&create_pattern(LARGE_LENGTH)).unwrap();
        (first < LARGE_LENGTH, to_errno(local.write(b"more")))
    });
}

#[test]
fn waitall_reads_until_the_buffer_is_full_or_eof() {
    assert_parks([ok_text("abcd"), ok_text("ef")], || {
        let (local, remote) = create_tcp_pair();
        spawn(move || ["a", "bc", "def"].map(|chunk| (sleep_ms(5), write_bytes(&remote, chunk))));
        [
            recv_text(&local, 4, MSG_WAITALL),
            recv_text(&local, 4, MSG_WAITALL),
        ]
    });
}

#[test]
fn waitall_interrupted_by_a_reset_leaves_the_error_pending() {
    assert_parks([ok_text("ab"), Err(ECONNRESET)], || {
        let (local, remote) = create_tcp_pair();
        write_bytes(&remote, "ab").unwrap();
        spawn_delayed(|| reset_connection(remote));
        [recv_text(&local, 4, MSG_WAITALL), recv_text(&local, 4, 0)]
    });
}

#[test]
fn peek_waits_and_leaves_the_data() {
    assert_parks([ok_text("abc"), ok_text("abc"), ok_text("abc")], || {
        let (local, remote) = create_tcp_pair();
        let _remote = spawn_delayed(move || (write_bytes(&remote, "abc"), remote));
        [
            recv_text(&local, 9, MSG_PEEK),
            recv_text(&local, 9, MSG_PEEK),
            recv_text(&local, 9, 0),
        ]
    });
}

#[test]
fn peek_with_waitall_and_a_low_water_mark_wait_for_their_byte_count() {
    assert_runs_concurrently([ok_text("abcd"), ok_text("abcdef")], || {
        let (local, remote) = create_tcp_pair();
        spawn(move || ["ab", "cd", "ef"].map(|chunk| (sleep_ms(10), write_bytes(&remote, chunk))));
        let peeked = recv_text(&local, 4, MSG_PEEK | MSG_WAITALL);
        set_option(&local, libc::SO_RCVLOWAT, 6);
        [peeked, recv_text(&local, 9, 0)]
    });
}

#[test]
fn shutdown_wakes_every_reader_writer_and_acceptor() {
    assert_parks(
        (vec![ok_text(""); 5], true, vec![Err(libc::EINVAL); 5]),
        || {
            let ((local, _remote), server) = (create_tcp_pair(), Arc::new(bind_listener()));
            let local = Arc::new(local);
            let (reader, writer, acceptor) = (local.clone(), local.clone(), server.clone());
            let readers = spawn_many(5, move || read_text(&*reader));
            let writer =
                spawn(move || (&*writer).write_all(&create_pattern(LARGE_LENGTH)).is_err());
            let acceptors = spawn_many(5, move || to_errno(acceptor.accept().map(drop)));
            std::thread::sleep(DELAY);
            local.shutdown(Shutdown::Both).unwrap();
            unsafe { libc::shutdown(server.as_raw_fd(), libc::SHUT_RD) };
            let readers: Vec<_> = readers.into_iter().map(TaskHandle::join).collect();
            (
                readers,
                writer.join(),
                acceptors
                    .into_iter()
                    .map(TaskHandle::join)
                    .collect::<Vec<_>>(),
            )
        },
    );
}

#[test]
fn readers_and_writers_on_several_workers_share_one_socket() {
    assert_matches_under_preemption(6 * 200 * 1000, || {
        let (local, remote) = create_tcp_pair();
        let (local, remote) = (Arc::new(local), Arc::new(remote));
        let readers = spawn_many(6, move || {
            let mut bytes = [0; 700];
            std::iter::repeat_with(|| (&*local).read(&mut bytes).unwrap())
                .take_while(|&count| count > 0)
                .sum::<usize>()
        });
        spawn_many(6, move || {
            (0..200).for_each(|_| assert_eq!(write_bytes(&*remote, [7; 1000]), Ok(1000)))
        });
        readers.into_iter().map(TaskHandle::join).sum::<usize>()
    });
}
