//! `TcpServer` and `UdpServer`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::thread;
use std::time::Duration;

use tambour::observe::Observer;
use tambour::{ServerHandle, TcpServer, UdpServer};
use tambour_services::{Latch, run_on_both_backends, wait_until};

use crate::support::{Client, IO_TIMEOUT};

/// Echoes each byte. `p` panics, `e` fails, and `c` is answered with whether the task is cancelled.
fn echo_bytes(mut stream: TcpStream) -> io::Result<()> {
    let mut byte = [0];
    while stream.read(&mut byte)? == 1 {
        match &byte {
            b"p" => panic!("simulated panic"),
            b"e" => return Err(io::Error::other("simulated error")),
            b"c" => stream.write_all(&[tambour::is_cancelled().into()])?,
            _ => stream.write_all(&byte)?,
        }
    }
    Ok(())
}

fn start_tcp_server(configure: impl FnOnce(TcpServer) -> TcpServer) -> (SocketAddr, ServerHandle) {
    let server = configure(
        TcpServer::bind("127.0.0.1:0")
            .unwrap()
            .workers(1)
            .handle_signals(false),
    );
    let started = (server.local_addr().unwrap(), server.handle());
    thread::spawn(|| server.serve(echo_bytes).unwrap());
    started
}

/// `None` if the server closed the connection.
fn exchange_byte(client: &mut Client, byte: u8) -> Option<u8> {
    client.stream().write_all(&[byte]).ok()?;
    let mut answer = [0];
    client.0.read_exact(&mut answer).ok().map(|()| answer[0])
}

#[test]
fn a_tcp_failure_ends_only_its_connection_and_is_logged() {
    for output in run_on_both_backends(|| {
        let (address, handle) = start_tcp_server(|server| server);
        let mut bystander = Client::connect(address);
        for byte in *b"pe" {
            assert_eq!(exchange_byte(&mut Client::connect(address), byte), None);
            assert_eq!(exchange_byte(&mut bystander, b'a'), Some(b'a'));
        }
        drop(bystander);
        handle.shutdown();
        handle.wait();
    }) {
        for cause in ["panicked: simulated panic", "failed: simulated error"] {
            assert!(output.lines().any(|line| line.contains("the handler for 127.0.0.1:") && line.contains(cause)), "{output}");
        }
    }
}

#[test]
fn tcp_connections_are_limited_and_observed() {
    let observer = Observer::new().unwrap();
    let (address, handle) =
        start_tcp_server(|server| server.max_connections(3).observer(&observer));
    let mut clients: Vec<_> = (0..3).map(|_| Client::connect(address)).collect();
    for client in &mut clients {
        assert_eq!(exchange_byte(client, b'a'), Some(b'a'));
    }
    assert_eq!(observer.connections(), 3);
    assert_eq!(exchange_byte(&mut Client::connect(address), b'a'), None);
    clients.pop();
    wait_until("a connection is admitted again", || {
        exchange_byte(&mut Client::connect(address), b'a').is_some()
    });
    handle.shutdown();
}

#[test]
fn tcp_shutdown_cancels_and_awaits_handlers() {
    run_on_both_backends(|| {
        let (address, handle) = start_tcp_server(|server| server.shutdown_timeout(Duration::MAX));
        let mut client = Client::connect(address);
        assert_eq!(exchange_byte(&mut client, b'c'), Some(0));
        handle.shutdown();
        let waiter = thread::spawn(move || handle.wait());
        wait_until("connections are refused", || {
            TcpStream::connect(address).is_err()
        });
        assert_eq!(exchange_byte(&mut client, b'c'), Some(1));
        assert!(!waiter.is_finished());
        drop(client);
        wait_until("serve returns", || waiter.is_finished());
    });
}

#[test]
fn tcp_connections_are_closed_at_the_shutdown_timeout() {
    let (address, handle) =
        start_tcp_server(|server| server.shutdown_timeout(Duration::from_millis(100)));
    let mut client = Client::connect(address);
    assert_eq!(exchange_byte(&mut client, b'a'), Some(b'a'));
    handle.shutdown();
    handle.wait();
    client.assert_closed();
}

#[test]
fn udp_handlers_overlap_up_to_their_limit_and_finish_at_shutdown() {
    run_on_both_backends(|| {
        let server = UdpServer::bind("127.0.0.1:0")
            .unwrap()
            .workers(1)
            .handle_signals(false)
            .max_datagrams(10);
        let observer = Observer::new().unwrap();
        let (address, handle, latch) = (
            server.local_addr().unwrap(),
            server.handle(),
            Latch::default(),
        );
        let (server, handler_latch) = (server.observer(&observer), latch.clone());
        thread::spawn(|| {
            server.serve(move |socket, datagram, peer| {
                assert_ne!(datagram, b"panic");
                if datagram == b"wait" {
                    handler_latch.wait();
                }
                socket.send_to(datagram, peer).map(drop)
            })
        });
        let client = UdpSocket::bind("127.0.0.1:0").unwrap();
        client.connect(address).unwrap();
        client.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
        let receive = || {
            let mut buffer = vec![0; 65536];
            let len = client.recv(&mut buffer).unwrap();
            buffer[..len].to_vec()
        };
        client.send(b"panic").unwrap();
        for datagram in [vec![], vec![7; 60_000]] {
            client.send(&datagram).unwrap();
            assert!(receive() == datagram);
        }
        wait_until("the limit is reached", || {
            client.send(b"wait").unwrap();
            latch.get_arrival_count() >= 10
        });
        client.send(b"wait").unwrap();
        wait_until("a datagram is dropped", || {
            observer
                .metrics()
                .to_string()
                .lines()
                .any(|line| line.contains("reason=\"max_connections\"") && !line.ends_with(" 0"))
        });
        assert_eq!(latch.get_arrival_count(), 10);
        handle.shutdown();
        latch.open();
        handle.wait();
        (0..10).for_each(|_| assert_eq!(receive(), b"wait"));
    });
}
