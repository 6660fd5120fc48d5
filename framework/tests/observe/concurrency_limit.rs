//! The queue of `ConcurrencyLimitLayer`, and the adaptive limit in front of a pool.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use tambour::Router;
use tambour::extract::{Client, Path, Request};
use tambour::middleware::{ConcurrencyLimitLayer, Next, from_fn};
use tambour::routing::get;
use tambour_services::{Latch, run_on_both_backends, wait_until};

use crate::{TestServer, millis, read_response, with_clones};

#[test]
fn a_queued_request_whose_client_has_disconnected_never_starts() {
    run_on_both_backends(|| {
        let (latch, started) = (Latch::default(), Arc::new(Mutex::new(Vec::new())));
        let clients = Arc::new(Mutex::new(Vec::<Client>::new()));
        let (handler_latch, started_ids, seen_clients) =
            (latch.clone(), started.clone(), clients.clone());
        let handler = move |Path(id): Path<usize>| {
            started_ids.lock().unwrap().push(id);
            handler_latch.wait();
        };
        let record_client = move |client: Client, request: Request, next: Next| {
            seen_clients.lock().unwrap().push(client);
            next.run(request)
        };
        let app = Router::new().route("/{id}", get(handler)).layer((
            from_fn(record_client),
            ConcurrencyLimitLayer::new(1).queue(10),
        ));
        let server = TestServer::start(app, None);
        let first = server.send_get("/0");
        latch.wait_for_arrivals(1);
        let (abandoned, waiting) = (server.send_get("/1"), server.send_get("/2"));
        wait_until("all have arrived", || clients.lock().unwrap().len() == 3);
        drop(abandoned);
        wait_until("the server sees the disconnect", || {
            clients.lock().unwrap().iter().any(Client::is_gone)
        });
        latch.open();
        assert_eq!(
            [first, waiting].map(|request| read_response(request).0),
            [200; 2]
        );
        assert_eq!(*started.lock().unwrap(), [0, 2]);
    });
}

#[test]
fn an_adaptive_limit_admits_long_polls() {
    run_on_both_backends(|| {
        let latch = Latch::default();
        let app = Router::new()
            .route("/", get(with_clones!(latch => latch.wait())))
            .layer(ConcurrencyLimitLayer::adaptive());
        let server = TestServer::start(app, None);
        let polls: Vec<_> = (0..200).map(|_| server.send_get("/")).collect();
        latch.wait_for_arrivals(polls.len());
        latch.open();
        assert!(polls.into_iter().all(|poll| read_response(poll).0 == 200));
    });
}

#[test]
fn an_adaptive_limit_keeps_a_pools_queue_short_and_refuses_no_client_that_waits() {
    const CLIENT_COUNT: usize = 100;
    static CONNECTION: Mutex<()> = Mutex::new(());
    static RUNNING_COUNT: AtomicUsize = AtomicUsize::new(0);
    run_on_both_backends(|| {
        let run_query = || {
            let running_count = RUNNING_COUNT.fetch_add(1, SeqCst) + 1;
            let _connection = CONNECTION.lock();
            thread::sleep(millis(10));
            RUNNING_COUNT.fetch_sub(1, SeqCst);
            running_count.to_string()
        };
        let app = Router::new().route("/", get(run_query));
        let server = TestServer::start(app.layer(ConcurrencyLimitLayer::adaptive()), None);
        let requests: Vec<_> = (0..CLIENT_COUNT).map(|_| server.send_get("/")).collect();
        let mut running_counts: Vec<usize> = requests
            .into_iter()
            .map(|request| read_response(request).1.parse().unwrap())
            .collect();
        running_counts.sort();
        assert!(running_counts[CLIENT_COUNT / 2] < 35, "{running_counts:?}");
    });
}
