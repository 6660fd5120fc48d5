use crate::harness::*;
use libc::{EAGAIN, ECONNREFUSED};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;

fn create_loopback_address(port: u16) -> libc::sockaddr_in {
    let sin_addr = libc::in_addr {
        s_addr: libc::INADDR_LOOPBACK.to_be(),
    };
    libc::sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: port.to_be(),
        sin_addr,
        sin_zero: [0; 8],
    }
}

fn connect(socket: &TcpStream, to: SocketAddr) -> CallResult {
    let address = create_loopback_address(to.port());
    check_status(unsafe { libc::connect(socket.as_raw_fd(), (&raw const address).cast(), 16) })
}

/// Reserves a port without listening on it.
fn bind_socket() -> TcpStream {
    let (socket, address) = (create_socket(), create_loopback_address(0));
    check_status(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), 16) })
        .unwrap();
    socket
}

#[test]
fn refused_connect_returns_econnrefused_and_the_socket_can_reconnect() {
    assert_matches_thread(
        [
            Err(ECONNREFUSED),
            Err(ECONNREFUSED),
            Ok(0),
            Err(libc::EISCONN),
        ],
        || {
            let (client, server) = (create_socket(), bind_socket());
            let address = server.local_addr().unwrap();
            let refused_results = [connect(&client, address), connect(&client, address)];
            unsafe { libc::listen(server.as_raw_fd(), 1) };
            let results = [
                refused_results[0],
                refused_results[1],
                connect(&client, address),
                connect(&client, address),
            ];
            assert!(!is_nonblocking(client.as_raw_fd()));
            results
        },
    );
}

#[test]
fn connect_to_a_full_backlog_waits_for_its_timeout() {
    assert_parks(
        (Err(libc::EINPROGRESS), std::io::ErrorKind::TimedOut),
        || {
            let server = bind_socket();
            let address = server.local_addr().unwrap();
            unsafe { libc::listen(server.as_raw_fd(), 0) };
            let _backlog_entry = TcpStream::connect(address).unwrap();
            let client = create_socket();
            client.set_write_timeout(Some(DELAY)).unwrap();
            let blocking = assert_min_duration(MIN_SOCKET_DELAY, || connect(&client, address));
            (
                blocking,
                TcpStream::connect_timeout(&address, DELAY)
                    .unwrap_err()
                    .kind(),
            )
        },
    );
}

#[test]
fn connect_waits_for_a_retransmitted_handshake() {
    assert_parks(Ok(0), || {
        let server = Arc::new(bind_listener());
        let address = server.local_addr().unwrap();
        unsafe { libc::listen(server.as_raw_fd(), 0) };
        let _backlog_entry = TcpStream::connect(address).unwrap();
        let acceptor = server.clone();
        spawn_delayed(move || acceptor.accept().unwrap());
        connect(&create_socket(), address)
    });
}

#[test]
fn accept_waits_and_obeys_the_receive_timeout() {
    assert_parks((true, Err(EAGAIN)), || {
        let server = bind_listener();
        let address = server.local_addr().unwrap();
        let client = spawn_delayed(move || TcpStream::connect(address).unwrap());
        let accepted = server.accept().unwrap().1 == client.join().local_addr().unwrap();
        set_option(
            &server,
            libc::SO_RCVTIMEO,
            libc::timeval {
                tv_sec: 0,
                tv_usec: 25_000,
            },
        );
        (accepted, to_errno(server.accept().map(drop)))
    });
}

#[test]
fn acceptors_on_several_workers_share_one_listener() {
    assert_matches_under_preemption(200, || {
        let server = Arc::new(bind_listener());
        let (address, acceptor) = (server.local_addr().unwrap(), server.clone());
        let send_greeting = |client: &TcpStream| write_bytes(client, "hi") == Ok(2);
        let acceptors = spawn_many(20, move || {
            acceptor
                .incoming()
                .map_while(Result::ok)
                .filter(send_greeting)
                .count()
        });
        for _ in 0..200 {
            assert_eq!(
                read_text(&TcpStream::connect(address).unwrap()),
                ok_text("hi")
            );
        }
        unsafe { libc::shutdown(server.as_raw_fd(), libc::SHUT_RD) };
        acceptors.into_iter().map(TaskHandle::join).sum::<usize>()
    });
}
