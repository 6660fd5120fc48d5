//! A TCP server on plain `std::net` streams, with a coroutine for each connection.
//!
//! `cargo run --example tcp_echo`, then `nc localhost 8080`.

use std::io;
use std::net::TcpStream;

use tambour::TcpServer;

fn main() -> io::Result<()> {
    let server = TcpServer::bind(tambour_examples::address())?;
    println!("Listening on tcp://{}", server.local_addr()?);
    // Shutdown resets a connection that is waiting, instead of waiting for its client to leave.
    server.serve(|stream: TcpStream| {
        tambour::abort_io_on_cancel(|| io::copy(&mut &stream, &mut &stream).map(drop))
    })
}
