//! The servers under test, and how each is built.

use anyhow::{Context, Result, bail, ensure};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
/// The servers are built in the same profile as this program.
const PROFILE: &str = if cfg!(debug_assertions) {
    "dev"
} else {
    "release"
};

/// Each server's name, and what it is.
const KNOWN_SERVERS: [(&str, Source); 12] = [
    ("tambour", Source::Tambour),
    (
        "tambour-async",
        Source::Plain("Tambour with async drivers through block_on"),
    ),
    (
        "tambour-axum",
        Source::Plain("Tambour serving the async peer's axum router"),
    ),
    ("axum-async", Source::Crate("axum")),
    ("axum", Source::Crate("axum")),
    ("actix", Source::Crate("actix-web")),
    ("may", Source::Crate("may_minihttp")),
    ("go", Source::Go),
    ("threads", Source::Plain("a thread per connection")),
    ("tambour-resp", Source::Plain("the key_value example")),
    ("tokio-resp", Source::Crate("tokio")),
    ("floor", Source::Plain("raw epoll with a canned reply")),
];

#[derive(Clone, Copy)]
enum Source {
    Tambour,
    /// A package in `peers/` built on this crate.
    Crate(&'static str),
    /// A package in `peers/` that is not named after a crate, and what it is.
    Plain(&'static str),
    Go,
    /// The user's own program, whose path is the server's name.
    Program,
}

pub struct Server {
    pub name: String,
    source: Source,
}

/// The servers with these names, each once.
pub fn select(names: &[String]) -> Result<Vec<Server>> {
    let mut selected: Vec<Server> = Vec::new();
    for given in names.iter().map(|name| name.trim()) {
        let named = |name: &str| given.eq_ignore_ascii_case(name);
        let mut found = Vec::from(KNOWN_SERVERS);
        found.retain(|(name, _)| named(name) || named("all"));
        if given.contains('/') {
            found.push((given, Source::Program));
        }
        if found.is_empty() {
            let known = KNOWN_SERVERS.map(|(name, _)| name).join(", ");
            bail!("there is no server {given:?}; choose from {known}, or give a program's path");
        }
        for (name, source) in found {
            if selected.iter().all(|server| server.name != name) {
                let name = name.into();
                selected.push(Server { name, source });
            }
        }
    }
    Ok(selected)
}

/// Where built servers are kept: beside this program.
pub fn get_server_directory() -> Result<PathBuf> {
    Ok(env::current_exe()?.with_file_name("loadtest-servers"))
}

impl Server {
    /// Whether it has the routes of a scenario that is meant for `servers`.
    pub fn is_listed_in(&self, servers: &[&str]) -> bool {
        matches!(self.source, Source::Program) || servers.contains(&self.name.as_str())
    }

    pub fn get_program_path(&self) -> Result<PathBuf> {
        Ok(match self.source {
            Source::Program => PathBuf::from(&self.name),
            _ => get_server_directory()?.join(&self.name),
        })
    }

    /// What it is and what built it, as noted by [`build`](Self::build).
    pub fn get_version(&self) -> Result<String> {
        if let Source::Program = self.source {
            return Ok("your own program".into());
        }
        fs::read_to_string(self.get_program_path()?.with_extension("version"))
            .with_context(|| format!("{} has not been built; run without --no-build", self.name))
    }

    pub fn build(&self) -> Result<()> {
        let program = self.get_program_path()?;
        fs::create_dir_all(get_server_directory()?)?;
        let version = match self.source {
            Source::Program => return Ok(()),
            Source::Go => build_go(&program)?,
            Source::Tambour => {
                let rustc = build_rust("..", "tambour-loadtest-server", &program)?;
                format!("Tambour {}, {rustc}", env!("CARGO_PKG_VERSION"))
            }
            Source::Crate(what) | Source::Plain(what) => {
                let rustc = build_rust("peers", &format!("peer-{}", self.name), &program)?;
                format!("{what}{}, {rustc}", find_locked_version(what)?)
            }
        };
        Ok(fs::write(program.with_extension("version"), version)?)
    }
}

/// Builds `package` and copies it to `program`. Returns the compiler's version.
fn build_rust(workspace: &str, package: &str, program: &Path) -> Result<String> {
    let remedy = "install Rust, or pass --no-build to use the last build";
    let mut cargo = Command::new("cargo");
    cargo.current_dir(Path::new(SOURCE).join(workspace));
    cargo.args(["build", "--profile", PROFILE, "--package", package]);
    let messages = run_tool(
        cargo.arg("--message-format=json-render-diagnostics"),
        remedy,
    )?;
    let built = messages.lines().rev().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    });
    // A program that is running cannot be overwritten, only replaced.
    let _ = fs::remove_file(program);
    fs::copy(built.context("cargo built no program")?, program)?;
    let rustc = run_tool(Command::new("rustc").arg("-V"), remedy)?;
    Ok(rustc.split(" (").next().unwrap_or_default().into())
}

/// The drivers come from Debian's Go library directory, or from `$GOPATH`.
fn build_go(program: &Path) -> Result<String> {
    let remedy = "run `apt-get install golang-go golang-github-gomodule-redigo-dev \
        golang-github-lib-pq-dev`, or leave Go out with --servers";
    let libraries = env::var("GOPATH").map_or(String::new(), |own| own + ":") + "/usr/share/gocode";
    let mut go = Command::new("go");
    go.current_dir(Path::new(SOURCE).join("peers/go"));
    go.envs([("GO111MODULE", "off"), ("CGO_ENABLED", "0")]);
    go.env("GOPATH", libraries);
    run_tool(go.args(["build", "-o"]).arg(program), remedy)?;
    let version = run_tool(Command::new("go").args(["env", "GOVERSION"]), remedy)?;
    Ok(format!("net/http, {}", version.trim()))
}

/// A space and the version of the crate `name` that the peers use, or nothing if there is none.
fn find_locked_version(name: &str) -> Result<String> {
    let lock = fs::read_to_string(Path::new(SOURCE).join("peers/Cargo.lock"))?;
    let entry = lock.split_once(&format!("name = \"{name}\"\nversion = \""));
    let version = entry.and_then(|(_, rest)| rest.split('"').next());
    Ok(version.map_or(String::new(), |version| format!(" {version}")))
}

fn run_tool(command: &mut Command, remedy: &str) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {name}; {remedy}"))?;
    ensure!(
        output.status.success(),
        "{name} failed, as shown above; fix that, or {remedy}"
    );
    Ok(String::from_utf8(output.stdout)?)
}
