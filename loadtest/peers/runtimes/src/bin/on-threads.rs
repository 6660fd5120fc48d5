//! The tests on OS threads.

#[path = "../blocking.rs"]
mod blocking;

use std::net::{TcpListener, TcpStream};
use std::sync::{Mutex, mpsc};
use std::thread::{sleep, spawn, yield_now};

fn main() {
    runtimes::report(blocking::run);
}
