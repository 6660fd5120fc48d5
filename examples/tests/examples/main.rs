//! Runs each example as its own process and uses it over the network.

mod chat;
mod conduit;
mod process;
#[cfg(feature = "opentelemetry")]
mod traces;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread;

use process::{ExampleProcess, get_example_command};
use serde_json::{Value, json};

#[test]
fn the_demo_sleeps_queries_and_computes() {
    let demo = ExampleProcess::start(&mut Command::new(env!("CARGO_BIN_EXE_demo")));
    assert!(demo.get("/").contains("/sleep/"));
    assert_eq!(demo.get("/sleep/5"), "slept 5 ms\n");
    assert_eq!(
        [demo.get("/visits"), demo.get("/visits")],
        ["visit 1\n", "visit 2\n"]
    );
    assert_eq!(demo.get("/primes/10000"), "1229 primes below 10000\n");
}

#[test]
fn hello_greets() {
    assert_eq!(
        ExampleProcess::start(&mut get_example_command("hello")).get("/hello/Zo%C3%AB"),
        "Hello, Zoë!"
    );
}

fn check_crud(service: &ExampleProcess) {
    let call = |line, body| service.send_json(line, &[], &body);
    let todo = |done| json!({ "id": 1, "title": "it's'); --", "done": done });
    assert_eq!(
        call("POST /todos", json!({ "title": "it's'); --" })),
        (201, todo(false))
    );
    assert_eq!(call("PUT /todos/1", todo(true)), (200, todo(true)));
    assert_eq!(call("GET /todos/1", Value::Null), (200, todo(true)));
    assert_eq!(call("GET /todos", Value::Null), (200, json!([todo(true)])));
    assert_eq!(call("POST /todos", json!({})).0, 422);
    assert_eq!(call("DELETE /todos/1", Value::Null).0, 204);
    for line in ["GET /todos/1", "DELETE /todos/1"] {
        assert_eq!(call(line, Value::Null).0, 404);
    }
    // More at once than the pool has connections.
    thread::scope(|scope| {
        for _ in 0..30 {
            scope.spawn(|| assert_eq!(call("POST /todos", todo(false)).0, 201));
        }
    });
    assert_eq!(
        call("GET /todos", Value::Null).1.as_array().unwrap().len(),
        30
    );
}

#[test]
fn crud_works_on_sqlite() {
    check_crud(&ExampleProcess::start(
        get_example_command("crud_sqlite").env_remove("DATABASE"),
    ));
}

#[test]
fn crud_works_on_postgres() {
    let postgres = tambour_services::Postgres::start();
    check_crud(&ExampleProcess::start(
        get_example_command("crud_postgres").env("DATABASE_URL", postgres.url()),
    ));
}

/// The URL of a service that echoes the request's path, but only once `count` requests are waiting.
fn start_barrier_service(count: usize) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let streams: Vec<_> = listener
            .incoming()
            .take(count)
            .map(Result::unwrap)
            .collect();
        for mut stream in streams {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            write!(stream, "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{path}").unwrap();
        }
    });
    url
}

#[test]
fn the_gateway_calls_its_services_concurrently() {
    let service = start_barrier_service(3);
    let urls = ["a", "b", "c"].map(|path| format!("{service}/{path}"));
    let gateway = ExampleProcess::start(
        get_example_command("gateway")
            .args(urls)
            .arg("not a URL")
            .env("NO_PROXY", "*"),
    );
    let (_, answers) = gateway.send_json("GET /", &[], &Value::Null);
    assert_eq!(
        answers.as_array().unwrap()[..3],
        ["/a", "/b", "/c"].map(|path| json!({ "body": path }))
    );
    assert!(answers[3]["error"].is_string());
}

#[test]
fn calls_through_block_on_overlap() {
    let front = ExampleProcess::start(
        get_example_command("async_client")
            .arg(start_barrier_service(20) + "/far")
            .env("NO_PROXY", "*"),
    );
    thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| assert_eq!(front.get("/"), "/far"));
        }
    });
}

