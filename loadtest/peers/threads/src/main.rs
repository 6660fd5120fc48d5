//! An operating-system thread for each connection, with just enough HTTP for the load test.

use rustix::event::{PollFd, PollFlags, poll};
use std::borrow::Cow;
use std::io::{self, BufWriter, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::RwLock;
use std::thread;
use std::time::SystemTime;
use work::{database, hog};

type Reply = (&'static str, Cow<'static, [u8]>);

/// Thousands of busy threads would starve the one that accepts, and the rest of a burst of
/// connections would never get in. So threads wait here, between requests, until the listen queue
/// is empty.
static ACCEPT_LOCK: RwLock<()> = RwLock::new(());

fn route(path: &str, body_length: u64) -> Result<Reply, String> {
    const TEXT: &str = "text/plain; charset=utf-8";
    let fixed = |text: &'static str| (TEXT, text.as_bytes().into());
    let owned = |text: String| (TEXT, text.into_bytes().into());
    let number = |text: &str| text.parse().or(Err("not a number"));
    let mut segments = path.split('/').skip(1);
    let mut next = || segments.next().unwrap_or_default();
    Ok(match next() {
        "plaintext" => fixed(work::HELLO),
        "json" => {
            let json = serde_json::to_vec(&work::MESSAGE).map_err(|error| error.to_string())?;
            ("application/json", json.into())
        }
        "sleep" => fixed(work::sleep(number(next())?)),
        "redis" => owned(database::redis_get()?),
        "postgres" => owned(database::postgres_query()?),
        "upload" => owned(body_length.to_string()),
        "download" => ("application/octet-stream", work::download().into()),
        "hog" => fixed(hog::run(next(), number(next())?)),
        "progress" => owned(hog::progress()),
        _ => return Err("no such route".into()),
    })
}

fn serve(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut out = BufWriter::with_capacity(4096, stream);
    let mut buffer = [0; 4096];
    let (mut start, mut end) = (0, 0);
    loop {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut request = httparse::Request::new(&mut headers);
        let parsed = request.parse(&buffer[start..end]);
        let httparse::Status::Complete(head) = parsed.map_err(io::Error::other)? else {
            // Replies to pipelined requests leave together.
            out.flush()?;
            drop(ACCEPT_LOCK.read());
            buffer.copy_within(start..end, 0);
            (start, end) = (0, end - start);
            match stream.read(&mut buffer[end..])? {
                0 => return Ok(()),
                count => end += count,
            }
            continue;
        };
        let header = |name: &str| {
            let mut all = request.headers.iter();
            str::from_utf8(all.find(|h| h.name.eq_ignore_ascii_case(name))?.value).ok()
        };
        let close = header("connection") == Some("close");
        let length = header("content-length").map_or(Ok(0), str::parse::<usize>);
        let length = length.map_err(io::Error::other)?;
        let buffered = length.min(end - start - head);
        start += head + buffered;
        let mut received = buffered as u64;
        if length > buffered {
            received += io::copy(
                &mut stream.take((length - buffered) as u64),
                &mut io::sink(),
            )?;
        }

        let (status, (kind, body)) = match route(request.path.unwrap_or_default(), received) {
            Ok(reply) => ("200 OK", reply),
            Err(error) => ("500 Error", ("text/plain", error.into_bytes().into())),
        };
        write!(
            out,
            "HTTP/1.1 {status}\r\ncontent-type: {kind}\r\ncontent-length: {}\r\ndate: {}\r\n{}\r\n",
            body.len(),
            httpdate::HttpDate::from(SystemTime::now()),
            if close { "connection: close\r\n" } else { "" },
        )?;
        out.write_all(&body)?;
        if close {
            return out.flush();
        }
    }
}

fn main() -> io::Result<()> {
    let listener = TcpListener::bind(work::address())?;
    rustix::net::listen(&listener, work::BACKLOG as i32)?;
    listener.set_nonblocking(true)?;
    loop {
        poll(&mut [PollFd::new(&listener, PollFlags::IN)], None)?;
        let _closed = ACCEPT_LOCK.write();
        while let Ok((stream, _)) = listener.accept() {
            thread::spawn(move || serve(&stream));
        }
    }
}
