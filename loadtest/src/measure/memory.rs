//! How much a server's memory grows for each connection that is idle, or whose handler is blocked.

use super::{wait_for_accepts, wait_until_idle};
use crate::client::{Client, Exchange};
use crate::process::{Gauge, RunningServer};
use crate::results::{Figures, Metric};
use crate::scenario::{Kind, Scenario};
use anyhow::{Result, ensure};
use std::io::{ErrorKind, Write};
use std::time::Duration;
use work::HELLO;

pub(super) fn measure(scenario: &Scenario, server: &mut dyn RunningServer) -> Result<Figures> {
    let address = server.address();
    let exchange = Exchange::of(scenario);
    // What a server sets up once, on its first request, is not a cost of each connection.
    let first = match scenario.kind {
        Kind::Parked => Exchange::get("/sleep/1", "slept"),
        _ => Exchange::get("/plaintext", HELLO),
    };
    Client::connect(address)?.check(&first)?;
    let before = read_idle_memory(server)?;

    let open = |_| {
        let mut client = Client::connect(address)?;
        if scenario.kind == Kind::Parked {
            client.0.write_all(&exchange.request)?;
        } else {
            client.check(&exchange)?;
        }
        Ok(client)
    };
    let clients: Vec<_> = (0..scenario.connections).map(open).collect::<Result<_>>()?;
    wait_for_accepts(server, scenario.connections)?;
    let after = read_idle_memory(server)?;

    for Client(stream) in &clients {
        stream.set_nonblocking(true)?;
        let waiting = stream
            .peek(&mut [0])
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        ensure!(
            waiting,
            "the server closed or answered a connection that it should have held"
        );
    }
    let each = after.saturating_sub(before) as f64 / f64::from(scenario.connections);
    Ok(vec![(Metric::BytesPerConnection, each)])
}

/// Its memory once it has stopped working.
pub(super) fn read_idle_memory(server: &mut dyn RunningServer) -> Result<u64> {
    wait_until_idle(server, Duration::from_millis(80))?;
    server.read(Gauge::Memory)
}
