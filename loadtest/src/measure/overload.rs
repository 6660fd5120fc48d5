//! Open-loop arrivals at a multiple of the server's capacity, from clients that disconnect when
//! their reply is late.
//!
//! Each request has a connection and a thread of its own, so a slow server never slows the arrivals.

use super::hog::calibrate_hog;
use super::latency::{compute_percentile_ms, join_client};
use crate::client::{Client, Exchange, ServiceUnavailable};
use crate::results::{Figures, Metric};
use anyhow::Result;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

/// The CPU time of one request, which makes the capacity of a core 50 requests a second.
const SERVICE_TIME: Duration = Duration::from_millis(20);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(1);
/// Longer than `CLIENT_TIMEOUT`, so that the queue has had time to fill with abandoned requests.
const WARM_UP: Duration = Duration::from_millis(1500);
/// The server has recovered once it answers a request this quickly.
const NORMAL_LATENCY: Duration = Duration::from_millis(60);
const MAX_RECOVERY_TIME: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Response {
    Answered,
    Refused,
    TimedOut,
}

struct Attempt {
    response: Response,
    due: Instant,
    ended: Instant,
}

pub(super) fn measure(address: SocketAddr, window: Duration, load_factor: f64) -> Result<Figures> {
    let (request, _) = calibrate_hog(&mut Client::connect(address)?, "/hog/spin", SERVICE_TIME)?;
    // A window holds only 50 replies a second, too few for a percentage.
    let window = window * 4;
    let interval = SERVICE_TIME.div_f64(load_factor);
    let start = Instant::now();
    let measured = start + WARM_UP..start + WARM_UP + window;

    let (attempts, recovery_time) = thread::scope(|scope| {
        let due_times = (0..).map(|index| start + interval * index);
        let start_client = |due: Instant| {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let request = &request;
            scope.spawn(move || send_request(address, request, due, CLIENT_TIMEOUT))
        };
        let clients = due_times.take_while(|due| *due < measured.end);
        let clients: Vec<_> = clients.map(start_client).collect();
        let recovery_time = measure_recovery(address, &request);
        let attempts: Result<Vec<Attempt>> = clients.into_iter().map(join_client).collect();
        (attempts, recovery_time)
    });
    let mut attempts = attempts?;
    attempts.retain(|attempt| measured.contains(&attempt.ended));
    let mut figures = summarize_attempts(&attempts, window);
    figures.push((Metric::RecoveryMs, recovery_time?.as_secs_f64() * 1e3));
    Ok(figures)
}

/// Closes the connection at `timeout` after `due` if there is no reply by then.
fn send_request(
    address: SocketAddr,
    request: &Exchange,
    due: Instant,
    timeout: Duration,
) -> Result<Attempt> {
    let deadline = due + timeout;
    let result =
        Client::connect_until(address, deadline).and_then(|mut client| client.check(request));
    let is_timeout =
        |error: &io::Error| matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::WouldBlock);
    let ended = Instant::now();
    let response = match result {
        Ok(_) if ended <= deadline => Response::Answered,
        Ok(_) => Response::TimedOut,
        Err(error) if error.is::<ServiceUnavailable>() => Response::Refused,
        Err(error) if error.downcast_ref().is_some_and(is_timeout) => Response::TimedOut,
        Err(error) => return Err(error),
    };
    Ok(Attempt {
        response,
        due,
        ended,
    })
}

/// The time from now until a request is sent that has normal latency, up to `MAX_RECOVERY_TIME`.
fn measure_recovery(address: SocketAddr, request: &Exchange) -> Result<Duration> {
    let start = Instant::now();
    while start.elapsed() < MAX_RECOVERY_TIME {
        let attempt = send_request(address, request, Instant::now(), NORMAL_LATENCY)?;
        if attempt.response == Response::Answered {
            return Ok(attempt.due - start);
        }
        // The probes themselves must stay well below the capacity.
        thread::sleep(NORMAL_LATENCY);
    }
    Ok(MAX_RECOVERY_TIME)
}

/// The figures of the `attempts` that ended during `window`.
fn summarize_attempts(attempts: &[Attempt], window: Duration) -> Figures {
    let count_responses = |response: Response| -> f64 {
        let matching = attempts.iter().filter(|each| each.response == response);
        matching.count() as f64
    };
    let accepted = attempts
        .iter()
        .filter(|attempt| attempt.response != Response::Refused);
    let mut latencies: Vec<Duration> = accepted.map(|each| each.ended - each.due).collect();
    if latencies.is_empty() {
        latencies.push(CLIENT_TIMEOUT);
    }
    latencies.sort();
    let capacity = window.div_duration_f64(SERVICE_TIME);
    let goodput = count_responses(Response::Answered) / capacity;
    let refused_share = count_responses(Response::Refused) / attempts.len().max(1) as f64;
    vec![
        (Metric::GoodputPercent, 100.0 * goodput),
        (Metric::P99Ms, compute_percentile_ms(&latencies, 99)),
        (Metric::RefusedPercent, 100.0 * refused_share),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_count_in_neither_goodput_nor_latency() {
        let due = Instant::now();
        let attempt = |response, milliseconds| Attempt {
            response,
            due,
            ended: due + Duration::from_millis(milliseconds),
        };
        let attempts = [
            attempt(Response::Answered, 20),
            attempt(Response::Answered, 40),
            attempt(Response::Refused, 4000),
            attempt(Response::TimedOut, 1000),
        ];
        let figures = summarize_attempts(&attempts, SERVICE_TIME * 5);
        let values: Vec<_> = figures.iter().map(|(_, value)| value.round()).collect();
        assert_eq!(values, [40.0, 1000.0, 25.0]);
    }
}
