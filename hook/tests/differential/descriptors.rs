//! Descriptor flags and numbers that change, through hooks and through raw system calls.

use crate::harness::*;
use libc::EAGAIN;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::process::Command;

/// Duplicates `new` onto the number of `old`, bypassing the hooks.
fn replace_by_raw_syscall(old: &impl AsRawFd, new: &impl AsRawFd) {
    check_status(unsafe {
        libc::syscall(
            libc::SYS_dup3,
            new.as_raw_fd(),
            old.as_raw_fd(),
            libc::O_CLOEXEC,
        )
    })
    .unwrap();
}

/// Waits briefly on `local`, so that the hooks cache its hints and registration.
fn warm_up_hints(local: &impl AsRawFd, remote: &impl AsRawFd) {
    let remote = remote.as_raw_fd();
    let peer = spawn(move || (sleep_ms(1), write_bytes(&remote, "warm")));
    assert_eq!(read_text(local), ok_text("warm"));
    peer.join().1.unwrap();
}

#[test]
fn a_nonblocking_socket_stays_nonblocking() {
    assert_matches_thread((Err(EAGAIN), true, Err(EAGAIN), true), || {
        let ((local, _remote), server) = (create_tcp_pair(), bind_listener());
        local.set_nonblocking(true).unwrap();
        server.set_nonblocking(true).unwrap();
        let partial = write_bytes(&local, create_pattern(4 << 20)).unwrap() < 4 << 20;
        (
            read_text(&local),
            partial,
            to_errno(server.accept().map(drop)),
            is_nonblocking(local.as_raw_fd()),
        )
    });
}

#[test]
fn a_blocking_socket_stays_blocking_for_a_duplicate_and_a_child() {
    assert_runs_concurrently((false, false), || {
        let (local, remote) = create_tcp_pair();
        let copy = local.try_clone().unwrap();
        let reader = spawn(move || read_text(&local));
        std::thread::sleep(DELAY);
        let is_nonblocking_in_parent = is_nonblocking(copy.as_raw_fd());
        let child = Command::new("grep")
            .args(["flags", "/proc/self/fdinfo/0"])
            .stdin(OwnedFd::from(copy))
            .output();
        let flags = String::from_utf8(child.unwrap().stdout).unwrap();
        let flags = i32::from_str_radix(flags.trim_start_matches("flags:").trim(), 8).unwrap();
        drop(remote);
        reader.join().unwrap();
        (is_nonblocking_in_parent, flags & libc::O_NONBLOCK != 0)
    });
}

#[test]
fn a_mode_set_through_a_duplicate_takes_effect() {
    assert_parks((Err(EAGAIN), ok_text("waited")), || {
        let (local, remote) = create_tcp_pair();
        let copy = local.try_clone().unwrap();
        warm_up_hints(&local, &remote);
        copy.set_nonblocking(true).unwrap();
        let nonblocking_result = read_text(&local);
        copy.set_nonblocking(false).unwrap();
        spawn_delayed(move || write_bytes(&remote, "waited"));
        (nonblocking_result, read_text(&local))
    });
}

#[test]
fn a_mode_set_by_a_raw_syscall_takes_effect() {
    assert_runs_concurrently((vec![Err(EAGAIN); 3], ok_text("waited")), || {
        let (local, remote) = create_tcp_pair();
        let fd = local.as_raw_fd();
        warm_up_hints(&local, &remote);
        set_nonblocking_by_raw_syscall(fd, true);
        let nonblocking_result: Vec<_> = spawn_many(3, move || read_text(&fd))
            .into_iter()
            .map(TaskHandle::join)
            .collect();
        set_nonblocking_by_raw_syscall(fd, false);
        spawn_delayed(move || write_bytes(&remote, "waited"));
        (nonblocking_result, read_text(&local))
    });
}

#[test]
fn a_timeout_set_by_a_raw_syscall_takes_effect() {
    assert_parks(Err(EAGAIN), || {
        let (local, remote) = create_tcp_pair();
        warm_up_hints(&local, &remote);
        let timeout = libc::timeval {
            tv_sec: 0,
            tv_usec: 2000,
        };
        let (fd, level, name) = (local.as_raw_fd(), libc::SOL_SOCKET, libc::SO_RCVTIMEO);
        check_status(unsafe {
            libc::syscall(
                libc::SYS_setsockopt,
                fd,
                level,
                name,
                &timeout,
                size_of_val(&timeout),
            )
        })
        .unwrap();
        read_text(&local)
    });
}

#[test]
fn a_number_overwritten_by_dup2_is_a_new_descriptor() {
    assert_parks(ok_text("new"), || {
        let ((old, old_remote), (new, new_remote)) = (create_tcp_pair(), std::io::pipe().unwrap());
        warm_up_hints(&old, &old_remote);
        check_status(unsafe { libc::dup3(new.as_raw_fd(), old.as_raw_fd(), libc::O_CLOEXEC) })
            .unwrap();
        spawn_delayed(move || write_bytes(&new_remote, "new"));
        read_text(&old)
    });
}

