//! Real clients: curl, Python's `http.client`, and nginx as a keep-alive proxy.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use tambour::extract::ConnectInfo;
use tambour::routing;
use tambour_services::wait_until;

use crate::app;
use crate::support::TestServer;

/// Runs `command` to completion, and returns its standard output.
fn run_command(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn run_curl(arguments: &[&str]) -> String {
    let common_arguments = [
        "-q",
        "--silent",
        "--show-error",
        "--noproxy",
        "*",
        "--max-time",
        "25",
    ];
    run_command(Command::new("curl").args(common_arguments).args(arguments))
}

#[test]
fn curl_uploads_downloads_and_reuses_its_connection() {
    let server = app::start_server();
    let url = |path| format!("http://{}{path}", server.address);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, vec![b'x'; 5_000_000]).unwrap();
    let upload = format!("@{}", file.path().display());

    assert_eq!(
        run_curl(&["-w", " %{num_connects} ", &url("/"), &url("/stream")]),
        "hello 1 firstsecond 0 "
    );
    assert_eq!(run_curl(&["--http1.0", &url("/stream")]), "firstsecond");
    assert_eq!(run_curl(&["--http2", &url("/")]), "hello");
    assert!(run_curl(&["--head", &url("/")]).contains("content-length: 5\r\n"));
    assert_eq!(
        run_curl(&["--data-binary", &upload, &url("/count")]),
        "5000000"
    );
    let format_chunked_post = "Transfer-Encoding: chunked";
    assert_eq!(
        run_curl(&[
            "--data-binary",
            &upload,
            "-H",
            format_chunked_post,
            &url("/count")
        ]),
        "5000000"
    );
    let write_out = "%{http_code} %{size_upload}";
    assert_eq!(
        run_curl(&[
            "--data-binary",
            &upload,
            "-o",
            "/dev/null",
            "-w",
            write_out,
            &url("/echo")
        ]),
        "413 0"
    );
}

#[test]
fn python_http_client_works() {
    let script = r#"
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=25)
for request in [
    ("GET", "/stream"), ("HEAD", "/"), ("POST", "/echo", b"hi"), ("POST", "/", b"unread"),
    ("POST", "/echo", iter([b"in ", b"chunks"])), ("POST", "/echo", bytes(30_000_000)), ("GET", "/"),
]:
    connection.request(*request)
    reply = connection.getresponse()
    print(reply.status, reply.will_close, reply.read()[:11].decode() if reply.status == 200 else "", end="|")
"#;
    let server = app::start_server();
    let output =
        run_command(Command::new("python3").args(["-c", script, &server.address.to_string()]));
    let expected = "200 False firstsecond|200 False |200 False hi|200 False hello|\
                    200 False in chunks|413 True |200 False hello|";
    assert_eq!(output, expected);
}

struct Nginx(Child);

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn nginx_keeps_one_connection_to_the_server() {
    let peer = |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string();
    let server = TestServer::start(app::create_router().route("/peer", routing::get(peer)));
    let directory = tempfile::tempdir().unwrap();
    let (root, upstream) = (directory.path().display(), server.address);
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
    let temp_paths = temp_paths
        .map(|kind| format!("{kind}_temp_path {root};"))
        .concat();
    let configuration = format!(
        "daemon off; master_process off; pid {root}/pid; error_log {root}/errors; events {{}}
        http {{
            access_log off; {temp_paths}
            upstream app {{ server {upstream}; keepalive 4; }}
            server {{
                listen unix:{root}/socket;
                location / {{
                    proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection '';
                }}
            }}
        }}"
    );
    let [file, socket, errors] = ["conf", "socket", "errors"].map(|name| format!("{root}/{name}"));
    fs::write(&file, configuration).unwrap();
    let path = format!("{}:/usr/sbin", std::env::var("PATH").unwrap());
    let nginx = Command::new("nginx")
        .env("PATH", path)
        .args(["-e", &errors, "-c", &file])
        .spawn();
    let _nginx = Nginx(nginx.expect("nginx is installed"));
    wait_until("nginx listens", || UnixStream::connect(&socket).is_ok());

    let fetch_through_nginx =
        |arguments: &[&str]| run_curl(&[&["--unix-socket", &socket], arguments].concat());
    let first = fetch_through_nginx(&["http://a/peer"]);
    assert_eq!(fetch_through_nginx(&["http://a/stream"]), "firstsecond");
    assert_eq!(
        fetch_through_nginx(&["-d", "ping", "http://a/echo"]),
        "ping"
    );
    assert_eq!(
        fetch_through_nginx(&["-d", "unread", "http://a/status/204"]),
        ""
    );
    assert_eq!(
        fetch_through_nginx(&["http://a/bytes/1000000"]).len(),
        1_000_000
    );
    assert_eq!(fetch_through_nginx(&["http://a/peer"]), first);
    assert_eq!(fs::read_to_string(errors).unwrap(), "");
}
