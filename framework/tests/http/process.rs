//! What is visible only from outside a server's process: signals, threads, descriptors, memory and
//! the log. The server is this test program, executed again.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit, setrlimit};
use tambour::extract::Path;
use tambour::{Server, routing};
use tambour_services::wait_until;

use crate::app;
use crate::support::{
    Client, SeededRng, format_chunked_post, format_get, format_post, format_post_head,
    uses_coroutines,
};

const MODE_VARIABLE: &str = "TAMBOUR_TEST_SERVER";
const KIB_PER_MIB: usize = 1024;
const GIB: usize = 1 << 30;

fn run_server(mode: &str) -> ! {
    static SLEEPER_COUNT: AtomicUsize = AtomicUsize::new(0);
    let sleep_until_count = |Path(expected_count): Path<usize>| {
        SLEEPER_COUNT.fetch_add(1, SeqCst);
        loop {
            thread::sleep(Duration::from_millis(200));
            if SLEEPER_COUNT.load(SeqCst) >= expected_count {
                return "released";
            }
        }
    };
    let router = app::create_router()
        .route(
            "/sleep-until-count/{expected_count}",
            routing::get(sleep_until_count),
        )
        .route(
            "/sleepers",
            routing::get(|| SLEEPER_COUNT.load(SeqCst).to_string()),
        );
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(256),
            ..getrlimit(Resource::Nofile)
        },
    )
    .unwrap();
    let mut server = Server::bind("127.0.0.1:0").unwrap().workers(1);
    if mode == "short-shutdown" {
        server = server.shutdown_timeout(Duration::from_millis(50));
    }
    // The test holds this pipe, so the server cannot outlive it.
    thread::spawn(|| process::exit(io::stdin().read(&mut [0]).map_or(8, |_| 9)));
    println!("\naddress {}", server.local_addr().unwrap());
    server.serve(router).unwrap();
    eprintln!("serve returned");
    if mode == "keep-running" {
        thread::sleep(Duration::MAX);
    }
    process::exit(0)
}

struct ServerProcess {
    child: Child,
    address: SocketAddr,
    log: tempfile::NamedTempFile,
}

