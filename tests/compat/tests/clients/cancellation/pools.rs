//! One request times out in the middle of a query, and the pool's next users follow it.

use super::drivers::*;
use super::{fetch_response, get_postgres_url, run_on_both_backends, start_server};
use postgres::{Client, NoTls};
use std::sync::mpsc;
use std::time::Duration;
use tambour::middleware::TimeoutLayer;
use tambour::routing::get;
use tambour::{Router, abort_io_on_cancel, is_cancelled};
use tambour_services::{TEST_TIMEOUT, wait_until};

const TIMEOUT: Duration = Duration::from_millis(100);

/// Serves `handler` under a timeout, and requests it until it has started and timed out.
fn run_timed_out<T: Send + 'static>(
    handler: impl Fn() -> T + Clone + Send + Sync + 'static,
) -> mpsc::Receiver<T> {
    let ((start_sender, starts), (result_sender, results)) = (mpsc::channel(), mpsc::channel());
    let report = move || {
        start_sender.send(()).unwrap();
        let result = handler();
        // The response is 504 even if this process is descheduled for the whole query.
        wait_until("the request times out", is_cancelled);
        result_sender.send(result).unwrap();
    };
    let address = start_server(
        Router::new()
            .route("/", get(report))
            .layer(TimeoutLayer::new(TIMEOUT)),
    );
    wait_until("the handler starts", || {
        assert_eq!(fetch_response(address, "/").0, 504);
        starts.recv_timeout(TIMEOUT).is_ok()
    });
    results
}

fn assert_pool_survives_timeouts(create_driver: fn() -> Driver) {
    run_on_both_backends(|| {
        let driver = create_driver();

        let shared_driver = driver.clone();
        let results = run_timed_out(move || shared_driver(-1, TIMEOUT * 3, &|| ()).ok());
        assert_next_users_get_own_results(&driver);
        assert_eq!(
            results.recv_timeout(TEST_TIMEOUT),
            Ok(Some(-1)),
            "the query was interrupted"
        );

        let shared_driver = driver.clone();
        let query_forever = move || shared_driver(-2, TEST_TIMEOUT * 2, &|| ()).ok();
        let results = run_timed_out(move || abort_io_on_cancel(&query_forever));
        assert_eq!(
            results.recv_timeout(TEST_TIMEOUT),
            Ok(None),
            "the query was not aborted"
        );
        assert_next_users_get_own_results(&driver);
    });
}

#[test]
fn a_postgres_pool_survives_timeouts() {
    assert_pool_survives_timeouts(|| create_postgres_driver(1));
}

#[test]
fn a_diesel_pool_survives_timeouts() {
    assert_pool_survives_timeouts(|| create_diesel_driver(1));
}

#[test]
fn a_redis_pool_survives_timeouts() {
    assert_pool_survives_timeouts(|| create_redis_driver(1));
}

#[test]
fn a_ureq_agent_survives_timeouts() {
    assert_pool_survives_timeouts(create_ureq_driver);
}

#[test]
fn a_drop_guard_deletes_its_lease_after_a_timeout() {
    struct Lease(Client);
    impl Drop for Lease {
        fn drop(&mut self) {
            let delete = "DELETE FROM leases WHERE id = pg_backend_pid()";
            assert_eq!(self.0.execute(delete, &[]).unwrap(), 1);
        }
    }
    run_on_both_backends(|| {
        let connect = || Client::connect(&get_postgres_url(), NoTls).unwrap();
        connect()
            .batch_execute("CREATE TABLE IF NOT EXISTS leases (id int)")
            .unwrap();
        let results = run_timed_out(move || {
            let mut lease = Lease(connect());
            lease
                .0
                .execute("INSERT INTO leases VALUES (pg_backend_pid())", &[])
                .unwrap();
            tambour::sleep(TEST_TIMEOUT)
        });
        assert_eq!(
            results.recv_timeout(TEST_TIMEOUT),
            Ok(Err(tambour::Cancelled))
        );
        assert!(
            connect()
                .query("SELECT id FROM leases", &[])
                .unwrap()
                .is_empty()
        );
    });
}
