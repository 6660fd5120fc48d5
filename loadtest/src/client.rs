//! A blocking HTTP client that checks every reply.

use crate::scenario::Scenario;
use anyhow::{Context, Result, bail, ensure};
use std::fmt;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

/// A server that is silent for this long has failed.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A request as it is sent, and what its reply must hold.
pub struct Exchange {
    pub request: Vec<u8>,
    pub reply: Vec<u8>,
    reply_headers: &'static [&'static str],
}

impl Exchange {
    pub fn of(scenario: &Scenario) -> Self {
        let body = scenario.body.as_ref().map(|body| body.bytes());
        Self {
            request: encode_request(&scenario.path, &scenario.headers, body),
            reply: scenario.reply.bytes(),
            reply_headers: scenario.reply_headers,
        }
    }

    pub fn get(path: &str, reply: &str) -> Self {
        Self {
            request: encode_request(path, "", None),
            reply: reply.into(),
            reply_headers: &[],
        }
    }
}

fn encode_request(path: &str, headers: &str, body: Option<Vec<u8>>) -> Vec<u8> {
    let head = format!("{path} HTTP/1.1\r\nHost: localhost\r\n{headers}");
    match body {
        None => format!("GET {head}\r\n").into_bytes(),
        Some(body) => {
            let head = format!("POST {head}Content-Length: {}\r\n\r\n", body.len());
            [head.into_bytes(), body].concat()
        }
    }
}

/// The error for a 503 reply, which is a valid answer under overload.
#[derive(Debug)]
pub struct ServiceUnavailable;

impl fmt::Display for ServiceUnavailable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("wrong reply: 503 Service Unavailable")
    }
}

pub struct Client(pub TcpStream);

impl Client {
    pub fn connect(address: SocketAddr) -> Result<Self> {
        Self::connect_until(address, Instant::now() + TIMEOUT)
    }

    /// The time that remains until `deadline` after connecting is the timeout of each read and write.
    pub fn connect_until(address: SocketAddr, deadline: Instant) -> Result<Self> {
        // The socket calls refuse a timeout of zero.
        let get_timeout = || -> Duration {
            let remaining = deadline.saturating_duration_since(Instant::now());
            remaining.max(Duration::from_millis(1))
        };
        let stream =
            TcpStream::connect_timeout(&address, get_timeout()).context("cannot connect")?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(get_timeout()))?;
        stream.set_write_timeout(Some(get_timeout()))?;
        Ok(Self(stream))
    }

    /// Makes the exchange, and checks the reply's status, headers and decoded body.
    pub fn check(&mut self, exchange: &Exchange) -> Result<Reply> {
        let reply = self.fetch(exchange)?;
        let body = reply.decode_body().context("wrong reply")?;
        ensure!(
            body == exchange.reply,
            "wrong reply: got {}, expected {}",
            format_excerpt(&body),
            format_excerpt(&exchange.reply)
        );
        Ok(reply)
    }

    /// The body of a 200 reply to a GET.
    pub fn get_text(&mut self, path: &str) -> Result<String> {
        Ok(String::from_utf8(
            self.fetch(&Exchange::get(path, ""))?.body,
        )?)
    }

    fn fetch(&mut self, exchange: &Exchange) -> Result<Reply> {
        self.0.write_all(&exchange.request).context("cannot send")?;
        // The limit only counts the bytes. Nothing follows the reply, so none stay in the buffer.
        let mut reader = BufReader::new((&self.0).take(u64::MAX));
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            let count = reader.read_until(b'\n', &mut head).context("no reply")?;
            ensure!(count > 0, "the server closed the connection with no reply");
        }
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        response.parse(&head).context("wrong reply")?;
        match response.code {
            Some(200) => {}
            Some(503) => bail!(ServiceUnavailable),
            _ => bail!(
                "wrong reply: {}",
                format_excerpt(&[&head, reader.buffer()].concat())
            ),
        }
        let get_header = |name: &str| -> Result<&str> {
            let mut headers = response.headers.iter();
            let header = headers.find(|header| header.name.eq_ignore_ascii_case(name));
            let header = header.with_context(|| format!("wrong reply: it has no {name} header"));
            Ok(str::from_utf8(header?.value)?)
        };
        for name in exchange.reply_headers {
            get_header(name)?;
        }
        let mut body = Vec::new();
        if get_header("transfer-encoding").is_ok() {
            read_chunks(&mut reader, &mut body).context("no whole reply")?;
        } else {
            let length: u64 = get_header("content-length")?.parse()?;
            let mut content = (&mut reader).take(length);
            content.read_to_end(&mut body).context("no whole reply")?;
        }
        Ok(Reply {
            wire_size: u64::MAX - reader.get_ref().limit(),
            coding: get_header("content-encoding").ok().map(String::from),
            body,
        })
    }
}

fn read_chunks(reader: &mut impl BufRead, body: &mut Vec<u8>) -> Result<()> {
    loop {
        let mut line = String::new();
        reader.read_line(&mut line)?;
        let size = u64::from_str_radix(line.trim_end(), 16)?;
        reader.take(size).read_to_end(body)?;
        reader.read_exact(&mut [0; 2])?;
        if size == 0 {
            return Ok(());
        }
    }
}

/// A 200 reply.
pub struct Reply {
    /// With its head and framing.
    pub wire_size: u64,
    /// Its `Content-Encoding`.
    pub coding: Option<String>,
    /// Still in that coding.
    pub body: Vec<u8>,
}

impl Reply {
    fn decode_body(&self) -> Result<Vec<u8>> {
        let encoded = &self.body[..];
        let mut decoder: Box<dyn Read> = match self.coding.as_deref() {
            None => Box::new(encoded),
            Some("br") => Box::new(brotli::Decompressor::new(encoded, 4096)),
            Some("gzip") => Box::new(flate2::read::GzDecoder::new(encoded)),
            Some("zstd") => Box::new(zstd::Decoder::new(encoded)?),
            Some(coding) => bail!("unknown Content-Encoding {coding:?}"),
        };
        let mut decoded = Vec::new();
        decoder.read_to_end(&mut decoded)?;
        Ok(decoded)
    }
}

fn format_excerpt(bytes: &[u8]) -> String {
    let start = bytes[..bytes.len().min(200)].escape_ascii();
    format!("\"{start}\" ({} bytes)", bytes.len())
}
