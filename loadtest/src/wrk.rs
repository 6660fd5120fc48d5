//! Runs wrk, and watches its progress from outside.

use crate::child::Child;
use crate::client::TIMEOUT;
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use serde::Deserialize;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines, Write};
use std::os::fd::AsRawFd;
use std::process::{self, ChildStdout, Command, Stdio};
use std::thread;

/// More threads than this are not needed to saturate one or two server cores.
const MAX_THREADS: usize = 4;

pub fn get_version() -> Result<String> {
    let output = Command::new("wrk").arg("--version").output();
    let output = output.context("cannot run wrk; install it with `apt-get install wrk`")?;
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(text.split(" [").next().unwrap_or_default().into())
}

/// wrk's own summary of a whole run.
#[derive(Deserialize)]
pub struct Summary {
    pub replies: u64,
    pub bytes: u64,
    pub microseconds: u64,
    socket_errors: u64,
    wrong: u64,
}

pub struct Wrk {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
    /// What wrk read and wrote before its first request.
    overhead: u64,
}

impl Wrk {
    /// Starts the load. `inputs` are the contents of the files that `wrk.lua` takes.
    pub fn start(url: &str, connections: u32, cores: &[usize], inputs: &[&[u8]]) -> Result<Self> {
        // The files have no names, so nothing is left behind however this process ends.
        let path = |file: &File| format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd());
        let store = |bytes: &[u8]| -> Result<File> {
            let mut file = tempfile::tempfile()?;
            file.write_all(bytes)?;
            Ok(file)
        };
        let script = store(include_bytes!("wrk.lua"))?;
        let inputs: Vec<File> = inputs.iter().copied().map(store).collect::<Result<_>>()?;
        // wrk drops the connections that do not divide evenly among its threads.
        let divides = |threads: &usize| (connections as usize).is_multiple_of(*threads);
        let threads = (1..=cores.len().min(MAX_THREADS))
            .rfind(divides)
            .unwrap_or(1);

        let mut command = Command::new("wrk");
        command
            .args(["-d2h", "-s", &path(&script)])
            .arg(format!("-t{threads}"))
            .arg(format!("-c{connections}"))
            .arg(format!("--timeout={}", TIMEOUT.as_secs()))
            .args(["--", url])
            .args(inputs.iter().map(path))
            .stdout(Stdio::piped());
        let mut child = Child::spawn(&mut command, cores)?;
        let mut output = BufReader::new(child.0.stdout.take().context("no pipe")?).lines();
        for _ in 0..threads {
            if output.next().transpose()?.as_deref() != Some("ready") {
                bail!("wrk could not start, as shown above; is a server listening at {url}?");
            }
        }
        let mut wrk = Self {
            child,
            output,
            overhead: 0,
        };
        wrk.overhead = wrk.read_traffic()?;
        Ok(wrk)
    }

    /// The bytes that wrk has sent and received so far, as counted by the kernel.
    pub fn read_traffic(&self) -> Result<u64> {
        Ok(self.child.sum_proc_fields("io", &["rchar:", "wchar:"])? - self.overhead)
    }

    /// Stops every thread of wrk. Its connections stay open.
    pub fn pause(&self) -> Result<()> {
        Ok(kill(self.child.pid(), Signal::SIGSTOP)?)
    }

    pub fn resume(&self) -> Result<()> {
        Ok(kill(self.child.pid(), Signal::SIGCONT)?)
    }

    /// Ends the load. Fails if there was any socket error or wrong reply, or no reply.
    pub fn stop(self) -> Result<Summary> {
        self.resume()?;
        // The signal ends wrk's run only once its main thread has gone to sleep for the duration.
        let status = format!("/proc/{}/status", self.child.pid());
        while fs::read_to_string(&status)?.contains("(running)") {
            thread::yield_now();
        }
        kill(self.child.pid(), Signal::SIGINT)?;
        let mut lines = self.output.map_while(Result::ok);
        let line = lines.find(|line| line.starts_with('{'));
        let summary: Summary = serde_json::from_str(&line.context("wrk ended with no summary")?)?;
        let Summary {
            replies,
            socket_errors,
            wrong,
            ..
        } = summary;
        ensure!(wrong == 0, "{wrong} wrong replies among {replies}");
        ensure!(
            socket_errors == 0,
            "{socket_errors} socket errors beside {replies} replies"
        );
        ensure!(replies > 0, "no request was answered");
        Ok(summary)
    }
}
