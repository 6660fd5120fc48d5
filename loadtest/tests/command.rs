//! The load test, run as users run it, against servers that misbehave in known ways.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::{env, fs, thread};
use tambour_services::wait_until;
use tempfile::TempDir;

/// Answers plain text, but every third reply on a connection has `fault`.
fn serve(listener: TcpListener, fault: &'static str) {
    for stream in listener.incoming().flatten() {
        thread::spawn(move || {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            // A connection's first reply is right, so that only checks under load can find the fault.
            for (index, _) in lines.filter(String::is_empty).enumerate() {
                let is_faulty = index % 3 == 2;
                let (status, body) = match if is_faulty { fault } else { "none" } {
                    "status" => (500, "Hello, World!"),
                    "body" => (200, "Hello, Wxrld!"),
                    "length" => (200, "Hello, World! Hello, World!"),
                    "hangup" => return,
                    _ => (200, "Hello, World!"),
                };
                let length = body.len();
                let reply =
                    format!("HTTP/1.1 {status} X\r\ncontent-length: {length}\r\n\r\n{body}");
                let _ = (&stream).write_all(reply.as_bytes());
            }
        });
    }
}

struct Run(TempDir);

impl Run {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tambour-loadtest"));
        command
            .current_dir(&self.0)
            .args(["--quick", "-c2", "-o."])
            .args(arguments);
        command
    }

    /// Writes the program `./server`.
    fn with_server_script(self, script: &str) -> Self {
        // Another test's fork could inherit a descriptor of ours, and make the script busy.
        let write = "printf '#!/bin/sh\\n%s\\n' \"$0\" > server; chmod +x server";
        let mut shell = Command::new("sh");
        assert!(
            shell
                .args(["-c", write, script])
                .current_dir(&self.0)
                .status()
                .unwrap()
                .success()
        );
        self
    }

    fn with_faulty_server(self, fault: &str) -> Self {
        let tests = env::current_exe().unwrap();
        let tests = tests.display();
        self.with_server_script(&format!(
            "echo $ADDRESS > address; FAULT={fault} exec '{tests}' a_right_server"
        ))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap_or_default()
    }

    fn is_server_listening(&self) -> bool {
        TcpStream::connect(self.read("address").trim()).is_ok()
    }
}

const PLAINTEXT: &[&str] = &["-t0.2", "-s", "Plaintext", "-S", "./server"];

#[track_caller]
fn assert_passes(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[track_caller]
fn assert_fails(command: &mut Command, message: &str) {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && errors.contains(message),
        "{errors}"
    );
}

#[test]
fn a_right_server_gets_a_report_and_is_stopped() {
    if let Ok(fault) = env::var("FAULT") {
        let listener = TcpListener::bind(env::var("ADDRESS").unwrap()).unwrap();
        return serve(listener, fault.leak());
    }
    let run = Run::new().with_faulty_server("none");
    assert_passes(&mut run.build_command(PLAINTEXT));
    assert!(!run.is_server_listening());
    assert!(run.read("report.html").contains("<svg"));
    let results: serde_json::Value = serde_json::from_str(&run.read("results.json")).unwrap();
    let metrics = &results["scenarios"][0]["servers"][0]["metrics"];
    assert!(
        metrics["replies_per_cpu_second"]["median"]
            .as_f64()
            .unwrap()
            > 0.0
    );

    let page = "before\n<!-- results -->\nstale\n<!-- end of results -->\nafter\n";
    fs::write(run.0.path().join("page.md"), page).unwrap();
    assert_passes(&mut run.build_command(&["--from", "results.json", "--docs", "page.md"]));
    let page = run.read("page.md");
    assert!(page.starts_with("before\n") && page.ends_with("after\n"));
    assert!(page.contains("| Plain text, 2 connections |") && !page.contains("stale"));
    assert!(run.read("page.svg").contains("Plain text"));
}

#[test]
fn each_kind_of_wrong_reply_fails_the_run() {
    for (fault, message) in [
        ("status", "wrong replies among"),
        ("body", "wrong replies among"),
        ("length", "bytes each came to"),
        ("hangup", "socket errors"),
    ] {
        let run = Run::new().with_faulty_server(fault);
        assert_fails(&mut run.build_command(PLAINTEXT), message);
        assert!(run.read("report.html").contains(message));
    }
}

#[test]
fn a_server_that_dies_is_quoted_as_text() {
    let run = Run::new().with_server_script("echo '<b>no licence</b>'; exit 3");
    assert_fails(&mut run.build_command(PLAINTEXT), "<b>no licence</b>");
    assert!(run.read("report.html").contains("&lt;b&gt;no licence"));
}

#[test]
fn killing_the_load_test_stops_its_server() {
    let run = Run::new().with_faulty_server("none");
    let mut command = run.build_command(&["-t100", "-s", "plaintext", "-S", "./server"]);
    let mut load_test = command.stderr(Stdio::null()).spawn().unwrap();
    wait_until("the server listens", || run.is_server_listening());
    load_test.kill().unwrap();
    load_test.wait().unwrap();
    wait_until("the server stops", || !run.is_server_listening());
}

#[test]
fn a_url_is_measured_and_its_statuses_checked() {
    let start = |fault| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        thread::spawn(move || serve(listener, fault));
        format!("--url={address}/a?b=<c>")
    };
    let run = Run::new();
    assert_passes(&mut run.build_command(&[&start("none")]));
    assert!(run.read("report.html").contains("/a?b=&lt;c&gt;"));
    assert_fails(&mut run.build_command(&[&start("status")]), "wrong replies");
}

#[test]
fn usage_errors_say_what_to_change() {
    let run = Run::new();
    assert_fails(
        run.build_command(&[]).env("PATH", ""),
        "apt-get install wrk",
    );
    assert_fails(&mut run.build_command(&["-s", "jsno"]), "--list");
    assert_fails(
        &mut run.build_command(&["-S", "axon"]),
        "choose from tambour, tambour-async",
    );
    assert_fails(
        &mut run.build_command(&["-s", "sleep", "-S", "floor"]),
        "--list",
    );
    assert_fails(&mut run.build_command(&["-t0"]), "from 0.1 to 3600");
}

#[test]
fn results_of_the_first_release_open_whole() {
    let run = Run::new();
    let stored = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/results-0.1.0.json");
    assert_passes(&mut run.build_command(&["--from", stored]));
    let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    let expected = parse(&fs::read_to_string(stored).unwrap());
    assert_eq!(parse(&run.read("results.json")), expected);
    assert!(run.read("report.html").contains("2.00×, ahead of axum"));
}
