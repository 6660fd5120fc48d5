//! Rules cover the process by default, so each test's rules name its own server, peer or route.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use tambour::fault::{Faults, Injection, Rule};
use tambour::routing::get;
use tambour::test::TestClient;
use tambour::{Router, Runtime, Server};
use tambour_services::{Postgres, wait_until};

use crate::{TestServer, millis, with_clones};

fn inject_rule(rule: Rule) -> Injection {
    Faults::seeded(1).rule(rule).inject().unwrap()
}

fn run_in_coroutine<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> T {
    tambour::spawn(body).join().unwrap()
}

/// A server that echoes what it receives.
fn start_echo_server() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    address
}

fn ping(peer: SocketAddr) -> io::Result<()> {
    let mut stream = TcpStream::connect(peer)?;
    stream.write_all(b"x")?;
    stream.read_exact(&mut [0])
}

#[test]
fn an_error_affects_only_its_call_and_peer_and_only_coroutines_while_injected() {
    let (faulty_peer, other_peer) = (start_echo_server(), start_echo_server());
    let get_error_kind = |peer| {
        run_in_coroutine(move || ping(peer))
            .err()
            .map(|error| error.kind())
    };
    for (rule, expected) in [
        (
            Rule::error(libc::ECONNREFUSED).call(" Connect "),
            ErrorKind::ConnectionRefused,
        ),
        (Rule::error(libc::EPIPE).writes(), ErrorKind::BrokenPipe),
        (
            Rule::error(libc::ECONNRESET).reads(),
            ErrorKind::ConnectionReset,
        ),
        (Rule::error(libc::ENETDOWN), ErrorKind::NetworkDown),
    ] {
        let injection = inject_rule(rule.peer(faulty_peer));
        assert_eq!(
            (get_error_kind(faulty_peer), get_error_kind(other_peer)),
            (Some(expected), None)
        );
        ping(faulty_peer).unwrap();
        assert_eq!(injection.struck(), [1]);
    }
    assert_eq!(get_error_kind(faulty_peer), None);
}

#[test]
fn a_rule_for_a_route_affects_neither_other_routes_nor_the_response() {
    let peer = start_echo_server();
    let format_errno =
        |result: io::Result<()>| format!("{:?}", result.map_err(|error| error.raw_os_error()));
    let ping_and_sync =
        move || format_errno(ping(peer)) + &format_errno(tempfile::tempfile().unwrap().sync_all());
    let app = Router::new()
        .route("/faulty/{id}", get(ping_and_sync))
        .route("/healthy", get(ping_and_sync));
    let server = TestServer::start(app, None);
    let faults = Faults::seeded(1)
        .rule(Rule::error(libc::ECONNRESET).route("/faulty/{id}"))
        .rule(Rule::error(libc::EIO).call("fsync").route("/faulty/{id}"));
    let _injection = faults.inject().unwrap();
    assert_eq!(server.get("/faulty/1").1, "Err(Some(104))Err(Some(5))");
    assert_eq!(server.get("/healthy").1, "Ok(())Ok(())");
}

#[test]
fn shortened_reads_and_writes_lose_nothing_and_datagrams_stay_whole() {
    let (peer, receiver) = (start_echo_server(), UdpSocket::bind("127.0.0.1:0").unwrap());
    let datagrams = receiver.local_addr().unwrap();
    let _injections = [peer, datagrams].map(|peer| inject_rule(Rule::shorten(3).peer(peer)));
    run_in_coroutine(move || {
        let (mut stream, mut echoed) = (TcpStream::connect(peer).unwrap(), [0; 12]);
        assert_eq!(stream.write(b"abcdef").unwrap(), 3);
        let parts = [b"" as &[u8], b"defg", b"hi"].map(IoSlice::new);
        assert_eq!(stream.write_vectored(&parts).unwrap(), 3);
        stream.write_all(b"ghijkl").unwrap();
        let first = stream.read(&mut echoed).unwrap();
        stream.read_exact(&mut echoed[first..]).unwrap();
        assert_eq!((first, &echoed), (3, b"abcdefghijkl"));
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(datagrams).unwrap();
        assert_eq!(socket.send(b"abcdef").unwrap(), 6);
    });
}

