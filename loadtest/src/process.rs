//! One run of a server's program, watched from outside through the kernel.

use crate::child::Child;
use crate::scenario::Body;
use crate::server::{self, Server};
use anyhow::{Context, Result, bail};
use nix::time::clock_getcpuclockid;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

const START_TIMEOUT: Duration = Duration::from_secs(20);

/// What a server is started with.
#[derive(Default, Serialize, Deserialize)]
pub struct ServerSetup {
    /// The cores that the server is confined to.
    pub cores: Vec<usize>,
    pub redis_url: String,
    pub postgres_url: String,
    pub upstream_url: String,
    pub file_length: Option<usize>,
    pub tls_pem: Option<String>,
}

/// Something to read off a running server.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Gauge {
    /// Nanoseconds of user and kernel time, over all its threads.
    Cpu,
    /// Bytes resident, with page tables.
    Memory,
    OpenFiles,
}

/// A server that stops when this value is dropped.
pub trait RunningServer {
    fn address(&self) -> SocketAddr;
    /// Fails, with what the server printed, if it has died.
    fn read(&mut self, gauge: Gauge) -> Result<u64>;
}

pub struct Process {
    child: Child,
    address: SocketAddr,
    log: File,
}

impl Process {
    /// Starts `server` on a free port of `ip`, and waits until it listens.
    pub fn start(server: &Server, ip: IpAddr, setup: &ServerSetup) -> Result<Self> {
        let files = server::get_server_directory()?.join("files");
        if let Some(length) = setup.file_length {
            let path = files.join(format!("{length}.bin"));
            if !fs::metadata(&path).is_ok_and(|file| file.len() == length as u64) {
                fs::create_dir_all(&files)?;
                fs::write(path, Body::Alphabet(length).bytes())?;
            }
        }
        let address = TcpListener::bind((ip, 0))?.local_addr()?;
        let log = tempfile::tempfile()?;
        let program = server.get_program_path()?;
        let mut command = Command::new(&program);
        command
            .env("ADDRESS", address.to_string())
            .env("REDIS_URL", &setup.redis_url)
            .env("POSTGRES_URL", &setup.postgres_url)
            .env("UPSTREAM_URL", &setup.upstream_url)
            .env("FILES", files)
            .env_remove("TLS_PEM")
            .envs(setup.tls_pem.iter().map(|pem| ("TLS_PEM", pem)))
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?);
        let child = Child::spawn(&mut command, &setup.cores)
            .with_context(|| format!("cannot run {}; build it first", program.display()))?;

        let mut process = Self {
            child,
            address,
            log,
        };
        let deadline = Instant::now() + START_TIMEOUT;
        while TcpStream::connect(address).is_err() {
            process.ensure_alive()?;
            if Instant::now() > deadline {
                bail!("the server is not listening on $ADDRESS after {START_TIMEOUT:?}");
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(process)
    }

    fn ensure_alive(&mut self) -> Result<()> {
        let Some(status) = self.child.0.try_wait()? else {
            return Ok(());
        };
        let mut log = Vec::new();
        self.log.rewind()?;
        (&self.log).take(4000).read_to_end(&mut log)?;
        bail!(
            "the server ended ({status}); fix it, or leave it out with --servers. Its output: {}",
            String::from_utf8_lossy(&log).trim()
        )
    }
}

impl RunningServer for Process {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn read(&mut self, gauge: Gauge) -> Result<u64> {
        self.ensure_alive()?;
        let child = &self.child;
        Ok(match gauge {
            Gauge::Cpu => {
                Duration::from(clock_getcpuclockid(child.pid())?.now()?).as_nanos() as u64
            }
            // The resident size in `status` is only an estimate.
            Gauge::Memory => {
                let resident = child.sum_proc_fields("smaps_rollup", &["Rss:"])?;
                (resident + child.sum_proc_fields("status", &["VmPTE:"])?) * 1024
            }
            Gauge::OpenFiles => fs::read_dir(format!("/proc/{}/fd", child.pid()))?.count() as u64,
        })
    }
}
