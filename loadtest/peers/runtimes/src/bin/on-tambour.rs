//! The tests on Tambour, with std's own locks, channels, sleeps and sockets.

#[path = "../blocking.rs"]
mod blocking;

use std::net::{TcpListener, TcpStream};
use std::sync::{Mutex, mpsc};
use std::thread::sleep;
use tambour_hook as _;
use tambour_reactor::{Runtime, spawn, yield_now};

fn main() {
    let runtime = Runtime::new().unwrap();
    runtimes::report(|test, count| {
        runtime
            .spawn(move || blocking::run(test, count))
            .join()
            .unwrap()
    });
    std::process::exit(0);
}
