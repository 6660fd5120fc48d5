//! Child processes that stay on their cores and never outlive the load test.

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::sync::OnceLock;
use std::{fs, io};

const SELF: Pid = Pid::from_raw(0);

/// The cores that this process was allowed when it started.
pub fn get_allowed_cores() -> &'static [usize] {
    static CORES: OnceLock<Vec<usize>> = OnceLock::new();
    CORES.get_or_init(|| {
        let set = sched_getaffinity(SELF).expect("a process can read its own affinity");
        let allowed = |&core: &usize| set.is_set(core) == Ok(true);
        (0..CpuSet::count()).filter(allowed).collect()
    })
}

/// A server that needs `count` cores gets the first ones.
pub fn get_server_cores(count: usize) -> &'static [usize] {
    &get_allowed_cores()[..count.min(get_allowed_cores().len())]
}

/// The load gets the cores that such a server leaves, or shares the last.
pub fn get_load_cores(count: usize) -> &'static [usize] {
    &get_allowed_cores()[count.min(get_allowed_cores().len() - 1)..]
}

fn build_cpu_set(cores: &[usize]) -> nix::Result<CpuSet> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|&core| set.set(core))?;
    Ok(set)
}

/// Confines this thread, and the threads and processes that it starts, to `cores`.
pub fn set_affinity(cores: &[usize]) -> Result<()> {
    Ok(sched_setaffinity(SELF, &build_cpu_set(cores)?)?)
}

/// Lets this process and its children open as many files as they may, which must cover `connections`.
pub fn raise_file_limit(connections: u32) -> Result<()> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let required = u64::from(connections) + 500;
    ensure!(
        hard >= required,
        "{required} open files are needed but {hard} allowed; raise `ulimit -Hn` or lower --connections"
    );
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?)
}

/// A process that is killed when this value is dropped or the thread that started it ends.
pub struct Child(pub process::Child);

impl Child {
    pub fn spawn(command: &mut Command, cores: &[usize]) -> io::Result<Self> {
        let set = build_cpu_set(cores)?;
        let prepare = move || {
            prctl::set_pdeathsig(Signal::SIGKILL)?;
            Ok(sched_setaffinity(SELF, &set)?)
        };
        // SAFETY: `prepare` makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(prepare) }.spawn().map(Self)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// The sum of the numbers after `labels` in this process's `file` in `/proc`.
    pub fn sum_proc_fields(&self, file: &str, labels: &[&str]) -> io::Result<u64> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.pid()))?;
        let value = |label: &&str| {
            let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
            rest.split_whitespace().next()?.parse::<u64>().ok()
        };
        let sum: Option<u64> = labels.iter().map(value).sum();
        sum.ok_or_else(|| io::Error::other(format!("/proc/PID/{file} lacks {labels:?}")))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
