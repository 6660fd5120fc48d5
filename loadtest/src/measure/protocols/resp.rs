//! A client for the two commands of Redis's protocol that the key-value scenario uses.

use super::exchange_on_all;
use crate::client::Client;
use anyhow::Result;
use std::net::{SocketAddr, TcpStream};
use work::HELLO;

/// Opens `count` connections, each of which has set the key.
pub fn open(address: SocketAddr, count: u32) -> Result<Vec<TcpStream>> {
    let connect = |_| Ok(Client::connect(address)?.0);
    let mut sockets: Vec<TcpStream> = (0..count).map(connect).collect::<Result<_>>()?;
    let command = format!("*3\r\n$3\r\nSET\r\n$3\r\nkey\r\n{}", encode_value());
    exchange_on_all(&mut sockets, command.as_bytes(), b"+OK\r\n")?;
    Ok(sockets)
}

/// Gets the key on every socket.
pub fn get_key(sockets: &mut [TcpStream]) -> Result<u32> {
    let command = b"*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n";
    exchange_on_all(sockets, command, encode_value().as_bytes())
}

fn encode_value() -> String {
    format!("${}\r\n{HELLO}\r\n", HELLO.len())
}
