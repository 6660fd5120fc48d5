//! `GET` and `SET` of the `key_value` example, on tokio's default runtime with a task for each connection.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

type Store = Mutex<HashMap<Vec<u8>, Vec<u8>>>;

#[tokio::main]
async fn main() -> io::Result<()> {
    let listener = TcpListener::bind(work::address()).await?;
    let store = Arc::new(Store::default());
    loop {
        tokio::spawn(serve_client(listener.accept().await?.0, store.clone()));
    }
}

async fn serve_client(mut stream: TcpStream, store: Arc<Store>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (reader, mut writer) = stream.split();
    let (mut reader, mut output) = (BufReader::new(reader), Vec::new());
    while !reader.fill_buf().await?.is_empty() {
        let mut command = Vec::new();
        for _ in 0..read_length(&mut reader).await? {
            let len = read_length(&mut reader).await?;
            let mut argument = vec![0; len + 2];
            reader.read_exact(&mut argument).await?;
            argument.truncate(len);
            command.push(argument);
        }
        execute_command(&mut command, &store, &mut output)?;
        if reader.buffer().is_empty() {
            writer.write_all(&output).await?;
            output.clear();
        }
    }
    Ok(())
}

/// Reads a line such as `*2` or `$3`.
async fn read_length(reader: &mut (impl AsyncBufRead + Unpin)) -> io::Result<usize> {
    let mut line = String::new();
    reader.take(32).read_line(&mut line).await?;
    let length: Option<u16> = line.get(1..).and_then(|text| text.trim_end().parse().ok());
    length.map(usize::from).ok_or(ErrorKind::InvalidData.into())
}

fn execute_command(command: &mut [Vec<u8>], store: &Store, output: &mut Vec<u8>) -> io::Result<()> {
    let mut store = store.lock().unwrap();
    match command {
        [name, key, value] if name.eq_ignore_ascii_case(b"SET") => {
            store.insert(std::mem::take(key), std::mem::take(value));
            output.extend(b"+OK\r\n");
        }
        [name, key] if name.eq_ignore_ascii_case(b"GET") => match store.get(key) {
            Some(value) => {
                io::Write::write_fmt(output, format_args!("${}\r\n", value.len()))?;
                output.extend(value);
                output.extend(b"\r\n");
            }
            None => output.extend(b"$-1\r\n"),
        },
        _ => output.extend(b"-ERR the commands are GET key and SET key value\r\n"),
    }
    Ok(())
}
