//! Each recipe of `docs/deploying.md`, as `build.rs` extracted it, against the real programs.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{self, Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tambour_services::{Latch, Postgres, TEST_TIMEOUT, wait_for_value, wait_until};
use tungstenite::client::IntoClientRequest;

const APP_PATH: &str = env!("CARGO_BIN_EXE_deployment-app");
const DEFAULT_IDLE_TIMEOUT_SECONDS: u64 = 75;
const DEFAULT_SHUTDOWN_TIMEOUT_SECONDS: u64 = 30;

fn read_recipe(name: &str) -> String {
    fs::read_to_string(format!("{}/{name}", env!("OUT_DIR"))).unwrap()
}

/// The first number after `key`.
fn parse_setting(recipe: &str, key: &str) -> u64 {
    let (_, rest) = recipe.split_once(key).expect(key);
    let mut numbers = rest.split(|character: char| !character.is_ascii_digit());
    numbers.find_map(|digits| digits.parse().ok()).unwrap()
}

/// A free port on a loopback IP address of its own, so that no other program takes the port while a
/// server restarts.
fn allocate_address() -> SocketAddr {
    static NEXT_HOST: AtomicU8 = AtomicU8::new(2);
    let [.., high, low] = process::id().to_be_bytes();
    let address = SocketAddr::from(([127, high, low, NEXT_HOST.fetch_add(1, SeqCst)], 0));
    TcpListener::bind(address).unwrap().local_addr().unwrap()
}

struct ServerProcess {
    child: Child,
    address: SocketAddr,
}

impl ServerProcess {
    fn start(command: &mut Command, address: SocketAddr) -> Self {
        let child = command.stdin(Stdio::null()).spawn();
        let child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let server = Self { child, address };
        wait_until("the server listens", || TcpStream::connect(address).is_ok());
        server
    }

    fn start_app(address: SocketAddr) -> Self {
        Self::start(Command::new(APP_PATH).arg(address.to_string()), address)
    }

    fn terminate(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::TERM).unwrap();
        let status = wait_for_value("the server exits", || self.child.try_wait().unwrap());
        assert!(status.success(), "{status}");
    }

    /// Sends a POST if there is a `body`, and otherwise a GET.
    fn send(&self, path: &str, body: Option<&[u8]>) -> (u16, String) {
        let config = ureq::Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false);
        let agent = config
            .timeout_global(Some(TEST_TIMEOUT))
            .build()
            .new_agent();
        let url = format!("http://{}{path}", self.address);
        let response = match body {
            Some(body) => agent.post(url).send(body),
            None => agent.get(url).call(),
        };
        let mut response = response.unwrap();
        (
            response.status().as_u16(),
            response.body_mut().read_to_string().unwrap(),
        )
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn start_nginx(replicas: &[ServerProcess; 3]) -> (ServerProcess, tempfile::TempDir) {
    let (address, directory) = (allocate_address(), tempfile::tempdir().unwrap());
    let mut recipe =
        read_recipe("behind-nginx.nginx").replace("listen 80;", &format!("listen {address};"));
    for (number, replica) in (1..).zip(replicas) {
        recipe = recipe.replace(
            &format!("10.0.0.{number}:8080"),
            &replica.address.to_string(),
        );
    }
    for line in recipe.lines().map(str::trim) {
        if let Some(value) = line
            .strip_prefix("server ")
            .or(line.strip_prefix("listen "))
        {
            assert!(
                value == "{" || value.starts_with("127."),
                "not on loopback: {line}"
            );
        }
    }
    let root = directory.path().display();
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {root};"));
    let configuration = format!(
        "daemon off; master_process off; pid {root}/pid; error_log {root}/errors; events {{}}
         http {{ access_log off; {} {recipe} }}",
        temp_paths.concat()
    );
    let configuration_path = format!("{root}/nginx.conf");
    fs::write(&configuration_path, configuration).unwrap();
    let mut command = Command::new("nginx");
    command.env("PATH", format!("{}:/usr/sbin", env::var("PATH").unwrap()));
    command.args(["-e", "stderr", "-c", &configuration_path]);
    (ServerProcess::start(&mut command, address), directory)
}

fn start_replicas() -> [ServerProcess; 3] {
    [(); 3].map(|()| ServerProcess::start_app(allocate_address()))
}

#[test]
fn rolling_restarts_behind_nginx_lose_no_request() {
    let mut replicas = start_replicas();
    let (nginx, directory) = start_nginx(&replicas);
    let (stop, response_count) = (Latch::default(), AtomicUsize::new(0));
    let send_until_stopped = |path: &str, body: Option<&[u8]>| {
        let mut failures = Vec::new();
        while !stop.is_open() {
            failures.extend(Some(nginx.send(path, body).0).filter(|&status| status != 200));
            response_count.fetch_add(1, SeqCst);
        }
        failures
    };
    let failures: Vec<u16> = thread::scope(|scope| {
        let _stop_on_panic = std::mem::DropGuard::new(&stop, Latch::open);
        let mut clients = vec![scope.spawn(|| send_until_stopped("/", None))];
        clients.extend(
            (0..7).map(|_| scope.spawn(|| send_until_stopped("/buffered", Some(b"order")))),
        );
        for index in (0..replicas.len()).cycle().take(9) {
            let target_count = response_count.load(SeqCst) + 200;
            wait_until("the replicas serve requests", || {
                response_count.load(SeqCst) >= target_count
            });
            replicas[index].terminate();
            replicas[index] = ServerProcess::start_app(replicas[index].address);
        }
        stop.open();
        clients
            .into_iter()
            .flat_map(|client| client.join().unwrap())
            .collect()
    });
    let log = fs::read_to_string(directory.path().join("errors")).unwrap();
    let causes: Vec<_> = log
        .lines()
        .filter(|line| !line.contains("Connection refused"))
        .take(5)
        .collect();
    assert!(
        failures.is_empty(),
        "{} of {response_count:?} requests failed: {causes:#?}",
        failures.len()
    );
}

