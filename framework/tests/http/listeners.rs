//! The kinds of listener, and their start-up errors.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use socket2::Socket;
use tambour::extract::ConnectInfo;
use tambour::{Body, Router, Server, routing};

use crate::app;
use crate::support::{Client, IO_TIMEOUT, TestServer, format_get};

#[test]
fn a_port_in_use_is_an_error_that_names_the_address() {
    let (tambour, other) = (
        app::start_server(),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    for address in [tambour.address, other.local_addr().unwrap()] {
        for name in [address.to_string(), format!("localhost:{}", address.port())] {
            let error = Server::bind(name).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::AddrInUse);
            assert!(error.to_string().contains(&address.to_string()), "{error}");
        }
    }
}

#[test]
fn an_unusable_address_or_socket_is_an_error_that_names_the_cause() {
    let error = Server::bind("8080").unwrap_err().to_string();
    assert!(
        error.contains("\"8080\"") && error.contains("a host and a port"),
        "{error}"
    );
    let error = Server::from_listener(UdpSocket::bind("127.0.0.1:0").unwrap()).unwrap_err();
    assert!(error.to_string().contains("not listening"), "{error}");
}

#[test]
fn several_listeners_serve_one_router() {
    let existing = TcpListener::bind("127.0.0.1:0").unwrap();
    let second = tambour_services::ipv6_loopback();
    let server = Server::from_listener(existing)
        .unwrap()
        .also_bind(second)
        .unwrap();
    let addresses = server.local_addrs();
    assert_eq!(
        addresses
            .iter()
            .map(SocketAddr::is_ipv6)
            .collect::<Vec<_>>(),
        [false, second.starts_with('[')]
    );
    let peer = |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string();
    let _server = TestServer::serve(
        server,
        app::create_router().route("/peer", routing::get(peer)),
    );
    for address in addresses {
        let mut client = Client::connect(address);
        let local = client.stream().local_addr().unwrap();
        assert_eq!(
            client.send(format_get("/peer")).read_response().expect_ok(),
            local.to_string()
        );
    }
}

#[test]
fn an_adopted_listener_stays_open_for_the_next_server() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    for _ in 0..2 {
        let mut queued_client = Client::connect(listener.local_addr().unwrap());
        let server = Server::from_listener(listener.try_clone().unwrap()).unwrap();
        let server = TestServer::serve(server, app::create_router());
        queued_client.assert_reusable();
        server.handle.shutdown();
        server.join();
    }
}

#[test]
fn a_unix_socket_replaces_only_a_stale_file_and_is_removed() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    std::fs::write(&path, "unrelated").unwrap();
    assert_eq!(
        Server::bind_unix(&path).unwrap_err().kind(),
        ErrorKind::AddrInUse
    );
    std::fs::remove_file(&path).unwrap();

    // Bound and never listening, which is how a dead server's socket behaves.
    let stale = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
    stale
        .bind(&socket2::SockAddr::unix(&path).unwrap())
        .unwrap();
    let server = TestServer::start_with(app::create_router(), |server| {
        server.also_bind_unix(&path).unwrap()
    });
    let error = Server::bind_unix(&path).unwrap_err();
    assert!(
        error.to_string().contains(path.to_str().unwrap()),
        "{error}"
    );
    let mut stream = UnixStream::connect(&path).unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert!(
        io::read_to_string(stream)
            .unwrap()
            .ends_with("\r\n\r\nhello")
    );

    server.handle.shutdown();
    server.join();
    UnixListener::bind(&path).expect("the file is gone");
}

#[test]
fn an_http_1_0_stream_that_shutdown_aborts_is_reset_on_either_kind_of_socket() {
    let blocked_stream = || {
        Body::stream(|out| {
            out.write_all(b"part")?;
            out.flush()?;
            std::thread::sleep(IO_TIMEOUT);
            Ok(())
        })
    };
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let router = Router::new().route("/", routing::get(blocked_stream));
    let server = TestServer::start_with(router, |server| {
        let server = server.shutdown_timeout(Duration::from_millis(50));
        server.also_bind_unix(&path).unwrap()
    });
    let sockets: [Socket; 2] = [
        TcpStream::connect(server.address).unwrap().into(),
        UnixStream::connect(&path).unwrap().into(),
    ];
    for mut socket in &sockets {
        socket.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        socket.read_exact(&mut [0]).unwrap();
    }
    server.handle.shutdown();
    server.join();
    let results = sockets.map(|socket| io::read_to_string(socket).map_err(|error| error.kind()));
    assert_eq!(results, [const { Err(ErrorKind::ConnectionReset) }; 2]);
}

