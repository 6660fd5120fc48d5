//! What a socket may conclude from a short read, and deferred writes that nest.

use crate::support::*;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::mpsc;
use tambour_reactor::{MonotonicTime, NextAction, SchedulingClass, Socket};
use tambour_services::{Latch, TEST_TIMEOUT, wait_until};

/// Registers `server`, whose input has all arrived and so shares one edge. Asserts that reads with
/// room to spare return `expected`, in which an empty slice is the end of input.
#[track_caller]
fn assert_reads(server: impl Into<OwnedFd>, expected: &[&[u8]]) {
    let (runtime, (sender, receiver)) = (start_runtime(1), mpsc::channel());
    let scheduling = (SchedulingClass::Normal, MonotonicTime::NEVER);
    register_closure(&runtime, server, scheduling, move |socket| {
        let mut buffer = [0; 64];
        match socket.try_read(&mut buffer) {
            Ok(len) if sender.send(buffer[..len].to_vec()).is_err() || len == 0 => {
                NextAction::Close
            }
            _ => WAIT_FOR_INPUT,
        }
    });
    for &bytes in expected {
        assert_eq!(receiver.recv_timeout(TEST_TIMEOUT).as_deref(), Ok(bytes));
    }
}

fn connect_tcp() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    client.set_nodelay(true).unwrap();
    let (server, _) = listener.accept().unwrap();
    server.set_nonblocking(true).unwrap();
    (client, server)
}

#[test]
fn a_fin_that_arrives_with_data_is_seen() {
    let (mut client, server) = connect_tcp();
    client.write_all(b"last").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_reads(server, &[b"last", b""]);
}

#[test]
fn a_short_read_does_not_drain_a_datagram_socket() {
    let (client, server) = UnixDatagram::pair().unwrap();
    server.set_nonblocking(true).unwrap();
    client.send(b"one").unwrap();
    client.send(b"two").unwrap();
    assert_reads(server, &[b"one", b"two"]);
}

#[test]
fn a_short_read_does_not_drain_a_stream_with_ancillary_data() {
    let (mut client, server) = UnixStream::pair().unwrap();
    server.set_nonblocking(true).unwrap();
    let (mut payload, mut control) = (*b"one", [0_u64; 4]);
    // SAFETY: `control` is aligned and has room for one descriptor, and every buffer outlives the call.
    let sent_len = unsafe {
        let mut slice = libc::iovec {
            iov_base: payload.as_mut_ptr().cast(),
            iov_len: payload.len(),
        };
        let mut message: libc::msghdr = std::mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&mut slice, 1);
        message.msg_control = control.as_mut_ptr().cast();
        message.msg_controllen = libc::CMSG_SPACE(4) as _;
        let header = &mut *libc::CMSG_FIRSTHDR(&message);
        (header.cmsg_level, header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        header.cmsg_len = libc::CMSG_LEN(4) as _;
        libc::CMSG_DATA(header)
            .cast::<i32>()
            .write(libc::STDERR_FILENO);
        libc::sendmsg(client.as_raw_fd(), &message, 0)
    };
    assert_eq!(sent_len, 3);
    client.write_all(b"two").unwrap();
    assert_reads(server, &[b"one", b"two"]);
}

#[test]
fn a_short_read_does_not_drain_a_tcp_socket_with_urgent_data() {
    let (mut client, server) = connect_tcp();
    // SAFETY: the four bytes are readable.
    let sent_len = unsafe {
        libc::send(
            client.as_raw_fd(),
            b"one!".as_ptr().cast(),
            4,
            libc::MSG_OOB,
        )
    };
    assert_eq!(sent_len, 4);
    client.write_all(b"two").unwrap();
    assert_reads(server, &[b"one", b"two"]);
}

#[test]
fn a_reset_is_distinguished_from_a_half_close() {
    let (runtime, (client, server)) = (start_runtime(1), connect_tcp());
    let (sender, receiver) = mpsc::channel::<Socket>();
    let scheduling = (SchedulingClass::Normal, MonotonicTime::now());
    register_closure(&runtime, server, scheduling, move |socket| {
        sender.send(socket.clone()).unwrap();
        NextAction::Close
    });
    let socket = receiver.recv().unwrap();
    assert!(!socket.is_peer_closed());
    client.shutdown(Shutdown::Write).unwrap();
    wait_until("the FIN is seen", || socket.is_peer_closed());
    assert!(!socket.is_connection_reset());
    // A closed socket answers data with a reset.
    drop(client);
    socket.try_write(b"reply").unwrap();
    wait_until("the reset is seen", || socket.is_connection_reset());
}

#[test]
fn a_nested_deferred_write_returns_and_keeps_the_order_of_bytes() {
    let (runtime, latch) = (start_runtime(1), Latch::default());
    let handler_latch = latch.clone();
    let mut client = connect_per_byte(&runtime, move |socket, _| {
        let (mut outer, mut inner) = (vec![1], vec![2]);
        socket.defer_write(&mut outer, || {
            socket.defer_write(&mut inner, || handler_latch.park())
        });
        [outer, inner, vec![3]]
            .concat()
            .into_iter()
            .for_each(|byte| write_byte(socket, byte));
    });
    assert_eq!(exchange_byte(&client, 0), Some(1));
    latch.open_and_wake();
    let mut rest = [0; 2];
    client.read_exact(&mut rest).unwrap();
    assert_eq!(rest, [2, 3]);
}

#[test]
fn deferred_writes_of_two_sockets_are_both_sent_when_the_handler_parks() {
    let (runtime, latch) = (start_runtime(1), Latch::default());
    let ((sender, receiver), handler_latch) = (mpsc::channel(), latch.clone());
    let inner_client = connect_per_byte(&runtime, move |socket, _| {
        sender.send(socket.clone()).unwrap()
    });
    (&inner_client).write_all(&[0]).unwrap();
    let inner_socket: Socket = receiver.recv().unwrap();
    let outer_client = connect_per_byte(&runtime, move |socket, _| {
        socket.defer_write(&mut vec![1], || {
            inner_socket.defer_write(&mut vec![2], || handler_latch.park())
        });
    });
    assert_eq!(
        [exchange_byte(&outer_client, 0), read_byte(&inner_client)],
        [Some(1), Some(2)]
    );
    latch.open_and_wake();
}
