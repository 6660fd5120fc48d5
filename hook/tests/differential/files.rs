//! Pipes, terminals, files, child processes and the calls that are handed off.

use crate::harness::*;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::net::ToSocketAddrs;
use std::os::fd::{AsRawFd, FromRawFd};
use std::process::{Command, Stdio};
use std::ptr;
use std::sync::{Arc, Barrier};

const LARGE_LENGTH: usize = 1 << 20;

fn reopen_file(file: &impl AsRawFd, write: bool) -> File {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    File::options()
        .read(!write)
        .write(write)
        .open(path)
        .unwrap()
}

fn create_memory_file(contents: &[u8]) -> File {
    let mut file =
        unsafe { File::from_raw_fd(libc::memfd_create(c"file".as_ptr(), libc::MFD_CLOEXEC)) };
    file.write_all(contents).unwrap();
    file.rewind().unwrap();
    file
}

fn open_terminal() -> (File, File) {
    unsafe {
        let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
        let (master, mut name) = (libc::posix_openpt(flags), [0; 64]);
        assert_eq!(
            libc::unlockpt(master) | libc::ptsname_r(master, name.as_mut_ptr(), 64),
            0
        );
        (
            File::from_raw_fd(master),
            File::from_raw_fd(libc::open(name.as_ptr(), flags)),
        )
    }
}

fn spawn_delayed_reader(from: impl Read + Send + 'static, length: usize) -> TaskHandle<bool> {
    spawn_delayed(move || {
        let mut bytes = Vec::new();
        from.take(length as u64).read_to_end(&mut bytes).unwrap();
        bytes == create_pattern(length)
    })
}

#[test]
fn a_large_write_to_a_pipe_sends_everything() {
    assert_parks((Ok(LARGE_LENGTH as i64), true), || {
        let (from, to) = io::pipe().unwrap();
        let reader = spawn_delayed_reader(from, LARGE_LENGTH);
        (
            write_bytes(&to, create_pattern(LARGE_LENGTH)),
            reader.join(),
        )
    });
}

#[test]
fn a_named_pipe_waits_in_both_directions() {
    assert_parks((Ok(LARGE_LENGTH as i64), true, Err(libc::EBADF)), || {
        let (from, to) = io::pipe().unwrap();
        let (from, to) = (reopen_file(&from, false), reopen_file(&to, true));
        let reader = spawn_delayed_reader(from.try_clone().unwrap(), LARGE_LENGTH);
        (
            write_bytes(&to, create_pattern(LARGE_LENGTH)),
            reader.join(),
            write_bytes(&File::open("/dev/null").unwrap(), "x"),
        )
    });
}

#[test]
fn reading_the_writing_end_of_a_named_pipe_fails() {
    assert_matches_thread(Err(libc::EBADF), || {
        let (_from, to) = io::pipe().unwrap();
        read_text(&reopen_file(&to, true))
    });
}

#[test]
fn small_writes_to_a_pipe_are_never_interleaved() {
    assert_matches_under_preemption(true, || {
        let (mut from, to) = io::pipe().unwrap();
        let to = Arc::new(to);
        for fill_byte in 0..6 {
            let to = to.clone();
            spawn(move || {
                (0..50).for_each(|_| assert_eq!(write_bytes(&*to, [fill_byte; 3000]), Ok(3000)))
            });
        }
        let mut record = [0; 3000];
        (0..300).all(|_| from.read_exact(&mut record).is_ok() && record == [record[0]; 3000])
    });
}

#[test]
fn a_terminal_read_waits_for_a_complete_line() {
    assert_parks(ok_text("typed\n"), || {
        let (master, slave) = open_terminal();
        write_bytes(&master, "ty").unwrap();
        let writer = spawn_delayed(move || (write_bytes(&master, "ped\n"), master));
        (read_text(&slave), writer.join()).0
    });
}

