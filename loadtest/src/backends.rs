//! The Redis, PostgreSQL and upstream HTTP server that the selected scenarios need.

use crate::options::Options;
use crate::process::{Process, RunningServer, ServerSetup};
use crate::scenario::{Dependency, Scenario};
use crate::{child, remote, server};
use anyhow::{Result, ensure};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use tambour_services::{Postgres, Redis};
use work::HELLO;

#[derive(Default)]
pub struct Backends {
    pub redis_url: String,
    pub postgres_url: String,
    pub upstream_url: String,
    upstream: Option<Process>,
    redis: Option<Redis>,
    postgres: Option<Postgres>,
}

impl Backends {
    /// Starts them, or with `--remote` finds the databases in their containers.
    pub fn start(scenarios: &[Scenario], options: &Options) -> Result<Self> {
        let remote = options.remote;
        let is_required = |dependency| {
            scenarios
                .iter()
                .any(|each| each.dependency == Some(dependency))
        };
        let mut this = Self::default();
        if is_required(Dependency::Redis) && remote {
            this.redis_url = "redis://redis:6379/".into();
            store_greeting(remote::connect("redis", 6379)?)?;
        } else if is_required(Dependency::Redis) {
            let redis = this.redis.insert(Redis::try_start()?);
            this.redis_url = redis.url();
            store_greeting(TcpStream::connect(("127.0.0.1", redis.port()))?)?;
        }
        if is_required(Dependency::Postgres) && remote {
            this.postgres_url = "postgresql://postgres@postgres:5432/postgres".into();
            remote::connect("postgres", 5432)?;
        } else if is_required(Dependency::Postgres) {
            this.postgres_url = this.postgres.insert(Postgres::try_start()?).url();
        }
        if is_required(Dependency::Upstream) {
            let address = this.upstream.insert(start_upstream(options)?).address();
            this.upstream_url = format!("http://{address}/plaintext");
        }
        Ok(this)
    }
}

/// Starts the `floor` server on the load's cores.
fn start_upstream(options: &Options) -> Result<Process> {
    let floor = &server::select(&["floor".into()])?[0];
    let ip = if options.remote {
        // This container's address on the network that it shares with the servers.
        remote::connect("redis", 6379)?.local_addr()?.ip()
    } else {
        Ipv4Addr::LOCALHOST.into()
    };
    if !options.no_build && !options.remote {
        floor.build()?;
    }
    let setup = ServerSetup {
        cores: child::get_load_cores(1).into(),
        ..ServerSetup::default()
    };
    Process::start(floor, ip, &setup)
}

fn store_greeting(mut redis: TcpStream) -> Result<()> {
    redis.write_all(format!("SET greeting \"{HELLO}\"\r\n").as_bytes())?;
    let mut reply = [0; 5];
    redis.read_exact(&mut reply)?;
    ensure!(&reply == b"+OK\r\n", "Redis refused to store a key");
    Ok(())
}
