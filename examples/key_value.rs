//! An in-memory key-value store that speaks Redis's protocol, RESP.
//!
//! `cargo run --release --example key_value`, then `redis-cli -p 8080 set a b` or
//! `redis-benchmark -p 8080 -t set,get`.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;

use tambour::TcpServer;

const MAX_ARGUMENT_COUNT: u64 = 16;
const MAX_ARGUMENT_LEN: u64 = 1 << 20;

type Store = Mutex<HashMap<Vec<u8>, Vec<u8>>>;

fn main() -> io::Result<()> {
    let server = TcpServer::bind(tambour_examples::address())?.max_connections(10_000);
    println!("Listening on redis://{}", server.local_addr()?);
    let store = Store::default();
    server.serve(move |stream| serve_client(&stream, &store))
}

fn serve_client(stream: &TcpStream, store: &Store) -> io::Result<()> {
    let (mut reader, mut writer) = (BufReader::new(stream), BufWriter::new(stream));
    // Shutdown ends a connection between commands, never within one.
    while !tambour::abort_io_on_cancel(|| reader.fill_buf().map(<[u8]>::is_empty))? {
        execute_command(read_command(&mut reader)?, store, &mut writer)?;
        // The replies to pipelined commands share one write.
        if reader.buffer().is_empty() {
            writer.flush()?;
        }
    }
    Ok(())
}

/// Reads an array of bulk strings, such as `*2\r\n$3\r\nGET\r\n$1\r\na\r\n`.
fn read_command(reader: &mut impl BufRead) -> io::Result<Vec<Vec<u8>>> {
    let argument_count = read_length(reader, '*', MAX_ARGUMENT_COUNT)?;
    let read_argument = |_| {
        let len = read_length(reader, '$', MAX_ARGUMENT_LEN)?;
        let mut argument = Vec::new();
        reader.by_ref().take(len).read_to_end(&mut argument)?;
        reader.read_exact(&mut [0; 2])?;
        Ok(argument)
    };
    (0..argument_count).map(read_argument).collect()
}

fn read_length(reader: &mut impl BufRead, prefix: char, max_value: u64) -> io::Result<u64> {
    let mut line = String::new();
    reader.take(32).read_line(&mut line)?;
    let value = line
        .strip_prefix(prefix)
        .and_then(|digits| digits.trim_end().parse().ok());
    value.filter(|&value| value <= max_value).ok_or_else(|| {
        io::Error::new(
            ErrorKind::InvalidData,
            format!("expected {prefix} and a length up to {max_value}, got {line:?}"),
        )
    })
}

fn execute_command(
    mut command: Vec<Vec<u8>>,
    store: &Store,
    writer: &mut impl Write,
) -> io::Result<()> {
    let lock_store = || store.lock().unwrap();
    let name = command
        .first()
        .map(|name| name.to_ascii_uppercase())
        .unwrap_or_default();
    match (&name[..], &mut command[..]) {
        (b"PING", [_]) => writer.write_all(b"+PONG\r\n"),
        (b"SET", [_, key, value]) => {
            lock_store().insert(std::mem::take(key), std::mem::take(value));
            writer.write_all(b"+OK\r\n")
        }
        (b"GET", [_, key]) => {
            // Cloned, so that the lock is not held while a slow client is written to.
            let Some(value) = lock_store().get(key).cloned() else {
                return writer.write_all(b"$-1\r\n");
            };
            write!(writer, "${}\r\n", value.len())?;
            writer.write_all(&value)?;
            writer.write_all(b"\r\n")
        }
        (b"DEL", [_, key]) => {
            let removed_count = u8::from(lock_store().remove(key).is_some());
            write!(writer, ":{removed_count}\r\n")
        }
        _ => {
            writer.write_all(b"-ERR the commands are PING, GET key, SET key value and DEL key\r\n")
        }
    }
}
