//! Runs h2load, on the cores that this thread is confined to.

use crate::client::TIMEOUT;
use crate::scenario::Scenario;
use anyhow::{Context, Result, ensure};
use std::net::SocketAddr;
use std::process::Command;

/// Makes `count` requests, and checks their statuses and the size of their bodies.
pub fn run(scenario: &Scenario, address: SocketAddr, option: &str, count: u32) -> Result<u32> {
    let output = Command::new("h2load")
        .arg(option)
        .arg(format!("--requests={count}"))
        .arg(format!("--clients={}", scenario.connections))
        .arg(format!(
            "--connection-inactivity-timeout={}",
            TIMEOUT.as_secs()
        ))
        .arg(format!("https://{address}{}", scenario.path))
        .output()
        .context("cannot run h2load; install it with `apt-get install nghttp2-client`")?;
    let report = String::from_utf8_lossy(&output.stdout);
    let bytes = count as usize * scenario.reply.bytes().len();
    let protocol = if option == "--h1" { "http/1.1" } else { "h2" };
    let expected = [
        format!("Application protocol: {protocol}"),
        format!("status codes: {count} 2xx"),
        format!("({bytes}) data"),
    ];
    let right = expected.iter().all(|line| report.contains(line));
    ensure!(right, "wrong replies; h2load printed: {report}");
    Ok(count)
}
