//! As little of a WebSocket client as an echo needs, so that the load keeps ahead of the server.

use crate::client::Client;
use anyhow::{Result, ensure};
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::slice;
use work::HELLO;

const FINAL_TEXT: u8 = 0x81;
const MASKED: u8 = 0x80;
const MASK: [u8; 4] = [3, 1, 4, 1];

/// Opens `count` WebSockets, each of which has had one echo.
pub fn open(address: SocketAddr, count: u32) -> Result<Vec<TcpStream>> {
    let request = "GET /echo HTTP/1.1\r\nHost: localhost\r\nConnection: upgrade\r\n\
        Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
        Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    let open = |_| {
        let Client(mut socket) = Client::connect(address)?;
        socket.write_all(request.as_bytes())?;
        let lines = BufReader::new(&socket).lines().map_while(Result::ok);
        let head: String = lines.take_while(|line| !line.is_empty()).collect();
        ensure!(head.starts_with("HTTP/1.1 101 "), "no upgrade: {head:?}");
        echo(slice::from_mut(&mut socket))?;
        Ok(socket)
    };
    (0..count).map(open).collect()
}

/// Sends a message on every socket, and then checks every echo.
pub fn echo(sockets: &mut [TcpStream]) -> Result<u32> {
    let length = HELLO.len() as u8;
    let mut frame = [&[FINAL_TEXT, MASKED | length][..], &MASK].concat();
    let keys = MASK.iter().cycle();
    frame.extend(HELLO.bytes().zip(keys).map(|(byte, key)| byte ^ key));
    let expected = [&[FINAL_TEXT, length], HELLO.as_bytes()].concat();
    super::exchange_on_all(sockets, &frame, &expected)
}
