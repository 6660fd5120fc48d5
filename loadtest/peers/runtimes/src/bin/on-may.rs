//! The tests on may, with its own locks, channels, sleeps and sockets.

#[path = "../blocking.rs"]
mod blocking;

use may::coroutine::{JoinHandle, sleep, yield_now};
use may::net::{TcpListener, TcpStream};
use may::sync::{Mutex, mpsc};

fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    may::go!(body)
}

fn main() {
    runtimes::report(|test, count| spawn(move || blocking::run(test, count)).join().unwrap());
}
