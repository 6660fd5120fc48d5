//! `poll`, `select` and `epoll_wait`.

use crate::harness::*;
use libc::{POLLHUP, POLLIN, POLLNVAL, POLLOUT};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::{mem, ptr};

fn call_poll<const N: usize>(interests: [(i32, i16); N], millis: i32) -> (CallResult, [i16; N]) {
    let mut entries = interests.map(|(fd, events)| libc::pollfd {
        fd,
        events,
        revents: -1,
    });
    let count = check_status(unsafe { libc::poll(entries.as_mut_ptr(), N as _, millis) });
    (count, entries.map(|entry| entry.revents))
}

pub struct Epoll(OwnedFd);

impl Epoll {
    pub fn with_registration(socket: &impl AsRawFd, events: i32) -> Self {
        let epoll = unsafe { libc::epoll_create1(libc::EPOLL_CLOEXEC) };
        let mut event = libc::epoll_event {
            events: events as u32,
            u64: 42,
        };
        check_status(unsafe {
            libc::epoll_ctl(epoll, libc::EPOLL_CTL_ADD, socket.as_raw_fd(), &mut event)
        })
        .unwrap();
        Self(unsafe { OwnedFd::from_raw_fd(epoll) })
    }

    /// The tokens of the events.
    pub fn wait(&self, millis: i32) -> Result<Vec<u64>, i32> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 4];
        let count = check_status(unsafe {
            libc::epoll_wait(self.0.as_raw_fd(), events.as_mut_ptr(), 4, millis)
        })?;
        Ok(events[..count as usize]
            .iter()
            .map(|event| event.u64)
            .collect())
    }
}

#[test]
fn poll_reports_the_descriptor_that_became_ready() {
    assert_parks((Ok(1), [0, 0, 0, POLLIN]), || {
        let ((idle, _idle_remote), (local, remote)) = (create_tcp_pair(), create_tcp_pair());
        let file = std::fs::File::open("/dev/null").unwrap();
        let peer = spawn_delayed(move || (write_bytes(&remote, "x"), remote));
        let interests = [
            (idle.as_raw_fd(), POLLIN),
            (-1, POLLIN),
            (file.as_raw_fd(), 0),
            (local.as_raw_fd(), POLLIN),
        ];
        (call_poll(interests, -1), peer.join()).0
    });
}

#[test]
fn poll_times_out_with_or_without_descriptors() {
    assert_parks(((Ok(0), [0]), (Ok(0), [0]), (Ok(0), [])), || {
        let (local, _remote) = create_tcp_pair();
        let interests = [(local.as_raw_fd(), POLLIN)];
        (
            call_poll(interests, 0),
            assert_min_duration(DELAY, || call_poll(interests, 25)),
            assert_min_duration(DELAY, || call_poll([], 25)),
        )
    });
}

#[test]
fn poll_waits_for_buffer_space_and_reports_unrequested_hang_ups() {
    assert_parks(
        [(Ok(1), [POLLOUT]), (Ok(1), [POLLHUP]), (Ok(1), [POLLNVAL])],
        || {
            let (local, remote) = UnixStream::pair().unwrap();
            local.set_nonblocking(true).unwrap();
            while write_bytes(&local, [0; 4096]).is_ok() {}
            let peer = spawn_delayed(move || {
                while recv_text(&remote, 1 << 20, libc::MSG_DONTWAIT).is_ok() {}
                remote
            });
            let writable = call_poll([(local.as_raw_fd(), POLLOUT)], -1);
            let remote = peer.join();
            spawn_delayed(|| drop(remote));
            [
                writable,
                call_poll([(local.as_raw_fd(), 0)], -1),
                call_poll([(1 << 20, POLLIN)], -1),
            ]
        },
    );
}

#[test]
fn select_keeps_its_sets_until_one_is_ready_and_updates_the_timeout() {
    assert_parks(
        [(Ok(0), false, false, true), (Ok(1), false, true, false)],
        || {
            let ((idle, _idle_remote), (local, remote)) = (create_tcp_pair(), create_tcp_pair());
            let fds = [idle.as_raw_fd(), local.as_raw_fd()];
            let select = |tv_sec, tv_usec| unsafe {
                let (mut set, mut time) = ([0u64; 256], libc::timeval { tv_sec, tv_usec });
                fds.iter()
                    .for_each(|fd| set[*fd as usize / 64] |= 1 << (fd % 64));
                let null = ptr::null_mut();
                let count = check_status(libc::select(
                    fds[0].max(fds[1]) + 1,
                    set.as_mut_ptr().cast(),
                    null,
                    null,
                    &mut time,
                ));
                let [first, second] = fds.map(|fd| set[fd as usize / 64] >> (fd % 64) & 1 != 0);
                assert!(time.tv_sec < 60);
                (count, first, second, time.tv_sec + time.tv_usec == 0)
            };
            let timed_out = assert_min_duration(DELAY, || select(0, 25_000));
            spawn_delayed(move || write_bytes(&remote, "x"));
            [timed_out, select(60, 0)]
        },
    );
}

#[test]
fn ppoll_and_pselect_wait_with_or_without_a_mask() {
    let wait = |masked: bool| unsafe {
        let (time, empty, null) = (to_timespec(DELAY), mem::zeroed(), ptr::null_mut());
        let mask = if masked {
            &raw const empty
        } else {
            ptr::null()
        };
        let polled = assert_min_duration(DELAY, || {
            check_status(libc::ppoll(ptr::null_mut(), 0, &time, mask))
        });
        (
            polled,
            assert_min_duration(DELAY, || {
                check_status(libc::pselect(0, null, null, null, &time, mask))
            }),
        )
    };
    assert_parks((Ok(0), Ok(0)), move || wait(false));
    assert_runs_concurrently((Ok(0), Ok(0)), move || wait(true));
}

#[test]
fn epoll_repeats_a_level_but_not_an_edge() {
    for (trigger, again) in [(0, vec![42]), (libc::EPOLLET, vec![])] {
        assert_parks([Ok(vec![42]), Ok(again), Ok(vec![42])], move || {
            let (local, remote) = create_tcp_pair();
            let (epoll, fd) = (
                Epoll::with_registration(&local, libc::EPOLLIN | trigger),
                remote.as_raw_fd(),
            );
            let spawn_writer = || spawn(move || (sleep_ms(2), write_bytes(&fd, "x")));
            let (_, first, second) = (spawn_writer(), epoll.wait(-1), epoll.wait(5));
            read_text(&local).unwrap();
            let (_, third) = (spawn_writer(), epoll.wait(-1));
            [first, second, third]
        });
    }
}
