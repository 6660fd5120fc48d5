//! Which requests start, wait and are refused when the server is full.

use std::thread;
use std::time::{Duration, Instant};

use tambour::extract::Request;
use tambour::middleware::{Next, PriorityLayer, from_fn};
use tambour::observe::Observer;
use tambour::response::HttpError;
use tambour::routing::{any, get};
use tambour::{Priority, Router, Server};
use tambour_services::{Latch, run_on_both_backends, wait_until};

use crate::app;
use crate::support::{Client, Response, TestServer, format_get, format_post_head};

const SHORT_TIMEOUT: Duration = Duration::from_millis(100);

/// Adds `/live`, of high priority, and `/spin`, which computes until the latch opens.
fn create_router() -> (Router, Latch) {
    let (router, latch) = app::create_latched_router();
    let spin_latch = latch.clone();
    let spin = move || {
        spin_latch.spin();
        "spun"
    };
    let probe = get(|| "live").layer(PriorityLayer::new(Priority::High));
    let router = router.route("/live", probe).route("/spin", get(spin));
    (router, latch)
}

/// A server whose only coroutine is held by the returned client, until the latch opens.
fn start_full_server(
    (router, latch): (Router, Latch),
    configure: impl FnOnce(Server) -> Server,
) -> (TestServer, Latch, Client) {
    let server = TestServer::start_with(router, |server| configure(server.max_coroutines(1)));
    let holder = server.send(format_get("/latch"));
    latch.wait_for_arrivals(1);
    (server, latch, holder)
}

/// Returns once the worker has polled twice, and so has seen what clients did before the call.
fn synchronize(server: &TestServer) {
    for _ in 0..2 {
        assert_eq!(server.get("/live").expect_ok(), "live");
    }
}

#[track_caller]
fn assert_refused(response: &Response, cause: &str) {
    let retry_after = response.get_field("retry-after");
    assert_eq!((response.status, retry_after), (503, Some("1")));
    assert!(response.text().contains(cause), "{}", response.text());
}

fn has_input(client: &Client) -> bool {
    client.stream().set_nonblocking(true).unwrap();
    let result = client.stream().peek(&mut [0]);
    client.stream().set_nonblocking(false).unwrap();
    result.is_ok()
}

#[test]
fn a_request_that_cannot_start_within_the_queue_timeout_gets_503() {
    run_on_both_backends(|| {
        let (server, latch, mut holder) = start_full_server(create_router(), |server| {
            server.queue_timeout(SHORT_TIMEOUT)
        });
        let mut clients: Vec<_> = (0..50).map(|_| server.send(format_get("/latch"))).collect();
        for client in &mut clients {
            assert_refused(&client.read_response(), "queue_timeout");
        }
        let head = format_post_head("/latch", "Expect: 100-continue\r\nContent-Length: 5");
        assert_refused(
            &server.send(head).assert_final_response(503),
            "queue_timeout",
        );
        latch.open();
        assert_eq!(holder.read_response().expect_ok(), "released");
        wait_until("a refused connection is served", || {
            clients[0].send(format_get("/")).read_response().status == 200
        });
        assert_eq!(latch.get_arrival_count(), 1);
    });
}

#[test]
fn map_error_formats_a_refusal_unless_it_panics() {
    run_on_both_backends(|| {
        let (router, latch) = create_router();
        let nested = Router::new().route("/", get(|| "nested"));
        let router = router
            .nest(
                "/nested",
                nested.map_error(|_| -> String { panic!("simulated failure") }),
            )
            .map_error(|error: HttpError| format!("kind {:?}", error.kind()));
        let (server, latch, _holder) = start_full_server((router, latch), |server| {
            server.queue_timeout(SHORT_TIMEOUT)
        });
        wait_until("the mapper gets a coroutine in time", || {
            let response = server.get("/");
            assert_refused(&response, "");
            response.text() == "kind Overloaded"
        });
        assert_refused(&server.get("/nested"), "queue_timeout");
        latch.open();
    });
}