impl ServerProcess {
    fn start(mode: &str) -> Self {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut child = Command::new(env::current_exe().unwrap())
            .args([
                "--exact",
                "process::a_signal_lets_requests_in_flight_finish",
                "--nocapture",
            ])
            .env(MODE_VARIABLE, mode)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log.reopen().unwrap())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap())
            .lines()
            .map(Result::unwrap);
        let address = lines
            .find_map(|line| line.strip_prefix("address ")?.parse().ok())
            .unwrap();
        let process = Self {
            child,
            address,
            log,
        };
        process.connect().assert_reusable();
        process
    }

    fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    fn send(&self, bytes: impl AsRef<[u8]>) -> Client {
        let mut client = self.connect();
        client.send(bytes);
        client
    }

    fn wait_for_sleepers(&self, count: usize) {
        let sleepers = || {
            self.send(format_get("/sleepers"))
                .read_response()
                .expect_ok()
                .parse()
        };
        wait_until("the handlers are asleep", || sleepers() == Ok(count));
    }

    fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the server exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        self.child.wait().unwrap()
    }

    /// What follows the one line that announces OS threads, where those are used.
    fn read_log(&self) -> String {
        let log = fs::read_to_string(self.log.path()).unwrap();
        if uses_coroutines() {
            return log;
        }
        let (first, rest) = log.split_once('\n').unwrap();
        assert!(
            first.starts_with("tambour: running handlers on OS threads, not coroutines: "),
            "{first}"
        );
        rest.to_owned()
    }

    fn read_proc_file(&self, file: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{file}", self.child.id())).unwrap()
    }

    fn read_status_field(&self, key: &str) -> usize {
        let status = self.read_proc_file("status");
        let line = status.lines().find(|line| line.starts_with(key)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    fn count_descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id()))
            .unwrap()
            .count()
    }

    /// CPU time so far, in hundredths of a second.
    fn read_cpu_ticks(&self) -> usize {
        let stat = self.read_proc_file("stat");
        let fields = stat
            .rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(11)
            .take(2);
        fields.map(|field| field.parse::<usize>().unwrap()).sum()
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn a_signal_lets_requests_in_flight_finish() {
    if let Ok(mode) = env::var(MODE_VARIABLE) {
        run_server(&mode);
    }
    for signal in [Signal::TERM, Signal::INT] {
        let mut server = ServerProcess::start("default");
        let mut busy = server.send(format_post_head(
            "/echo",
            "Expect: 100-continue\r\nContent-Length: 2",
        ));
        assert_eq!(busy.read_head().status, 100);
        let mut idle = server.connect();
        idle.assert_reusable();
        server.send_signal(signal);
        idle.assert_closed();
        assert_eq!(busy.send("hi").assert_final_response(200).text(), "hi");
        assert!(server.wait_for_exit().success());
        assert_eq!(server.read_log(), "serve returned\n");
    }
}

#[test]
fn shutdown_logs_the_count_of_aborted_connections() {
    let mut server = ServerProcess::start("short-shutdown");
    let _blocked = [(); 3].map(|()| server.send(format_get("/sleep-until-count/99")));
    server.wait_for_sleepers(3);
    server.send_signal(Signal::TERM);
    assert!(server.wait_for_exit().success());
    assert!(
        server.read_log().contains("closing 3 connections"),
        "{}",
        server.read_log()
    );
}

#[test]
fn a_second_interrupt_ends_the_process() {
    let mut server = ServerProcess::start("default");
    let _blocked = server.send(format_get("/sleep-until-count/99"));
    server.wait_for_sleepers(1);
    server.send_signal(Signal::INT);
    wait_until("connections are refused", || {
        TcpStream::connect(server.address).is_err()
    });
    server.send_signal(Signal::INT);
    assert_eq!(server.wait_for_exit().signal(), Some(libc::SIGINT));
}

#[test]
fn after_serve_returns_a_signal_ends_the_process_again() {
    let mut server = ServerProcess::start("keep-running");
    server.send_signal(Signal::TERM);
    wait_until("serve returns", || {
        server.read_log().contains("serve returned")
    });
    server.send_signal(Signal::TERM);
    assert_eq!(server.wait_for_exit().signal(), Some(libc::SIGTERM));
}

#[test]
fn a_panic_is_logged_with_its_request_when_there_is_no_subscriber() {
    let server = ServerProcess::start("default");
    assert_eq!(
        server
            .send(format_get("/panic?token=t"))
            .read_response()
            .status,
        500
    );
    assert!(
        server
            .read_log()
            .contains("tambour: GET /panic: panicked: the secret is 42\n")
    );
}

#[test]
fn a_thousand_sleeping_requests_share_a_few_threads() {
    // Binding raises this process's descriptor limit too.
    drop(Server::bind("127.0.0.1:0").unwrap());
    let server = ServerProcess::start("default");
    let mut clients: Vec<_> = (0..1000)
        .map(|_| server.send(format_get("/sleep-until-count/1001")))
        .collect();
    server.wait_for_sleepers(1000);
    let threads = server.read_status_field("Threads:");
    let expected = if uses_coroutines() { 1..20 } else { 1000..1100 };
    assert!(expected.contains(&threads), "{threads} threads");
    clients.push(server.send(format_get("/sleep-until-count/1001")));
    for mut client in clients {
        assert_eq!(client.read_response().expect_ok(), "released");
    }
}

#[test]
fn out_of_descriptors_the_server_waits_and_recovers() {
    let server = ServerProcess::start("default");
    let limits = server.read_proc_file("limits");
    let line = limits
        .lines()
        .find(|line| line.starts_with("Max open files"))
        .unwrap();
    let words: Vec<_> = line.split_whitespace().collect();
    assert_eq!(
        words[3], words[4],
        "the soft limit is raised to the hard one"
    );

    let low_limit = Rlimit {
        current: Some(64),
        maximum: Some(64),
    };
    prlimit(
        Some(Pid::from_child(&server.child)),
        Resource::Nofile,
        low_limit,
    )
    .unwrap();
    let clients: Vec<_> = (0..150).map(|_| server.send(format_get("/"))).collect();
    wait_until("the shortage is logged", || {
        server
            .read_log()
            .contains("raise the hard limit on open files")
    });
    let before = server.read_cpu_ticks();
    thread::sleep(Duration::from_secs(1));
    assert!(server.read_cpu_ticks() - before < 10, "the server spins");
    assert_eq!(server.read_log().lines().count(), 1);
    for mut client in clients {
        assert_eq!(client.read_response().expect_ok(), "hello");
    }
}

#[test]
fn a_gibibyte_each_way_takes_constant_memory() {
    let server = ServerProcess::start("default");
    let before = server.read_status_field("VmHWM:");
    let mut client = server.send(format_post_head(
        "/mirror",
        &format!("Content-Length: {GIB}"),
    ));
    let mut writer = client.stream().try_clone().unwrap();
    thread::spawn(move || {
        let chunk = vec![7; 1 << 20];
        (0..GIB / chunk.len()).try_for_each(|_| writer.write_all(&chunk))
    });
    assert_eq!(
        client.read_head().get_field("content-length"),
        Some(&*GIB.to_string())
    );
    let mut chunk = vec![0; 1 << 20];
    for round in 0..GIB / chunk.len() {
        // The reader lags, so a server without back-pressure would have to buffer.
        if round % 256 == 0 {
            thread::sleep(Duration::from_millis(200));
        }
        client.0.read_exact(&mut chunk).unwrap();
    }
    client.assert_reusable();
    let growth = server.read_status_field("VmHWM:") - before;
    assert!(growth < 8 * KIB_PER_MIB, "grew by {growth} KiB");
}

#[test]
fn a_client_that_pipelines_and_never_reads_cannot_grow_memory() {
    let server = ServerProcess::start("default");
    let before = server.read_status_field("VmHWM:");
    for request in [format_get("/bytes/10000"), format_get("/status/204")] {
        let client = server.connect();
        client
            .stream()
            .set_write_timeout(Some(Duration::from_millis(500)))
            .unwrap();
        let batch = request.repeat(1000);
        let blocked = (0..5000).any(|_| client.stream().write_all(batch.as_bytes()).is_err());
        assert!(blocked, "the server never stopped reading");
    }
    let growth = server.read_status_field("VmHWM:") - before;
    assert!(growth < 8 * KIB_PER_MIB, "grew by {growth} KiB");
}

#[test]
fn connections_reset_at_random_points_leak_nothing() {
    let server = ServerProcess::start("default");
    let streams = [
        format_get("/") + &format_get("/describe") + &format_get("/stream"),
        format_post("/echo", &"x".repeat(2000)),
        format_chunked_post("/count", "5\r\nhello\r\n0\r\n\r\n") + &format_get("/zeros/20000"),
        format_post("/mirror", "hello") + "bad\r\n\r\n",
    ];
    let descriptors = server.count_descriptors();
    let mut rng = SeededRng(7);
    let mut reset_connections = |connections: usize| {
        for _ in 0..connections / 20 {
            let batch = [(); 20].map(|()| {
                let stream = &streams[rng.next_below(streams.len())];
                server.send(&stream[..rng.next_below(stream.len() + 1)])
            });
            // A round trip, so that the server has started on most of them.
            let mut last = server.connect();
            last.assert_reusable();
            batch.into_iter().chain([last]).for_each(Client::reset);
        }
        wait_until("every descriptor is closed", || {
            server.count_descriptors() <= descriptors
        });
        server.read_status_field("RssAnon:")
    };
    let (warm, after) = (reset_connections(10_000), reset_connections(90_000));
    // How many OS threads are alive, each with its stack, depends on the machine's load.
    let tolerance_mib = if uses_coroutines() { 2 } else { 6 };
    assert!(
        after < warm + tolerance_mib * KIB_PER_MIB,
        "{warm} KiB became {after} KiB"
    );
    assert_eq!(server.read_log(), "");
}
