//! The command line.

use clap::{Parser, value_parser};
use std::path::PathBuf;
use std::time::Duration;

/// Measures Tambour beside its peers, and writes a table, results.json and report.html.
#[derive(Parser)]
pub struct Options {
    /// One short round, in about two minutes
    #[arg(long)]
    pub quick: bool,
    /// Scenarios by name, or the groups `default`, `wide`, `protocols`, `async`, `overload` and `all`
    #[arg(short, long, value_delimiter = ',', default_value = "default")]
    pub scenarios: Vec<String>,
    /// Servers by name, `all`, or the path of a program that serves the same routes on $ADDRESS
    #[arg(short = 'S', long, value_delimiter = ',', default_value = "all")]
    pub servers: Vec<String>,
    /// Seconds measured in each round, after warm-up [default: 1; with --quick, 0.5]
    #[arg(short = 't', long, value_parser = parse_seconds)]
    seconds: Option<Duration>,
    /// Rounds to take the median of [default: 3; with --quick, 1]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..=100))]
    rounds: Option<u32>,
    /// Connections, in place of each scenario's own number
    #[arg(short, long, value_parser = value_parser!(u32).range(1..=25_000))]
    pub connections: Option<u32>,
    /// Measure a server of your own that is already running
    #[arg(long, conflicts_with_all = ["scenarios", "servers", "build_only", "remote"])]
    pub url: Option<String>,
    /// The directory for results.json and report.html
    #[arg(short, long, default_value = "target/loadtest")]
    pub out: PathBuf,
    /// Use the servers as they were last built
    #[arg(long)]
    pub no_build: bool,
    /// Build the servers and stop
    #[arg(long, conflicts_with = "no_build")]
    pub build_only: bool,
    /// List the scenarios and their servers
    #[arg(long)]
    pub list: bool,
    /// Measure nothing, and report on this results.json
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// Also rewrite the results in this Markdown page, and the plot beside it
    #[arg(long, value_name = "FILE")]
    pub docs: Option<PathBuf>,
    /// For compose.yaml: find each server and database on the host of that name
    #[arg(long, hide = true)]
    pub remote: bool,
    /// For compose.yaml: run this server whenever a load test with --remote asks
    #[arg(long, hide = true)]
    pub host: Option<String>,
}

impl Options {
    /// How long each round is measured for.
    pub fn get_round_duration(&self) -> Duration {
        let default = Duration::from_millis(if self.quick { 500 } else { 1000 });
        self.seconds.unwrap_or(default)
    }

    pub fn get_round_count(&self) -> u32 {
        self.rounds.unwrap_or(if self.quick { 1 } else { 3 })
    }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    match text.strip_suffix('s').unwrap_or(text).parse() {
        Ok(seconds @ 0.1..=3600.0) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("give a number of seconds from 0.1 to 3600"),
    }
}