#[test]
fn a_number_reused_by_a_raw_syscall_for_another_socket_works() {
    assert_parks((ok_text("at once"), ok_text("later"), Ok(1)), || {
        let [
            (old, old_remote),
            (second, second_remote),
            (third, third_remote),
        ] = [(); 3].map(|()| create_tcp_pair());
        warm_up_hints(&old, &old_remote);
        write_bytes(&second_remote, "at once").unwrap();
        replace_by_raw_syscall(&old, &second);
        let immediate_result = read_text(&old);
        replace_by_raw_syscall(&old, &third);
        let peer = spawn_delayed(move || (write_bytes(&third_remote, "later"), third_remote));
        let (waited, third_remote) = (read_text(&old), peer.join().1);
        replace_by_raw_syscall(&old, &second);
        spawn_delayed(move || (write_bytes(&second_remote, "polled"), third_remote));
        let mut entry = libc::pollfd {
            fd: old.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        (
            immediate_result,
            waited,
            check_status(unsafe { libc::poll(&mut entry, 1, -1) }),
        )
    });
}

#[test]
fn a_number_reused_by_a_raw_syscall_for_another_kind_works() {
    assert_runs_concurrently(
        [ok_text("pipe"), ok_text("file"), ok_text("socket")],
        || {
            let (old, old_remote) = UnixStream::pair().unwrap();
            warm_up_hints(&old, &old_remote);
            let (from, to) = std::io::pipe().unwrap();
            replace_by_raw_syscall(&old, &from);
            spawn_delayed(move || write_bytes(&to, "pipe"));
            let pipe_result = read_text(&old);

            let file = unsafe {
                std::fs::File::from_raw_fd(libc::memfd_create(c"file".as_ptr(), libc::MFD_CLOEXEC))
            };
            std::os::unix::fs::FileExt::write_all_at(&file, b"file", 0).unwrap();
            replace_by_raw_syscall(&old, &file);
            let file_result = read_text(&old);

            let (local, remote) = create_tcp_pair();
            replace_by_raw_syscall(&old, &local);
            spawn_delayed(move || write_bytes(&remote, "socket"));
            [pipe_result, file_result, read_text(&old)]
        },
    );
}

#[test]
fn waitall_follows_the_socket_that_now_has_the_number() {
    assert_matches_thread([ok_text("ab"), ok_text("abcd")], || {
        let (stream, datagrams) = (UnixStream::pair().unwrap(), UnixDatagram::pair().unwrap());
        let (was_stream, was_datagrams) = (
            UnixStream::pair().unwrap().0,
            UnixDatagram::unbound().unwrap(),
        );
        replace_by_raw_syscall(&was_stream, &datagrams.0);
        replace_by_raw_syscall(&was_datagrams, &stream.0);
        let send = |remote: i32| {
            spawn(move || ["ab", "cd"].map(|chunk| (write_bytes(&remote, chunk), sleep_ms(5))))
        };
        let peers = [send(datagrams.1.as_raw_fd()), send(stream.1.as_raw_fd())];
        let stream_result = recv_text(&was_datagrams, 4, libc::MSG_WAITALL);
        let _ = peers.map(TaskHandle::join);
        [recv_text(&was_stream, 4, libc::MSG_WAITALL), stream_result]
    });
}

#[test]
fn a_reader_never_takes_data_from_the_next_owner_of_its_number() {
    assert_runs_concurrently(ok_text("for the new owner"), || {
        let ((old, old_remote), (new, new_remote)) = (create_tcp_pair(), create_tcp_pair());
        let (fd, duplicate) = (old.as_raw_fd(), old.try_clone().unwrap());
        let (started, has_started) = std::sync::mpsc::channel();
        let stale = spawn(move || (started.send(()), read_text(&fd)));
        has_started.recv().unwrap();
        std::thread::sleep(DELAY * 4);
        check_status(unsafe { libc::dup3(new.as_raw_fd(), fd, libc::O_CLOEXEC) }).unwrap();
        write_bytes(&new_remote, "for the new owner").unwrap();
        std::thread::sleep(DELAY);
        let result = recv_text(&fd, 64, libc::MSG_DONTWAIT);
        drop((old_remote, duplicate));
        let _ = stale.join();
        result
    });
}

#[test]
fn closing_a_socket_in_a_forked_child_keeps_the_parent_registered() {
    assert_runs_concurrently(ok_text("delivered"), || {
        let (local, remote) = create_tcp_pair();
        let fd = local.as_raw_fd();
        let reader = spawn(move || read_text(&local));
        std::thread::sleep(DELAY);
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::close(fd);
                libc::usleep(1000);
                libc::_exit(0);
            }
            assert_eq!(libc::waitpid(child, std::ptr::null_mut(), 0), child);
        }
        write_bytes(&remote, "delivered").unwrap();
        reader.join()
    });
}