#[test]
fn nginx_forwards_uploads_websockets_and_the_client_address() {
    let replicas = start_replicas();
    let (nginx, _directory) = start_nginx(&replicas);
    for (path, len) in [("/buffered", 1_100_000), ("/streamed", 20_000_000)] {
        assert_eq!(
            nginx.send(path, Some(&vec![0; len])),
            (200, len.to_string())
        );
    }
    assert_eq!(nginx.send("/buffered", Some(&vec![0; 3_000_000])).0, 413);
    assert_eq!(
        nginx.send("/forwarded-for", None),
        (200, "127.0.0.1".into())
    );

    let mut request = format!("ws://{}/echo", nginx.address)
        .into_client_request()
        .unwrap();
    let origin = format!("http://{}", nginx.address);
    request
        .headers_mut()
        .insert("origin", origin.parse().unwrap());
    let (mut socket, _) =
        tungstenite::client(request, TcpStream::connect(nginx.address).unwrap()).unwrap();
    socket.send("text".into()).unwrap();
    assert_eq!(socket.read().unwrap().to_text().unwrap(), "text");
}

#[test]
fn the_nginx_timeouts_fit_the_default_idle_timeout() {
    let recipe = read_recipe("behind-nginx.nginx");
    assert!(parse_setting(&recipe, "keepalive_timeout") < DEFAULT_IDLE_TIMEOUT_SECONDS);
    assert!(parse_setting(&recipe, "proxy_read_timeout") > DEFAULT_IDLE_TIMEOUT_SECONDS);
}

#[test]
fn the_docker_balancer_uses_the_nginx_recipe() {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../docker/balancer/nginx.conf"
    );
    let balancer = fs::read_to_string(path).unwrap();
    let recipe = read_recipe("behind-nginx.nginx")
        .replace("10.0.0.", "replica")
        .replace("listen 80;", "listen 8080;");
    for line in recipe.lines() {
        assert!(balancer.contains(line), "{path} lacks {line:?}");
    }
}

#[test]
fn systemd_accepts_the_units() {
    let directory = tempfile::tempdir().unwrap();
    let service = read_recipe("systemd.ini").replace("/usr/local/bin/app", APP_PATH);
    assert!(parse_setting(&service, "TimeoutStopSec=") > DEFAULT_SHUTDOWN_TIMEOUT_SECONDS);
    let mut command = Command::new("systemd-analyze");
    command.arg("verify");
    for (name, unit) in [
        ("app.service", service),
        ("app.socket", read_recipe("socket-activation.ini")),
    ] {
        fs::write(directory.path().join(name), unit).unwrap();
        command.arg(directory.path().join(name));
    }
    let output = command.output().expect("systemd is installed");
    let warnings = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && !warnings.contains("app.s"),
        "{warnings}"
    );
}

#[test]
fn an_activated_socket_is_served_and_not_inherited_by_children() {
    let address = allocate_address();
    let mut command = Command::new("systemd-socket-activate");
    // The program's own address is invalid, so it can only serve the activated socket.
    command.args(["--listen", &address.to_string(), APP_PATH, "unused"]);
    let mut server = ServerProcess::start(command.stderr(Stdio::null()), address);
    let (status, descriptors) = server.send("/child-descriptors", None);
    assert!(
        status == 200 && descriptors.contains("0 -> /dev/null"),
        "{descriptors}"
    );
    assert!(!descriptors.contains("socket:"), "{descriptors}");
    server.terminate();
}

#[test]
fn the_kubernetes_probes_answer_when_the_database_hangs_or_is_down() {
    let manifest = read_recipe("kubernetes.yaml");
    let shutdown_seconds = parse_setting(&manifest, "preStop") + DEFAULT_SHUTDOWN_TIMEOUT_SECONDS;
    assert!(parse_setting(&manifest, "terminationGracePeriodSeconds") > shutdown_seconds);
    let [liveness_path, readiness_path] = ["livenessProbe", "readinessProbe"].map(|probe| {
        let (_, rest) = manifest.split_once(probe).unwrap();
        rest.split_once("path: ")
            .unwrap()
            .1
            .split_once(',')
            .unwrap()
            .0
    });

    let (database, address) = (Postgres::start(), allocate_address());
    let server = ServerProcess::start(
        Command::new(APP_PATH).args([address.to_string(), database.url()]),
        address,
    );
    let wait_until_ready = || {
        wait_until("the server is ready", || {
            server.send(readiness_path, None).0 == 200
        })
    };
    let assert_not_ready = || {
        let started_at = Instant::now();
        assert_eq!(server.send(readiness_path, None).0, 503);
        // Far above the recipe's timeouts, and below the 30 s of r2d2's `get`.
        assert!(started_at.elapsed() < Duration::from_secs(20));
        assert_eq!(server.send(liveness_path, None).0, 200);
    };

    wait_until_ready();
    let backend_pid = Pid::from_raw(server.send("/backend-pid", None).1.parse().unwrap()).unwrap();
    kill_process(backend_pid, Signal::STOP).unwrap();
    let resume_backend =
        std::mem::DropGuard::new(backend_pid, |pid| _ = kill_process(pid, Signal::CONT));
    assert_not_ready();
    // The pool replaces the connection that the timeout aborted.
    wait_until_ready();
    drop((resume_backend, database));
    assert_not_ready();
}