#[test]
fn a_reset_request_never_starts_and_a_half_closed_one_is_answered() {
    run_on_both_backends(|| {
        let (server, latch, _holder) = start_full_server(create_router(), |server| server);
        let mut half_closed = server.send(format_get("/latch"));
        half_closed.shutdown_write();
        // More than the scheduler's queue takes, so that some are reset in each queue.
        let clients: Vec<_> = (0..50).map(|_| server.send(format_get("/latch"))).collect();
        synchronize(&server);
        clients.into_iter().for_each(Client::reset);
        synchronize(&server);
        latch.open();
        assert_eq!(half_closed.read_response().expect_ok(), "released");
        assert_eq!(server.get("/latch").expect_ok(), "released");
        server.handle.shutdown();
        server.join();
        assert_eq!(latch.get_arrival_count(), 3);
    });
}

#[test]
fn a_pipelined_request_does_not_start_after_a_reset() {
    run_on_both_backends(|| {
        let (router, latch) = create_router();
        let server = TestServer::start(router);
        let client = server.send(format_get("/latch").repeat(3));
        latch.wait_for_arrivals(1);
        client.reset();
        synchronize(&server);
        latch.open();
        server.handle.shutdown();
        server.join();
        assert_eq!(latch.get_arrival_count(), 1);
    });
}

#[test]
fn a_request_that_is_abandoned_in_a_long_queue_is_refused() {
    run_on_both_backends(|| {
        let (server, latch, _holder) = start_full_server(create_router(), |server| server);
        let mut waiting: Vec<_> = (0..30).map(|_| server.send(format_get("/"))).collect();
        synchronize(&server);
        let mut abandoned = server.send(format_get("/"));
        synchronize(&server);
        thread::sleep(SHORT_TIMEOUT);
        assert_refused(
            &abandoned.shutdown_write().assert_final_response(503),
            "closed",
        );
        latch.open();
        for client in &mut waiting {
            assert_eq!(client.read_response().expect_ok(), "hello");
        }
    });
}

#[test]
fn a_route_that_computes_is_limited_and_delays_no_other() {
    run_on_both_backends(|| {
        let (router, latch) = create_router();
        let server = TestServer::start_with(router, |server| server.queue_timeout(SHORT_TIMEOUT));
        let mut clients = Vec::new();
        while !clients.last().is_some_and(has_input) {
            assert!(clients.len() < 100, "no request was refused");
            let client = server.send(format_get("/spin"));
            wait_until("the request starts or is refused", || {
                latch.get_arrival_count() > clients.len() || has_input(&client)
            });
            clients.push(client);
        }
        assert_refused(&clients.pop().unwrap().read_response(), "queue_timeout");
        assert!(clients.len() >= 4);
        assert_eq!(server.get("/").expect_ok(), "hello");
        latch.open();
        for client in &mut clients {
            assert_eq!(client.read_response().expect_ok(), "spun");
        }
        assert_eq!(server.get("/spin").expect_ok(), "spun");
    });
}

#[test]
fn handlers_that_spin_until_all_have_started_all_start() {
    run_on_both_backends(|| {
        let (router, latch) = create_router();
        let server = TestServer::start(router);
        let clients: Vec<_> = (0..20).map(|_| server.send(format_get("/spin"))).collect();
        latch.wait_for_arrivals(clients.len());
        latch.open();
        for mut client in clients {
            assert_eq!(client.read_response().expect_ok(), "spun");
        }
    });
}

#[test]
fn closed_loop_clients_and_long_polls_are_never_refused() {
    run_on_both_backends(|| {
        let (router, latch) = create_router();
        let compute = || {
            let started_at = Instant::now();
            while started_at.elapsed() < Duration::from_millis(10) {}
            "computed"
        };
        let server = TestServer::start(router.route("/compute", get(compute)));
        let long_polls = thread::scope(|scope| {
            for _ in 0..40 {
                scope.spawn(|| {
                    let mut client = server.connect();
                    for _ in 0..3 {
                        client.send(format_get("/compute").repeat(2));
                        assert_eq!(client.read_response().expect_ok(), "computed");
                        assert_eq!(client.read_response().expect_ok(), "computed");
                    }
                });
            }
            Vec::from_iter((0..200).map(|_| server.send(format_get("/latch"))))
        });
        latch.wait_for_arrivals(long_polls.len());
        latch.open();
        for mut client in long_polls {
            assert_eq!(client.read_response().expect_ok(), "released");
        }
    });
}