#[test]
fn a_raw_terminal_with_zero_vmin_returns_no_bytes() {
    assert_matches_thread(ok_text(""), || {
        let (_master, slave) = open_terminal();
        unsafe {
            let mut mode = std::mem::zeroed();
            libc::tcgetattr(slave.as_raw_fd(), &mut mode);
            libc::cfmakeraw(&mut mode);
            mode.c_cc[libc::VMIN] = 0;
            libc::tcsetattr(slave.as_raw_fd(), libc::TCSANOW, &mode);
        }
        read_text(&slave)
    });
}

#[test]
fn an_event_descriptor_waits_for_a_count() {
    assert_parks(7, || {
        let mut event = unsafe { File::from_raw_fd(libc::eventfd(0, libc::EFD_CLOEXEC)) };
        let writer_fd = event.try_clone().unwrap();
        spawn_delayed(move || write_bytes(&writer_fd, 7u64.to_ne_bytes()));
        let mut count = [0; 8];
        event.read_exact(&mut count).unwrap();
        u64::from_ne_bytes(count)
    });
}

#[test]
fn one_read_of_a_file_is_complete_even_if_it_is_not_cached() {
    assert_matches_thread((LARGE_LENGTH, true), || {
        let path = format!(
            "{}/uncached-{:?}",
            env!("CARGO_TARGET_TMPDIR"),
            std::thread::current().id()
        );
        fs::write(&path, create_pattern(LARGE_LENGTH)).unwrap();
        let mut file = File::open(&path).unwrap();
        fs::remove_file(path).unwrap();
        file.sync_all().unwrap();
        unsafe { libc::posix_fadvise(file.as_raw_fd(), 4096, 0, libc::POSIX_FADV_DONTNEED) };
        let mut bytes = vec![0; LARGE_LENGTH];
        (
            file.read(&mut bytes).unwrap(),
            bytes == create_pattern(LARGE_LENGTH),
        )
    });
}

#[test]
fn sendfile_sends_a_whole_file_to_a_slow_socket() {
    assert_parks(
        (Ok(LARGE_LENGTH as i64), LARGE_LENGTH as libc::off_t, true),
        || {
            let ((local, remote), file, mut offset) = (
                create_tcp_pair(),
                create_memory_file(&create_pattern(LARGE_LENGTH)),
                0,
            );
            let reader = spawn_delayed_reader(remote, LARGE_LENGTH);
            let count = check_status(unsafe {
                libc::sendfile(
                    local.as_raw_fd(),
                    file.as_raw_fd(),
                    &mut offset,
                    LARGE_LENGTH * 2,
                )
            });
            (count, offset, reader.join())
        },
    );
}

#[test]
fn io_copy_relays_from_file_to_pipe_to_socket_to_pipe() {
    assert_parks(([LARGE_LENGTH as u64; 3], true), || {
        let ((mut first_out, mut first_in), (last_out, mut last_in)) =
            (io::pipe().unwrap(), io::pipe().unwrap());
        let (mut local, mut remote) = create_tcp_pair();
        let relays = [
            spawn_delayed(move || {
                io::copy(
                    &mut create_memory_file(&create_pattern(LARGE_LENGTH)),
                    &mut first_in,
                )
                .unwrap()
            }),
            spawn(move || {
                io::copy(&mut (&mut first_out).take(LARGE_LENGTH as u64), &mut local).unwrap()
            }),
            spawn(move || {
                io::copy(&mut (&mut remote).take(LARGE_LENGTH as u64), &mut last_in).unwrap()
            }),
        ];
        let reader = spawn_delayed_reader(last_out, LARGE_LENGTH);
        (relays.map(TaskHandle::join), reader.join())
    });
}

#[test]
fn a_child_process_receives_input_and_returns_output_and_status() {
    assert_runs_concurrently((Some(3), true, b"oops\n".to_vec()), || {
        let mut command = Command::new("sh");
        command.args(["-c", "cat; echo oops >&2; exit 3"]);
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut input = child.stdin.take().unwrap();
        spawn_delayed(move || input.write_all(&create_pattern(LARGE_LENGTH)).unwrap());
        let output = child.wait_with_output().unwrap();
        (
            output.status.code(),
            output.stdout == create_pattern(LARGE_LENGTH),
            output.stderr,
        )
    });
}

