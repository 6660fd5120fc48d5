//! Timeouts and cancellation around real drivers, on coroutines and on the thread back end. Every
//! request must receive its own result.

mod drivers;
mod pools;
mod soak;

use crate::databases::POSTGRES;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::{env, io, thread};
use tambour::{Router, Server};
use tambour_services::{TEST_TIMEOUT, run_in_subprocess};

/// The subprocesses share their parent's PostgreSQL server.
fn get_postgres_url() -> String {
    env::var("TEST_POSTGRES_URL").unwrap_or_else(|_| POSTGRES.url())
}

fn run_on_both_backends(body: impl Fn()) {
    let url_setting = format!("TEST_POSTGRES_URL={}", get_postgres_url());
    for backend_setting in ["--unset=TAMBOUR_BACKEND", "TAMBOUR_BACKEND=threads"] {
        run_in_subprocess(&[backend_setting, &url_setting], &body);
    }
}

/// The server runs until the subprocess exits.
fn start_server(app: Router) -> SocketAddr {
    let server = Server::bind("127.0.0.1:0")
        .unwrap()
        .workers(2)
        .handle_signals(false);
    let address = server.local_addr().unwrap();
    thread::spawn(|| server.serve(app).unwrap());
    address
}

fn send_request(address: SocketAddr, path: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

/// Returns the status code and the body.
fn fetch_response(address: SocketAddr, path: &str) -> (u16, String) {
    let response = io::read_to_string(send_request(address, path)).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), body.to_owned())
}
