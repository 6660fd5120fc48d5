//! Random sequences of socket operations, run on threads and in coroutines.

use crate::harness::*;
use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_WAITALL};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const SEED_COUNT: u64 = 48;
const STEP_COUNT: usize = 80;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn next_below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound
    }

    fn choose<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.next_below(choices.len())]
    }
}

fn set_timeouts(fd: i32, millis: libc::time_t) {
    for name in [libc::SO_RCVTIMEO, libc::SO_SNDTIMEO] {
        set_option(
            &fd,
            name,
            libc::timeval {
                tv_sec: millis / 1000,
                tv_usec: millis % 1000 * 1000,
            },
        );
    }
}

fn query_unread_count(fd: i32) -> i64 {
    let mut count = 0i32;
    unsafe { libc::ioctl(fd, libc::FIONREAD, &mut count) };
    count.into()
}

fn send(fd: i32, bytes: &[u8], flags: i32) -> CallResult {
    check_status(unsafe {
        libc::send(fd, bytes.as_ptr().cast(), bytes.len(), flags | MSG_NOSIGNAL)
    })
}

/// Returns the operation and the result of each step.
fn run_sequence(seed: u64) -> Vec<String> {
    let mut random = Random(seed);
    let unix_type = random.choose(&[
        None,
        None,
        Some(libc::SOCK_STREAM),
        Some(libc::SOCK_SEQPACKET),
        Some(libc::SOCK_DGRAM),
    ]);
    let mut ends: [OwnedFd; 2] = match unix_type {
        None => <[_; 2]>::from(create_tcp_pair()).map(OwnedFd::from),
        Some(kind) => unsafe {
            let mut fds = [0; 2];
            check_status(libc::socketpair(
                libc::AF_UNIX,
                kind | libc::SOCK_CLOEXEC,
                0,
                fds.as_mut_ptr(),
            ))
            .unwrap();
            fds.map(|fd| OwnedFd::from_raw_fd(fd))
        },
    };
    ends.iter()
        .for_each(|end| set_timeouts(end.as_raw_fd(), 12));
    let (mut log, mut is_shut_down) = (Vec::new(), false);
    for step in 0..STEP_COUNT {
        let side = random.next_below(2);
        let (fd, peer) = (ends[side].as_raw_fd(), ends[1 - side].as_raw_fd());
        let bytes = format!("<{step}>")
            .repeat(1 + random.next_below(9))
            .into_bytes();
        let entry = match random.next_below(16) {
            0..=3 => {
                let before = query_unread_count(peer);
                let count = send(fd, &bytes, random.choose(&[0, MSG_DONTWAIT]));
                // TCP may deliver after `send` returns.
                while unix_type.is_none() && query_unread_count(peer) < before + count.unwrap() {
                    sleep_ms(1);
                }
                format!("send {count:?}")
            }
            4..=6 => {
                let flags = random.choose(&[
                    0,
                    0,
                    MSG_PEEK,
                    MSG_WAITALL,
                    MSG_DONTWAIT,
                    MSG_PEEK | MSG_WAITALL,
                ]);
                format!(
                    "recv {flags} {:?}",
                    recv_text(&fd, 1 + random.next_below(40), flags)
                )
            }
            7 => format!("read {:?}", read_text(&fd)),
            8 => {
                let mut entry = libc::pollfd {
                    fd,
                    events: random.choose(&[libc::POLLIN, libc::POLLOUT]),
                    revents: 0,
                };
                format!(
                    "poll {:?} {}",
                    check_status(unsafe { libc::poll(&mut entry, 1, random.choose(&[0, 2])) }),
                    entry.revents
                )
            }
            9 => {
                let flags = random.choose(&[0, 0, libc::O_NONBLOCK]);
                format!(
                    "fcntl {flags} {:?}",
                    check_status(unsafe { libc::fcntl(fd, libc::F_SETFL, flags) })
                )
            }
            10 => {
                set_nonblocking_by_raw_syscall(fd, random.choose(&[false, true]));
                format!("raw ioctl {}", is_nonblocking(fd))
            }
            11 => {
                set_timeouts(fd, random.choose(&[1, 12, 20]));
                "timeouts".to_owned()
            }
            12 => {
                ends[side] = ends[side].try_clone().unwrap();
                format!("dup {}", is_nonblocking(ends[side].as_raw_fd()))
            }
            13 if unix_type.is_some() && step > STEP_COUNT * 3 / 4 => {
                is_shut_down = true;
                let how = random.choose(&[libc::SHUT_RD, libc::SHUT_WR, libc::SHUT_RDWR]);
                format!(
                    "shutdown {how} {:?}",
                    check_status(unsafe { libc::shutdown(fd, how) })
                )
            }
            _ if is_shut_down => continue,
            _ => {
                while recv_text(&fd, 999, MSG_DONTWAIT).is_ok() {}
                unsafe { libc::fcntl(fd, libc::F_SETFL, 0) };
                set_timeouts(fd, TEST_TIMEOUT.as_millis() as _);
                let delay = random.choose(&[1, 1, 15]);
                let sender = spawn(move || (sleep_ms(delay), send(peer, &bytes, 0)).1);
                let entry = format!("awaited {:?} {:?}", read_text(&fd), sender.join());
                set_timeouts(fd, 12);
                entry
            }
        };
        log.push(entry);
    }
    log
}

#[test]
fn random_socket_operations_match_their_results_on_threads() {
    let run_all_sequences = || {
        let tasks: Vec<_> = (0..SEED_COUNT)
            .map(|seed| spawn(move || run_sequence(seed)))
            .collect();
        tasks.into_iter().map(TaskHandle::join).collect::<Vec<_>>()
    };
    let on_threads = run_all_sequences();
    for workers in [1, 2] {
        for (seed, log) in join_task(create_runtime(workers).spawn(run_all_sequences))
            .into_iter()
            .enumerate()
        {
            assert_eq!(log, on_threads[seed], "seed {seed} on {workers} workers");
        }
    }
}
