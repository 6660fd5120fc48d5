use crate::harness::*;
use libc::MSG_WAITALL;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixStream};

const LARGE_LENGTH: usize = 2 << 20;

#[test]
fn datagrams_keep_their_boundaries_and_source_address() {
    assert_parks((vec![3, 0, 4], true), || {
        let [local, remote] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let (to, sender) = (local.local_addr().unwrap(), remote.local_addr().unwrap());
        spawn_delayed(move || {
            ["one", "", "too long"].map(|message| remote.send_to(message.as_bytes(), to).unwrap())
        });
        let received = [(); 3].map(|()| local.recv_from(&mut [0; 4]).unwrap());
        (
            received.map(|(count, _)| count).to_vec(),
            received.iter().all(|(_, from)| *from == sender),
        )
    });
}

#[test]
fn shutdown_wakes_a_reader_of_datagrams() {
    assert_runs_concurrently(ok_text(""), || {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        let fd = socket.as_raw_fd();
        let peer = spawn_delayed(move || unsafe { libc::shutdown(fd, libc::SHUT_RD) });
        (read_text(&socket), peer.join()).0
    });
}

#[test]
fn a_zero_length_read_consumes_no_datagram() {
    assert_matches_thread((Ok(0), ok_text("kept")), || {
        let (local, remote) = UnixDatagram::pair().unwrap();
        remote.send(b"kept").unwrap();
        (
            check_status(unsafe { libc::read(local.as_raw_fd(), [0u8].as_mut_ptr().cast(), 0) }),
            recv_text(&local, 9, MSG_WAITALL),
        )
    });
}

#[test]
fn batches_of_messages_are_sent_and_received_completely() {
    const MESSAGE_COUNT: usize = 600; // more than a socket's queue holds
    fn transfer_batch(socket: &UnixDatagram, values: &mut [u64], send: bool) -> CallResult {
        let buffer = |value| libc::iovec {
            iov_base: std::ptr::from_mut::<u64>(value).cast(),
            iov_len: 8,
        };
        let mut buffers: Vec<_> = values.iter_mut().map(buffer).collect();
        let mut messages = vec![unsafe { std::mem::zeroed::<libc::mmsghdr>() }; MESSAGE_COUNT];
        for (message, buffer) in messages.iter_mut().zip(&mut buffers) {
            (message.msg_hdr.msg_iov, message.msg_hdr.msg_iovlen) = (buffer, 1);
        }
        let (fd, messages) = (socket.as_raw_fd(), messages.as_mut_ptr());
        check_status(match send {
            true => unsafe { libc::sendmmsg(fd, messages, MESSAGE_COUNT as u32, 0) },
            false => unsafe {
                libc::recvmmsg(fd, messages, MESSAGE_COUNT as u32, 0, std::ptr::null_mut())
            },
        })
    }
    assert_parks(
        (Ok(MESSAGE_COUNT as i64), Ok(MESSAGE_COUNT as i64), true),
        || {
            let (local, remote) = UnixDatagram::pair().unwrap();
            let sender = spawn_delayed(move || {
                transfer_batch(
                    &remote,
                    &mut (0..MESSAGE_COUNT as u64).collect::<Vec<_>>(),
                    true,
                )
            });
            let mut values = [0; MESSAGE_COUNT];
            (
                transfer_batch(&local, &mut values, false),
                sender.join(),
                values.into_iter().eq(0..MESSAGE_COUNT as u64),
            )
        },
    );
}

#[test]
fn a_descriptor_sent_with_a_large_message_arrives_once() {
    fn transfer_with_fd(
        socket: &UnixStream,
        bytes: &mut [u8],
        fd: Option<i32>,
    ) -> (usize, Option<i32>) {
        unsafe {
            let mut control = [0u64; 3];
            let mut buffer = libc::iovec {
                iov_base: bytes.as_mut_ptr().cast(),
                iov_len: bytes.len(),
            };
            let mut message: libc::msghdr = std::mem::zeroed();
            (message.msg_iov, message.msg_iovlen) = (&mut buffer, 1);
            (message.msg_control, message.msg_controllen) =
                (control.as_mut_ptr().cast(), libc::CMSG_SPACE(4) as _);
            let header = libc::CMSG_FIRSTHDR(&message);
            let data = libc::CMSG_DATA(header).cast::<i32>();
            let Some(fd) = fd else {
                let count =
                    check_status(libc::recvmsg(socket.as_raw_fd(), &mut message, 0)).unwrap();
                return (
                    count as usize,
                    (message.msg_controllen > 0).then(|| data.read()),
                );
            };
            ((*header).cmsg_level, (*header).cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            (*header).cmsg_len = libc::CMSG_LEN(4) as usize;
            data.write(fd);
            (
                check_status(libc::sendmsg(socket.as_raw_fd(), &message, 0)).unwrap() as usize,
                None,
            )
        }
    }
    assert_parks((LARGE_LENGTH, LARGE_LENGTH, 1), || {
        let (local, remote) = UnixStream::pair().unwrap();
        let sender = spawn_delayed(move || {
            transfer_with_fd(&remote, &mut create_pattern(LARGE_LENGTH), Some(2)).0
        });
        let (mut total, mut descriptors, mut bytes) = (0, 0, vec![0; 1 << 16]);
        while let (count @ 1.., fd) = transfer_with_fd(&local, &mut bytes, None) {
            total += count;
            descriptors += fd.map_or(0, |fd| unsafe { libc::close(fd) } + 1);
        }
        (sender.join(), total, descriptors)
    });
}

#[test]
fn a_blocked_send_to_an_unconnected_unix_socket_does_not_spin() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};
    use std::time::Duration;
    const BLOCKED_TIME: Duration = Duration::from_millis(300);
    assert_runs_concurrently((Ok(1), true), || {
        let name = format!("tambour-{}-{}", std::process::id(), unsafe {
            libc::gettid()
        });
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let (receiver, sender) = (
            UnixDatagram::bind_addr(&address).unwrap(),
            UnixDatagram::unbound().unwrap(),
        );
        sender.set_nonblocking(true).unwrap();
        while sender.send_to_addr(b"x", &address).is_ok() {}
        sender.set_nonblocking(false).unwrap();
        let reader = spawn(move || {
            std::thread::sleep(BLOCKED_TIME);
            // The queue's limit is the recipient's, or else the sender's buffer, half of which must drain.
            receiver.set_nonblocking(true).unwrap();
            while receiver.recv(&mut [0]).is_ok() {}
            receiver
        });
        let count_switches = || {
            let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
            unsafe { libc::getrusage(libc::RUSAGE_THREAD, &mut usage) };
            usage.ru_nvcsw + usage.ru_nivcsw
        };
        let initial_count = count_switches();
        let result = to_errno(sender.send_to_addr(b"x", &address));
        let switch_count = count_switches() - initial_count;
        reader.join();
        (result, switch_count < 30)
    });
}
