//! A whole run: every round of every scenario on every server.

use crate::backends::Backends;
use crate::measure::{protocols, throughput};
use crate::options::Options;
use crate::process::{Process, RunningServer, ServerSetup};
use crate::remote::Remote;
use crate::results::{Results, Row, ScenarioResult};
use crate::round::Round;
use crate::scenario::{Dependency, Kind, Scenario};
use crate::server::Server;
use crate::{child, wrk};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use std::fs;
use std::net::Ipv4Addr;

/// Measures each of `servers` in those of `scenarios` that it has the routes for.
pub fn measure_scenarios(
    options: &Options,
    scenarios: &[Scenario],
    servers: &[&Server],
) -> Result<Results> {
    let mut conditions = describe_conditions(options)?;
    let (server, load) = (child::get_server_cores(1), child::get_load_cores(1));
    let network = if options.remote {
        "a bridge between containers"
    } else {
        "loopback"
    };
    let placement =
        format!("server on core {server:?}, load and databases on {load:?}, over {network}");
    conditions.push(("placement".into(), placement.replace(['[', ']'], "")));
    for server in servers {
        conditions.push((server.name.clone(), server.get_version()?));
    }
    child::raise_file_limit(
        scenarios
            .iter()
            .map(|each| each.connections)
            .max()
            .unwrap_or(0),
    )?;
    child::set_affinity(load)?;
    let backends = Backends::start(scenarios, options)?;

    let get_participants = |scenario: &Scenario| -> Vec<&Server> {
        let all = servers.iter().copied();
        all.filter(|server| server.is_listed_in(scenario.servers))
            .collect()
    };
    let progress = Progress::new(scenarios.len(), options.get_round_count())?;
    let mut scenario_results = Vec::new();
    for scenario in scenarios {
        child::set_affinity(child::get_load_cores(scenario.cores))?;
        let setup = ServerSetup {
            cores: child::get_server_cores(scenario.cores).into(),
            redis_url: backends.redis_url.clone(),
            postgres_url: backends.postgres_url.clone(),
            upstream_url: backends.upstream_url.clone(),
            tls_pem: (scenario.dependency == Some(Dependency::Tls))
                .then(protocols::get_pem)
                .transpose()?,
            file_length: match scenario.dependency {
                Some(Dependency::File(length)) => Some(length),
                _ => None,
            },
        };
        let participants = get_participants(scenario);
        let mut rows: Vec<_> = participants
            .iter()
            .map(|server| Row::new(&server.name))
            .collect();
        let start_server = |index: usize| -> Result<Box<dyn RunningServer>> {
            let server = participants[index];
            Ok(if options.remote {
                Box::new(Remote::start(server, &setup)?)
            } else {
                Box::new(Process::start(server, Ipv4Addr::LOCALHOST.into(), &setup)?)
            })
        };
        progress.run_rounds(scenario.name, |index| {
            let round = Round {
                scenario,
                index,
                duration: options.get_round_duration(),
                start_server: &start_server,
            };
            round.run(&mut rows);
        });
        let shared = child::get_allowed_cores().len() <= scenario.cores;
        scenario_results.push(ScenarioResult {
            name: scenario.name.into(),
            title: scenario.title.to_owned() + if shared { " (the load shares one)" } else { "" },
            connections: scenario.connections,
            load_factor: match scenario.kind {
                Kind::Overload { load_factor } => Some(load_factor),
                _ => None,
            },
            servers: rows,
        });
    }
    Ok(Results {
        conditions,
        scenarios: scenario_results,
    })
}

/// Measures the user's own server.
pub fn measure_url(options: &Options, url: &str) -> Result<Results> {
    let url = if url.contains("://") {
        url.into()
    } else {
        format!("http://{url}")
    };
    let conditions = describe_conditions(options)?;
    let connections = options.connections.unwrap_or(64);
    child::raise_file_limit(connections)?;
    let mut servers = vec![Row::new("yours")];
    Progress::new(1, options.get_round_count())?.run_rounds(&url, |_| {
        if servers[0].error.is_none() {
            let figures = throughput::measure_url(&url, connections, options.get_round_duration());
            servers[0].record_round(figures.map(|figures| vec![figures]));
        }
    });
    let scenario_result = ScenarioResult {
        name: "url".into(),
        title: url,
        connections,
        load_factor: None,
        servers,
    };
    Ok(Results {
        conditions,
        scenarios: vec![scenario_result],
    })
}

fn describe_conditions(options: &Options) -> Result<Vec<(String, String)>> {
    let field = |file, name| -> Option<String> {
        let text = fs::read_to_string(file).ok()?;
        let line = text.lines().find(|line| line.starts_with(name))?;
        Some(
            line.split_once([':', '='])?
                .1
                .trim()
                .trim_matches('"')
                .into(),
        )
    };
    let cpu = field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let memory = field("/proc/meminfo", "MemTotal").unwrap_or_default();
    let gib = memory.trim_end_matches(" kB").parse::<f64>()? / f64::from(1 << 20);
    let system = field("/etc/os-release", "PRETTY_NAME").unwrap_or("Linux".into());
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let kernel = kernel.trim().split('-').next().unwrap_or_default();
    let build = if cfg!(debug_assertions) {
        "DEBUG, so these figures mean little"
    } else {
        "release"
    };
    let conditions = [
        (
            "machine",
            format!(
                "{cpu}, {} cores, {gib:.0} GiB",
                child::get_allowed_cores().len()
            ),
        ),
        ("system", format!("{system}, Linux {kernel}")),
        ("load", wrk::get_version()?),
        (
            "rounds",
            format!(
                "{} of {:?} each, after warm-up",
                options.get_round_count(),
                options.get_round_duration()
            ),
        ),
        ("build", build.into()),
    ];
    Ok(conditions.map(|(label, fact)| (label.into(), fact)).into())
}

struct Progress {
    bar: ProgressBar,
    round_count: usize,
}

impl Progress {
    fn new(scenario_count: usize, round_count: u32) -> Result<Self> {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left: {msg}")?;
        let length = scenario_count as u64 * u64::from(round_count);
        Ok(Self {
            bar: ProgressBar::new(length).with_style(style),
            round_count: round_count as usize,
        })
    }

    /// Calls `run_round` with the index of each round of the scenario `name`.
    fn run_rounds(&self, name: &str, mut run_round: impl FnMut(usize)) {
        self.bar.set_message(name.to_owned());
        for index in 0..self.round_count {
            self.bar.inc(1);
            if self.bar.is_hidden() {
                let (position, length) = (self.bar.position(), self.bar.length().unwrap_or(0));
                eprintln!("[{position}/{length}] {name}");
            }
            run_round(index);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
