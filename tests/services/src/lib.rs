//! What tests share: temporary PostgreSQL and Redis servers, and synchronization.
//!
//! Each server runs in a temporary directory on a free loopback port. It stops, and its directory is
//! removed, when the value is dropped or this process exits, so one may also live in a `static`.

mod daemon;
mod subprocess;
mod sync;

pub use subprocess::{run_in_subprocess, run_on_both_backends};
pub use sync::{Latch, TEST_TIMEOUT, wait_for_value, wait_until};

use daemon::Daemon;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A PostgreSQL server whose user `postgres` needs no password.
pub struct Postgres(Daemon);

impl Postgres {
    /// Starts the server and waits until it accepts connections.
    ///
    /// # Panics
    /// If it cannot be started; the message says why.
    pub fn start() -> Self {
        Self::try_start().unwrap_or_else(|error| panic!("{error}"))
    }

    /// Like [`start`](Self::start), but returns the error.
    pub fn try_start() -> io::Result<Self> {
        let setup = "initdb -D data -U postgres -A trust -E UTF8 --no-sync";
        let serve = "postgres -D data -p $PORT -h 127.0.0.1 -k . -F -N 600";
        Daemon::start("postgresql", setup, serve, find_debian_postgres_directory()).map(Self)
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.0.port
    }

    /// A `postgresql://` URL for the database `postgres`.
    pub fn url(&self) -> String {
        format!("postgresql://postgres@127.0.0.1:{}/postgres", self.port())
    }
}

/// Debian keeps the server's programs off `PATH`, in a directory for each version.
fn find_debian_postgres_directory() -> Option<PathBuf> {
    let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
    versions
        .map(|version| version.path().join("bin"))
        .filter(|directory| directory.join("initdb").exists())
        .max()
}

/// A Redis server that saves nothing.
pub struct Redis(Daemon);

impl Redis {
    /// Starts the server and waits until it accepts connections.
    ///
    /// # Panics
    /// If it cannot be started; the message says why.
    pub fn start() -> Self {
        Self::try_start().unwrap_or_else(|error| panic!("{error}"))
    }

    /// Like [`start`](Self::start), but returns the error.
    pub fn try_start() -> io::Result<Self> {
        let serve =
            "redis-server --port $PORT --bind 127.0.0.1 --save '' --enable-debug-command local";
        Daemon::start("redis-server", "true", serve, None).map(Self)
    }

    /// The port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.0.port
    }

    /// A `redis://` URL.
    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}/", self.port())
    }
}

/// A free port on IPv6's loopback address. A container may have none: the test is then told to use
/// IPv4's, and standard error says so.
pub fn ipv6_loopback() -> &'static str {
    if std::net::TcpListener::bind("[::1]:0").is_ok() {
        return "[::1]:0";
    }
    // Not `eprintln!`, which the test harness would hide.
    let _ = io::Write::write_all(
        &mut io::stderr(),
        b"NOT RUN over IPv6: this machine has no ::1\n",
    );
    "127.0.0.1:0"
}

/// The command for `program`, which is in `scripts/requirements.txt`.
///
/// # Panics
/// If it is not installed.
pub fn create_python_command(program: &str) -> Command {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let path = repository.join("target/python/bin").join(program);
    assert!(
        path.exists(),
        "{program} is not installed; run scripts/install-python-tools"
    );
    Command::new(path)
}
