//! What a slow or greedy client can make the server hold, and what happens when memory is short.

use std::io::{self, Read};
use std::process::Command;
use std::time::Duration;

use tambour::middleware::PriorityLayer;
use tambour::routing::get;
use tambour::{Body, Priority, Router, Server};
use tambour_services::{Latch, run_in_subprocess, wait_until};

use crate::app::python_tests;
use crate::support::{TestServer, format_get};

const SHORT_TIMEOUT: Duration = Duration::from_millis(300);

fn shorten_grace_period(server: Server) -> Server {
    server.min_data_rate(240, SHORT_TIMEOUT)
}

python_tests!("bounds.py":
    bodies_that_never_start_get_408_and_others_are_served(|server| shorten_grace_period(server).max_coroutines(15)),
    a_body_below_the_minimum_rate_gets_408(shorten_grace_period),
    a_grpc_stream_has_no_minimum_rate(shorten_grace_period),
    an_upload_may_wait_for_another_on_its_connection(shorten_grace_period),
    pings_are_not_progress(|server: Server| server.stall_timeout(SHORT_TIMEOUT).min_data_rate(0, Duration::ZERO)),
    a_response_below_the_minimum_rate_is_reset(|server| shorten_grace_period(server).stall_timeout(SHORT_TIMEOUT)),
    full_windows_hold_under_eight_mebibytes_and_block_no_other_upload,
    queued_streams_are_refused_reset_or_served(|server: Server| server.max_coroutines(1).queue_timeout(SHORT_TIMEOUT)),
    a_connection_beyond_the_limit_is_refused_and_closed(|server: Server| server.max_connections(1)),
);

#[test]
fn a_server_that_is_short_of_address_space_refuses_and_recovers() {
    for backend in ["--unset=TAMBOUR_BACKEND", "TAMBOUR_BACKEND=threads"] {
        for limit in ["--as=1610612736", "--data=805306368"] {
            run_in_subprocess(&[backend, "prlimit", limit], exhaust_address_space);
        }
    }
}

/// 1,024 stacks of 2 MiB fit neither limit.
fn exhaust_address_space() {
    let latch: &'static Latch = Box::leak(Box::default());
    let router = Router::new()
        .route("/hold", get(|| latch.wait()))
        .route("/brief", get(|| ()))
        .route(
            "/download",
            get(|| Body::from_reader(io::repeat(0).take(200_000))),
        )
        .route(
            "/live",
            get(|| "live").layer(PriorityLayer::new(Priority::High)),
        );
    let server = TestServer::start(router);
    let mut clients: Vec<_> = (0..1024)
        .map(|_| server.send(format_get("/hold")))
        .collect();
    // Waiting requests may start in any order, so any one of those could be held instead of refused.
    let refusal = tambour_services::wait_for_value("a request is refused", || {
        Some(server.get("/brief")).filter(|response| response.status != 200)
    });
    assert_eq!(
        (refusal.status, refusal.get_field("retry-after")),
        (503, Some("1"))
    );
    assert!(refusal.text().contains("short of memory"));
    assert_eq!(server.get("/live").expect_ok(), "live");
    latch.open();
    let statuses: Vec<_> = clients
        .iter_mut()
        .map(|client| client.read_response().status)
        .collect();
    assert!(statuses[0] == 200 && statuses.iter().all(|status| [200, 503].contains(status)));
    drop(clients);

    let url = format!("http://{}/download", server.address);
    let arguments = ["50", "h2load", "-n1024", "-c8", "-m128", "-w16", &url];
    let output = Command::new("timeout").args(arguments).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        report.contains("1024 done") && report.contains(" 0 errored"),
        "{report}"
    );
    wait_until("a request is served", || server.get("/hold").status == 200);
}