#[test]
fn high_priority_survives_layers_and_nesting_and_is_not_inherited_by_the_connection() {
    run_on_both_backends(|| {
        let describe = || any(|| format!("{:?}", Priority::current()));
        let pass = || from_fn(|request: Request, next: Next| next.run(request));
        let high = PriorityLayer::new(Priority::High);
        let nested = Router::new()
            .route("/high", describe().layer((pass(), high, pass())))
            .route("/low", describe())
            .layer(PriorityLayer::new(Priority::Low));
        let (router, latch) = create_router();
        let router = router.nest("/nested", nested).route("/normal", describe());
        let (server, latch, _holder) =
            start_full_server((router.layer(pass()), latch), |server| server);
        let paths = ["/nested/high", "/normal", "/nested/low", "/normal"];
        let mut client = server.send(paths.map(format_get).concat());
        assert_eq!(client.read_response().expect_ok(), "High");
        synchronize(&server);
        assert!(client.0.buffer().is_empty() && !has_input(&client));
        latch.open();
        for expected in ["Normal", "Low", "Normal"] {
            assert_eq!(client.read_response().expect_ok(), expected);
        }
    });
}

#[test]
fn a_connection_beyond_the_limit_serves_only_high_priority() {
    run_on_both_backends(|| {
        let server = TestServer::start_with(create_router().0, |server| server.max_connections(3));
        let mut open: Vec<_> = (0..3).map(|_| server.connect()).collect();
        open.iter_mut().for_each(Client::assert_reusable);
        let refused = server.send(format_get("/")).assert_final_response(503);
        assert_refused(&refused, "max_connections");
        assert_eq!(server.get("/live").expect_ok(), "live");
        server.connect().assert_closed();
        open.pop().unwrap().assert_reusable();
        wait_until("a new connection is served", || {
            server.get("/").status == 200
        });
    });
}

#[test]
fn a_full_server_runs_its_timeouts_and_shuts_down() {
    run_on_both_backends(|| {
        let (server, latch, _holder) = start_full_server(create_router(), |server| {
            server
                .head_timeout(SHORT_TIMEOUT)
                .shutdown_timeout(SHORT_TIMEOUT)
        });
        let waiting: Vec<_> = (0..30).map(|_| server.send(format_get("/"))).collect();
        server.send("GET / HT").assert_final_response(408);
        server.send("bad\r\n\r\n").assert_final_response(400);
        server.handle.shutdown();
        server.join();
        for mut client in waiting {
            assert!(client.try_read_response().is_err());
        }
        latch.open();
    });
}

#[test]
fn refusals_are_counted_by_reason() {
    run_on_both_backends(|| {
        let observer = Observer::new().unwrap();
        let (server, latch, _holder) = start_full_server(create_router(), |server| {
            let server = server.observer(&observer).max_connections(2);
            server.queue_timeout(SHORT_TIMEOUT)
        });
        let assert_counts = |expected: [usize; 3]| {
            let metrics = observer.metrics();
            let reasons = ["queue_timeout", "max_connections", "client_disconnected"];
            for (reason, count) in reasons.into_iter().zip(expected) {
                let line = format!("tambour_refusals_total{{reason=\"{reason}\"}} {count}\n");
                assert!(metrics.contains(&line), "no {line:?} in {metrics}");
            }
        };
        assert_counts([0, 0, 0]);
        let mut second = server.send(format_get("/").repeat(2));
        assert_refused(&second.read_response(), "queue_timeout");
        assert_refused(&second.read_response(), "queue_timeout");
        assert_refused(&server.get("/"), "max_connections");
        assert_counts([2, 1, 0]);
        latch.open();
    });
}