#[test]
fn a_delay_past_the_sockets_timeout_times_the_call_out() {
    let peer = start_echo_server();
    let _injection = inject_rule(Rule::delay(millis(3_600_000)).reads().peer(peer));
    let error = run_in_coroutine(move || {
        let mut stream = TcpStream::connect(peer)?;
        stream.set_read_timeout(Some(millis(20)))?;
        stream.write_all(b"x")?;
        stream.read(&mut [0])
    });
    assert_eq!(error.unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn a_forced_switch_runs_another_coroutine() {
    let stream = Arc::new(TcpStream::connect(start_echo_server()).unwrap());
    let runtime = Runtime::builder()
        .workers(1)
        .slice(millis(3_600_000))
        .build()
        .unwrap();
    let order = || {
        let order = Arc::new(Mutex::new(String::new()));
        let task = runtime.spawn(with_clones!(order, stream => {
            let other = tambour::spawn(with_clones!(order => order.lock().unwrap().push('b')));
            // A task that waits for a coroutine to be made lets others pass it.
            for _ in 0..20 {
                (&*stream).write_all(b"x").unwrap();
                let start = Instant::now();
                while start.elapsed() < millis(5) {}
            }
            order.lock().unwrap().push('a');
            other.join().unwrap();
        }));
        task.join().unwrap();
        order.lock().unwrap().clone()
    };
    // A page fault can cost the writer its core, and run the other task even without the rule.
    wait_until("no switch", || order() == "ab");
    let injection = inject_rule(Rule::switch().peer(stream.peer_addr().unwrap()));
    assert_eq!((&*order(), injection.struck()[0]), ("ba", 20));
}

#[test]
fn a_seed_replays_its_faults_within_their_bounds() {
    let peer = start_echo_server();
    let run = |seed, rule: Rule| {
        let _injection = Faults::seeded(seed)
            .rule(rule.writes().peer(peer))
            .inject()
            .unwrap();
        run_in_coroutine(move || {
            let mut stream = TcpStream::connect(peer).unwrap();
            (0..200)
                .filter(|_| stream.write(b"x").is_err())
                .collect::<Vec<_>>()
        })
    };
    let rule = || Rule::error(libc::EIO).probability(0.25);
    let first = run(7, rule());
    assert!((30..70).contains(&first.len()), "{first:?}");
    assert_eq!(run(7, rule()), first);
    assert_ne!(run(8, rule()), first);
    assert_eq!(run(7, Rule::error(libc::EIO).after(3).times(2)), [3, 4]);
}

#[test]
fn an_invalid_rule_is_rejected_with_the_cause() {
    for (rule, cause) in [
        (Rule::switch().call("recieve"), "choose from read, "),
        (Rule::switch().probability(50.0), "use 0 to 1"),
        (Rule::switch().probability(f64::NAN), "use 0 to 1"),
        (Rule::error(0), "the error is 0"),
        (Rule::shorten(0), "at least 1"),
        (
            Rule::shorten(1).call("connect"),
            "connect cannot be shortened",
        ),
    ] {
        let faults = Faults::seeded(1).rule(Rule::switch().times(0)).rule(rule);
        let message = faults.inject().unwrap_err().to_string();
        assert!(
            message.starts_with("fault rule 2: ") && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn the_postgres_crate_sees_short_reads_delays_and_resets() {
    let database = Postgres::start();
    let (url, peer) = (database.url(), ([127, 0, 0, 1], database.port()));
    run_in_coroutine(move || {
        let connect = || postgres::Client::connect(&url, postgres::NoTls);
        let run_query = |client: &mut postgres::Client| {
            Ok::<i32, postgres::Error>(client.query_one("SELECT 6 * 7", &[])?.get(0))
        };
        let mut client = connect().unwrap();

        let one_byte_injection = inject_rule(Rule::shorten(1).peer(peer));
        assert_eq!(run_query(&mut client).unwrap(), 42);
        assert!(one_byte_injection.struck()[0] > 50);
        drop(one_byte_injection);

        let (delay_injection, start) = (
            inject_rule(Rule::delay(millis(50)).reads().peer(peer)),
            Instant::now(),
        );
        assert_eq!(run_query(&mut client).unwrap(), 42);
        assert!(
            delay_injection.struck()[0] > 0
                && start.elapsed() >= millis(50) * delay_injection.struck()[0] as u32
        );
        drop(delay_injection);

        let reset_injection = inject_rule(Rule::error(libc::ECONNRESET).peer(peer));
        assert!(run_query(&mut client).is_err() && connect().is_err());
        drop(reset_injection);
        assert_eq!(run_query(&mut connect().unwrap()).unwrap(), 42);
    });
}

#[test]
fn rules_for_one_server_or_runtime_affect_no_other_with_the_same_routes_and_peer() {
    let peer = start_echo_server();
    let get_errno = move || {
        format!(
            "{:?}",
            ping(peer).err().and_then(|error| error.raw_os_error())
        )
    };
    let app = Router::new().route("/", get(move || run_in_coroutine(get_errno)));
    let create_faults = |errno| Faults::seeded(1).rule(Rule::error(errno).call("connect"));
    let [faulty, healthy] = [(); 2].map(|()| TestServer::start(app.clone(), None));
    let runtime = Runtime::new().unwrap();
    let unstarted = Server::bind("127.0.0.1:0").unwrap().handle_signals(false);
    let handle = unstarted.handle();
    let injections = [
        create_faults(libc::EPERM).server(&faulty.handle),
        create_faults(libc::ENOENT).server(&runtime),
        create_faults(libc::ESRCH).server(&handle),
    ]
    .map(|faults| faults.inject().unwrap());

    assert_eq!([faulty.get("/").1, healthy.get("/").1], ["Some(1)", "None"]);
    let client = TestClient::new(app.clone());
    let send_request = move || client.get("/").send().text();
    assert_eq!(send_request(), "None");
    assert_eq!(runtime.spawn(send_request).join().unwrap(), "Some(2)");
    let task = handle.spawn(get_errno);
    thread::spawn(|| unstarted.serve(app));
    assert_eq!(task.join().unwrap(), "Some(3)");
    handle.shutdown();
    assert_eq!(injections.map(|injection| injection.struck()), [[1]; 3]);
}
