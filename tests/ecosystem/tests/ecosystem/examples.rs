//! The examples' own programs.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

use axum::http::Version;
use tambour_services::{Postgres, wait_for_value};

use crate::support::*;

struct RunningExample {
    child: Child,
    address: SocketAddr,
}

impl RunningExample {
    fn start(name: &str, variables: &[(&str, &str)]) -> Self {
        let test_path = std::env::current_exe().unwrap();
        let mut paths = test_path
            .ancestors()
            .map(|path| path.join("examples").join(name));
        let path = paths.find(|path| path.is_file());
        let mut child = Command::new(path.expect("run `cargo test` without `--test`"))
            .env("ADDRESS", "127.0.0.1:0")
            .envs(variables.iter().copied())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let line = lines.next().unwrap().unwrap();
        let address = line.split_once("://").unwrap().1.parse().unwrap();
        Self { child, address }
    }

    fn send(&self, method: &str, path: &str, body: &'static str) -> FullResponse {
        fetch(
            self.address,
            Version::HTTP_11,
            create_request(method, path, &[], body),
        )
    }
}

impl Drop for RunningExample {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn async_sqlx_stores_notes_and_exits_cleanly() {
    let postgres = Postgres::start();
    let mut example = RunningExample::start("async_sqlx", &[("DATABASE_URL", &postgres.url())]);
    for text in ["first", "it's second"] {
        assert_eq!(example.send("POST", "/notes", text).status, 201);
    }
    assert_eq!(
        example.send("GET", "/notes", "").body,
        r#"["first","it's second"]"#
    );
    // SAFETY: the call takes no pointer, and the child has not been reaped.
    unsafe { libc::kill(example.child.id().cast_signed(), libc::SIGTERM) };
    assert!(wait_for_value("it exits", || example.child.try_wait().unwrap()).success());
}

#[test]
fn from_axum_shares_state_and_a_layer_between_both_kinds_of_route() {
    let example = RunningExample::start("from_axum", &[]);
    for (path, expected) in [
        ("/hello/Ada", "Hello, Ada!"),
        ("/sleep/1", "slept 1 ms"),
        ("/visits", "1"),
    ] {
        let response = example.send("GET", path, "");
        assert_eq!(response.body, expected);
        assert_eq!(response.headers["access-control-allow-origin"], "*");
    }
}

#[test]
fn grpc_answers_grpcio() {
    crate::grpc::run_grpcio("check_calls", RunningExample::start("grpc", &[]).address);
}

#[test]
fn sessions_keeps_a_cart_for_each_client_until_its_session_ends() {
    let example = RunningExample::start("sessions", &[]);
    let response = example.send("POST", "/cart", "apple");
    let cookie = response.headers["set-cookie"].to_str().unwrap();
    let headers = [("cookie", cookie.split(';').next().unwrap())];
    let send = |method, body: &'static str| {
        let request = create_request(method, "/cart", &headers, body);
        fetch(example.address, Version::HTTP_11, request)
    };
    assert_eq!(send("POST", "pear").body, r#"["apple","pear"]"#);
    assert_eq!(example.send("GET", "/cart", "").body, "[]");
    assert_eq!(send("DELETE", "").status, 204);
    assert_eq!(send("GET", "").body, "[]");
}
