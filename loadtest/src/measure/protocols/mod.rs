//! TLS, HTTP/2, WebSocket and RESP: h2load makes the first two's load, and this program the rest.

mod h2load;
mod resp;
mod tls;
mod websocket;

use super::memory::read_idle_memory;
use super::{Load, box_load, compute_rates};
use crate::process::Gauge;
use crate::results::Metric;
use crate::scenario::{Protocol, Scenario};
use anyhow::{Result, ensure};
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

pub use tls::get_pem;

const WARM_UP: Duration = Duration::from_millis(200);

pub(super) fn start_load(
    protocol: Protocol,
    scenario: &Scenario,
    address: SocketAddr,
) -> Result<Box<dyn Load + '_>> {
    let connections = scenario.connections;
    match protocol {
        Protocol::Https | Protocol::Http2 => {
            let (option, batch_size) = match protocol {
                Protocol::Https => ("--h1", 1000 * connections),
                _ => ("--max-concurrent-streams=100", 30_000 * connections),
            };
            tls::connect(address, 1)?;
            start_batches(move || h2load::run(scenario, address, option, batch_size))
        }
        Protocol::Handshakes => start_batches(move || tls::connect(address, connections)),
        Protocol::Echo => {
            let mut sockets = websocket::open(address, connections)?;
            start_batches(move || websocket::echo(&mut sockets))
        }
        Protocol::Resp => {
            let mut sockets = resp::open(address, connections)?;
            start_batches(move || resp::get_key(&mut sockets))
        }
        Protocol::OpenWebSockets => Ok(box_load(move |server, _| {
            websocket::open(address, 1)?;
            let before = read_idle_memory(server)?;
            let mut sockets = websocket::open(address, connections)?;
            let growth = read_idle_memory(server)?.saturating_sub(before);
            websocket::echo(&mut sockets)?;
            let bytes_per_connection = growth as f64 / f64::from(connections);
            Ok(vec![(Metric::BytesPerConnection, bytes_per_connection)])
        })),
    }
}

/// Sends `request` on every socket, and then checks that each receives `expected`.
fn exchange_on_all(sockets: &mut [TcpStream], request: &[u8], expected: &[u8]) -> Result<u32> {
    for socket in &mut *sockets {
        socket.write_all(request)?;
    }
    let mut reply = vec![0; expected.len()];
    for socket in &mut *sockets {
        socket.read_exact(&mut reply)?;
        ensure!(reply == expected, "wrong reply: {}", reply.escape_ascii());
    }
    Ok(sockets.len() as u32)
}

/// A load that repeats `run_batch`, which returns its number of right replies, for at least a window.
fn start_batches<'a>(
    mut run_batch: impl FnMut() -> Result<u32> + 'a,
) -> Result<Box<dyn Load + 'a>> {
    let mut repeat_batch = move |duration: Duration| -> Result<(f64, Duration)> {
        let (start, mut reply_count) = (Instant::now(), 0.0);
        while start.elapsed() < duration {
            reply_count += f64::from(run_batch()?);
        }
        Ok((reply_count, start.elapsed()))
    };
    repeat_batch(WARM_UP)?;
    Ok(box_load(move |server, window| {
        let cpu_before = server.read(Gauge::Cpu)?;
        let (reply_count, elapsed) = repeat_batch(window)?;
        let cpu_time = Duration::from_nanos(server.read(Gauge::Cpu)? - cpu_before);
        Ok(compute_rates(reply_count, cpu_time, elapsed))
    }))
}
