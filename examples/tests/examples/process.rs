//! An example's own program, running on a free port.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use ureq::http::{Request, Response};
use ureq::{Agent, Body};

pub struct ExampleProcess {
    child: Child,
    pub url: String,
}

/// The command for an example, which `cargo test` has built beside the demo.
pub fn get_example_command(name: &str) -> Command {
    let path = Path::new(env!("CARGO_BIN_EXE_demo"))
        .with_file_name("examples")
        .join(name);
    assert!(
        path.exists(),
        "{name} is not built; run `cargo test` without `--test`"
    );
    Command::new(path)
}

impl ExampleProcess {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command
            .env("ADDRESS", "127.0.0.1:0")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        let mut running = Self {
            child,
            url: String::new(),
        };
        running.url += line
            .trim()
            .strip_prefix("Listening on ")
            .expect("no URL was printed");
        running
    }

    pub fn address(&self) -> &str {
        self.url.split_once("://").unwrap().1
    }

    pub fn send(&self, line: &str, headers: &[(&str, &str)], body: &[u8]) -> Response<Body> {
        let (method, path) = line.split_once(' ').unwrap();
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url));
        let request = headers.iter().fold(request, |request, (name, value)| {
            request.header(*name, *value)
        });
        let config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false);
        let agent: Agent = config
            .timeout_global(Some(Duration::from_secs(60)))
            .build()
            .into();
        agent.run(request.body(body).unwrap()).unwrap()
    }

    pub fn get(&self, path: &str) -> String {
        self.send(&format!("GET {path}"), &[], b"")
            .into_body()
            .read_to_string()
            .unwrap()
    }

    /// Sends `body` unless it is null. The answer is null unless it is JSON.
    pub fn send_json(&self, line: &str, headers: &[(&str, &str)], body: &Value) -> (u16, Value) {
        let headers = [headers, &[("content-type", "application/json")]].concat();
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let (head, body) = self.send(line, &headers, body.as_bytes()).into_parts();
        (
            head.status.as_u16(),
            serde_json::from_reader(body.into_reader()).unwrap_or_default(),
        )
    }
}

impl Drop for ExampleProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
