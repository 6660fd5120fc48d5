//! The three programs that define the public names, compiled and run as they stand.

use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;
use std::{io, thread};

use crate::support::{Client, format_get, format_post};

static BOUND: OnceLock<(SocketAddr, tambour::ServerHandle)> = OnceLock::new();

/// The program as it stands, which binds port 8080.
#[expect(dead_code)]
mod as_written {
    include!("programs/server.rs");
}

/// The same text, with `bind` given a free port.
mod on_a_free_port {
    mod tambour {
        pub use ::tambour::{Body, Bytes, Json, Router, extract, http, routing};

        pub struct Server;

        impl Server {
            pub fn bind(_: &str) -> std::io::Result<::tambour::Server> {
                let server = ::tambour::Server::bind("127.0.0.1:0")?.handle_signals(false);
                crate::programs::BOUND
                    .set((server.local_addr()?, server.handle()))
                    .unwrap();
                Ok(server)
            }
        }
    }

    include!("programs/server.rs");

    pub const MAIN: fn() -> io::Result<()> = main;
}

#[test]
fn the_server_program_answers_each_route() {
    let main = thread::spawn(on_a_free_port::MAIN);
    let (address, handle) = BOUND.wait();
    let mut client = Client::connect(*address);
    for (request, status, text) in [
        (format_get("/"), 200, "Hello, World!"),
        (format_get("/sleep/5"), 200, "slept 5 ms"),
        (format_get("/greet?name=Ada"), 200, r#"{"name":"Ada"}"#),
        (format_get("/motto"), 200, "block freely"),
        (format_post("/headers", ""), 200, "2"),
        (format_post("/echo", "ping"), 201, "ping"),
        (
            format_post("/count", &"x".repeat(3_000_000)),
            200,
            "3000000",
        ),
        (format_get("/stream"), 200, "firstsecond"),
    ] {
        let response = client.send(request).read_response();
        assert_eq!((response.status, response.text()), (status, text));
    }
    handle.shutdown();
    main.join().unwrap().unwrap();
}

#[test]
fn the_runtime_program_joins_a_nested_task() -> io::Result<()> {
    include!("programs/runtime.rs");
    Ok(())
}

#[test]
#[cfg_attr(not(native), ignore = "this target has no coroutines")]
fn the_coroutine_program_preempts_an_endless_loop() -> io::Result<()> {
    include!("programs/coroutine.rs");
    Ok(())
}

#[cfg(not(native))]
#[test]
fn a_bare_coroutine_is_refused_with_the_reason() {
    let error = tambour::coroutine::Coroutine::new(|| ()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::Unsupported);
    assert!(error.to_string().starts_with("coroutines "), "{error}");
}