#[test]
fn an_upload_comes_back_whole_and_a_broken_one_leaves_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let uploads = ExampleProcess::start(get_example_command("uploads").arg(directory.path()));
    let content: String = (0..500_000).map(|n| format!("{n}\r\n")).collect();
    let upload = |name: &str, end: &str| {
        let body = format!(
            "--x\r\ncontent-disposition: form-data; name=f; filename=\"{name}\"\r\n\r\n{content}{end}"
        );
        uploads
            .send(
                "POST /",
                &[("content-type", "multipart/form-data; boundary=x")],
                body.as_bytes(),
            )
            .status()
    };
    assert_eq!(upload("../é.txt", "\r\n--x--\r\n"), 200);
    assert!(uploads.get("/files/%C3%A9.txt") == content);
    assert_eq!(upload("cut.txt", ""), 400);
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
}

#[test]
fn the_light_route_answers_while_the_heavy_one_computes() {
    let server = ExampleProcess::start(&mut get_example_command("cpu_bound"));
    assert_eq!(server.get("/fibonacci/20"), "6765");
    let mut endless = TcpStream::connect(server.address()).unwrap();
    endless
        .write_all(b"GET /fibonacci/90 HTTP/1.1\r\nhost: test\r\n\r\n")
        .unwrap();
    assert!((0..10_000).any(|_| server.get("/busy") == "1 computing"));
}

#[test]
fn the_echo_server_serves_many_connections_at_once() {
    let echo = ExampleProcess::start(&mut get_example_command("tcp_echo"));
    let streams: Vec<_> = (0..100)
        .map(|_| TcpStream::connect(echo.address()).unwrap())
        .collect();
    for (n, mut stream) in streams.iter().enumerate().rev() {
        let mut echoed = [0; 8];
        stream.write_all(&(n as u64).to_le_bytes()).unwrap();
        stream.read_exact(&mut echoed).unwrap();
        assert_eq!(u64::from_le_bytes(echoed), n as u64);
    }
}

#[test]
fn the_key_value_store_serves_redis_clients() {
    let store = ExampleProcess::start(&mut get_example_command("key_value"));
    let port = store.address().rsplit_once(':').unwrap().1;
    let run_client = |program: &str, arguments: &str| {
        let mut command = std::process::Command::new(program);
        command
            .args(["-h", "127.0.0.1", "-p", port])
            .args(arguments.split(' '));
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    for (command, expected) in [
        ("ping", "PONG"),
        ("set a b", "OK"),
        ("get a", "b"),
        ("del a", "1"),
        ("get a", ""),
    ] {
        assert_eq!(run_client("redis-cli", command).trim_end(), expected);
    }
    let report = run_client("redis-benchmark", "-t set,get -n 2000 -c 10 -P 4 --csv");
    assert!(
        report.contains("\"SET\",") && report.contains("\"GET\","),
        "{report}"
    );
    assert_eq!(
        run_client("redis-cli", "get key:__rand_int__")
            .trim_end()
            .len(),
        3
    );
}

#[test]
fn events_reach_every_listener_until_it_leaves() {
    let events = ExampleProcess::start(&mut get_example_command("events"));
    let publish = || {
        events
            .send("POST /", &[], b"one\ntwo")
            .into_body()
            .read_to_string()
            .unwrap()
    };
    let listeners = [(); 2].map(|()| events.send("GET /", &[], b""));
    assert_eq!(publish(), "sent to 2");
    for listener in listeners {
        let lines = BufReader::new(listener.into_body().into_reader()).lines();
        assert_eq!(
            lines.take(3).map(Result::unwrap).collect::<Vec<_>>(),
            ["data: one", "data: two", ""]
        );
    }
    assert!((0..10_000).any(|_| publish() == "sent to 0"));
}
