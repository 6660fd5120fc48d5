//! A server under a shell that stops it once a pipe from this process closes.
//!
//! A pipe, unlike `PR_SET_PDEATHSIG`, follows the process and not the thread that started the server.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

const NOBODY_UID: u32 = 65534;
const START_TIMEOUT: Duration = Duration::from_secs(120);
/// Both servers log this once they listen; Redis capitalises the first letter.
const READY_MESSAGE: &str = "eady to accept connections";

pub(crate) struct Daemon {
    pub(crate) port: u16,
    shell: Child,
}

impl Daemon {
    /// Runs the shell commands `setup`, then `serve`, which finds its port in `$PORT`.
    pub(crate) fn start(
        package: &str,
        setup: &str,
        serve: &str,
        program_directory: Option<PathBuf>,
    ) -> io::Result<Self> {
        // SIGINT is a fast shutdown for both servers.
        let script = format!(
            r#"trap 'rm -rf "$DATA_DIRECTORY"' EXIT
            {setup} || exit
            exec 3<&0
            {serve} & server=$!
            (read -r _ <&3; kill -INT $server) & watcher=$!
            wait $server
            kill $watcher"#
        );
        loop {
            let (mut daemon, log) = Self::spawn(&script, program_directory.as_deref())?;
            match daemon.wait_until_ready(log)? {
                Ok(()) => return Ok(daemon),
                // Another process took the port between our choosing it and the server's binding it.
                Err(log) if log.contains("Address already in use") => {}
                Err(log) => {
                    return Err(io::Error::other(format!(
                        "{package} did not start; if it is missing, run `apt-get install {package}`. Its log:\n{log}"
                    )));
                }
            }
        }
    }

    fn spawn(script: &str, program_directory: Option<&Path>) -> io::Result<(Self, File)> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let directory = tempfile::Builder::new().prefix("tambour-").tempdir()?;
        let log_path = directory.path().join("log");
        let log = File::create(&log_path)?;
        let reader = File::open(&log_path)?;
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = program_directory.map(Path::to_owned).into_iter();
        let path = env::join_paths(path.chain(env::split_paths(&inherited)));

        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", script])
            .current_dir(directory.path())
            .env("PATH", path.map_err(io::Error::other)?)
            .env("DATA_DIRECTORY", directory.path())
            .env("PORT", port.to_string())
            .env("LC_ALL", "C")
            .stdin(Stdio::piped())
            .stdout(log.try_clone()?)
            .stderr(log)
            // Ctrl-C must not kill the shell before it has cleaned up.
            .process_group(0);
        // PostgreSQL refuses to run as root.
        if fs::metadata(directory.path())?.uid() == 0 {
            chown(directory.path(), Some(NOBODY_UID), Some(NOBODY_UID))?;
            command.uid(NOBODY_UID).gid(NOBODY_UID);
        }
        let shell = command.spawn()?;
        let _removed_by_the_shell = directory.keep();
        Ok((Self { port, shell }, reader))
    }

    /// The inner error is the log of a server that did not start.
    fn wait_until_ready(&mut self, mut log: File) -> io::Result<Result<(), String>> {
        let deadline = Instant::now() + START_TIMEOUT;
        let mut bytes = Vec::new();
        loop {
            let exited = self.shell.try_wait()?.is_some();
            log.read_to_end(&mut bytes)?;
            let text = String::from_utf8_lossy(&bytes);
            if exited || Instant::now() > deadline {
                return Ok(Err(text.into_owned()));
            }
            if text.contains(READY_MESSAGE) {
                return Ok(Ok(()));
            }
            thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        // `wait` first closes the pipe, which tells the shell to stop the server.
        let _ = self.shell.wait();
    }
}