#[test]
fn http_1_0_on_a_unix_socket_can_tell_a_failed_stream_from_a_complete_one() {
    let failing = || Body::stream(|out| out.write_all(b"part").and(Err(ErrorKind::Other.into())));
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let router = app::create_router().route("/failing", routing::any(failing));
    let _server = TestServer::start_with(router, |server| server.also_bind_unix(&path).unwrap());
    let upload = |path| {
        format!(
            "POST {path} HTTP/1.0\r\nContent-Length: 200000\r\n\r\n{}!",
            "x".repeat(199_999)
        )
    };
    for chunk in [3, 1000, usize::MAX] {
        let fetch = |request: String| {
            let mut stream = UnixStream::connect(&path).unwrap();
            stream.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
            let (first, rest) = request.as_bytes().split_at(chunk.min(request.len()));
            stream.write_all(first).unwrap();
            std::thread::sleep(Duration::from_millis(10));
            stream.write_all(rest).unwrap();
            io::read_to_string(stream).map_err(|error| error.kind())
        };
        assert!(
            fetch("GET /stream HTTP/1.0\r\n\r\n".into())
                .unwrap()
                .ends_with("\r\nfirstsecond")
        );
        assert!(
            fetch(upload("/echo"))
                .unwrap()
                .ends_with(&upload("/")[upload("/").len() - 200_004..])
        );
        assert!(
            fetch(format_get("/") + "GET /say/bye HTTP/1.0\r\n\r\n")
                .unwrap()
                .ends_with("\r\nbye")
        );
        assert_eq!(
            fetch("GET /failing HTTP/1.0\r\n\r\n".into()),
            Err(ErrorKind::ConnectionReset)
        );
        assert_eq!(fetch(upload("/failing")), Err(ErrorKind::ConnectionReset));
    }
}

#[test]
fn a_start_up_error_gives_advice_for_its_own_cause() {
    let directory = tempfile::tempdir().unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let bind_twice = |first: &str, second: &str| {
        let server = Server::bind(first)?;
        let port = server.local_addr()?.port();
        server.also_bind(format!("{second}:{port}"))
    };
    let mut cases = vec![
        (
            bind_twice("127.0.0.1:0", "127.0.0.1"),
            "this server already listens on 127.0.0.1:",
        ),
        (Server::bind("http://127.0.0.1"), "a host and a port"),
        (Server::bind(":8080"), "a host and a port"),
        (Server::bind_unix(file.path()), "is not a socket"),
        (
            Server::bind_unix(directory.path().join("absent/socket")),
            "create its directory",
        ),
        (
            Server::bind_unix(directory.path().join("x".repeat(200))),
            "a shorter path",
        ),
        (Server::from_listener(file.reopen().unwrap()), "non-socket"),
    ];
    if tambour_services::ipv6_loopback().starts_with('[') {
        cases.push((bind_twice("[::]:0", "0.0.0.0"), "which accepts IPv4 too"));
        assert_eq!(
            bind_twice("0.0.0.0:0", "[::]").unwrap().local_addrs().len(),
            2
        );
        let both = ["[::]:0", "0.0.0.0:0"].map(|address| address.parse::<SocketAddr>().unwrap());
        assert_eq!(Server::bind(&both[..]).unwrap().local_addrs().len(), 2);
    }
    for (result, advice) in cases {
        let error = result.unwrap_err().to_string();
        assert!(
            error.contains(advice) && !error.contains("stop what"),
            "{error}"
        );
    }
}

#[cfg(target_os = "linux")]
#[test]
fn an_abstract_unix_socket_is_served() {
    use std::os::linux::net::SocketAddrExt;

    let name = format!("tambour-test-{}", std::process::id());
    let _server = TestServer::start_with(app::create_router(), |server| {
        server.also_bind_unix(format!("\0{name}")).unwrap()
    });
    let address = std::os::unix::net::SocketAddr::from_abstract_name(&name).unwrap();
    let mut stream = UnixStream::connect_addr(&address).unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    assert!(io::read_to_string(stream).unwrap().ends_with("hello"));
    let error = Server::bind_unix(format!("\0{name}"))
        .unwrap_err()
        .to_string();
    assert!(
        error.contains(&format!("@{name}: Address already in use")),
        "{error}"
    );
}
