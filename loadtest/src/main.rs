//! The load test: measures Tambour beside its peers and writes a report.
//!
//! `docs/performance.md` gives the method, and `scenario.rs` lists what is measured.

mod backends;
mod child;
mod client;
mod measure;
mod options;
mod process;
mod remote;
mod report;
mod results;
mod round;
mod run;
mod scenario;
mod server;
mod wrk;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use options::Options;
use results::Results;
use std::fs;
use std::io::{self, Write};
use std::process::ExitCode;

fn main() -> ExitCode {
    match run_command(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Ignores a closed pipe, as from `head`, so that the run still writes its report.
fn print_output(text: &str) {
    let _ = io::stdout().write_all(text.as_bytes());
}

fn run_command(options: &Options) -> Result<()> {
    if options.list {
        print_output(&report::terminal::list_scenarios());
        return Ok(());
    }
    if let Some(name) = &options.host {
        child::raise_file_limit(0)?;
        return remote::host_server(&server::select(std::slice::from_ref(name))?[0]);
    }
    if options.build_only {
        return server::select(&options.servers)?
            .iter()
            .try_for_each(|server| server.build());
    }

    // Whatever can go wrong with the output should do so before minutes of measuring.
    let out = &options.out;
    let writable = fs::create_dir_all(out).and_then(|()| tempfile::tempfile_in(out));
    writable.with_context(|| format!("cannot write in {}; choose another --out", out.display()))?;
    let page = options
        .docs
        .as_deref()
        .map(report::markdown::Page::open)
        .transpose()?;

    let results = get_results(options)?;
    fs::write(
        out.join("results.json"),
        serde_json::to_string_pretty(&results)?,
    )?;
    fs::write(out.join("report.html"), report::html::render_page(&results))?;
    let (tables, directory) = (report::terminal::format_tables(&results), out.display());
    print_output(&format!(
        "{tables}\nWrote report.html and results.json in {directory}\n"
    ));
    let failures = results.list_failures();
    ensure!(
        failures.is_empty(),
        "the run failed:\n  {}",
        failures.join("\n  ")
    );
    page.map_or(Ok(()), |page| page.rewrite(&results))
}

fn get_results(options: &Options) -> Result<Results> {
    if let Some(path) = &options.from {
        let read = || -> Result<Results> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
        return read().with_context(|| format!("cannot read results from {}", path.display()));
    }
    if let Some(url) = &options.url {
        return run::measure_url(options, url.trim());
    }

    let mut scenarios = scenario::select(&options.scenarios)?;
    let servers = server::select(&options.servers)?;
    let needed = |server: &&server::Server| {
        scenarios
            .iter()
            .any(|each| server.is_listed_in(each.servers))
    };
    let servers: Vec<_> = servers.iter().filter(needed).collect();
    ensure!(
        !servers.is_empty(),
        "none of these servers runs any of these scenarios; see --list"
    );
    scenarios.retain(|each| {
        servers
            .iter()
            .any(|server| server.is_listed_in(each.servers))
    });
    for scenario in scenarios.iter_mut().filter(|each| each.connections > 0) {
        scenario.connections = options.connections.unwrap_or(scenario.connections);
    }
    wrk::get_version()?;
    if !options.no_build && !options.remote {
        servers.iter().try_for_each(|server| server.build())?;
    }
    run::measure_scenarios(options, &scenarios, &servers)
}