#[test]
fn waiting_for_a_child_parks() {
    let start = || unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::usleep(25_000);
            libc::_exit(5);
        }
        child
    };
    // Starting a process can itself be slow enough for a hand-off, so a separate thread forks.
    assert_parks((5, 5, Err(libc::ECHILD)), move || unsafe {
        let start = || {
            let (sender, receiver) = std::sync::mpsc::channel();
            std::thread::spawn(move || sender.send(start()));
            receiver.recv().unwrap()
        };
        let (first, mut status) = (start(), 0);
        assert_eq!(libc::waitpid(first, &mut status, 0), first);
        let (second, mut info) = (start(), std::mem::zeroed());
        assert_eq!(
            libc::waitid(libc::P_PID, second as u32, &mut info, libc::WEXITED),
            0
        );
        (
            libc::WEXITSTATUS(status),
            info.si_status(),
            check_status(libc::waitpid(first, ptr::null_mut(), 0)),
        )
    });
}

#[test]
fn many_waiters_for_a_file_lock_cannot_starve_its_holder() {
    assert_runs_concurrently(40, || {
        let holder = Arc::new(create_memory_file(b""));
        let lock =
            |file: &File, how| check_status(unsafe { libc::flock(file.as_raw_fd(), how) }).unwrap();
        lock(&holder, libc::LOCK_EX);
        let (shared, barrier) = (holder.clone(), Arc::new(Barrier::new(41)));
        let shared_barrier = barrier.clone();
        let waiters = spawn_many(40, move || {
            let file = reopen_file(&*shared, false);
            shared_barrier.wait();
            lock(&file, libc::LOCK_EX);
            lock(&file, libc::LOCK_UN);
        });
        barrier.wait();
        std::thread::sleep(DELAY);
        // The holder needs hand-offs of its own while all forty are asleep.
        holder.sync_all().unwrap();
        assert!(
            ("localhost", 80)
                .to_socket_addrs()
                .unwrap()
                .all(|address| address.ip().is_loopback())
        );
        lock(&holder, libc::LOCK_UN);
        waiters.into_iter().map(TaskHandle::join).count()
    });
}

#[test]
fn a_record_lock_waits_for_its_holder() {
    assert_runs_concurrently((Err(libc::EAGAIN), Ok(0)), || {
        let lock = |file: &File, command, kind| unsafe {
            let record = libc::flock {
                l_type: kind as i16,
                ..std::mem::zeroed()
            };
            check_status(libc::fcntl(file.as_raw_fd(), command, &record))
        };
        let holder = create_memory_file(b"");
        let waiter = reopen_file(&holder, true);
        lock(&holder, libc::F_OFD_SETLKW, libc::F_WRLCK).unwrap();
        let tried = lock(&waiter, libc::F_OFD_SETLK, libc::F_WRLCK);
        spawn_delayed(move || lock(&holder, libc::F_OFD_SETLK, libc::F_UNLCK));
        (tried, lock(&waiter, libc::F_OFD_SETLKW, libc::F_WRLCK))
    });
}

#[test]
fn a_call_that_is_handed_off_keeps_its_errno() {
    assert_matches_thread(Err(libc::EINVAL), || {
        check_status(unsafe { libc::fsync(io::pipe().unwrap().0.as_raw_fd()) })
    });
}

#[test]
fn a_large_read_of_the_random_source_is_complete() {
    const LENGTH: usize = 8 << 20;
    assert_matches_under_preemption([LENGTH as isize; 2], || unsafe {
        let (mut buffer, file) = (
            vec![0u8; LENGTH],
            std::fs::File::open("/dev/urandom").unwrap(),
        );
        let fd = std::os::fd::AsRawFd::as_raw_fd(&file);
        [
            libc::read(fd, buffer.as_mut_ptr().cast(), LENGTH),
            libc::getrandom(buffer.as_mut_ptr().cast(), LENGTH, 0),
        ]
    });
}
