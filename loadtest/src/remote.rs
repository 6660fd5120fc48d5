//! A server in another container.
//!
//! Each round needs a fresh process, and its CPU time and memory can be read only from inside its
//! container. So a small host runs there. One connection to the host is one run of the server: a
//! [`ServerSetup`] starts it, each [`Gauge`] is answered, and closing stops it. Messages are lines of JSON.

use crate::process::{Gauge, Process, RunningServer, ServerSetup};
use crate::server::Server;
use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

const PORT: u16 = 7070;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// Connects to a container that may still be starting.
pub fn connect(host: &str, port: u16) -> Result<TcpStream> {
    let deadline = Instant::now() + CONNECT_TIMEOUT;
    loop {
        match TcpStream::connect((host, port)) {
            Err(_) if Instant::now() < deadline => thread::sleep(Duration::from_millis(100)),
            result => {
                return result.with_context(|| {
                    format!("cannot reach the service {host}; see `docker compose logs {host}`")
                });
            }
        }
    }
}

struct Channel(BufReader<TcpStream>);

impl Channel {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    fn send(&mut self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.get_mut().write_all(line.as_bytes())?)
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let line = (&mut self.0).lines().next();
        Ok(serde_json::from_str(
            &line.context("the connection closed")??,
        )?)
    }

    fn send_request<T: DeserializeOwned>(&mut self, request: &impl Serialize) -> Result<T> {
        self.send(request)?;
        self.receive::<Result<T, String>>()?
            .map_err(|error| anyhow!(error))
    }

    fn send_reply(&mut self, result: Result<impl Serialize, &anyhow::Error>) -> Result<()> {
        self.send(&result.map_err(|error| format!("{error:#}")))
    }
}

/// Runs `server` for one load test after another, until killed.
pub fn host_server(server: &Server) -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", PORT))?;
    loop {
        let (stream, _) = listener.accept()?;
        let ip = stream.local_addr()?.ip();
        let mut channel = Channel::new(stream)?;
        let mut run_server_once = || -> Result<()> {
            let started = Process::start(server, ip, &channel.receive()?);
            channel.send_reply(started.as_ref().map(RunningServer::address))?;
            let mut process = started?;
            while let Ok(gauge) = channel.receive() {
                channel.send_reply(process.read(gauge).as_ref())?;
            }
            Ok(())
        };
        if let Err(error) = run_server_once() {
            eprintln!("{error:#}");
        }
    }
}

pub struct Remote {
    channel: Channel,
    address: SocketAddr,
}

impl Remote {
    pub fn start(server: &Server, setup: &ServerSetup) -> Result<Self> {
        let stream = connect(&server.name, PORT)?;
        stream.set_read_timeout(Some(CONNECT_TIMEOUT))?;
        let mut channel = Channel::new(stream)?;
        let address = channel.send_request(setup)?;
        Ok(Self { channel, address })
    }
}

impl RunningServer for Remote {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn read(&mut self, gauge: Gauge) -> Result<u64> {
        self.channel.send_request(&gauge)
    }
}

impl Drop for Remote {
    /// Waits until the server has gone, so that it cannot disturb the next.
    fn drop(&mut self) {
        let _ = self.channel.0.get_ref().shutdown(Shutdown::Write);
        let _ = io::copy(&mut self.channel.0, &mut io::sink());
    }
}
